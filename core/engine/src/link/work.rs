//! What the parts of a link know of their calls.

use super::lookup::Lookup;
use crate::ledger::{Held, Stream, StreamName};
use crate::{Failure, KeyId, Origin, Result, Standing, Stock, Time};

/// What a call is for.
pub(crate) enum Job {
    Status,
    /// This many new keys, or one new stream.
    Draw(usize),
    /// The keys for these lookups. The list is empty for a probe.
    Lookups(Vec<Lookup>),
    /// Closing a stream, for the so-manieth time.
    Close(StreamName, u32),
}

impl Job {
    pub(crate) fn is_for_keys(&self) -> bool {
        matches!(self, Self::Draw(_) | Self::Lookups(_))
    }

    pub(crate) fn lookups(&self) -> &[Lookup] {
        match self {
            Self::Lookups(batch) => batch,
            _ => &[],
        }
    }

    /// The standings of the hellos that have asked for it.
    pub(crate) fn hellos(&self) -> impl Iterator<Item = Standing> {
        self.lookups().iter().flat_map(|it| it.purpose.standing())
    }

    /// How many keys it may bring, and how they count.
    pub(crate) fn keys(&self) -> (usize, Origin) {
        match (self, self.lookups()) {
            (Self::Draw(count), _) => (*count, Origin::Drawn),
            (_, [lookup]) => (1, lookup.origin),
            (_, batch) => (batch.len(), Origin::Collected),
        }
    }
}

/// A summary of the calls under way for one peer.
#[derive(Clone, Copy, Default)]
pub(crate) struct UnderWay {
    /// The keys that draws are about to bring.
    pub(crate) ordered: usize,
    /// The keys that overdue draws may still bring, and when the last of those was sent.
    pub(crate) overdue_keys: usize,
    pub(crate) last_overdue_draw: Time,
    /// The calls that have become overdue within the last seconds.
    pub(crate) overdue_calls: usize,
    pub(crate) merges_draws: bool,
    pub(crate) merges_lookups: bool,
    /// Whether a status is being asked for, for any peer.
    pub(crate) asks_status: bool,
}

/// A call's end, as its link sees it.
pub(crate) struct Ended {
    pub(crate) result: Result<Delivered, Failure>,
    /// Whether those who wait for a failed call should get another.
    pub(crate) may_retry: bool,
    pub(crate) sent: Time,
    pub(crate) has_same_settings: bool,
}

/// An answer that has been entered in the ledger, which refuses repeated keys.
pub(crate) enum Delivered {
    Stock(Stock),
    Keys(Vec<(KeyId, Result<Held>)>),
    Stream(Stream),
}
