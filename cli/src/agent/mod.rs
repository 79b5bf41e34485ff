//! `qkdkem agent`: the key store of a whole host.

mod metrics;

use std::path::PathBuf;
use std::thread;

use anyhow::Context;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{SigSet, Signal};
use qkdkem_supply::Settings;
use qkdkem_supply::agent::Agent;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The settings file [default: $QKDKEM_CONFIG, or /etc/qkdkem/qkdkem.toml]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Only load the settings and credentials, and fail if the agent would refuse them
    #[arg(long)]
    check: bool,
}

pub(crate) fn run(args: Args) -> anyhow::Result<()> {
    let settings = || Settings::find(args.config.as_deref());
    if args.check {
        return Ok(Agent::check(settings()?)?);
    }

    // Blocked before any thread starts, so that they arrive only at `wait` below.
    let signals = SigSet::from_iter([Signal::SIGHUP, Signal::SIGINT, Signal::SIGTERM]);
    signals.thread_block()?;
    // A connection takes one descriptor, and another while it waits for the KME.
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most, most)?;

    let agent = Agent::bind(settings()?)?;
    let outcome = (|| {
        agent.account_for_audit_lines()?;
        let mut ready = format!("listening on {}", agent.listening().socket.display());
        if let Some(address) = agent.listening().metrics {
            let bound = metrics::serve(agent.clone(), address).with_context(|| {
                format!("agent.metrics: cannot listen on {address}; choose another address")
            })?;
            ready += &format!(", metrics at http://{bound}/metrics");
        }
        let server = agent.clone();
        thread::Builder::new().spawn(move || server.serve())?;
        let watcher = agent.clone();
        thread::Builder::new().spawn(move || watcher.watch_credentials())?;
        eprintln!("qkdkem agent: {ready}");
        sd_notify::notify(&[sd_notify::NotifyState::Ready])
            .context("cannot reach systemd at $NOTIFY_SOCKET")?;

        while signals.wait()? == Signal::SIGHUP {
            agent.reload(settings());
        }
        Ok(())
    })();
    agent.shut_down();
    outcome
}
