//! The calls that are under way at one KME.

use std::time::Duration;

use crate::device::Sent;
use crate::link::{Job, UnderWay};
use crate::{Name, Origin, Time};

/// A call that has been overdue for this long holds nothing up any more, so that recovery from a
/// hang does not take as long as the timeout.
const GIVEN_UP: Duration = Duration::from_secs(2);

pub(super) struct Flight {
    pub(super) id: u64,
    pub(super) peer: Name,
    /// `None` once its link has started over, since what it brings must then serve nobody.
    pub(super) job: Option<Job>,
    /// How many keys it may bring, and how they count.
    pub(super) keys: (usize, Origin),
    /// Whether the KME may hold it for good reason: it opens a stream that the peer may never use.
    pub(super) may_be_held: bool,
    pub(super) sent: Sent,
    /// Until this time, new requests of the same kind wait, to be sent together as the next batch.
    pub(super) merges_until: Time,
    /// From this time on it gives up its place at the KME, and from the next it seems to hang.
    pub(super) overdue_at: Time,
    pub(super) hangs_at: Time,
    pub(super) has_old_settings: bool,
}

impl Flight {
    /// The times at which what it holds back may be sent.
    pub(super) fn times(&self) -> [Time; 3] {
        [self.merges_until, self.overdue_at, self.hangs_at + GIVEN_UP]
    }
}

pub(super) fn under_way(flights: &[Flight], peer: &Name, now: Time) -> UnderWay {
    let mut sum = UnderWay::default();
    for flight in flights {
        let Some(job) = &flight.job else { continue };
        let (is_overdue, merges) = (flight.overdue_at <= now, now < flight.merges_until);
        sum.asks_status |= matches!(job, Job::Status) && !is_overdue;
        // An overdue call from before a reload may be stuck at an old address.
        if flight.peer != *peer || flight.may_be_held || is_overdue && flight.has_old_settings {
            continue;
        }

        match (job, job.draws()) {
            (Job::Status | Job::Close(_), _) => continue,
            (job, 0) => sum.merges_lookups |= merges && matches!(job, Job::Lookups(_)),
            (_, count) if is_overdue => {
                sum.overdue_keys += count;
                sum.last_overdue_draw = flight.sent.at;
            }
            (_, count) => {
                sum.ordered += count;
                sum.merges_draws |= merges;
            }
        }
        sum.overdue_calls +=
            usize::from((flight.hangs_at..flight.hangs_at + GIVEN_UP).contains(&now));
    }
    sum
}
