//! `qkdkem demo`: a handshake between two simulated sites, then one that must fail.

mod linked;
mod programs;
mod runner;

use std::{
    fs,
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::{Context, Result, bail, ensure};
use qkdkem_harness::audit;
use qkdkem_hybrid::Group;
use qkdkem_simulator::{Api, Fault, Simulator, Spec};

use self::runner::{Outcome, Runner};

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
        Some(module) => show(&programs::Programs::new(args.openssl, module, args.group)?)?,
        None => show(&linked::Linked(args.group))?,
    }
    Ok(ExitCode::SUCCESS)
}

fn show(runner: &dyn Runner) -> Result<()> {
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

    println!("\n1. A TLS 1.3 handshake: {}", runner.describe());
    let time = match runner.handshake(alice, bob)? {
        Outcome::Completed(time) => time,
        Outcome::Failed(reason) => bail!("the handshake failed: {reason}"),
    };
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
    let Outcome::Failed(reason) = runner.handshake(alice, bob)? else {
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
