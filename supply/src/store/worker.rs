//! The one background thread, on which all KME calls run.

use std::sync::Mutex;
use std::thread::{self, JoinHandle};
use std::time::Instant;

use nix::sys::signal::{SigSet, SigmaskHow};
use tokio::runtime::{Builder, Handle};
use tokio::sync::oneshot;

use crate::error::os_error;
use crate::sync::{handoff, lock};
use crate::{Error, Host};

/// Deeper than TLS, HTTP and JSON go with a key in hand.
const STACK_TO_WIPE: usize = if cfg!(debug_assertions) {
    256 << 10
} else {
    48 << 10
};

pub(super) struct Worker {
    runtime: Handle,
    running: Mutex<Option<(oneshot::Sender<()>, JoinHandle<()>)>>,
}

impl Worker {
    pub(super) fn start() -> Result<Self, Error> {
        let failed = |error| os_error("start the KME thread", error);
        let runtime = Builder::new_current_thread()
            .enable_io()
            .enable_time()
            .on_thread_park(zeroize::zeroize_stack::<STACK_TO_WIPE>)
            .build()
            .map_err(failed)?;
        let handle = runtime.handle().clone();
        let (stop, stopped) = oneshot::channel();

        // The host's signals are for its own threads. A new thread inherits its maker's mask.
        let mask = SigSet::all()
            .thread_swap_mask(SigmaskHow::SIG_SETMASK)
            .map_err(|errno| failed(errno.into()))?;
        let thread = thread::Builder::new().name("qkdkem".into()).spawn(move || {
            let _ = runtime.block_on(stopped);
            // Does not wait for a name lookup that hangs.
            runtime.shutdown_background();
        });
        mask.thread_set_mask()
            .map_err(|errno| failed(errno.into()))?;
        Ok(Self {
            runtime: handle,
            running: Mutex::new(Some((stop, thread.map_err(failed)?))),
        })
    }

    pub(super) fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.runtime.spawn(task);
    }

    /// Runs `task` and waits for it. If the deadline passes first, its result is dropped.
    pub(super) fn call<T: Send + 'static>(
        &self,
        host: &dyn Host,
        deadline: Instant,
        task: impl Future<Output = T> + Send + 'static,
    ) -> Result<Option<T>, Error> {
        let (sender, receiver) = handoff()?;
        self.spawn(async move { drop(sender.send(task.await)) });
        receiver.receive(host, deadline)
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
