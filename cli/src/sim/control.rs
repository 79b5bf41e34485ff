//! The subcommands that act on a running network.

use std::{
    collections::BTreeMap,
    iter,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Result, bail};
use qkdkem_simulator::{
    Counts, Fault, KeyCounts, Limit,
    control::{self, Change},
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
        fault: Fault,
        /// Switch it off again after it has struck so often
        #[arg(long, value_name = "N")]
        times: Option<u64>,
    },
    /// Switch a fault off
    Clear {
        /// The site's SAE ID
        site: String,
        /// [default: all]
        fault: Option<Fault>,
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
    let read =
        |(name, dir): (_, &PathBuf)| Ok((name, control::send(dir, &control::Command::Counts)?));
    let counts: BTreeMap<_, _> = systems.iter().map(read).collect::<Result<_>>()?;
    let section = |(name, counts)| format!("System {name}\n\n{}", tables(counts));
    match json {
        true => println!("{:#}", serde_json::json!({ "systems": counts })),
        false => print!("{}", Vec::from_iter(counts.iter().map(section)).join("\n")),
    }
    Ok(())
}

fn run_in(dir: &Path, command: Command) -> Result<()> {
    let (site, change) = match command {
        Command::Counts { json } => {
            let counts = control::send(dir, &control::Command::Counts)?;
            match json {
                true => println!("{}", serde_json::to_string_pretty(&counts)?),
                false => print!("{}", tables(&counts)),
            }
            return Ok(());
        }
        Command::Faults => {
            let row = |fault: Fault| [fault.to_string(), fault.description().into()];
            print!("{}", table::render(Fault::all("PEER").into_iter().map(row)));
            return Ok(());
        }
        Command::Inject { site, fault, times } => (site, Change::Inject(fault, times)),
        Command::Clear { site, fault } => (site, Change::Clear(fault)),
        Command::Forget { site } => (site, Change::ForgetKeys),
        Command::Limit { site, limit, most } => (site, Change::Limit(limit, most)),
        Command::Restart { site } => (site, Change::Restart),
        Command::Delay {
            site,
            connection,
            request,
        } => (
            site,
            Change::Delay {
                connection,
                request,
            },
        ),
    };
    control::send(dir, &control::Command::Change(site, change))?;
    Ok(())
}

fn tables(counts: &Counts) -> String {
    [keys(counts), requests(counts), traffic(counts)].join("\n")
}

fn requests(counts: &Counts) -> String {
    let heads = [
        "KME",
        "connections",
        "requests",
        "failed lookups",
        "open streams",
        "faults",
    ];
    let kmes = counts.kmes.iter().map(|(name, kme)| {
        let faults: Vec<_> = kme.faults.iter().map(Fault::to_string).collect();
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

fn traffic(counts: &Counts) -> String {
    let heads = [
        "Traffic",
        "peak calls",
        "turned away",
        "peak connections",
        "turned away",
        "limits",
    ];
    let kmes = counts.kmes.iter().map(|(name, kme)| {
        let limits = kme
            .limits
            .iter()
            .map(|(limit, most)| format!("{limit} {most}"));
        [
            name.clone(),
            kme.peak_calls.to_string(),
            kme.calls_turned_away.to_string(),
            kme.peak_connections.to_string(),
            kme.connections_turned_away.to_string(),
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
