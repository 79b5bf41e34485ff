//! Descriptors in a process that is not ours.
//!
//! A daemon closes all its descriptors when it detaches, ours among them, and its own files then
//! get the same numbers. So one that we have kept is checked before it is used or closed.

use std::mem;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use nix::libc::{dev_t, ino_t};
use nix::sys::stat::fstat;

/// A descriptor that is closed on drop only if it is still ours.
pub(crate) struct Descriptor {
    /// `None` only during the drop.
    fd: Option<OwnedFd>,
    identity: Option<Identity>,
}

impl Descriptor {
    pub(crate) fn new(fd: impl Into<OwnedFd>) -> Self {
        let fd = fd.into();
        Self {
            identity: Identity::of(&fd),
            fd: Some(fd),
        }
    }

    /// The descriptor, unless the host has closed it.
    pub(crate) fn get(&self) -> Option<BorrowedFd<'_>> {
        let fd = self.fd.as_ref()?;
        (Identity::of(fd)? == self.identity?).then(|| fd.as_fd())
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        if self.get().is_none() {
            mem::forget(self.fd.take());
        }
    }
}

/// Which file or socket a descriptor leads to.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Identity(dev_t, ino_t);

impl Identity {
    pub(crate) fn of(fd: impl AsFd) -> Option<Self> {
        fstat(fd).ok().map(|it| Self(it.st_dev, it.st_ino))
    }
}
