//! The calls that are under way at one KME.

use uuid::Uuid;

use super::pace::Sent;
use crate::breaker::Probe;
use crate::ledger::StreamName;
use crate::link::Lookup;
use crate::{Name, Origin, Request, Time};

pub(crate) struct Flight {
    pub(crate) id: u64,
    pub(crate) peer: Name,
    pub(crate) job: Job,
    pub(crate) sent: Sent,
    /// Until this time, new requests of the same kind wait, to be sent together as the next batch.
    pub(crate) merges_until: Time,
    pub(crate) overdue_at: Time,
    /// What has changed since it was sent.
    pub(crate) reload: Option<Reload>,
}

/// What a call is for.
pub(crate) enum Job {
    Status,
    /// This many new keys, or one new stream.
    Draw(usize),
    /// The keys for these lookups. The list is empty for a probe.
    Lookups(Vec<Lookup>),
    /// The next key of the kept stream that this end draws from.
    DrawFrom(Uuid),
    /// Any other call on a kept or spare stream, and whether its key counts as drawn or collected.
    Stream(Uuid, Origin),
    Close(Closing),
}

impl Job {
    /// Whether it names a key or a stream that the peer may never have drawn or opened.
    pub(crate) fn may_be_one_sided(&self) -> bool {
        match self {
            Self::Lookups(batch) => batch.iter().any(Lookup::is_from_hello),
            job => matches!(job, Self::Stream(..)),
        }
    }

    /// How many new keys it asks for.
    pub(crate) fn draws(&self) -> usize {
        match self {
            Self::Draw(count) => *count,
            job => matches!(job, Self::DrawFrom(_)).into(),
        }
    }
}

/// A stream that is to be closed.
pub(crate) struct Closing {
    pub(crate) stream: StreamName,
    pub(crate) due: Time,
    pub(crate) tries: u32,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Reload {
    SameKme,
    OtherKme,
    /// The clocks have jumped, so its reply may have been read before.
    StartedOver,
}

impl Request {
    pub(crate) fn as_probe(&self) -> Probe {
        match self {
            Self::Draw(_) => Probe::Draw,
            Self::Collect(_) => Probe::Collect,
            _ => Probe::Status,
        }
    }
}

/// A summary of the calls under way for one peer.
#[derive(Clone, Copy, Default)]
pub(crate) struct UnderWay {
    /// The keys that draws are about to bring.
    pub(crate) ordered: usize,
    /// The keys that overdue draws may still bring, and when the last of those was sent.
    pub(crate) overdue_keys: (usize, Time),
    pub(crate) overdue_calls: usize,
    pub(crate) merges_draws: bool,
    pub(crate) merges_lookups: bool,
    /// Whether a status is being asked for, for any peer.
    pub(crate) asks_status: bool,
}

impl UnderWay {
    pub(crate) fn of(flights: &[Flight], peer: &Name, now: Time) -> Self {
        let mut sum = Self::default();
        for flight in flights {
            let (is_overdue, merges) = (flight.overdue_at <= now, now < flight.merges_until);
            sum.asks_status |= matches!(flight.job, Job::Status) && !is_overdue;
            // An overdue call from before a reload may be stuck at an old address, so it is not
            // counted.
            if flight.peer != *peer || is_overdue && flight.reload.is_some() {
                continue;
            }
            match (&flight.job, flight.job.draws()) {
                (Job::Status | Job::Close(_), _) => continue,
                (job, 0) => sum.merges_lookups |= merges && matches!(job, Job::Lookups(_)),
                (_, count) if is_overdue => {
                    sum.overdue_keys = (sum.overdue_keys.0 + count, flight.sent.at)
                }
                (_, count) => {
                    sum.ordered += count;
                    sum.merges_draws |= merges;
                }
            }
            sum.overdue_calls += usize::from(is_overdue);
        }
        sum
    }
}
