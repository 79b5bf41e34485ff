//! The search for one key by its ID: who wants it, and when to ask again.

use std::time::Duration;

use qkdkem_hybrid::trailer::StoreName;
use uuid::Uuid;

use super::work::Rank;
use crate::context::{Context, Supplied, Waiter};
use crate::device::Device;
use crate::ledger::{Held, Stream};
use crate::lookahead::Store;
use crate::{Error, HandshakeId, Key, KeyId, Name, Record, Standing, Time};

/// When a missing key is asked for again, counted from the lookup's start. A server then gives up,
/// unless the ID is that of a spare stream.
pub(super) const RETRIES: [Duration; 3] = [
    Duration::from_millis(30),
    Duration::from_millis(120),
    Duration::from_millis(300),
];
/// A client goes on until its deadline, with pauses that grow up to this.
const MAX_PAUSE: Duration = Duration::from_secs(2);

pub(crate) struct Lookup {
    pub(super) id: KeyId,
    /// The same UUID in the other letter case, while that is worth trying.
    pub(super) other_case: Option<KeyId>,
    pub(super) purpose: Purpose,
    /// Whether the ID is that of a stream, and that stream once this end has opened it.
    pub(super) names_stream: bool,
    pub(super) stream: Option<Stream>,
    pub(super) began: Time,
    pub(super) deadline: Time,
    /// How many calls have not found it, and how many of those named no other ID.
    pub(super) misses: u32,
    pub(super) lone_misses: u32,
    /// The tokens that it has taken from the budget, which it gets back if the key is found.
    pub(super) paid: usize,
    pub(super) is_reported: bool,
}

/// A key's ID, as a peer named it.
#[derive(Clone)]
pub(crate) enum Named {
    /// The paper's layout keeps a UUID's bytes, and loses its letter case.
    Uuid(Uuid),
    Spelled(KeyId),
}

/// Who wants the key, which decides how much may be spent on finding it.
#[derive(Clone, Copy)]
pub(crate) enum Purpose {
    /// A server, for a hello.
    Hello(HandshakeId, Standing),
    /// A server, from the spare stream of a hello, which the client may open late.
    Spare(HandshakeId, Standing),
    /// A client, for the reply to its own hello. In a triple hybrid it can report a missing key.
    Reply {
        handshake: HandshakeId,
        can_report: bool,
        store: Option<StoreName>,
    },
    /// A client, from the stream that it has opened.
    OwnStream(HandshakeId),
    /// A client, for later. This store announced it in a verified reply.
    Ahead(StoreName),
    /// A client, for all handshakes that will expand it.
    Expanded { is_awaited: bool },
}

impl Purpose {
    /// At a server, the standing of the hello that has named the key.
    pub(crate) fn standing(self) -> Option<Standing> {
        match self {
            Self::Hello(_, standing) | Self::Spare(_, standing) => Some(standing),
            _ => None,
        }
    }

    pub(super) fn rank(self) -> Rank {
        match self {
            Self::Ahead(_) | Self::Expanded { is_awaited: false } => Rank::Ahead,
            _ => Rank::Waiting,
        }
    }

    /// Hands over the key with this ID, or why there is none.
    pub(super) fn deliver<K: Key>(
        self,
        cx: &mut Context<K>,
        peer: &Name,
        id: KeyId,
        key: Result<Held<K>, Error>,
    ) {
        let peer = peer.clone();
        match self {
            Self::Hello(handshake, _)
            | Self::Spare(handshake, _)
            | Self::Reply { handshake, .. }
            | Self::OwnStream(handshake) => cx.resolve(handshake, key.map(Supplied::Key)),
            Self::Expanded { .. } => cx.resolve(Waiter::Expanded(peer, id), key.map(Supplied::Key)),
            Self::Ahead(name) => {
                let log = |error| {
                    cx.ledger
                        .record(Record::BackgroundFailure("collecting ahead", error))
                };
                let key = key.map_err(log).ok();
                cx.lookahead.collected(&Store { peer, name }, key);
            }
        }
    }
}

impl Lookup {
    pub(crate) fn new(id: KeyId, purpose: Purpose, times: (Time, Time)) -> Self {
        Self {
            id,
            other_case: None,
            purpose,
            names_stream: false,
            stream: None,
            began: times.0,
            deadline: times.1,
            misses: 0,
            lone_misses: 0,
            paid: 0,
            is_reported: false,
        }
    }

    pub(crate) fn with_stream(self, stream: Stream) -> Self {
        let stream = Some(stream);
        Self { stream, ..self }
    }

    pub(crate) fn id(&self) -> &KeyId {
        &self.id
    }

    pub(crate) fn is_from_hello(&self) -> bool {
        self.purpose.standing().is_some()
    }

    pub(crate) fn reads_own_stream(&self) -> bool {
        matches!(self.purpose, Purpose::OwnStream(_))
    }

    pub(super) fn rank(&self) -> Rank {
        match self.purpose {
            Purpose::Ahead(_) if self.misses > 0 && !self.is_reported => Rank::Last,
            purpose => purpose.rank(),
        }
    }

    /// Whether a miss counts against the lookup budget. A client's lookups for its own handshakes
    /// do not: there is at most one for each hello, and forged replies must not use up the budget
    /// that real ones need.
    pub(super) fn is_charged(&self) -> bool {
        self.is_anonymous() || self.rank() == Rank::Last
    }

    pub(super) fn is_anonymous(&self) -> bool {
        self.purpose.standing() == Some(Standing::Anonymous)
    }

    /// When to ask again for an ID that was not found in a call that named no other.
    pub(super) fn next_try(&mut self, device: &Device, now: Time) -> Option<Time> {
        self.lone_misses += 1;
        if let Some(other) = &mut self.other_case {
            std::mem::swap(&mut self.id, other);
            if self.lone_misses % 2 == 1 {
                return Some(now);
            }
            self.other_case.take_if(|_| device.upper_case_ids.is_some());
        }
        let mut early = RETRIES.iter().map(|delay| self.began + *delay);
        let pause = ((now - self.began) / 2).min(MAX_PAUSE);
        let due = early.find(|due| *due > now);
        let goes_on = !matches!(self.purpose, Purpose::Hello(..));
        let due = due.or(goes_on.then_some(now + pause))?;
        // Leave time for the last try to end, so that the error is "not found" and not a timeout.
        let spare =
            (self.deadline - now).checked_sub(device.pace.latency() * 2 + RETRIES[0] * 2)?;
        (spare >= RETRIES[0]).then_some(due.min(now + spare))
    }
}
