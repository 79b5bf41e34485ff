//! The count of KME calls in a row that got no answer. Forked workers share it, so that each need
//! not wait out its own timeouts to learn what another knows.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use crate::error::os_error;
use crate::{Error, Host, Words, monotonic_micros};

/// The count, and the time of the last failure.
pub(crate) struct Streak(Words);

impl Streak {
    pub(crate) fn new(host: &dyn Host) -> Result<Self, Error> {
        host.shared_words(2)
            .map(Self)
            .map_err(|error| os_error("map memory", error))
    }

    pub(crate) fn count(&self) -> u64 {
        self.0[0].load(Relaxed)
    }

    pub(crate) fn since_last(&self) -> Duration {
        Duration::from_micros(monotonic_micros().saturating_sub(self.0[1].load(Relaxed)))
    }

    /// Returns the new count.
    pub(crate) fn extend(&self) -> u64 {
        self.0[1].store(monotonic_micros(), Relaxed);
        self.0[0].fetch_add(1, Relaxed) + 1
    }

    pub(crate) fn cut_to(&self, count: u64) {
        self.0[0].fetch_min(count, Relaxed);
    }
}
