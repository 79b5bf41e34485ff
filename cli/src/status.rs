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
    let mut rows = vec![
        ["SAE".into(), status.sae_id.clone()],
        [
            "Waiting".into(),
            format!(
                "{waited} of {exchanges} key exchanges waited for the KME; {wait:.1} ms on average over all"
            ),
        ],
    ];
    for (name, state) in &status.kmes {
        rows.extend(kme(status, name, state));
    }
    rows.push(["Version".into(), status.version.clone()]);
    rows.extend(
        status
            .audit_error
            .clone()
            .map(|it| ["Audit log".into(), it]),
    );
    if status.sum("last_reload_successful", &[]) == 0.0 {
        rows.push([
            "Reload".into(),
            "the last was refused; see the agent's log".into(),
        ]);
    }
    table::render(rows)
}

fn kme(status: &Status, name: &str, kme: &KmeStatus) -> [[String; 2]; 4] {
    let is_ours = |it: &&Sample| it.labels.get("kme").map_or(DEFAULT_KME, String::as_str) == name;
    let (calls, latency) = mean_ms(status.samples.iter().filter(is_ours), "kme_request_seconds");
    let list = |name, item: fn(&Sample) -> String| {
        let items: Vec<_> = status.select(name, &[]).filter(is_ours).map(item).collect();
        if items.is_empty() {
            "none".into()
        } else {
            items.join(", ")
        }
    };
    let title = match name {
        DEFAULT_KME => "KME".into(),
        name => format!("KME {name}"),
    };
    let is_known = status.select("kme_up", &[]).any(|it| is_ours(&it));
    let health = kme
        .error
        .as_deref()
        .unwrap_or(if is_known { "up" } else { "unknown" });
    [
        [title, format!("{}: {health}", kme.addresses.join(", "))],
        [
            "KME latency".into(),
            format!("{latency:.1} ms on average over {calls} calls"),
        ],
        [
            "KME errors".into(),
            list("kme_errors_total", |it| {
                format!("{} {}", it.value, label(it, "cause"))
            }),
        ],
        [
            "Expiry".into(),
            list("credential_expiry_timestamp_seconds", expiry),
        ],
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
    let heading = [
        "PEER",
        "DRAWN",
        "COLLECTED",
        "USED",
        "EXPIRED",
        "LOST",
        "HELD",
        "READY",
        "SET ASIDE",
        "AHEAD",
        "KME STOCK",
    ];
    let rows = status.select("keys_held", &[]).map(|held| {
        let peer = label(held, "peer");
        let of_peer = [("peer", peer)];
        let total = |name| {
            status
                .sum(&format!("keys_{name}_total"), &of_peer)
                .to_string()
        };
        let pool = |kind| {
            status
                .sum("pool_keys", &[("peer", peer), ("kind", kind)])
                .to_string()
        };
        let gauge = |name| {
            status
                .select(name, &of_peer)
                .next()
                .map_or("?".into(), |it| it.value.to_string())
        };
        [
            peer.to_owned(),
            total("drawn"),
            total("collected"),
            total("used"),
            total("expired"),
            total("lost"),
            held.value.to_string(),
            pool("ready"),
            pool("set_aside"),
            pool("collected_ahead"),
            format!("{} of {}", gauge("kme_stored_keys"), gauge("kme_max_keys")),
        ]
    });
    table::render([heading.map(String::from)].into_iter().chain(rows))
}

fn exchanges(status: &Status) -> String {
    let columns = ["group", "flow", "role", "peer", "result", "count"];
    let rows: Vec<_> = status
        .select("key_exchanges_total", &[])
        .map(|sample| {
            columns.map(|name| {
                if name == "count" {
                    sample.value.to_string()
                } else {
                    label(sample, name).into()
                }
            })
        })
        .collect();
    match rows.is_empty() {
        true => "No key exchanges yet.\n".into(),
        false => table::render([columns.map(str::to_uppercase)].into_iter().chain(rows)),
    }
}

/// Only an agent with `[expansion]` has these gauges.
fn expansion(status: &Status) -> Option<String> {
    let heading = [
        "PEER",
        "FRESH",
        "EXPANDED",
        "SHARED KEYS",
        "KEY AGE",
        "OVERDUE",
    ];
    let rows = Vec::from_iter(status.select("expanded_key_age_seconds", &[]).map(|age| {
        let peer = ("peer", label(age, "peer"));
        let derived = status.sum("key_exchanges_total", &[peer, ("result", "derived")]);
        let expanded = status.sum("key_exchanges_expanded_total", &[peer]);
        let overdue = status.sum("expanded_key_overdue_ratio", &[peer]);
        [
            peer.1.to_owned(),
            // The two counters are not read at the same instant.
            (derived - expanded).max(0.0).to_string(),
            expanded.to_string(),
            status
                .sum("pool_keys", &[peer, ("kind", "expansion")])
                .to_string(),
            format!("{:.1} s", age.value),
            format!("{:.0}%", 100.0 * overdue),
        ]
    }));
    (!rows.is_empty()).then(|| table::render([heading.map(String::from)].into_iter().chain(rows)))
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
