//! `qkdkem status`: the agent's metrics, for a person.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::{Duration, UNIX_EPOCH};

use qkdkem_supply::Settings;
use qkdkem_supply::agent::{self, KmeStatus, Sample, Status};
use qkdkem_supply::settings::DEFAULT_KME;

use crate::table;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The settings file [default: $QKDKEM_CONFIG, or /etc/qkdkem/qkdkem.toml]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Fail unless keys can be had for some peer, and the audit log is complete
    #[arg(long)]
    check: bool,
    /// Check that keys can be had for this peer
    #[arg(long, value_name = "ID", requires = "check")]
    peer: Option<String>,
}

pub(crate) fn run(args: Args) -> anyhow::Result<()> {
    let status = agent::status(&Settings::find(args.config.as_deref())?)?;
    let text = match args.json {
        true => serde_json::to_string_pretty(&status)? + "\n",
        false => {
            let all = Samples(status.samples.iter().collect());
            let peers = all.by_peer();
            let mut parts = vec![summary(&status, &all), keys(&peers), exchanges(&all)];
            parts.extend(expansion(&peers));
            parts.extend(signatures(&status));
            parts.extend(Some(status.unserved()).filter(|it| !it.is_empty()));
            parts.join("\n")
        }
    };
    print!("{text}");
    match args.check {
        true => status
            .check(args.peer.as_deref())
            .map_err(anyhow::Error::msg),
        false => Ok(()),
    }
}

#[derive(Default)]
struct Samples<'a>(Vec<&'a Sample>);

/// A peer's row is made from its own samples, since a hub has hundreds of thousands.
type Peers<'a> = BTreeMap<&'a str, Samples<'a>>;

impl<'a> Samples<'a> {
    /// Those of the metric `qkdkem_{name}`.
    fn select(&self, name: &str) -> impl Iterator<Item = &'a Sample> {
        let is_named = move |it: &&Sample| it.name.strip_prefix("qkdkem_") == Some(name);
        self.0.iter().copied().filter(is_named)
    }

    /// The sum of those that also have all these labels.
    fn sum(&self, name: &str, labels: &[(&str, &str)]) -> f64 {
        let fits = |it: &&Sample| labels.iter().all(|(name, value)| label(it, name) == *value);
        self.select(name)
            .filter(fits)
            .fold(0.0, |sum, it| sum + it.value)
    }

    fn by_peer(&self) -> Peers<'a> {
        let mut peers = Peers::new();
        for sample in &self.0 {
            peers
                .entry(label(sample, "peer"))
                .or_default()
                .0
                .push(sample);
        }
        peers
    }
}

/// The peers that have a sample of the metric `qkdkem_{name}`.
fn having<'a>(peers: &'a Peers<'a>, name: &str) -> Vec<(&'a str, &'a Samples<'a>)> {
    let peers = peers
        .iter()
        .filter(|(_, it)| it.select(name).next().is_some());
    peers.map(|(peer, samples)| (*peer, samples)).collect()
}

fn summary(status: &Status, all: &Samples<'_>) -> String {
    let (exchanges, wait) = mean_ms(status.samples.iter(), "handshake_wait_seconds");
    let waited = all.sum("key_exchanges_waited_total", &[]);
    let waiting = format!(
        "{waited} of {exchanges} key exchanges waited for the KME; {wait:.1} ms on average over all"
    );
    let mut rows = vec![row("SAE", &status.sae_id), row("Waiting", waiting)];
    for (name, state) in &status.kmes {
        rows.extend(kme(all, name, state));
    }
    rows.push(row("Version", &status.version));
    rows.extend(status.audit_error.iter().map(|it| row("Audit log", it)));
    if all.sum("last_reload_successful", &[]) == 0.0 {
        rows.push(row("Reload", "the last was refused; see the agent's log"));
    }
    table::render(rows)
}

fn row(name: &str, value: impl Into<String>) -> [String; 2] {
    [name.into(), value.into()]
}

fn kme(all: &Samples<'_>, name: &str, kme: &KmeStatus) -> [[String; 2]; 4] {
    let is_ours = |it: &&Sample| it.labels.get("kme").map_or(DEFAULT_KME, String::as_str) == name;
    let (calls, latency) = mean_ms(all.0.iter().copied().filter(is_ours), "kme_request_seconds");
    let list = |name, item: fn(&Sample) -> String| {
        let items: Vec<_> = all.select(name).filter(is_ours).map(item).collect();
        match items.is_empty() {
            true => "none".into(),
            false => items.join(", "),
        }
    };
    let title = match name {
        DEFAULT_KME => "KME".into(),
        name => format!("KME {name}"),
    };
    let is_known = all.select("kme_up").any(|it| is_ours(&it));
    let health = if is_known { "up" } else { "unknown" };
    let health = kme.error.as_deref().unwrap_or(health);
    let latency = format!("{latency:.1} ms on average over {calls} calls");
    let error = |it: &Sample| format!("{} {}", it.value, label(it, "cause"));
    [
        [title, format!("{}: {health}", kme.addresses.join(", "))],
        row("KME latency", latency),
        row("KME errors", list("kme_errors_total", error)),
        row(
            "Expiry",
            list("credential_expiry_timestamp_seconds", expiry),
        ),
    ]
}

/// The count of a histogram of seconds, and its mean in milliseconds.
fn mean_ms<'a>(samples: impl Iterator<Item = &'a Sample> + Clone, name: &str) -> (f64, f64) {
    let [sum, count] = ["sum", "count"].map(|part| {
        let name = format!("qkdkem_{name}_{part}");
        let parts = samples.clone().filter(|it| it.name == name);
        parts.fold(0.0, |sum, it| sum + it.value)
    });
    (count, 1000.0 * sum / count.max(1.0))
}

fn expiry(sample: &Sample) -> String {
    // The formatter stops at the year 9999, and so do certificates.
    let time = UNIX_EPOCH + Duration::from_secs((sample.value as u64).min(253_402_300_799));
    format!(
        "{} on {:.10}",
        label(sample, "credential"),
        humantime::format_rfc3339(time).to_string()
    )
}

fn keys(peers: &Peers<'_>) -> String {
    let total = |it: &Samples<'_>, name| it.sum(&format!("keys_{name}_total"), &[]).to_string();
    let pool = |it: &Samples<'_>, kind| it.sum("pool_keys", &[("kind", kind)]).to_string();
    let stock = |it: &Samples<'_>| {
        let gauges = ["kme_stored_keys", "kme_max_keys"].map(|name| it.select(name).next());
        gauges
            .map(|it| it.map_or("?".into(), |it| it.value.to_string()))
            .join(" of ")
    };
    table::of(
        having(peers, "keys_held"),
        [
            ("PEER", &|(peer, _)| peer.to_string()),
            ("DRAWN", &|(_, it)| total(it, "drawn")),
            ("COLLECTED", &|(_, it)| total(it, "collected")),
            ("USED", &|(_, it)| total(it, "used")),
            ("EXPIRED", &|(_, it)| total(it, "expired")),
            ("LOST", &|(_, it)| total(it, "lost")),
            ("HELD", &|(_, it)| it.sum("keys_held", &[]).to_string()),
            ("READY", &|(_, it)| pool(it, "ready")),
            ("SET ASIDE", &|(_, it)| pool(it, "set_aside")),
            ("AHEAD", &|(_, it)| pool(it, "collected_ahead")),
            ("KME STOCK", &|(_, it)| stock(it)),
        ],
    )
}

fn exchanges(all: &Samples<'_>) -> String {
    let samples = Vec::from_iter(all.select("key_exchanges_total"));
    if samples.is_empty() {
        return "No key exchanges yet.\n".into();
    }
    table::of(
        samples,
        [
            ("GROUP", &|it| label(it, "group").into()),
            ("FLOW", &|it| label(it, "flow").into()),
            ("ROLE", &|it| label(it, "role").into()),
            ("PEER", &|it| label(it, "peer").into()),
            ("RESULT", &|it| label(it, "result").into()),
            ("COUNT", &|it| it.value.to_string()),
        ],
    )
}

/// Only an agent with `[expansion]` has these gauges.
fn expansion(peers: &Peers<'_>) -> Option<String> {
    let peers = having(peers, "expanded_key_age_seconds");
    peers.first()?;
    let derived = |it: &Samples<'_>| it.sum("key_exchanges_total", &[("result", "derived")]);
    let expanded = |it: &Samples<'_>| it.sum("key_exchanges_expanded_total", &[]);
    let shared = |it: &Samples<'_>| it.sum("pool_keys", &[("kind", "expansion")]);
    let age = |it: &Samples<'_>| it.sum("expanded_key_age_seconds", &[]);
    let overdue = |it: &Samples<'_>| 100.0 * it.sum("expanded_key_overdue_ratio", &[]);
    // The two counters are not read at the same instant.
    let fresh = |it| (derived(it) - expanded(it)).max(0.0);
    Some(table::of(
        peers,
        [
            ("PEER", &|(peer, _)| peer.to_string()),
            ("FRESH", &|(_, it)| fresh(it).to_string()),
            ("EXPANDED", &|(_, it)| expanded(it).to_string()),
            ("SHARED KEYS", &|(_, it)| shared(it).to_string()),
            ("KEY AGE", &|(_, it)| format!("{:.1} s", age(it))),
            ("OVERDUE", &|(_, it)| format!("{:.0}%", overdue(it))),
        ],
    ))
}

fn signatures(status: &Status) -> Option<String> {
    let heading = ["PEER", "LAST SIGNED WITH", "WHEN"].map(String::from);
    let rows = status.last_signed.iter();
    let rows = rows.map(|(peer, last)| [peer.clone(), last.key.clone(), last.date().to_string()]);
    (!status.last_signed.is_empty()).then(|| table::render([heading].into_iter().chain(rows)))
}

fn label<'a>(sample: &'a Sample, name: &str) -> &'a str {
    sample
        .labels
        .get(name)
        .filter(|value| !value.is_empty())
        .map_or("-", String::as_str)
}
