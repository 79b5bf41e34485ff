//! Waiting for a key without holding up a tokio runtime's other tasks.

use std::io;
use std::os::fd::BorrowedFd;
use std::time::Instant;

use qkdkem_supply::{Host, PlainHost};
use tokio::runtime::{Handle, RuntimeFlavor};
use tokio::task::block_in_place;

/// rustls's key exchange is synchronous, so the thread must block. A multi-threaded runtime can
/// first move its other tasks to another thread.
pub(crate) struct TokioHost;

impl Host for TokioHost {
    fn wait_readable(&self, fd: BorrowedFd<'_>, deadline: Instant) -> io::Result<()> {
        let wait = || PlainHost.wait_readable(fd, deadline);
        match Handle::try_current().map(|runtime| runtime.runtime_flavor()) {
            Ok(RuntimeFlavor::MultiThread) => block_in_place(wait),
            _ => wait(),
        }
    }
}
