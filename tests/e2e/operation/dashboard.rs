//! The Grafana dashboard's queries, on a Prometheus that scrapes an agent.

use std::fs;
use std::process::Command;

use qkdkem_tests::*;
use serde_json::Value;

struct Prometheus {
    port: u16,
    _process: Process,
}

impl Prometheus {
    fn start(host: &Host, agent: &Agent) -> Self {
        let target = agent.wait_for("metrics at http://").replace("/metrics", "");
        let config = format!(
            "scrape_configs: [{{job_name: qkdkem, scrape_interval: 500ms, \
             static_configs: [{{targets: ['{target}']}}]}}]"
        );
        fs::write(host.file("yml"), config).unwrap();
        let (port, mut command) = (free_port(), Command::new("prometheus"));
        command.arg(format!("--web.listen-address=127.0.0.1:{port}"));
        command.arg("--config.file").arg(host.file("yml"));
        command.arg("--storage.tsdb.path").arg(host.file("tsdb"));
        let _process = Process::spawn(&mut command);
        _process.wait_for("ready to receive web requests");
        Self { port, _process }
    }

    /// The series of a query, with the variables filled in as Grafana does for one peer's row.
    fn query(&self, query: &str, peer: &str) -> Vec<Value> {
        let query = query.replace("$instance", ".*").replace("$peer", peer);
        let query = query.replace("$__rate_interval", "5m");
        let mut promtool = Command::new("promtool");
        promtool.args(["query", "instant", "--format=json"]);
        let output = run(promtool.args([format!("http://127.0.0.1:{}", self.port), query]));
        serde_json::from_str(&output.succeeded().text).unwrap()
    }
}

#[test]
fn each_query_has_data_and_a_row_shows_only_its_peer() {
    let text = fs::read_to_string(root().join("packaging/prometheus/dashboard.json")).unwrap();
    let dashboard: Value = text.parse().unwrap();
    let lab = Lab::default();
    let pair = Pair::start(&lab, Host::without_pool);
    let prometheus = Prometheus::start(&pair.bob, &pair.bob_agent);
    let scrapes_twice = || {
        let count = || prometheus.query("count_over_time(qkdkem_build_info[1h])", "");
        let count = || count().first().map_or(0.0, value);
        let before = count();
        until("Prometheus has scraped", || count() >= before + 2.0);
    };

    scrapes_twice();
    pair.bob.site.inject(Fault::Empty);
    pair.curl().failed();
    pair.bob.site.clear_all();
    until("the KME serves again", || pair.fetches());
    scrapes_twice();

    for variable in &dashboard["templating"]["list"].as_array().unwrap()[1..] {
        let query = variable["query"].as_str().unwrap();
        let inside = query.strip_prefix("label_values(").unwrap();
        let (series, label) = inside.trim_end_matches(')').rsplit_once(", ").unwrap();
        assert!(prometheus.query(series, "")[0]["metric"][label].is_string());
    }
    let (mut is_peers_row, mut zeros) = (false, Vec::new());
    for panel in dashboard["panels"].as_array().unwrap() {
        is_peers_row |= panel["repeat"] == "peer";
        for target in panel["targets"].as_array().into_iter().flatten() {
            let [query, legend] = ["expr", "legendFormat"].map(|it| target[it].as_str().unwrap());
            let series = prometheus.query(query, "alice");
            assert!(!series.is_empty(), "{query}");
            assert_eq!(
                prometheus.query(query, "carol").is_empty(),
                is_peers_row,
                "{query}"
            );
            if let Some(label) = legend.strip_prefix("{{") {
                assert!(series[0]["metric"][label.trim_end_matches('}')].is_string());
            }
            if !series.iter().all(|it| value(it) > 0.0) {
                zeros.push(legend);
            }
        }
    }
    assert_eq!(zeros, ["pooled", "expired", "lost", "unconfirmed"]);
}

fn value(series: &Value) -> f64 {
    series["value"][1].as_str().unwrap().parse().unwrap()
}
