//! What all parts of an engine work with.

use std::collections::VecDeque;

use crate::budget::UnknownIds;
use crate::ledger::{Held, Ledger, Stream};
use crate::shared::{Block, Shared};
use crate::{Call, Config, Error, HandshakeId, Key, Name, Time, lookahead, loss};

/// The time, the settings, and the state that belongs to no single KME.
pub(crate) struct Context<K> {
    pub(crate) now: Time,
    pub(crate) config: Config,
    pub(crate) ledger: Ledger,
    pub(crate) unknown_ids: UnknownIds,
    pub(crate) lookahead: lookahead::Client<K>,
    pub(crate) reports: loss::Reports,
    /// Waiting handshakes whose wait is over.
    pub(crate) resolved: VecDeque<(HandshakeId, Result<Supplied<K>, Error>)>,
    /// Calls for the driver to make.
    pub(crate) calls: VecDeque<Call>,
    pub(crate) shared: Shared,
    /// Whether the peers are still those for which `shared` has room.
    pub(crate) has_first_config: bool,
}

/// What a handshake can wait for.
pub(crate) enum Supplied<K> {
    Key(Held<K>),
    Stream(Stream),
}

impl<K: Key> Context<K> {
    pub(crate) fn new(config: Config, shared: Shared, now: Time) -> Self {
        Self {
            now,
            config,
            ledger: Ledger::new(shared.keys.clone()),
            unknown_ids: UnknownIds::new(&mut shared.host()),
            lookahead: lookahead::Client::default(),
            reports: loss::Reports::default(),
            resolved: VecDeque::new(),
            calls: VecDeque::new(),
            shared,
            has_first_config: true,
        }
    }

    /// The words for a peer's link. Only an agent reloads, and it has no workers to share with.
    pub(crate) fn block_for(&self, peer: &str) -> Block {
        match self.config.peers.get(peer) {
            Some(peer) if self.has_first_config => self.shared.peer(peer.position),
            _ => Block::private(),
        }
    }

    pub(crate) fn expire_held_keys(&mut self) {
        let config = &self.config;
        let limit = if config.lookahead { config.max_keys } else { 0 };
        let max_age = |peer: &Name| config.kme_of(peer).max_key_age;
        self.lookahead.expire(max_age, limit, self.now);
    }

    pub(crate) fn fail(&mut self, handshake: HandshakeId, error: Error) {
        self.resolved.push_back((handshake, Err(error)));
    }
}
