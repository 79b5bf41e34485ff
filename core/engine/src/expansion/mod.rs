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
pub(crate) use self::client::Granted;
use self::server::Sessions;
pub(crate) use self::server::{Ask, Granting, Supply};
pub(crate) use self::service::Input;
pub use self::service::Service;
use crate::context::Context;
use crate::peer::Peer;
use crate::{Key, Name, Time};

/// A host's sessions: as a client, and as a server for each peer.
pub(crate) struct Expansion<K> {
    pub(crate) client: Client<K>,
    servers: BTreeMap<Name, Sessions<K>>,
}

impl<K: Key> Expansion<K> {
    pub(crate) fn new() -> Self {
        Self {
            client: Client::new(),
            servers: BTreeMap::new(),
        }
    }

    pub(crate) fn sessions_with(&mut self, peer: &Name) -> &mut Sessions<K> {
        self.servers
            .entry(peer.clone())
            .or_insert_with(Sessions::new)
    }

    /// Takes in a hello's consent and its claim, if both ends agree to expansion.
    pub(crate) fn receive(
        &mut self,
        peer: &Peer<'_, K>,
        hello: &Trailer<'_>,
        digest: &ShareDigest,
    ) -> Option<Ask> {
        let (config, name) = (&peer.cx.config, &peer.link.name);
        let agreement = config.expansion_with(name).and(hello.agreement.as_ref())?;
        let is_exempt = agreement.exempt.contains(&Mark::of(&config.sae_id));
        let sessions = self.sessions_with(name);
        (!is_exempt).then(|| sessions.receive(agreement, &hello.claims, digest, peer.cx.now))
    }

    /// Wipes the keys that have reached their end, and ends the sessions that lack our consent.
    pub(crate) fn expire(&mut self, cx: &mut Context<K>) {
        self.client.expire(&cx.config, cx.now);
        self.servers.retain(|peer, it| it.expire(cx, peer));
    }

    pub(crate) fn forget(&mut self, cx: &mut Context<K>, is_gone: impl Fn(&Name) -> bool) {
        self.client.forget(&is_gone);
        let gone = self.servers.extract_if(.., |peer, _| is_gone(peer));
        gone.for_each(|(_, mut sessions)| sessions.clear(cx));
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
