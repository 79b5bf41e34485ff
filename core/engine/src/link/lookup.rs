//! The search for one key by its ID: who wants it, how urgently, and when to ask again.

use std::sync::Arc;
use std::time::Duration;

use qkdkem_hybrid::trailer::StoreName;
use uuid::Uuid;

use crate::context::{Context, Supplied, Waiter};
use crate::device::Device;
use crate::ledger::Held;
use crate::{HandshakeId, KeyId, Name, Origin, Record, Result, Standing, Time};

/// When a missing key is asked for again, counted from the lookup's start.
pub(super) const RETRIES: [Duration; 3] = [
    Duration::from_millis(30),
    Duration::from_millis(120),
    Duration::from_millis(300),
];
/// A lookup that goes on after those makes pauses that grow up to this. A kept stream that lacks
/// a key for so long is taken for lost.
const MAX_PAUSE: Duration = Duration::from_secs(2);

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

/// Keeps streams open for as long as a hello or a lookup has it.
pub(crate) type Spare = Arc<()>;

pub(crate) struct Lookup {
    pub(crate) id: KeyId,
    /// The same UUID in the other letter case, while that is worth trying.
    pub(super) other_case: Option<KeyId>,
    /// If the key is in a stream: which, at which index, and what keeps that open.
    pub(super) at: Option<(Uuid, u32)>,
    pub(super) spare: Option<Spare>,
    pub(super) purpose: Purpose,
    pub(super) origin: Origin,
    pub(super) began: Time,
    pub(super) due: Time,
    pub(super) deadline: Time,
    /// It shares a call only with others of this number, which is 0 until a call has missed it.
    pub(super) batch: u64,
    /// How many calls that named no other ID have missed it.
    pub(super) lone_misses: u32,
    /// The tokens that it has taken from the budget, which it gets back if the key is found.
    pub(super) paid: usize,
    pub(super) is_reported: bool,
}

/// A key's ID, as a peer named it.
pub(crate) enum Named {
    /// The paper's layout keeps a UUID's bytes, and loses its letter case.
    Uuid(Uuid),
    Spelled(KeyId),
}

/// Who wants the key, which decides how much may be spent on finding it.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Purpose {
    /// A server, for a hello that may have invented the ID.
    Hello(HandshakeId, Standing),
    /// The same from the spare stream of a hello, which the client may open late.
    Spare(HandshakeId, Standing),
    /// A client, for a reply from this store. It can report a missing key.
    Reply(HandshakeId, Option<StoreName>),
    /// Any other step: a client's in the paper's groups, or one that reads a stream that it has.
    Step(HandshakeId),
    /// A client, for later. This store announced it in a verified reply.
    Ahead(StoreName),
    /// A client, for all handshakes that will expand it.
    Expanded { is_awaited: bool },
    /// Nobody yet: its stream is only to be opened.
    Opening,
}

impl Purpose {
    /// The standing of the hello that has named the key, if the ID may be an invention.
    pub(crate) fn standing(self) -> Option<Standing> {
        match self {
            Self::Hello(_, standing) | Self::Spare(_, standing) => Some(standing),
            _ => None,
        }
    }
}

impl Lookup {
    pub(crate) fn new(id: KeyId, purpose: Purpose, now: Time, deadline: Time) -> Self {
        Self {
            id,
            other_case: None,
            at: None,
            spare: None,
            purpose,
            origin: Origin::Collected,
            began: now,
            due: now,
            deadline,
            batch: 0,
            lone_misses: 0,
            paid: 0,
            is_reported: false,
        }
    }

    pub(super) fn was_missed(&self) -> bool {
        self.batch > 0
    }

    pub(super) fn place(&self) -> Place {
        let rank = match self.purpose {
            _ if self.is_unlikely() || self.due - self.began > MAX_PAUSE => Rank::Last,
            _ if self.is_ahead() => Rank::Ahead,
            _ => Rank::Waiting,
        };
        (rank, self.due)
    }

    /// Whether no handshake waits for it.
    pub(super) fn is_ahead(&self) -> bool {
        matches!(
            self.purpose,
            Purpose::Ahead(_) | Purpose::Expanded { is_awaited: false }
        )
    }

    fn is_unlikely(&self) -> bool {
        matches!(self.purpose, Purpose::Ahead(_)) && self.was_missed() && !self.is_reported
    }

    /// Whether a miss counts against the lookup budget. A client's lookups for its own handshakes
    /// do not: there is at most one for each hello, and forged replies must not use up the budget
    /// that real ones need.
    pub(super) fn is_charged(&self) -> bool {
        self.is_anonymous() || self.is_unlikely()
    }

    pub(super) fn is_anonymous(&self) -> bool {
        self.purpose.standing() == Some(Standing::Anonymous)
    }

    /// When to ask again for an ID that was not found in a call that named no other. An anonymous
    /// hello's client gets `to_open` for opening its spare stream.
    pub(super) fn next_try(
        &mut self,
        device: &Device,
        to_open: Duration,
        now: Time,
    ) -> Option<Time> {
        self.lone_misses += 1;
        if let Some(other) = &mut self.other_case {
            std::mem::swap(&mut self.id, other);
            if self.lone_misses % 2 == 1 {
                return Some(now);
            }
            self.other_case.take_if(|_| device.upper_case_ids.is_some());
        }
        let waited = now - self.began;
        let latency = device.pace.latency().min(waited);
        let goes_on = match (self.purpose, self.at) {
            (Purpose::Hello(..), _) => false,
            (Purpose::Spare(_, Standing::Anonymous), _) => waited < to_open + latency * 2,
            (_, at) => at.is_none_or(|(_, index)| index == 0 || waited < MAX_PAUSE),
        };
        let early = RETRIES.iter().find(|delay| **delay > waited);
        let pause = early.map(|delay| *delay - waited);
        let pause = pause.or(goes_on.then_some(MAX_PAUSE.min(waited / 2)))?;
        // Leave time for the last try to end, so that the error is "not found" and not a timeout.
        let left = (self.deadline - now).checked_sub(latency * 2 + RETRIES[0] * 2)?;
        (left >= RETRIES[0]).then_some(now + pause.min(left))
    }

    /// Hands over the key, or why there is none.
    pub(crate) fn end(&self, cx: &mut Context, peer: &Name, key: Result<Held>) {
        if self.is_reported {
            cx.reports.lookup_ended(&self.id, false);
        }
        if let (Err(error), true) = (&key, self.is_ahead()) {
            cx.record(Record::BackgroundFailure("collecting ahead", error.clone()));
        }
        let waiter = match self.purpose {
            Purpose::Hello(id, _) | Purpose::Spare(id, _) => id.into(),
            Purpose::Reply(id, _) | Purpose::Step(id) => id.into(),
            Purpose::Expanded { .. } => Waiter::Expanded(peer.clone(), self.id.clone()),
            Purpose::Ahead(name) => return cx.lookahead.collected(&(peer.clone(), name), key.ok()),
            Purpose::Opening => return,
        };
        cx.resolve(waiter, key.map(Supplied::Key));
    }
}
