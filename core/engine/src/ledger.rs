//! The account of every key and stream, kept by ownership. A key enters as a [`Held`], which counts
//! itself out exactly once, so drawn + collected = used + expired + lost + held.

use std::any::Any;
use std::collections::VecDeque;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::Duration;

use qkdkem_hybrid::ShareDigest;
use qkdkem_hybrid::expansion::{Agreement, CLAIM_MAC_LEN, Claim};
use qkdkem_hybrid::trailer::{LOSS_PROOF_LEN, OFFER_MAC_LEN, TAG_LEN};

use crate::replay::{Kind, ReplayFilter};
use crate::{
    Error, Expanded, Failure, Fate, KeyId, KeyUse, KmeConfig, Name, Origin, Record, Result, Time,
};

/// A handle to a key's bytes, which the engine never sees. Dropping it must wipe them.
pub trait Key: Any + Send {
    /// [`ShareDigest::key_tag`] of this key.
    fn tag(&self, digest: &ShareDigest) -> [u8; TAG_LEN];

    /// [`ShareDigest::offer_mac`] of this key.
    fn offer_mac(&self, digest: &ShareDigest) -> [u8; OFFER_MAC_LEN];

    /// [`ShareDigest::loss_proof`] of this key.
    fn loss_proof(&self, digest: &ShareDigest) -> [u8; LOSS_PROOF_LEN];

    /// [`ShareDigest::claim_mac`] under this key.
    fn claim_mac(
        &self,
        digest: &ShareDigest,
        claim: &Claim,
        hello: &Agreement,
    ) -> [u8; CLAIM_MAC_LEN];

    /// [`derive`](qkdkem_hybrid::expansion::derive) of this key. It fails only for want of memory.
    fn derive(&self, info: &[u8]) -> Result<Handle, Failure>;

    /// A one-way hash, by which a repeated key is recognised.
    fn fingerprint(&self) -> [u8; 32];
}

/// How the engine holds a key.
pub type Handle = Box<dyn Key>;

pub(crate) struct Ledger {
    seen: ReplayFilter,
    // The channels are plain queues, to which a value can add itself when it is dropped.
    records: (Sender<Record>, Receiver<Record>),
    unwanted: (Sender<StreamName>, Receiver<StreamName>),
}

impl Ledger {
    pub(crate) fn new(seen: ReplayFilter) -> Self {
        Self {
            seen,
            records: channel(),
            unwanted: channel(),
        }
    }

    /// Takes in a key from the KME. It is refused, and counts as lost, if these bytes have come
    /// before, in either direction and for any peer, or if this ID has been collected before.
    pub(crate) fn enter(
        &self,
        peer: &Name,
        (id, key): (KeyId, Handle),
        origin: Origin,
        kme: &KmeConfig,
        since: Time,
    ) -> (KeyId, Result<Held>) {
        self.record(Record::KeyReceived(peer.clone(), origin));
        let entry = Entry {
            records: self.records.0.clone(),
            peer: peer.clone(),
            id: id.clone(),
            origin,
            fate: Fate::Lost,
        };
        let (scoped, fingerprint) = (scoped(peer, &id), key.fingerprint());
        let with_id = [&fingerprint, &scoped[..]].concat();
        let is_drawn = origin == Origin::Drawn;
        // Only an ID that the KME has honoured is remembered, so invented ones push nothing out.
        let id_is_new = is_drawn || self.seen.insert(Kind::CollectedId, &scoped);
        let is_own = kme.is_both_ends && !is_drawn && self.seen.contains(Kind::OwnDraw, &with_id);
        let key_is_new = is_own || self.seen.insert(Kind::Key, &fingerprint);
        if kme.is_both_ends && is_drawn && key_is_new {
            self.seen.insert(Kind::OwnDraw, &with_id);
        }
        let key = match (key_is_new, id_is_new, kme.allows_repeats) {
            (false, _, false) => Err(Error::RepeatedKey(id.clone())),
            (_, false, false) => Err(Error::RepeatedId(peer.clone(), id.clone())),
            _ => Ok(Held { key, since, entry }),
        };
        (id, key)
    }

    pub(crate) fn was_collected(&self, peer: &str, id: &str) -> bool {
        self.seen.contains(Kind::CollectedId, &scoped(peer, id))
    }

    pub(crate) fn enter_stream(&self, name: StreamName) -> Stream {
        let unwanted = self.unwanted.0.clone();
        Stream { name, unwanted }
    }

    pub(crate) fn record(&self, record: Record) {
        // The receiver lives as long as `self`.
        let _ = self.records.0.send(record);
    }

    pub(crate) fn next_record(&self) -> Option<Record> {
        self.records.1.try_recv().ok()
    }

    /// The next stream that has been dropped, and is still to be closed.
    pub(crate) fn next_unwanted_stream(&self) -> Option<StreamName> {
        self.unwanted.1.try_recv().ok()
    }
}

/// The form in which an ID is remembered: the peer, a NUL (which no SAE ID has), and the ID.
///
/// IDs are unique only within a link. Letter case is dropped, since a KME may ignore it and a
/// replayed ID would then have thousands of spellings.
fn scoped(peer: &str, id: &str) -> Vec<u8> {
    [peer, "\0", &id.to_ascii_lowercase()].concat().into_bytes()
}

/// One handshake's QKD input, and where it came from.
pub(crate) struct Input {
    pub(crate) key: Handle,
    pub(crate) source: KeyUse,
}

/// A key that is waiting for a handshake. If it is dropped, it counts as lost.
pub(crate) struct Held {
    pub(crate) key: Handle,
    pub(crate) since: Time,
    entry: Entry,
}

impl Held {
    pub(crate) fn id(&self) -> &KeyId {
        &self.entry.id
    }

    pub(crate) fn peer(&self) -> &Name {
        &self.entry.peer
    }

    pub(crate) fn age(&self, now: Time) -> Duration {
        now - self.since
    }

    /// Gives the key to a handshake.
    pub(crate) fn spend(mut self) -> Input {
        let (source, key) = (self.mark_used(None), self.key);
        Input { key, source }
    }

    /// Notes that the key has served a handshake.
    pub(crate) fn mark_used(&mut self, expanded: Option<Expanded>) -> KeyUse {
        self.entry.fate = Fate::Used;
        KeyUse {
            id: self.entry.id.clone(),
            origin: self.entry.origin,
            expanded,
        }
    }

    /// Drops the key for its age.
    pub(crate) fn expire(mut self) {
        self.entry.fate = Fate::Expired;
    }
}

/// Drops the keys that are older than `max_age` from a queue that has the oldest first.
pub(crate) fn expire_old(keys: &mut VecDeque<Held>, max_age: Duration, now: Time) {
    while let Some(key) = keys.pop_front_if(|key| key.age(now) > max_age) {
        key.expire();
    }
}

struct Entry {
    records: Sender<Record>,
    peer: Name,
    id: KeyId,
    origin: Origin,
    fate: Fate,
}

impl Drop for Entry {
    fn drop(&mut self) {
        // This fails only when the engine itself is being dropped.
        let _ = self.records.send(Record::KeyGone {
            peer: self.peer.clone(),
            id: self.id.clone(),
            origin: self.origin,
            fate: self.fate,
        });
    }
}

/// A stream that is open at a KME. Dropping it has it closed.
pub(crate) struct Stream {
    pub(crate) name: StreamName,
    unwanted: Sender<StreamName>,
}

#[derive(Clone)]
pub(crate) struct StreamName {
    pub(crate) kme: Name,
    pub(crate) peer: Name,
    pub(crate) id: KeyId,
}

impl Drop for Stream {
    fn drop(&mut self) {
        // This fails only when the engine itself is being dropped.
        let _ = self.unwanted.send(self.name.clone());
    }
}
