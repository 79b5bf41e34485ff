//! Expansion: a key that serves many handshakes, each with an input of its own derived from it.
//! `docs/protocol.md` has the messages.

mod client;
mod server;
mod service;
mod session;
mod window;

use std::collections::BTreeMap;

use qkdkem_hybrid::expansion::Mark;
use qkdkem_hybrid::{ShareDigest, Trailer};

use self::client::Client;
use self::server::Sessions;
pub(crate) use self::server::{Ask, Granting, Supply};
pub use self::service::Service;
use crate::context::{Context, Waiter};
use crate::ledger::Held;
use crate::peer::Peer;
use crate::{Name, Result, Time};

/// A host's sessions: as a client, and as a server for each peer.
#[derive(Default)]
pub(crate) struct Expansion {
    pub(crate) client: Client,
    servers: BTreeMap<Name, Sessions>,
}

impl Expansion {
    pub(crate) fn sessions_with(&mut self, peer: &Name) -> &mut Sessions {
        self.servers.entry(peer.clone()).or_default()
    }

    /// Takes in a hello's consent and its claim, if both ends agree to expansion.
    pub(crate) fn receive(
        &mut self,
        peer: &Peer<'_>,
        hello: &Trailer<'_>,
        digest: &ShareDigest,
    ) -> Option<Ask> {
        let (config, name) = (&peer.cx.config, &peer.link.name);
        let agreement = config.expansion_with(name).and(hello.agreement.as_ref())?;
        let is_exempt = agreement.exempt.contains(&Mark::of(&config.sae_id));
        let sessions = (!is_exempt).then(|| self.sessions_with(name))?;
        sessions.receive(hello, digest, peer.cx.now)
    }

    /// Takes in the key that a session has waited for. The result is for the steps that wait too.
    pub(crate) fn supplied(&mut self, cx: &Context, to: &Waiter, key: Result<Held>) -> Result<()> {
        match to {
            Waiter::Session(peer, id) => self.sessions_with(peer).supplied(cx, *id, key),
            Waiter::Expanded(peer, id) => self.client.collected((peer.clone(), id.clone()), key),
            Waiter::Handshake(_) => Ok(()),
        }
    }

    /// Wipes the keys that have reached their end, and ends the sessions that lack our consent.
    pub(crate) fn expire(&mut self, cx: &Context) {
        self.client.expire(&cx.config, cx.now);
        self.servers.retain(|peer, it| it.expire(cx, peer));
    }

    pub(crate) fn forget(&mut self, is_gone: impl Fn(&Name) -> bool) {
        self.client.forget(&is_gone);
        self.servers.retain(|peer, _| !is_gone(peer));
    }

    pub(crate) fn measure(&self, peer: &Name, now: Time) -> Service {
        let mut service = Service::default();
        self.client.measure(peer, &mut service, now);
        if let Some(sessions) = self.servers.get(peer) {
            sessions.measure(&mut service, now);
        }
        service
    }
}
