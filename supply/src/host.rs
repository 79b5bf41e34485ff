use std::io;
use std::ops::Deref;
use std::os::fd::BorrowedFd;
use std::sync::atomic::AtomicU64;
use std::time::Instant;

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

/// Zeroed words from [`Host::shared_words`].
pub type Words = Box<dyn Deref<Target = [AtomicU64]> + Send + Sync>;

/// What the supply needs from the program that it lives in.
///
/// The default methods suit one that neither forks nor runs an event loop.
pub trait Host: Send + Sync {
    /// Waits until `fd` is readable or `deadline` passes. May return early.
    fn wait_readable(&self, fd: BorrowedFd<'_>, deadline: Instant) -> io::Result<()> {
        let left = deadline.saturating_duration_since(Instant::now());
        let timeout =
            PollTimeout::try_from(left.as_micros().div_ceil(1000)).unwrap_or(PollTimeout::MAX);
        match poll(&mut [PollFd::new(fd, PollFlags::POLLIN)], timeout) {
            Ok(_) | Err(Errno::EINTR) => Ok(()),
            Err(errno) => Err(errno.into()),
        }
    }

    /// Memory that this process shares with those it forks later.
    fn shared_words(&self, len: usize) -> io::Result<Words> {
        Ok(Box::new(
            (0..len).map(|_| AtomicU64::new(0)).collect::<Vec<_>>(),
        ))
    }

    /// Has forked children see zeros in `pages`, which are a whole anonymous mapping.
    fn wipe_on_fork(&self, _pages: &mut [u8]) {}
}

/// The [`Host`] of a program that neither forks nor runs an event loop.
#[derive(Clone, Copy, Debug)]
pub struct PlainHost;

impl Host for PlainHost {}
