//! How the key supply waits in a program that may run OpenSSL async jobs.

use std::io;
use std::os::fd::BorrowedFd;
use std::time::Instant;

use qkdkem_supply::Host;

use crate::async_job::AsyncJobs;

pub(crate) struct OpenSslHost(pub(crate) Option<AsyncJobs>);

impl Host for OpenSslHost {
    fn wait_or_cancel(
        &self,
        fd: BorrowedFd<'_>,
        deadline: Instant,
        cancel: &mut dyn FnMut(),
    ) -> io::Result<()> {
        match self.0.as_ref().and_then(AsyncJobs::current) {
            Some(job) => job.pause_until_readable(fd, deadline, cancel),
            None => self.wait_readable(fd, deadline),
        }
    }
}
