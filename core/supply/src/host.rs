use std::io;
use std::os::fd::BorrowedFd;
use std::time::Instant;

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

/// How the program that the supply lives in waits for a key.
///
/// The default suits one that runs no event loop.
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

    /// The same in a program that may give a handshake up while it waits. If this will never return,
    /// the program must call `cancel`, which ends the handshake and releases what it holds.
    #[doc(hidden)]
    fn wait_or_cancel(
        &self,
        fd: BorrowedFd<'_>,
        deadline: Instant,
        _cancel: &mut dyn FnMut(),
    ) -> io::Result<()> {
        self.wait_readable(fd, deadline)
    }
}

/// The [`Host`] of a program that runs no event loop.
#[derive(Clone, Copy, Debug)]
pub struct PlainHost;

impl Host for PlainHost {}
