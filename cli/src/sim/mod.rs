//! `qkdkem sim`: run a simulated network, or read and change one that is running.

mod admission;
mod control;

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
    process::ExitCode,
    time::Duration,
};

use anyhow::{Context, Result, bail};
use nix::sys::signal::{SigSet, Signal};
use qkdkem_simulator::{Api, NetworkFile, Profile, Simulator, Spec, Systems};

use crate::init::cnf::Rules;

use qkdkem_harness::{Cnf, module};

/// The groups that the written `openssl.cnf` files allow, unless told otherwise.
const DEFAULT_GROUPS: &str = "qkd_x25519mlkem768:qkd_mlkem768";
const READY: &str = "\nReady. `qkdkem sim counts` shows its keys; Ctrl-C stops it.";

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Where each site's certificates and settings go, and where a running network is found
    #[arg(long, global = true, default_value = "qkdkem-sim")]
    dir: PathBuf,
    /// The system that a subcommand is about, in a network of several
    #[arg(long, global = true, value_name = "NAME")]
    system: Option<String>,
    #[command(flatten)]
    start: Start,
    #[command(subcommand)]
    control: Option<control::Command>,
}

#[derive(clap::Args)]
struct Start {
    /// A TOML file that describes the network [default: the sites alice and bob]
    #[arg(long, value_name = "FILE")]
    network: Option<PathBuf>,
    /// The kind of KME
    #[arg(long)]
    profile: Option<Profile>,
    /// The API that the written settings use
    #[arg(long)]
    api: Option<Api>,
    /// The wait before each TLS handshake, such as 50ms
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
    connection_delay: Option<Duration>,
    /// The wait before each reply
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
    request_delay: Option<Duration>,
    /// How many keys a link holds
    #[arg(long, value_name = "KEYS")]
    store: Option<u64>,
    /// How fast a link refills
    #[arg(long, value_name = "RATE")]
    keys_per_second: Option<f64>,
    /// The groups that the written openssl.cnf files allow
    #[arg(long, value_name = "LIST", default_value = DEFAULT_GROUPS)]
    groups: String,
    /// The module that they load [default: beside this program, or as installed]
    #[arg(long, value_name = "FILE")]
    module: Option<PathBuf>,
}

pub(crate) fn run(args: Args) -> Result<ExitCode> {
    match args.control {
        Some(command) => control::run(&args.dir, args.system.as_deref(), command)?,
        None if args.system.is_some() => {
            bail!("--system is for a subcommand; the network file says which systems start")
        }
        None => serve(&args.dir, &args.start)?,
    }
    Ok(ExitCode::SUCCESS)
}

/// Writes the `openssl.cnf` of the site in `dir`, and returns its path.
pub(crate) fn write_openssl_cnf(
    dir: &Path,
    module: Option<&Path>,
    groups: &str,
) -> Result<PathBuf> {
    let path = dir.join("openssl.cnf");
    let settings = dir.join("qkdkem.toml");
    let cnf = Cnf {
        module,
        settings: Some(&settings),
    };
    // Not locked, so that the files also serve to compare with classical groups.
    let rules = Rules {
        groups,
        is_locked: false,
        only_peers: &[],
    };
    fs::write(&path, rules.text(cnf)?)
        .with_context(|| format!("cannot write {}", path.display()))?;
    Ok(path)
}

fn serve(dir: &Path, start: &Start) -> Result<()> {
    let file = start.network.as_deref().map(NetworkFile::read);
    let file = file
        .transpose()?
        .unwrap_or(NetworkFile::Network(Box::default()));
    let module = module::find(start.module.as_deref())?;
    if module.is_none() {
        // The KMEs are of use without it, and OpenSSL finds it by name once it is installed.
        eprintln!("warning: found no qkdkem module; the openssl.cnf files expect it installed");
    }

    // Blocked before the simulator's thread starts, so that it inherits the mask.
    let stop = SigSet::from_iter([Signal::SIGINT, Signal::SIGTERM]);
    stop.thread_block()?;
    let equip = |sites: BTreeMap<&str, &Path>| {
        for dir in sites.values() {
            write_openssl_cnf(dir, module.as_deref(), &start.groups)?;
        }
        admission::introduce(&sites)
    };
    match file {
        NetworkFile::Network(spec) => {
            let simulator = Simulator::start(start.spec(*spec), dir)?;
            let sites = simulator.sites().iter();
            equip(sites.map(|it| (it.sae_id(), it.dir())).collect())?;
            describe(&simulator);
            stop.wait()?;
        }
        NetworkFile::Systems(specs) => {
            let specs = specs.into_iter().map(|spec| start.spec(spec));
            let systems = Systems::start(specs.collect(), dir)?;
            let hosts = systems.hosts().iter();
            equip(hosts.map(|(name, dir)| (&**name, &**dir)).collect())?;
            describe_systems(&systems);
            stop.wait()?;
        }
    }
    Ok(())
}

fn describe(simulator: &Simulator) {
    let Spec { profile, api, .. } = *simulator.spec();
    let kind = match profile {
        Profile::Standard => String::new(),
        _ => format!(", a model of {profile} from public reports"),
    };
    println!("Simulated KMEs{kind}. Their keys are random bytes, not QKD keys.");
    for site in simulator.sites() {
        println!(
            "\n{}\n  KME           {}",
            site.sae_id(),
            site.urls(api).join(" ")
        );
        describe_files(site.dir());
    }
    println!("{READY}");
}

fn describe_systems(systems: &Systems) {
    println!("Simulated QKD systems. Their keys are random bytes, not QKD keys.");
    for (host, dir) in systems.hosts() {
        println!("\n{host}");
        for (system, site) in systems.sites_of(host) {
            let urls = site.urls(system.api).join(" ");
            println!(
                "  KME           {urls} in {}, as {:?}",
                system.name,
                site.sae_id()
            );
        }
        describe_files(dir);
    }
    println!("{READY}");
}

fn describe_files(dir: &Path) {
    println!("  settings      {}", dir.join("qkdkem.toml").display());
    println!("  OPENSSL_CONF  {}", dir.join("openssl.cnf").display());
}

impl Start {
    /// The network in the file, with the flags laid over it.
    fn spec(&self, file: Spec) -> Spec {
        Spec {
            profile: self.profile.unwrap_or(file.profile),
            api: self.api.unwrap_or(file.api),
            connection_delay: self.connection_delay.or(file.connection_delay),
            request_delay: self.request_delay.or(file.request_delay),
            store: self.store.or(file.store),
            keys_per_second: self.keys_per_second.or(file.keys_per_second),
            ..file
        }
    }
}
