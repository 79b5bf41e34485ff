//! The subcommands that act on a running network.

use std::{path::Path, time::Duration};

use anyhow::Result;
use qkdkem_simulator::{
    Counts, Fault, KeyCounts,
    control::{self, Change},
};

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
            match json {
                true => println!("{}", serde_json::to_string_pretty(&counts)?),
                false => print_counts(&counts),
            }
        }
        Command::Faults => {
            for fault in Fault::ALL {
                println!("{fault:<24}{}", fault.description());
            }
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

fn print_counts(counts: &Counts) {
    const KEYS: &str = "    drawn  collected  expired  forgotten  waiting";
    let keys =
        |KeyCounts {
             drawn,
             collected,
             expired,
             forgotten,
             waiting,
         }| { format!("{drawn:>9}{collected:>11}{expired:>9}{forgotten:>11}{waiting:>9}") };
    let longest = counts
        .kmes
        .keys()
        .map(|name| name.chars().count())
        .max()
        .unwrap_or_default();
    let width = 2 * longest + 3;

    println!(
        "{:width$}{KEYS}  connections  requests  failed lookups  open streams  faults",
        "KME"
    );
    for (name, kme) in &counts.kmes {
        let faults: Vec<_> = kme.faults.iter().map(|fault| fault.name()).collect();
        println!(
            "{name:width$}{}{:>13}{:>10}{:>16}{:>14}  {}",
            keys(kme.keys),
            kme.connections,
            kme.requests.total(),
            kme.failed_lookups,
            kme.open_streams,
            if faults.is_empty() {
                "none".to_owned()
            } else {
                faults.join(", ")
            },
        );
    }
    if !counts.links.is_empty() {
        println!("\n{:width$}{KEYS}        stock", "link");
    }
    for link in &counts.links {
        println!(
            "{:width$}{}{:>13}",
            link.sites.join(" - "),
            keys(link.keys),
            link.stock
        );
    }
}
