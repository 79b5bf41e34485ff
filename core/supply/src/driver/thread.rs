//! The background thread on which all KME calls and the engine's timer run.

use std::sync::Mutex;
use std::thread::{self, JoinHandle};

use nix::sys::signal::{SigSet, SigmaskHow};
use tokio::runtime::{Builder, Handle};
use tokio::sync::oneshot;

use crate::error::os_error;
use crate::sync::lock;
use crate::{Error, Reason};

/// Deeper than TLS, HTTP and JSON go with a key in hand.
const STACK_TO_WIPE: usize = if cfg!(debug_assertions) {
    256 << 10
} else {
    48 << 10
};

pub(super) struct KmeThread {
    runtime: Handle,
    running: Mutex<Option<(oneshot::Sender<()>, JoinHandle<()>)>>,
}

impl KmeThread {
    pub(super) fn start() -> Result<Self, Error> {
        let runtime = Builder::new_current_thread()
            .enable_io()
            .enable_time()
            .on_thread_park(zeroize::zeroize_stack::<STACK_TO_WIPE>)
            .build()
            .map_err(|error| os_error("start the KME thread", error))?;
        let handle = runtime.handle().clone();
        let (stop, stopped) = oneshot::channel();
        let thread = spawn("qkdkem", move || {
            let _ = runtime.block_on(stopped);
            // Does not wait for a name lookup that hangs.
            runtime.shutdown_background();
        })?;
        Ok(Self {
            runtime: handle,
            running: Mutex::new(Some((stop, thread))),
        })
    }

    pub(super) fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.runtime.spawn(task);
    }

    /// Cancels all tasks and ends the thread.
    pub(super) fn stop(&self) {
        let running = lock(&self.running).take();
        if let Some((stop, thread)) = running {
            drop(stop);
            let _ = thread.join();
        }
    }
}

/// Starts a thread that takes no signals, since the host's are for its own threads.
pub(super) fn spawn(
    name: &str,
    body: impl FnOnce() + Send + 'static,
) -> Result<JoinHandle<()>, Error> {
    let masked = || {
        // A new thread inherits its maker's mask.
        let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
        let thread = thread::Builder::new().name(name.into()).spawn(body);
        mask.thread_set_mask()?;
        thread
    };
    masked().map_err(|error| {
        let fix = "check the process's resource limits. HAProxy forbids new threads: give it \
                   `insecure-fork-wanted`, or use the agent, with which a program needs none";
        Error::new(
            Reason::Internal,
            format!("cannot start a thread: {error}; {fix}"),
        )
    })
}
