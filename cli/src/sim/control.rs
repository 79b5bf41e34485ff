//! The subcommands that act on a running network.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use qkdkem_simulator::control::{self, Change};
use qkdkem_simulator::{Counts, Fault, KmeCounts};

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
    #[command(flatten)]
    Change(Change),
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
    let read = |(name, dir): (_, &PathBuf)| Ok((name, control::send(dir, None)?));
    let counts: BTreeMap<_, _> = systems.iter().map(read).collect::<Result<_>>()?;
    let section = |(name, counts)| format!("System {name}\n\n{}", tables(counts));
    match json {
        true => println!("{:#}", serde_json::json!({ "systems": counts })),
        false => print!("{}", Vec::from_iter(counts.iter().map(section)).join("\n")),
    }
    Ok(())
}

fn run_in(dir: &Path, command: Command) -> Result<()> {
    match command {
        Command::Counts { json: true } => {
            println!(
                "{}",
                serde_json::to_string_pretty(&control::send(dir, None)?)?
            )
        }
        Command::Counts { json: false } => print!("{}", tables(&control::send(dir, None)?)),
        Command::Faults => {
            let row = |fault: Fault| [fault.to_string(), fault.description().into()];
            print!("{}", table::render(Fault::all("PEER").into_iter().map(row)));
        }
        Command::Change(change) => drop(control::send(dir, Some(change))?),
    }
    Ok(())
}

fn tables(counts: &Counts) -> String {
    [keys(counts), requests(counts), traffic(counts)].join("\n")
}

fn requests(counts: &Counts) -> String {
    let faults = |kme: &KmeCounts| Vec::from_iter(kme.faults.iter().map(Fault::to_string));
    table::of(
        &counts.kmes,
        [
            ("KME", &|(name, _)| name.to_string()),
            ("connections", &|(_, kme)| kme.connections.to_string()),
            ("requests", &|(_, kme)| kme.requests.total().to_string()),
            ("failed lookups", &|(_, kme)| kme.failed_lookups.to_string()),
            ("open streams", &|(_, kme)| kme.open_streams.to_string()),
            ("faults", &|(_, kme)| faults(kme).join(", ")),
        ],
    )
}

fn traffic(counts: &Counts) -> String {
    let limit = |(limit, most)| format!("{limit} {most}");
    table::of(
        &counts.kmes,
        [
            ("Traffic", &|(name, _)| name.to_string()),
            ("peak calls", &|it| it.1.peak_calls.to_string()),
            ("turned away", &|it| it.1.calls_turned_away.to_string()),
            ("peak connections", &|it| it.1.peak_connections.to_string()),
            ("turned away", &|it| {
                it.1.connections_turned_away.to_string()
            }),
            ("limits", &|it| {
                Vec::from_iter(it.1.limits.iter().map(limit)).join(", ")
            }),
        ],
    )
}

fn keys(counts: &Counts) -> String {
    let (kmes, links) = (counts.kmes.iter(), counts.links.iter());
    let kmes = kmes.map(|(name, kme)| (name.clone(), kme.keys, String::new()));
    let links = links.map(|it| (it.sites.join(" - "), it.keys, it.stock.to_string()));
    table::of(
        kmes.chain(links),
        [
            ("Keys", &|(name, ..)| name.clone()),
            ("drawn", &|(_, keys, _)| keys.drawn.to_string()),
            ("collected", &|(_, keys, _)| keys.collected.to_string()),
            ("expired", &|(_, keys, _)| keys.expired.to_string()),
            ("forgotten", &|(_, keys, _)| keys.forgotten.to_string()),
            ("waiting", &|(_, keys, _)| keys.waiting.to_string()),
            ("stock", &|(.., stock)| stock.clone()),
        ],
    )
}
