//! What the parts of a link know of their calls.

use crate::ledger::{Held, Stream};
use crate::{Error, Failure, KeyId, Stock, Time};

/// How urgent a call is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Rank {
    /// It asks for the size of the store, which a pool must know before it can grow.
    StoreSize,
    /// A handshake waits for it.
    Waiting,
    /// It gets keys ahead of need.
    Ahead,
    /// It is unlikely to help a handshake.
    Last,
}

/// A call's place in the KME's queue. Within a rank, the oldest goes first.
pub(crate) type Place = (Rank, Time);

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
pub(crate) struct Ended<K> {
    pub(crate) result: Result<Delivered<K>, Failure>,
    /// Whether those who wait for a failed call should get another.
    pub(crate) may_retry: bool,
    pub(crate) sent: Time,
    pub(crate) has_same_settings: bool,
}

/// An answer that has been entered in the ledger, which refuses repeated keys.
pub(crate) enum Delivered<K> {
    Stock(Stock),
    Keys(Vec<(KeyId, Result<Held<K>, Error>)>),
    Stream(Stream),
}
