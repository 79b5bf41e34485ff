//! `qkdkem bench`: what QKD costs a handshake and a service. `docs/benchmarks.md` has the method.
//!
//! Only the command uses this crate. Its API may change in any release.

// Its `println!` and the like do not panic when a reader such as `head` has stopped.
#[macro_use]
extern crate anstream;

mod environment;
mod groups;
mod link;
mod programs;
mod results;
mod schedule;
mod stats;
mod suites;
mod usage;
mod worker;

use std::cell::Cell;
use std::collections::BTreeSet;
use std::fs;
use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use qkdkem_simulator::Spec;
use qkdkem_supply::settings::Flow;
use tempfile::TempDir;

use self::link::Link;
use self::programs::{Certificate, CertificateKind, Stack};
use self::results::Results;
use self::schedule::Schedule;
use self::suites::Suite;
use qkdkem_harness::module;

/// Measure what QKD costs, on simulated KMEs or on your own.
///
/// Writes raw CSV and summaries; `make bench` also makes a report of them. Exits with 1 if a
/// sample failed. A missed target is shown, and is no error.
#[derive(clap::Args)]
pub struct Args {
    /// The suites to run [default: all but cerberis; on your own KMEs kem, paper and supply]
    #[arg(value_name = "SUITE")]
    suites: Vec<Suite>,
    /// Where the results go. Those of suites that are not run stay
    #[arg(long, value_name = "DIR", default_value = "bench-results")]
    out: PathBuf,
    /// Take just enough samples to show that everything works
    #[arg(long)]
    quick: bool,
    /// The TLS server's certificate. The suite paper runs each, and the others the first [default:
    /// rsa2048 in paper, ecdsa in the others]
    #[arg(long, value_name = "KIND", value_delimiter = ',')]
    cert: Vec<CertificateKind>,
    /// Use your own KMEs: the TLS client's settings
    #[arg(long, value_name = "FILE", requires = "peer_config")]
    config: Option<PathBuf>,
    /// The TLS server's settings
    #[arg(long, value_name = "FILE", requires = "config")]
    peer_config: Option<PathBuf>,
    /// The most keys a second to take from your own KMEs
    #[arg(long, value_name = "N", default_value_t = 3, requires = "config")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    keys_per_second: u32,
    /// Say how many of your keys would be spent, and stop
    #[arg(long, requires = "config")]
    dry_run: bool,
    /// Spend your keys without asking at the terminal
    #[arg(long, requires = "config")]
    yes: bool,
    /// The reference provider's module, built for ETSI 014 and the server flow
    #[arg(long, value_name = "FILE")]
    reference: Option<PathBuf>,
    /// The same, built for the client flow (QKD_KEY_ID_CH=ON)
    #[arg(long, value_name = "FILE")]
    reference_client_flow: Option<PathBuf>,
    /// Our module [default: beside this program, or where it is installed]
    #[arg(long, value_name = "FILE")]
    module: Option<PathBuf>,
    /// Be one arm of the benchmark that started this process
    #[arg(long, hide = true)]
    worker: bool,
}

/// Runs the suites. Workers and agents are this same program, so it must be the `qkdkem` command.
pub fn run(args: Args) -> Result<ExitCode> {
    if args.worker {
        return worker::serve().map(|()| ExitCode::SUCCESS);
    }
    let run = Run::new(args)?;
    let suites = Suite::select(&run.args.suites, run.has_own_kmes(), run.args.quick)?;
    if run.has_own_kmes() && !agree_to_spend(&run, &suites)? {
        return Ok(ExitCode::SUCCESS);
    }
    let out = &run.args.out;
    fs::create_dir_all(out).with_context(|| format!("cannot create {}", out.display()))?;
    let environment = environment::record(&run);
    results::write_json(out, "environment", &environment)?;
    println!("On {}.", openssl::version::version());
    let unjudged = run.why_not_judged();
    if let Some(why) = unjudged {
        println!("Targets are not judged: {why}.");
    }

    let mut failed = Vec::new();
    for (number, suite) in (1..).zip(&suites) {
        let (name, started) = (suite.name(), Instant::now());
        println!("\n[{number}/{}] {name}: {}", suites.len(), suite.about());
        let mut results = Results::default();
        if let Err(error) = suite.run(&run, &mut results) {
            let label = results::Label::new("", "the suite");
            results.add(&label, "error", Err(format!("{error:#}")));
        }
        if unjudged.is_some() {
            results.withhold_verdicts();
        }
        results.print();
        results.write(out, &name, &environment)?;
        println!("  {} s", started.elapsed().as_secs());
        if results.failures() > 0 {
            failed.push(name);
        }
    }
    println!("\nThe results are in {}.", out.display());
    ensure!(
        failed.is_empty(),
        "there were failures in: {}",
        failed.join(", ")
    );
    Ok(ExitCode::SUCCESS)
}

fn agree_to_spend(run: &Run, suites: &[Suite]) -> Result<bool> {
    let link = run.link(Duration::ZERO)?;
    let keys: usize = suites.iter().map(|suite| suite.keys(run, &link)).sum();
    let rate = run.args.keys_per_second;
    println!("This spends at most {keys} keys of your link, no more than {rate} a second.");
    if run.args.dry_run || run.args.yes || !io::stdin().is_terminal() {
        return Ok(!run.args.dry_run);
    }
    eprint!("Go on? [y/N] ");
    let answer = io::stdin().lines().next().transpose()?.unwrap_or_default();
    Ok(["y", "yes"].contains(&answer.trim().to_lowercase().as_str()))
}

/// What every suite needs.
struct Run {
    args: Args,
    scratch: Scratch,
    certificate: Certificate,
    /// Those of the suite `paper`.
    papers_certificates: Vec<Certificate>,
}

impl Run {
    fn new(mut args: Args) -> Result<Self> {
        let modules = [
            &mut args.module,
            &mut args.reference,
            &mut args.reference_client_flow,
        ];
        for path in modules.into_iter().flatten() {
            ensure!(path.is_file(), "there is no module at {}", path.display());
            *path = path.canonicalize()?;
        }
        args.module = module::find(args.module.as_deref())?;
        let scratch = Scratch {
            root: TempDir::with_prefix("qkdkem-bench-")?,
            count: Cell::new(0),
        };
        let first = args.cert.first().unwrap_or(&CertificateKind::Ecdsa);
        let certificate = Certificate::new(*first, &scratch)?;
        let kinds = match args.cert.is_empty() {
            true => BTreeSet::from([CertificateKind::Rsa2048]),
            false => args.cert.iter().copied().collect(),
        };
        let papers = kinds
            .into_iter()
            .map(|kind| Certificate::new(kind, &scratch));
        Ok(Self {
            papers_certificates: papers.collect::<Result<_>>()?,
            args,
            scratch,
            certificate,
        })
    }

    fn has_own_kmes(&self) -> bool {
        self.args.config.is_some()
    }

    fn why_not_judged(&self) -> Option<&'static str> {
        let is_ecdsa = self
            .args
            .cert
            .first()
            .is_none_or(|it| *it == CertificateKind::Ecdsa);
        let reasons = [
            (self.args.quick, "a quick run has too few samples"),
            (cfg!(debug_assertions), "this is a debug build"),
            (
                !groups::openssl_has_mlkem(),
                "they are set against X25519MLKEM768, which needs OpenSSL 3.5",
            ),
            (!is_ecdsa, "they are set for an ECDSA certificate"),
        ];
        reasons
            .into_iter()
            .find_map(|(holds, why)| holds.then_some(why))
    }

    /// `full`, or `quick` in a quick run.
    fn pick<T>(&self, full: T, quick: T) -> T {
        if self.args.quick { quick } else { full }
    }

    /// How long a slow KME takes over a call: as long as the paper's.
    fn slow_call(&self) -> Duration {
        Duration::from_millis(self.pick(100, 5))
    }

    /// The user's KMEs, or simulated ones with keys to spare that take `delay` over each call.
    fn link(&self, delay: Duration) -> Result<Link> {
        match (&self.args.config, &self.args.peer_config) {
            (Some(client), Some(server)) => Link::between(client, server),
            _ => Link::simulated(Spec::default().delays(Duration::ZERO, delay), self),
        }
    }

    fn schedule(&self, rounds: usize) -> Schedule {
        let rest = Duration::from_secs(self.has_own_kmes().into()) / self.args.keys_per_second;
        Schedule {
            rounds,
            rest,
            period: Duration::ZERO,
        }
    }

    /// Our module with these settings.
    fn stack(&self, settings: &Path) -> Result<Stack> {
        let variables = vec![("QKDKEM_CONFIG".into(), settings.into())];
        Stack::with_module(self.module()?, variables, &self.scratch)
    }

    /// The reference's module for `flow`, if there is one.
    fn reference(&self, flow: Flow) -> Option<&Path> {
        match flow {
            Flow::Server => self.args.reference.as_deref(),
            Flow::Client => self.args.reference_client_flow.as_deref(),
        }
    }

    fn reference_stack(&self, flow: Flow, link: &Link) -> Result<Option<Stack>> {
        let stack = |module| Stack::with_module(module, link.reference_variables()?, &self.scratch);
        self.reference(flow).map(stack).transpose()
    }

    fn module(&self) -> Result<&Path> {
        let found = self.args.module.as_deref();
        found.context("cannot find our module; name it with --module")
    }
}

/// Temporary files. Each has a directory of its own.
struct Scratch {
    root: TempDir,
    count: Cell<usize>,
}

impl Scratch {
    fn dir(&self) -> Result<PathBuf> {
        self.count.update(|count| count + 1);
        let dir = self.root.path().join(self.count.get().to_string());
        fs::create_dir(&dir).with_context(|| format!("cannot create {}", dir.display()))?;
        Ok(dir)
    }

    fn file(&self, name: &str, text: impl AsRef<[u8]>) -> Result<PathBuf> {
        let path = self.dir()?.join(name);
        fs::write(&path, text).with_context(|| format!("cannot write {}", path.display()))?;
        Ok(path)
    }
}
