//! The rule that bounds waiting. A worker that waits serves nobody, so it does not wait on a link
//! whose recent waits have mostly failed, whether from hung calls or from unknown IDs.
//!
//! The call goes on without it, and a link earns credit with each that succeeds. Refusals also end
//! within seconds of the last failure. Forked workers share all of this.

use std::time::Duration;

use crate::budget::Bucket;
use crate::shared::{Block, Until, Word};
use crate::{Rate, Time};

/// The most successes that count for a link, and how many of them a hung call undoes, which
/// holds a worker three times as long.
const MAX_CREDIT: u64 = 6;
const HANG: u64 = 3;
/// A call that hung is remembered for this many timeouts.
const HANG_MEMORY: u32 = 5;
const UNKNOWN_ID_MEMORY: Duration = Duration::from_secs(60);
/// How long a client gets to open a stream, and how long while strangers keep inventing them.
const OPENING: Duration = Duration::from_secs(2);
const SHORT_OPENING: Duration = Duration::from_millis(750);
/// How many unknown IDs a whole host waits for under names without credit. A stranger can use every
/// listed name, so judging each alone would not do.
const UNKNOWN_IDS: Rate = Rate {
    per_second: 1.0,
    burst: 6,
};

pub(crate) struct Waits {
    /// All calls for keys. They fail by hanging.
    calls: History,
    /// The IDs in anonymous hellos. They fail by being unknown.
    ids: History,
    /// The host's allowances for names whose IDs have failed lately, and for all others. A flood under
    /// some names thus leaves the others alone.
    suspects: Bucket,
    newcomers: Bucket,
}

struct History {
    credit: Word,
    failed_lately: Until,
}

impl Waits {
    pub(crate) fn new(link: &mut Block, host: &mut Block) -> Self {
        let mut history = || History {
            credit: link.word(),
            failed_lately: Until(link.word()),
        };
        Self {
            calls: history(),
            ids: history(),
            suspects: Bucket::new(host.word(), Some(UNKNOWN_IDS)),
            newcomers: Bucket::new(host.word(), Some(UNKNOWN_IDS)),
        }
    }

    pub(crate) fn has_hung_lately(&self, now: Time) -> bool {
        self.calls.failed_lately.is_set(now)
    }

    /// How long the client of an anonymous hello may take to open its spare stream.
    pub(crate) fn time_to_open(&self, now: Time) -> Duration {
        let is_flooded = self.ids.credit.get() == 0 && self.suspects.spare(now) == 0;
        if is_flooded { SHORT_OPENING } else { OPENING }
    }

    /// Whether a step may wait while `overdue` calls are under way. If it `is_late`, it has waited
    /// for as long as a call should take.
    pub(crate) fn allow_wait(&self, overdue: usize, is_late: bool, now: Time) -> bool {
        let has_credit = self.calls.credit.get() > HANG * overdue as u64;
        overdue == 0 || !self.has_hung_lately(now) || has_credit && !is_late
    }

    /// Says whether an anonymous hello may wait while its ID is looked up. Under a name whose IDs
    /// have failed it pays in advance, or a flood would hold all workers until the first has failed.
    pub(crate) fn admit_lookup(&self, now: Time) -> bool {
        match self.ids.failed_lately.is_set(now) {
            _ if self.ids.credit.get() > 0 => true,
            true => {
                self.ids.failed_lately.set(now + UNKNOWN_ID_MEMORY);
                self.suspects.take(1, now) == 1
            }
            false => self.newcomers.available(now) > 0,
        }
    }

    pub(crate) fn call_answered(&self) {
        self.calls.credit.update(|it| MAX_CREDIT.min(it + 1));
    }

    pub(crate) fn call_hung(&self, timeout: Duration, now: Time) {
        self.calls.credit.update(|it| it.saturating_sub(HANG));
        self.calls.failed_lately.set(now + timeout * HANG_MEMORY);
    }

    pub(crate) fn id_found(&self) {
        self.ids.credit.update(|it| MAX_CREDIT.min(it + 1));
    }

    pub(crate) fn id_unknown(&self, now: Time) {
        match self.ids.failed_lately.is_set(now) {
            true => self.suspects.charge(1, now),
            false => self.newcomers.charge(1, now),
        }
        self.ids.credit.update(|it| it.saturating_sub(1));
        self.ids.failed_lately.set(now + UNKNOWN_ID_MEMORY);
    }
}
