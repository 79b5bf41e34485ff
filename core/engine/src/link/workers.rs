//! An estimate of how many of a host's processes share one peer's handshakes.

use crate::shared::Word;

/// A pool that serves less than one in this many of the host's handshakes is kept small.
const MANY: f64 = 6.0;

pub(super) struct Workers {
    host_takes: Word,
    last_seen: u64,
    own_takes: u32,
    count: f64,
}

impl Workers {
    pub(super) fn new(host_takes: Word) -> Self {
        Self {
            host_takes,
            last_seen: 0,
            own_takes: 0,
            count: 1.0,
        }
    }

    /// Notes that this process has taken a key.
    pub(super) fn record(&mut self) {
        let seen = self.host_takes.update(|takes| takes + 1) + 1;
        let since_last = seen - std::mem::replace(&mut self.last_seen, seen);
        self.own_takes = (self.own_takes + 1).min(16);
        self.count += (since_last.min(64) as f64 - self.count) / f64::from(self.own_takes);
    }

    pub(super) fn are_many(&self) -> bool {
        self.count > MANY
    }
}
