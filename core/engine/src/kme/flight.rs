//! The calls that are under way at one KME.

use std::time::Duration;

use crate::device::Sent;
use crate::link::{Job, UnderWay};
use crate::{Call, Name, Request, Time};

/// A call that has been overdue for this long holds nothing up any more, so that recovery from a
/// hang does not take as long as the timeout.
const GIVEN_UP: Duration = Duration::from_secs(2);
/// How long a KME may hold the join of a stream, while the other end is getting there.
const JOIN_TIME: Duration = Duration::from_millis(750);

pub(super) struct Flight {
    pub(super) call: Call,
    pub(super) job: Job,
    pub(super) sent: Sent,
    /// Until this time, new requests of the same kind wait, to be sent together as the next batch.
    pub(super) merges_until: Time,
    /// From this time on it gives up its place at the KME.
    pub(super) overdue_at: Time,
    pub(super) has_old_settings: bool,
    /// Whether its link has started over, so that what it brings must serve nobody.
    pub(super) is_void: bool,
}

impl Flight {
    /// Whether the KME may hold it for good reason: it opens a stream that the peer may never use.
    pub(super) fn may_be_held(&self) -> bool {
        matches!(self.call.request, Request::Join(_)) && self.job.hellos().next().is_none()
    }

    /// The times at which what it holds back may be sent.
    pub(super) fn times(&self) -> [Time; 3] {
        [
            self.merges_until,
            self.overdue_at,
            self.hangs_at() + GIVEN_UP,
        ]
    }

    fn hangs_at(&self) -> Time {
        match self.call.request {
            Request::Join(_) => self.overdue_at.max(self.sent.at + JOIN_TIME),
            _ => self.overdue_at,
        }
    }
}

pub(super) fn under_way(flights: &[Flight], peer: &Name, now: Time) -> UnderWay {
    let mut sum = UnderWay::default();
    for it in flights.iter().filter(|it| !it.is_void && !it.may_be_held()) {
        let (is_overdue, merges) = (it.overdue_at <= now, now < it.merges_until);
        sum.asks_status |= matches!(it.job, Job::Status) && !is_overdue;
        match it.job {
            // An overdue call from before a reload may be stuck at an old address.
            _ if it.call.peer != *peer || is_overdue && it.has_old_settings => continue,
            Job::Status | Job::Close(..) => continue,
            Job::Lookups(_) => sum.merges_lookups |= merges,
            Job::Draw(count) if is_overdue => {
                sum.overdue_keys += count;
                sum.last_overdue_draw = it.sent.at;
            }
            Job::Draw(count) => {
                sum.ordered += count;
                sum.merges_draws |= merges;
            }
        }
        sum.overdue_calls += usize::from((it.hangs_at()..it.hangs_at() + GIVEN_UP).contains(&now));
    }
    sum
}
