//! The steps of a handshake: each reads a share's suffix, gets a key, or writes a suffix.

mod answer;
mod finish;
mod start;

use std::time::Duration;

use qkdkem_hybrid::trailer::TrailerError;
use qkdkem_hybrid::{Group, PAPER_ID_LEN, ShareDigest, Side};
use uuid::Uuid;
use uuid::fmt::Hyphenated;

pub(crate) use self::answer::answer;
pub(crate) use self::finish::finish;
pub(crate) use self::start::{Reserved, release, start};
use crate::context::{Context, Supplied};
use crate::expansion::Input;
use crate::ledger::Held;
use crate::link::Named;
use crate::site::Site;
use crate::{Config, Error, Exchange, Flow, Key, KeyId, KeyUse, Name, Standing, Terms, Time};

/// The paper's suffix for "no key".
const NO_ID: [u8; PAPER_ID_LEN] = [0; PAPER_ID_LEN];

/// Names one step of one handshake, and what a client's first step has reserved.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct HandshakeId(pub(crate) u64);

/// What the engine knows of a client's share.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Hello<'a> {
    /// The group.
    pub group: &'static Group,
    /// The digest of the share's base.
    pub digest: ShareDigest,
    /// The rest of the share.
    pub suffix: &'a [u8],
}

/// The result of a step.
#[derive(Debug)]
pub struct Done<K> {
    /// The suffix of this end's share. A client's second step has none.
    pub suffix: Vec<u8>,
    /// The key, which a client's first step does not get.
    pub key: Option<K>,
    /// Whether a client's first step has reserved something. If so, its ID must be passed to
    /// [`finish`](crate::Engine::finish) or [`abandon`](crate::Engine::abandon).
    pub has_reservation: bool,
}

/// One step under way.
pub(crate) struct Handshake {
    pub(crate) id: HandshakeId,
    pub(crate) group: &'static Group,
    pub(crate) side: Side,
    pub(crate) digest: ShareDigest,
    pub(crate) terms: Terms,
    /// These two are unknown until the share has been read.
    pub(crate) flow: Option<Flow>,
    pub(crate) peer: Option<Name>,
    pub(crate) standing: Standing,
    pub(crate) signer: Option<[u8; 32]>,
    pub(crate) began: Time,
    /// What a client's first step has used of the timeout.
    pub(crate) waited_before: Duration,
    /// The timeout of the peer's KME.
    pub(crate) timeout: Duration,
}

/// Where a step has got to.
pub(crate) enum Progress<K> {
    Waiting(Step<K>),
    /// A client's suffix, and what it has reserved.
    Started(Vec<u8>, Option<Reserved<K>>),
    /// A key, and at a server its suffix.
    Keyed(Vec<u8>, Held<K>),
    Expanded(Vec<u8>, Input<K>),
}

/// What remains to be done when the KME has delivered.
pub(crate) enum Step<K> {
    Start { date: u64 },
    Answer(answer::Reply),
    Finish(finish::Check<K>),
}

impl<K> Progress<K> {
    /// The last check of a fresh key's age. A hello may hold its key for any length of time, and the
    /// timer that drops old keys may be late.
    pub(crate) fn unless_overdue(self, cx: &Context<K>) -> Result<Self, Error> {
        match self {
            Self::Keyed(_, key) if key.age(cx.now) > cx.config.kme_of(key.peer()).longest_age() => {
                key.expire();
                Err(Error::ReservationGone)
            }
            progress => Ok(progress),
        }
    }
}

impl<K: Key> Step<K> {
    pub(crate) fn resume(
        self,
        site: &mut Site<K>,
        handshake: &mut Handshake,
        supplied: Result<Supplied<K>, Error>,
    ) -> Result<Progress<K>, Error> {
        let peer = handshake.peer.clone().unwrap_or_default();
        match self {
            Self::Start { date } => start::name_key(site, handshake, supplied, date),
            Self::Answer(reply) => reply.resume(site.peer(&peer)?, handshake, supplied),
            Self::Finish(check) => match supplied {
                Ok(Supplied::Key(key)) => check.verify(site, handshake, Some(key)),
                Ok(Supplied::Retry) => check.verify(site, handshake, None),
                other => {
                    check.discard(site);
                    Err(other.err().unwrap_or(Error::Reconfigured(peer)))
                }
            },
        }
    }
}

impl Handshake {
    /// Notes who the other end is, and fails unless this handshake may take its keys.
    /// `sae_id` may be a stranger's text.
    pub(crate) fn set_peer(&mut self, config: &Config, sae_id: &str) -> Result<Name, Error> {
        self.timeout = config.kme_of(sae_id).timeout;
        let peer = self.peer.insert(config.peer(sae_id)?.0.clone()).clone();
        match self.terms.allow(&peer) {
            true => Ok(peer),
            false => Err(Error::OtherPeer(peer)),
        }
    }

    /// Notes that the other end has shown a key of the link. A signature says more.
    pub(crate) fn proved(&mut self) {
        if self.standing == Standing::Anonymous {
            self.standing = Standing::Proved;
        }
    }

    pub(crate) fn deadline(&self) -> Time {
        self.began + self.timeout.saturating_sub(self.waited_before)
    }

    pub(crate) fn waited(&self, now: Time) -> Duration {
        self.waited_before + (now - self.began)
    }

    pub(crate) fn into_exchange(self, result: Result<KeyUse, Error>, now: Time) -> Exchange {
        Exchange {
            waited: match &result {
                Err(error) if error.is_over_budget() => self.waited_before,
                _ => self.waited(now),
            },
            group: self.group,
            side: self.side,
            flow: self.flow,
            peer: self.peer,
            hello: self.standing,
            signer: self.signer,
            result,
            step: self.id,
        }
    }
}

/// The key that a suffix in the paper's layout names, unless it is all zero.
fn named_in_paper(suffix: &[u8]) -> Result<Option<Named>, Error> {
    let uuid = Uuid::from_slice(suffix).or(Err(TrailerError::Truncated))?;
    Ok((!uuid.is_nil()).then_some(Named::Uuid(uuid)))
}

fn paper_suffix(id: &KeyId) -> Result<Vec<u8>, Error> {
    match id.parse().map(Hyphenated::into_uuid) {
        Ok(uuid) if !uuid.is_nil() => Ok(uuid.as_bytes().to_vec()),
        _ => Err(Error::NotAUuid(id.clone())),
    }
}
