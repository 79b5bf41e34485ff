//! The subcommands that act on a running network.

use std::{
    collections::BTreeMap,
    iter,
    path::{Path, PathBuf},
    str::FromStr,
    time::Duration,
};

use anyhow::{Result, bail, ensure};
use qkdkem_simulator::{
    Condition, Counts, Fault, KeyCounts, Limit,
    control::{self, Adjustment, Change, Snapshot},
};

use crate::table;

#[derive(clap::Subcommand)]
pub(super) enum Command {
    /// Show the running network's counts
    Counts {
        /// Print all of them, as JSON
        #[arg(long)]
        json: bool,
    },
    /// List the synthetic faults
    Faults,
    /// Switch a fault on at a site's KME
    Inject {
        /// The site's SAE ID
        site: String,
        /// One of those that `qkdkem sim faults` lists
        fault: AnyFault,
        /// Switch it off again after it has struck so often
        #[arg(long, value_name = "N")]
        times: Option<u64>,
    },
    /// Switch a fault off
    Clear {
        /// The site's SAE ID
        site: String,
        /// [default: all]
        fault: Option<AnyFault>,
    },
    /// Restart a site's KME, which closes its connections and forgets drawn keys
    Restart {
        /// The site's SAE ID
        site: String,
    },
    /// Have a site's KME silently forget the keys that wait to be collected there
    Forget {
        /// The site's SAE ID
        site: String,
    },
    /// Limit what a site's KME takes on
    Limit {
        /// The site's SAE ID
        site: String,
        /// calls, calls-per-second, proxy-calls, proxy-calls-per-second or connections
        limit: Limit,
        /// The most that it takes [default: no limit]
        #[arg(value_name = "N")]
        most: Option<u32>,
    },
    /// Change a KME's delays
    Delay {
        /// The site's SAE ID
        site: String,
        /// The wait before each TLS handshake, such as 50ms
        #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
        connection: Option<Duration>,
        /// The wait before each reply
        #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
        #[arg(required_unless_present = "connection")]
        request: Option<Duration>,
    },
}

/// What `inject` and `clear` take.
#[derive(Clone)]
pub(super) enum AnyFault {
    Fault(Fault),
    Condition(Condition),
}

impl FromStr for AnyFault {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let fault = name.parse().map(Self::Fault);
        fault.or_else(|_| name.parse().map(Self::Condition))
    }
}

pub(super) fn run(dir: &Path, system: Option<&str>, command: Command) -> Result<()> {
    let systems = control::systems(dir);
    if let Some(dir) = system.and_then(|name| systems.get(name)) {
        return run_in(dir, command);
    }
    let names = Vec::from_iter(systems.keys().map(String::as_str)).join(", ");
    match (system, command) {
        (Some(name), _) if systems.is_empty() => {
            bail!("no system {name:?} is running in {}", dir.display())
        }
        (Some(name), _) => bail!("there is no system {name:?}; the systems are {names}"),
        (None, command) if systems.is_empty() => run_in(dir, command),
        (None, Command::Faults) => run_in(dir, Command::Faults),
        (None, Command::Counts { json }) => count_all(&systems, json),
        (None, _) => bail!("name a system with --system; the systems are {names}"),
    }
}

fn count_all(systems: &BTreeMap<String, PathBuf>, json: bool) -> Result<()> {
    let read = |(name, dir): (_, &PathBuf)| Ok((name, control::snapshot(dir)?));
    let snapshots: BTreeMap<_, _> = systems.iter().map(read).collect::<Result<_>>()?;
    let section = |(name, snapshot)| format!("System {name}\n\n{}", tables(snapshot));
    Ok(table::print(&match json {
        true => format!("{:#}\n", serde_json::json!({ "systems": snapshots })),
        false => Vec::from_iter(snapshots.iter().map(section)).join("\n"),
    })?)
}

fn run_in(dir: &Path, command: Command) -> Result<()> {
    let change =
        |site, change| control::send(dir, &control::Command::Change(site, change)).map(drop);
    match command {
        Command::Counts { json } => {
            let snapshot = control::snapshot(dir)?;
            table::print(&match json {
                true => serde_json::to_string_pretty(&snapshot)? + "\n",
                false => tables(&snapshot),
            })?;
        }
        Command::Faults => {
            let row = |fault: &Fault| [fault.name(), fault.description()].map(String::from);
            let conditions = Condition::examples()
                .into_iter()
                .map(|it| [it.to_string(), it.description().into()]);
            table::print(&table::render(Fault::ALL.iter().map(row).chain(conditions)))?;
        }
        Command::Inject { site, fault, times } => match fault {
            AnyFault::Fault(fault) => change(site, Change::Inject(fault, times))?,
            AnyFault::Condition(condition) => {
                ensure!(
                    times.is_none(),
                    "{condition} lasts until it is cleared, not a number of times"
                );
                control::adjust(dir, &site, Adjustment::Impose(condition))?;
            }
        },
        Command::Clear { site, fault } => match fault {
            None => change(site, Change::Clear(None))?,
            Some(AnyFault::Fault(fault)) => change(site, Change::Clear(Some(fault)))?,
            Some(AnyFault::Condition(condition)) => {
                control::adjust(dir, &site, Adjustment::Lift(condition))?
            }
        },
        Command::Forget { site } => control::adjust(dir, &site, Adjustment::ForgetKeys)?,
        Command::Limit { site, limit, most } => {
            control::adjust(dir, &site, Adjustment::Limit(limit, most))?
        }
        Command::Restart { site } => change(site, Change::Restart)?,
        Command::Delay {
            site,
            connection,
            request,
        } => {
            change(
                site,
                Change::Delay {
                    connection,
                    request,
                },
            )?;
        }
    }
    Ok(())
}

fn tables(snapshot: &Snapshot) -> String {
    [
        keys(&snapshot.counts),
        requests(snapshot),
        traffic(snapshot),
    ]
    .join("\n")
}

fn requests(snapshot: &Snapshot) -> String {
    let heads = [
        "KME",
        "connections",
        "requests",
        "failed lookups",
        "open streams",
        "faults",
    ];
    let kmes = snapshot.counts.kmes.iter().map(|(name, kme)| {
        let mut faults: Vec<_> = kme.faults.iter().map(Fault::to_string).collect();
        if let Some(traffic) = snapshot.traffic.get(name) {
            faults.extend(traffic.conditions.iter().map(Condition::to_string));
        }
        [
            name.clone(),
            kme.connections.to_string(),
            kme.requests.total().to_string(),
            kme.failed_lookups.to_string(),
            kme.open_streams.to_string(),
            faults.join(", "),
        ]
    });
    table::render(iter::once(heads.map(String::from)).chain(kmes))
}

fn traffic(snapshot: &Snapshot) -> String {
    let heads = [
        "Traffic",
        "peak calls",
        "turned away",
        "peak connections",
        "turned away",
        "limits",
    ];
    let kmes = snapshot.traffic.iter().map(|(name, traffic)| {
        let limits = traffic
            .limits
            .iter()
            .map(|(limit, most)| format!("{limit} {most}"));
        [
            name.clone(),
            traffic.peak_calls.to_string(),
            traffic.calls_turned_away.to_string(),
            traffic.peak_connections.to_string(),
            traffic.connections_turned_away.to_string(),
            Vec::from_iter(limits).join(", "),
        ]
    });
    table::render(iter::once(heads.map(String::from)).chain(kmes))
}

fn keys(counts: &Counts) -> String {
    let row = |name: String, keys: KeyCounts, stock: String| {
        let KeyCounts {
            drawn,
            collected,
            expired,
            forgotten,
            waiting,
        } = keys;
        let [a, b, c, d, e] =
            [drawn, collected, expired, forgotten, waiting].map(|n| n.to_string());
        [name, a, b, c, d, e, stock]
    };
    let heads = [
        "Keys",
        "drawn",
        "collected",
        "expired",
        "forgotten",
        "waiting",
        "stock",
    ];
    let kmes = counts
        .kmes
        .iter()
        .map(|(name, kme)| row(name.clone(), kme.keys, String::new()));
    let links = counts
        .links
        .iter()
        .map(|link| row(link.sites.join(" - "), link.keys, link.stock.to_string()));
    table::render(iter::once(heads.map(String::from)).chain(kmes).chain(links))
}
