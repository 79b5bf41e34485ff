//! `qkdkem demo`: a handshake between two simulated sites, then one that must fail.

mod linked;
mod programs;

use std::{
    fs,
    path::{Path, PathBuf},
    process::ExitCode,
    time::Duration,
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use qkdkem_harness::audit;
use qkdkem_hybrid::Group;
use qkdkem_simulator::{Api, Fault, Simulator, Site, Spec};

const AUDIT_LOG: &str = "audit.jsonl";

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The group to agree on
    #[arg(long, default_value = "qkd_mlkem768", value_parser = crate::init::group)]
    group: &'static Group,
    /// The module to load [default: beside this program, or as installed]
    #[arg(long, value_name = "FILE")]
    module: Option<PathBuf>,
    /// The openssl program to run
    #[arg(long, value_name = "PROGRAM", default_value = "openssl")]
    openssl: PathBuf,
    /// Use the provider in this command, as when there is no module file
    #[arg(long, conflicts_with_all = ["module", "openssl"])]
    linked_in: bool,
}

pub(crate) fn run(args: Args) -> Result<ExitCode> {
    match qkdkem_harness::module::find(args.module.as_deref())?.filter(|_| !args.linked_in) {
        Some(module) => {
            let programs = programs::Programs::new(args.openssl, module, args.group)?;
            show(&programs.describe(), |a, b| programs.handshake(a, b))?
        }
        None => show(&linked::describe(), |a, b| {
            linked::handshake(args.group, a, b)
        })?,
    }
    Ok(ExitCode::SUCCESS)
}

/// `handshake` makes one between a client's site and a server's in the `way` described, and leaves
/// nothing running. It gives the time that it took, or the client's reason for its failure.
fn show(
    way: &str,
    handshake: impl Fn(&Site, &Site) -> Result<Result<Duration, String>>,
) -> Result<()> {
    let dir = tempfile::Builder::new().prefix("qkdkem-demo-").tempdir()?;
    let network = Simulator::start(Spec::default(), dir.path())?;
    let (alice, bob) = (network.site("alice"), network.site("bob"));
    println!(
        "Two sites, each with its own KME over mutual TLS. The KMEs and their keys are simulated."
    );
    for (site, role) in [(alice, "client"), (bob, "server")] {
        let log = format!("\n[log]\nlevel = \"off\"\naudit = \"{AUDIT_LOG}\"\n");
        fs::write(site.settings_file(), site.settings(Api::Etsi014) + &log)?;
        println!(
            "  {:<7}TLS {role}, KME at {}",
            site.sae_id(),
            site.url(Api::Etsi014)
        );
    }

    println!("\n1. A TLS 1.3 handshake: {way}");
    let time = handshake(alice, bob)?.map_err(|it| anyhow!("the handshake failed: {it}"))?;
    let (drawn, collected) = (UsedKey::read(bob.dir())?, UsedKey::read(alice.dir())?);
    ensure!(
        drawn == collected,
        "the two ends logged different keys: {drawn:?}, {collected:?}"
    );
    let keys = network.counts().keys();
    println!("  group         {}", collected.group);
    println!("  bob's key     {}  drawn from his KME", drawn.key_id);
    println!("  alice's key   {}  collected from hers", collected.key_id);
    println!(
        "  KMEs' counts  {} drawn, {} collected",
        keys.drawn, keys.collected
    );
    println!(
        "  time          {:.1} ms, with both KME connections",
        time.as_secs_f64() * 1e3
    );

    println!("\n2. The same, but alice's KME now gives other bytes for the key's ID");
    alice.inject(Fault::DifferentKeys);
    let Err(reason) = handshake(alice, bob)? else {
        bail!("the handshake completed although the keys differ; please report this");
    };
    ensure!(
        network.counts().keys().collected == keys.collected + 1,
        "the handshake failed before both ends had a key: {reason}"
    );
    println!("  handshake     failed, as it must: {reason}");
    println!(
        "\nThe session's secret depends on the QKD key. `qkdkem sim` keeps such a network running."
    );
    Ok(())
}

/// What an end's audit log says of its first key.
#[derive(Debug, PartialEq, serde::Deserialize)]
struct UsedKey {
    key_id: String,
    group: String,
}

impl UsedKey {
    fn read(dir: &Path) -> Result<Self> {
        let first = audit::entries(&dir.join(AUDIT_LOG))?.next();
        first.context("the handshake used no QKD key")?
    }
}
