//! `qkdkem bench`: what QKD costs a handshake and a service. `docs/benchmarks.md` has the method.
//!
//! Only the command uses this crate.

// Its `println!` and the like do not panic when a reader such as `head` has stopped.
#[macro_use]
extern crate anstream;

mod args;
mod environment;
mod groups;
mod link;
mod pair;
mod programs;
mod results;
mod run;
mod schedule;
mod scratch;
mod stats;
mod suite;
mod suites;
mod usage;
mod worker;

use std::fs;
use std::io::{self, IsTerminal};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

pub use self::args::Args;
use self::results::Results;
use self::run::Run;
use self::suite::Suite;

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
        if let Err(error) = suites::measure(*suite, &run, &mut results) {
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
    let keys: usize = suites
        .iter()
        .map(|suite| suites::keys(*suite, run, &link))
        .sum();
    let rate = run.args.keys_per_second;
    println!("This spends at most {keys} keys of your link, no more than {rate} a second.");
    if run.args.dry_run || run.args.yes || !io::stdin().is_terminal() {
        return Ok(!run.args.dry_run);
    }
    eprint!("Go on? [y/N] ");
    let answer = io::stdin().lines().next().transpose()?.unwrap_or_default();
    Ok(["y", "yes"].contains(&answer.trim().to_lowercase().as_str()))
}
