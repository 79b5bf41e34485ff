//! `qkdkem wireguard`: two sites agree on a key over TLS with QKD, and give it to WireGuard.
//!
//! The main thread has the `keeper` end a key that is too old, and waits for nothing but its target.
//! The `channel` to the other site has a thread, on which it may wait for the KME and the target. So
//! has a listener's `gate`, the only one that strangers reach. The last follows the settings, and
//! reports to the agent.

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

use std::net::TcpListener;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use sd_notify::NotifyState;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use tokio::runtime;
use tokio::sync::mpsc;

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
    let _claim = target.claim()?;
    if args.close {
        return target.withdraw();
    }

    // All that can be mistyped is checked before the target is touched.
    let keeper = Keeper::new(target, args.limits()?);
    let listen = |address| {
        let listener = TcpListener::bind(address);
        listener.with_context(|| format!("cannot listen on {address}; each peer needs a port"))
    };
    let listener = args.listen.map(listen).transpose()?;
    let port = match (&listener, &args.connect) {
        (Some(listener), _) => listener.local_addr()?.port(),
        (None, address) => address.as_ref().context("no role")?.1,
    };
    let tunnel = Arc::new(Tunnel::new(name, keeper, port, &args)?);
    let is_ending = Arc::new(AtomicBool::new(false));
    for signal in [SIGHUP, SIGINT, SIGTERM] {
        signal_hook::flag::register(signal, is_ending.clone())?;
    }

    tunnel.keeper().close()?;
    let follower = tunnel.clone();
    let mut threads = vec![thread::Builder::new().spawn(move || follower.follow(TICK))?];
    if let Some(listener) = listener {
        say(format_args!("listening on {}", listener.local_addr()?));
        listener.set_nonblocking(true)?;
        let (sender, calls) = mpsc::channel(1);
        threads.push(spawn(gate::guard(tunnel.clone(), listener, sender))?);
        threads.push(spawn(channel::listen(tunnel.clone(), calls))?);
    } else if let Some((host, port)) = args.connect {
        let address = format!("{host}:{port}");
        say(format_args!("calling {address}"));
        threads.push(spawn(channel::call(tunnel.clone(), address))?);
    }

    let is_sound = || !threads.iter().any(JoinHandle::is_finished);
    let mut log = Log::default();
    while !is_ending.load(Relaxed) && is_sound() {
        // If this fails, systemd takes the process for hung.
        let _ = sd_notify::notify(&[NotifyState::Ready, NotifyState::Watchdog]);
        log.outcome(tunnel.tend());
        thread::sleep(TICK);
    }
    tunnel.keeper().stop()?;
    ensure!(is_sound(), "a part of it has failed; start it again");
    Ok(())
}

/// Runs a task on a thread of its own.
fn spawn(task: impl Future<Output = ()> + Send + 'static) -> Result<JoinHandle<()>> {
    let runtime = runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    Ok(thread::Builder::new().spawn(move || runtime.block_on(task))?)
}
