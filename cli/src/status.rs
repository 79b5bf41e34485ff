//! `qkdkem status`: the agent's metrics, for a person.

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
            let mut parts = vec![summary(&status), keys(&status), exchanges(&status)];
            parts.extend(expansion(&status));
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

fn summary(status: &Status) -> String {
    let (exchanges, wait) = mean_ms(status.samples.iter(), "handshake_wait_seconds");
    let waited = status.sum("key_exchanges_waited_total", &[]);
    let waiting = format!(
        "{waited} of {exchanges} key exchanges waited for the KME; {wait:.1} ms on average over all"
    );
    let mut rows = vec![row("SAE", &status.sae_id), row("Waiting", waiting)];
    for (name, state) in &status.kmes {
        rows.extend(kme(status, name, state));
    }
    rows.push(row("Version", &status.version));
    rows.extend(status.audit_error.iter().map(|it| row("Audit log", it)));
    if status.sum("last_reload_successful", &[]) == 0.0 {
        rows.push(row("Reload", "the last was refused; see the agent's log"));
    }
    table::render(rows)
}

fn row(name: &str, value: impl Into<String>) -> [String; 2] {
    [name.into(), value.into()]
}

fn kme(status: &Status, name: &str, kme: &KmeStatus) -> [[String; 2]; 4] {
    let is_ours = |it: &&Sample| it.labels.get("kme").map_or(DEFAULT_KME, String::as_str) == name;
    let (calls, latency) = mean_ms(status.samples.iter().filter(is_ours), "kme_request_seconds");
    let list = |name, item: fn(&Sample) -> String| {
        let items: Vec<_> = status.select(name, &[]).filter(is_ours).map(item).collect();
        match items.is_empty() {
            true => "none".into(),
            false => items.join(", "),
        }
    };
    let title = match name {
        DEFAULT_KME => "KME".into(),
        name => format!("KME {name}"),
    };
    let is_known = status.select("kme_up", &[]).any(|it| is_ours(&it));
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

fn keys(status: &Status) -> String {
    let sum = |name: &str, labels: &[_]| status.sum(name, labels).to_string();
    let total = |peer, name| sum(&format!("keys_{name}_total"), &[("peer", peer)]);
    let pool = |peer, kind| sum("pool_keys", &[("peer", peer), ("kind", kind)]);
    let stock = |peer: &&str| {
        let of_peer = [("peer", *peer)];
        let gauges =
            ["kme_stored_keys", "kme_max_keys"].map(|it| status.select(it, &of_peer).next());
        gauges
            .map(|it| it.map_or("?".into(), |it| it.value.to_string()))
            .join(" of ")
    };
    let peers = status.select("keys_held", &[]).map(|it| label(it, "peer"));
    table::of(
        peers,
        [
            ("PEER", &|peer| peer.to_string()),
            ("DRAWN", &|peer| total(*peer, "drawn")),
            ("COLLECTED", &|peer| total(*peer, "collected")),
            ("USED", &|peer| total(*peer, "used")),
            ("EXPIRED", &|peer| total(*peer, "expired")),
            ("LOST", &|peer| total(*peer, "lost")),
            ("HELD", &|peer| sum("keys_held", &[("peer", *peer)])),
            ("READY", &|peer| pool(*peer, "ready")),
            ("SET ASIDE", &|peer| pool(*peer, "set_aside")),
            ("AHEAD", &|peer| pool(*peer, "collected_ahead")),
            ("KME STOCK", &stock),
        ],
    )
}

fn exchanges(status: &Status) -> String {
    let samples = Vec::from_iter(status.select("key_exchanges_total", &[]));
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
fn expansion(status: &Status) -> Option<String> {
    let ages = status.select("expanded_key_age_seconds", &[]);
    let peers = Vec::from_iter(ages.map(|age| (("peer", label(age, "peer")), age.value)));
    peers.first()?;
    let derived = |peer| status.sum("key_exchanges_total", &[peer, ("result", "derived")]);
    let expanded = |peer| status.sum("key_exchanges_expanded_total", &[peer]);
    let shared = |peer| status.sum("pool_keys", &[peer, ("kind", "expansion")]);
    let overdue = |peer| 100.0 * status.sum("expanded_key_overdue_ratio", &[peer]);
    // The two counters are not read at the same instant.
    let fresh = |peer| (derived(peer) - expanded(peer)).max(0.0);
    Some(table::of(
        peers,
        [
            ("PEER", &|((_, name), _)| name.to_string()),
            ("FRESH", &|(peer, _)| fresh(*peer).to_string()),
            ("EXPANDED", &|(peer, _)| expanded(*peer).to_string()),
            ("SHARED KEYS", &|(peer, _)| shared(*peer).to_string()),
            ("KEY AGE", &|(_, age)| format!("{age:.1} s")),
            ("OVERDUE", &|(peer, _)| format!("{:.0}%", overdue(*peer))),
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
