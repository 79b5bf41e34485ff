//! The connections that have no request and hold no keys. They give way to new ones, and their
//! providers connect again when they next need to.

use std::collections::BTreeMap;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use crate::sync::lock;

#[derive(Default)]
pub(super) struct Idle {
    /// In the order in which they fell idle.
    streams: Mutex<BTreeMap<u64, Arc<UnixStream>>>,
    next: AtomicU64,
}

impl Idle {
    /// Counts `stream` as idle during `wait`. `None` means that it was closed meanwhile: a request
    /// that came at that moment must not be served, since its provider will send it again.
    pub(super) fn during<T>(
        &self,
        stream: &Arc<UnixStream>,
        wait: impl FnOnce() -> T,
    ) -> Option<T> {
        let place = self.next.fetch_add(1, Relaxed);
        lock(&self.streams).insert(place, stream.clone());
        let value = wait();
        lock(&self.streams).remove(&place).map(|_| value)
    }

    /// Closes the connection that has been idle longest, and says whether there was one.
    pub(super) fn close_oldest(&self) -> bool {
        let oldest = lock(&self.streams).pop_first();
        oldest.is_some_and(|(_, stream)| stream.shutdown(Shutdown::Both).is_ok())
    }
}
