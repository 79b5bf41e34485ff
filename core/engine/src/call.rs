//! What the engine asks of a KME's back end, and what the back end reports.

use std::sync::Arc;

use crate::{KeyId, Name, Time};

/// One call to make. The driver must report its end, by its deadline, to
/// [`Engine::call_ended`](crate::Engine::call_ended).
#[derive(Clone, Debug)]
pub struct Call {
    pub(crate) id: u64,
    /// The KME to call.
    pub kme: Name,
    /// The peer whose link it concerns.
    pub peer: Name,
    /// What to ask.
    pub request: Request,
    /// When to give up.
    pub deadline: Time,
}

/// The calls of a KME. One that has streams (see `KeyApi`) gets the last
/// four in place of `Draw` and `Collect`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Request {
    /// Any call that spends no key. It gives the [`Answer::Stock`], as far as that is known.
    Status,
    /// Get at least one new key, and at most this many.
    Draw(usize),
    /// Get keys that the peer drew. If the reply lacks some, they are asked for again.
    Collect(Vec<KeyId>),
    /// Open a new stream.
    Open,
    /// Open this end of a stream whose ID both ends know. Either may be the first.
    Join(KeyId),
    /// Get a key of a stream that both ends have opened. `locate` says which.
    Read(KeyId),
    /// Close this end of a stream.
    Close(KeyId),
}

impl Request {
    /// The ID of the stream that it joins, or of the key that it reads there.
    pub(crate) fn stream(&self) -> Option<&KeyId> {
        match self {
            Self::Join(id) | Self::Read(id) => Some(id),
            _ => None,
        }
    }
}

/// How a call ended, and what the back end knows by now.
pub struct Outcome<K> {
    /// The answer or the failure.
    pub result: Result<Answer<K>, Failure>,
    /// How many keys the next calls may name.
    pub batch: BatchLimits,
    /// Whether the KME shows signs of a restart, in which it may have forgotten keys.
    pub restarted: bool,
}

/// A successful reply.
#[derive(Debug)]
pub enum Answer<K> {
    /// To `Status`.
    Stock(Stock),
    /// To `Draw`, `Collect` and `Read`. Collected keys have their IDs as they were asked for.
    Keys(Vec<(KeyId, K)>),
    /// To `Open` and `Join`, with the stream's ID.
    Opened(KeyId),
    /// To `Close`.
    Closed,
}

/// What a KME says of its store for one peer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stock {
    /// How many keys it has.
    pub stored: Option<u64>,
    /// How many it can hold.
    pub capacity: Option<u64>,
}

/// The most keys in one call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BatchLimits {
    /// When drawing.
    pub draw: usize,
    /// When collecting.
    pub collect: usize,
}

/// A call that gave no result.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{error}")]
pub struct Failure {
    /// How far it got.
    pub delivery: Delivery,
    /// What that says about the KME.
    pub cause: Cause,
    /// The back end's own error, which is handed to those who waited.
    pub error: Arc<dyn std::error::Error + Send + Sync>,
}

/// How far a failed call got.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Delivery {
    /// The request never left, so it spent nothing.
    NotSent,
    /// The request was refused, so it spent nothing.
    Answered,
    /// No usable reply came, and the KME may have spent keys on it.
    PerhapsServed,
}

/// The kinds of failure that the engine tells apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    /// No connection could be made, or it broke.
    Unreachable,
    /// A kept connection broke, most likely because the KME had closed it before the request.
    StaleConnection,
    /// A proxy says that it cannot reach the KME.
    BadGateway,
    /// No reply came in time.
    Timeout,
    /// The KME says that we call too often.
    RateLimited,
    /// The KME or a proxy cannot serve now, which may mean that it is busy or that it is broken.
    Unavailable,
    /// The KME is out of keys.
    Empty,
    /// The KME does not have the key or the stream, or one of the keys of a batch.
    NotFound,
    /// Any other refusal or bad reply.
    Rejected,
    /// The fault is on this host, and says nothing about the KME.
    Local,
}
