//! The subcommands that act on a running network.

use std::{iter, path::Path, time::Duration};

use anyhow::Result;
use qkdkem_simulator::{
    Counts, Fault, KeyCounts,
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

pub(super) fn run(dir: &Path, command: Command) -> Result<()> {
    let change =
        |site, change| control::send(dir, &control::Command::Change(site, change)).map(drop);
    match command {
        Command::Counts { json } => {
            let counts = control::send(dir, &control::Command::Counts)?;
            table::print(&match json {
                true => serde_json::to_string_pretty(&counts)? + "\n",
                false => tables(&counts),
            })?;
        }
        Command::Faults => {
            let row = |fault: &Fault| [fault.name(), fault.description()].map(String::from);
            table::print(&table::render(Fault::ALL.iter().map(row)))?;
        }
        Command::Inject { site, fault, times } => change(site, Change::Inject(fault, times))?,
        Command::Clear { site, fault } => change(site, Change::Clear(fault))?,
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

fn tables(counts: &Counts) -> String {
    let heads = [
        "KME",
        "connections",
        "requests",
        "failed lookups",
        "open streams",
        "faults",
    ];
    let kmes = counts.kmes.iter().map(|(name, kme)| {
        let faults: Vec<_> = kme.faults.iter().map(|fault| fault.name()).collect();
        [
            name.clone(),
            kme.connections.to_string(),
            kme.requests.total().to_string(),
            kme.failed_lookups.to_string(),
            kme.open_streams.to_string(),
            faults.join(", "),
        ]
    });
    let traffic = table::render(iter::once(heads.map(String::from)).chain(kmes));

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
    let keys = table::render(iter::once(heads.map(String::from)).chain(kmes).chain(links));
    format!("{keys}\n{traffic}")
}
