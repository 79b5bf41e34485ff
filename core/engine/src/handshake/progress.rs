//! What a step works with, what it can come to, and what a hello holds between a client's two steps.

use qkdkem_hybrid::PAPER_ID_LEN;
use qkdkem_hybrid::trailer::TrailerError;
use uuid::Uuid;
use uuid::fmt::Hyphenated;

use crate::context::Supplied;
use crate::expansion::Expansion;
use crate::ledger::{Held, Input};
use crate::link::{Named, Purpose, Spare};
use crate::lookahead::Offers;
use crate::peer::{Need, Peer};
use crate::site::Site;
use crate::step::Handshake;
use crate::{Error, KeyId, Name, Result, Standing};

/// The paper's suffix for "no key".
pub(super) const NO_ID: [u8; PAPER_ID_LEN] = [0; PAPER_ID_LEN];

/// A handshake whose peer is known, with the link to that peer.
pub(crate) struct Step<'a> {
    pub(super) handshake: &'a mut Handshake,
    pub(crate) peer: Peer<'a>,
    pub(super) expansion: &'a mut Expansion,
}

impl<'a> Step<'a> {
    pub(crate) fn new(site: &'a mut Site, handshake: &'a mut Handshake) -> Result<Self> {
        let name = handshake.peer.as_deref().unwrap_or_default();
        let (peer, expansion) = site.peer_parts(name)?;
        Ok(Self {
            handshake,
            peer,
            expansion,
        })
    }

    /// No pool is filled for a service that insists on fresh keys. A stranger keeps its limits.
    pub(super) fn need(&self, standing: Standing) -> Need {
        match self.handshake.terms.is_fresh && standing.is_known() {
            true => Need::Planned,
            false => Need::Handshake(standing),
        }
    }

    /// Gives a fresh key to this handshake.
    pub(super) fn spend(&self, key: Held) -> Result<Input> {
        // A hello may hold its key for any length of time, and the timer may be late.
        if key.age(self.peer.cx.now) > self.peer.device.config.longest_age() {
            key.expire();
            return Err(Error::ReservationGone);
        }
        Ok(key.spend())
    }

    pub(super) fn keyed(self, suffix: Vec<u8>, input: Input) -> Stepped {
        self.peer.link.has_served = true;
        Ok(Progress::Keyed(suffix, input))
    }

    pub(super) fn collect(&mut self, named: Named, purpose: Purpose) -> Result<()> {
        self.peer.collect(named, purpose, self.handshake.deadline())
    }
}

/// Where a step has got to.
pub(crate) enum Progress {
    Waiting(Resume),
    /// A client's suffix, and what it has reserved.
    Started(Vec<u8>, Reserved),
    /// A key, and at a server its suffix.
    Keyed(Vec<u8>, Input),
}

pub(crate) type Stepped = Result<Progress>;

/// What remains of a step, for when the KME has delivered or the wait has failed.
pub(crate) type Resume = Box<dyn FnOnce(Step<'_>, Result<Supplied>) -> Stepped + Send>;

pub(super) fn wait(rest: Resume) -> Stepped {
    Ok(Progress::Waiting(rest))
}

/// What a hello holds until the server answers.
#[derive(Default)]
pub(crate) struct Reserved {
    /// In the client flow, the key or the stream that it names.
    pub(super) named: Option<Supplied>,
    pub(super) offers: Offers,
    pub(super) spare: Option<Spare>,
}

impl Reserved {
    /// Drops what is shared with peers that have moved to another KME, or to another name there.
    pub(crate) fn forget(&mut self, has_moved: impl Fn(&Name) -> bool) {
        self.named.take_if(|it| match it {
            Supplied::Key(key) => has_moved(key.peer()),
            Supplied::Stream(stream) => has_moved(&stream.name.peer),
            Supplied::Retry => false,
        });
        self.offers.forget(has_moved);
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.named.is_none() && self.offers.is_empty() && self.spare.is_none()
    }

    /// Gives up what no reply has used.
    pub(crate) fn release(self, site: &mut Site) {
        site.cx.lookahead.give_back(self.offers);
        // The server's KME may have lost the key that it named, and the rest of the pool.
        if let Some(Supplied::Key(key)) = self.named
            && let Ok(peer) = site.peer(key.peer())
        {
            peer.link.issued.is_in_doubt = true;
        }
    }
}

/// The key that a suffix in the paper's layout names, unless it is all zero.
pub(super) fn named_in_paper(suffix: &[u8]) -> Result<Option<Named>> {
    let uuid = Uuid::from_slice(suffix).or(Err(TrailerError::Truncated))?;
    Ok((!uuid.is_nil()).then_some(Named::Uuid(uuid)))
}

pub(super) fn paper_suffix(id: &KeyId) -> Result<Vec<u8>> {
    match id.parse().map(Hyphenated::into_uuid) {
        Ok(uuid) if !uuid.is_nil() => Ok(uuid.as_bytes().to_vec()),
        _ => Err(Error::NotAUuid(id.clone())),
    }
}
