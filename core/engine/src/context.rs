//! What all parts of an engine work with.

use std::collections::VecDeque;

use aws_lc_rs::digest;
use qkdkem_hybrid::expansion::{Mark, SessionId};
use qkdkem_hybrid::trailer::StoreName;

use crate::ledger::{Held, Ledger, Stream};
use crate::shared::{Block, Shared};
use crate::{
    Call, Config, Error, HandshakeId, KeyId, Name, Record, Result, Terms, Time, lookahead, loss,
};

/// The most peers to which one hello offers a stream.
const MAX_SPARES: usize = 8;

/// The time, the settings, and the state that belongs to no single KME.
pub(crate) struct Context {
    pub(crate) now: Time,
    pub(crate) config: Config,
    pub(crate) ledger: Ledger,
    pub(crate) lookahead: lookahead::Client,
    pub(crate) reports: loss::Reports,
    /// The waiters that are to be resumed, each with its result.
    pub(crate) resolved: VecDeque<(Waiter, Result<Supplied>)>,
    /// Calls for the driver to make.
    pub(crate) calls: VecDeque<Call>,
    pub(crate) shared: Shared,
    /// Whether the peers are still those for which `shared` has room.
    has_first_config: bool,
    /// Whether this process is an agent, which lives long enough to use what it fetches.
    pub(crate) is_agent: bool,
    /// The peers that our hellos exempt from expansion, and those whose KMEs keep streams.
    pub(crate) exempt: Vec<Mark>,
    with_streams: Vec<Name>,
    /// Tells clients which of their offers are meant for this engine.
    pub(crate) store: StoreName,
    values_made: u64,
}

/// Who waits for a key.
#[derive(Clone, PartialEq, Eq)]
pub(crate) enum Waiter {
    Handshake(HandshakeId),
    /// At a server, a session of expansion with this peer.
    Session(Name, SessionId),
    /// At a client, all who want this key for expansion.
    Expanded(Name, KeyId),
}

impl From<HandshakeId> for Waiter {
    fn from(id: HandshakeId) -> Self {
        Self::Handshake(id)
    }
}

/// What a handshake can wait for.
pub(crate) enum Supplied {
    Key(Held),
    Stream(Stream),
    /// What the step needs is held by now, so it can run again.
    Retry,
}

impl Supplied {
    pub(crate) fn into_key(self) -> Result<Held> {
        match self {
            Self::Key(key) => Ok(key),
            _ => Err(Error::ReservationGone),
        }
    }
}

impl Context {
    pub(crate) fn new(config: Config, shared: Shared, store: StoreName, now: Time) -> Self {
        Self {
            now,
            exempt: exempt(&config),
            with_streams: with_streams(&config),
            config,
            store,
            values_made: 0,
            ledger: Ledger::new(shared.keys.clone()),
            lookahead: lookahead::Client::default(),
            reports: loss::Reports::default(),
            resolved: VecDeque::new(),
            calls: VecDeque::new(),
            shared,
            has_first_config: true,
            is_agent: false,
        }
    }

    /// Takes on new settings, and returns the old ones.
    pub(crate) fn reconfigure(&mut self, config: Config) -> Config {
        self.has_first_config = false;
        (self.exempt, self.with_streams) = (exempt(&config), with_streams(&config));
        std::mem::replace(&mut self.config, config)
    }

    /// Up to 32 bytes that no other engine makes, and that nobody can foresee.
    pub(crate) fn random<const N: usize>(&mut self) -> [u8; N] {
        self.values_made += 1;
        let count = self.values_made.to_be_bytes();
        let seed = [&b"random"[..], &self.shared.salt, &self.store, &count];
        let hash = digest::digest(&digest::SHA256, &seed.concat());
        std::array::from_fn(|i| hash.as_ref()[i])
    }

    /// The shared memory for a peer's link. After a reload it is private, which loses nothing: only
    /// an agent reloads, and an agent has no workers.
    pub(crate) fn block_for(&self, peer: &str) -> Block {
        match self.config.peers.get(peer) {
            Some(peer) if self.has_first_config => self.shared.peer(peer.position),
            _ => Block::private(),
        }
    }

    /// The peers to which a hello offers a stream.
    pub(crate) fn with_streams(&self, terms: &Terms) -> Vec<Name> {
        let allowed = self.with_streams.iter().filter(|it| terms.allow(it));
        allowed.take(MAX_SPARES).cloned().collect()
    }

    pub(crate) fn record(&self, record: Record) {
        self.ledger.record(record);
    }

    pub(crate) fn resolve(&mut self, waiter: impl Into<Waiter>, result: Result<Supplied>) {
        self.resolved.push_back((waiter.into(), result));
    }
}

fn exempt(config: &Config) -> Vec<Mark> {
    let exempt = config.peers.iter().filter(|(_, peer)| peer.is_exempt);
    exempt.map(|(name, _)| Mark::of(name)).collect()
}

fn with_streams(config: &Config) -> Vec<Name> {
    let mut peers: Vec<_> = config.peers.keys().cloned().collect();
    peers.retain(|name| config.kme_of(name).api.stream_life().is_some());
    peers.sort_by_key(|name| config.peers[name].position);
    peers
}
