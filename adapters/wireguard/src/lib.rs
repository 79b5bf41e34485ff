//! `qkdkem wireguard`: two sites agree on a key over TLS with QKD, and give it to WireGuard.
//!
//! The main thread has the `keeper` end a key that is too old, and waits for nothing but its target.
//! The `channel` to the other site runs on tokio. A third thread follows the settings, and reports to
//! the agent.

#![forbid(unsafe_code)]

mod args;
mod channel;
pub mod dump;
mod gate;
mod hand_over;
mod interface;
mod keeper;
mod key;
mod log;
mod raw_keys;
mod site;
mod tunnel;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use sd_notify::NotifyState;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use tokio::net::TcpListener;

pub use crate::args::{Args, interface_name};
use crate::keeper::Keeper;
pub use crate::key::{Key, PublicKey};
use crate::log::{Log, say};
use crate::tunnel::Tunnel;

/// How often the target, the key's age and the settings are checked.
const TICK: Duration = Duration::from_secs(1);

/// Runs until a signal comes, and then withdraws the key.
pub fn run(args: Args) -> Result<()> {
    let (name, mut target) = args.target()?;
    if args.close {
        return target.withdraw();
    }

    // All that can be mistyped is checked before the target is touched.
    let _claim = target.claim()?;
    let keeper = Keeper::new(target, args.limits()?);
    let tunnel = Arc::new(Tunnel::new(name, keeper, &args)?);
    let mut runtime = tokio::runtime::Builder::new_multi_thread();
    let runtime = runtime.worker_threads(2).enable_all().build()?;
    let listen = |address| {
        let listener = runtime.block_on(TcpListener::bind(address));
        listener.with_context(|| format!("cannot listen on {address}; each peer needs a port"))
    };
    let listener = args.listen.map(listen).transpose()?;
    let is_ending = Arc::new(AtomicBool::new(false));
    for signal in [SIGHUP, SIGINT, SIGTERM] {
        signal_hook::flag::register(signal, is_ending.clone())?;
    }

    tunnel.keeper().close()?;
    let channel = match listener {
        Some(listener) => {
            say(format_args!("listening on {}", listener.local_addr()?));
            runtime.spawn(channel::listen(tunnel.clone(), listener))
        }
        None => {
            let address = args.connect.unwrap_or_default();
            say(format_args!("calling {address}"));
            runtime.spawn(channel::call(tunnel.clone(), address))
        }
    };
    let follower = tunnel.clone();
    let follower = thread::Builder::new().spawn(move || follower.follow(TICK))?;

    let is_sound = || !channel.is_finished() && !follower.is_finished();
    let mut log = Log::default();
    while !is_ending.load(Relaxed) && is_sound() {
        // If this fails, systemd takes the process for hung.
        let _ = sd_notify::notify(&[NotifyState::Ready, NotifyState::Watchdog]);
        log.outcome(tunnel.tend());
        thread::sleep(TICK);
    }
    let (outcome, was_sound) = (tunnel.keeper().stop(), is_sound());
    runtime.shutdown_background();
    outcome?;
    ensure!(was_sound, "a part of it has failed; start it again");
    Ok(())
}
