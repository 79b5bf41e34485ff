//! Locking, and handing one value to a waiting handshake.

use std::os::fd::AsFd;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use nix::sys::eventfd::{EfdFlags, EventFd};

use crate::error::os_error;
use crate::{Error, Host};

/// Locks, also after a panic elsewhere. Keys move by ownership, so a half-done update can lose
/// one but never leave it in two places, and one bug should not end all later handshakes.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A channel for one value. It signals by a descriptor, which an event loop can watch.
pub(crate) fn handoff<T>() -> Result<(Sender<T>, Receiver<T>), Error> {
    let ready = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)
        .map_err(|error| os_error("make an eventfd", error))?;
    let shared = Arc::new(Shared {
        slot: Mutex::new(None),
        ready,
    });
    Ok((Sender(shared.clone()), Receiver(shared)))
}

struct Shared<T> {
    slot: Mutex<Option<T>>,
    ready: EventFd,
}

pub(crate) struct Sender<T>(Arc<Shared<T>>);

impl<T> Sender<T> {
    pub(crate) fn send(self, value: T) {
        *lock(&self.0.slot) = Some(value);
        // Fails only on overflow, which one write cannot cause.
        let _ = self.0.ready.write(1);
    }
}

pub(crate) struct Receiver<T>(Arc<Shared<T>>);

impl<T> Receiver<T> {
    /// Waits for the value. `None` means that the deadline passed.
    pub(crate) fn receive(self, host: &dyn Host, deadline: Instant) -> Result<Option<T>, Error> {
        loop {
            let value = lock(&self.0.slot).take();
            if value.is_some() || Instant::now() >= deadline {
                return Ok(value);
            }
            host.wait_readable(self.0.ready.as_fd(), deadline)
                .map_err(|error| os_error("wait for the KME", error))?;
        }
    }
}
