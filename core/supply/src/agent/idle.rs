//! The connections that have no request and hold no keys. They give way to new ones, and their
//! providers connect again when they next need to.

use std::collections::BTreeMap;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use nix::sys::resource::{Resource, getrlimit};

use crate::sync::lock;

/// The descriptors kept for the calls to one KME. As many again are kept for logs and scrapers.
const DESCRIPTORS_PER_KME: u64 = 64;

/// How many connections fit in the process's limit on descriptors, beside the calls to `kmes` KMEs.
pub(super) fn room_for_connections(kmes: usize) -> usize {
    let limit = getrlimit(Resource::RLIMIT_NOFILE).map_or(u64::MAX, |(soft, _)| soft);
    let kept = (DESCRIPTORS_PER_KME * (1 + kmes as u64)).min(limit / 2);
    // A connection takes a second descriptor while it waits for the KME.
    usize::try_from((limit - kept) / 2).unwrap_or(usize::MAX)
}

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
