//! One step of one handshake, while it is under way.

use std::time::Duration;

use qkdkem_hybrid::{Group, ShareDigest, Side};

use crate::context::Waiter;
use crate::{
    Config, Error, Exchange, Flow, HandshakeId, KeyUse, Name, Result, Standing, Terms, Time,
};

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
    /// Whose key it waits for, if that is not its own.
    pub(crate) awaits: Option<Waiter>,
}

impl Handshake {
    /// Notes who the other end is, and fails unless this handshake may take its keys.
    /// `sae_id` may be a stranger's text.
    pub(crate) fn set_peer(&mut self, config: &Config, sae_id: &str) -> Result<Name> {
        self.timeout = config.kme_of(sae_id).timeout;
        let peer = self.peer.insert(config.peer(sae_id)?.0.clone()).clone();
        match self.terms.allow(&peer) {
            true => Ok(peer),
            false => Err(Error::OtherPeer(peer)),
        }
    }

    pub(crate) fn deadline(&self) -> Time {
        self.began + self.timeout.saturating_sub(self.waited_before)
    }

    pub(crate) fn waited(&self, now: Time) -> Duration {
        self.waited_before + (now - self.began)
    }

    pub(crate) fn into_exchange(self, result: Result<KeyUse>, now: Time) -> Exchange {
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
