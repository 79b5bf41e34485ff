//! A host's KMEs, and the way from a peer's name to its link.

use std::collections::{BTreeMap, BTreeSet};

use qkdkem_hybrid::trailer::StoreName;

use crate::context::Context;
use crate::expansion::{Expansion, Service};
use crate::kme::{Kme, any_ok};
use crate::lookahead::Offers;
use crate::peer::Peer;
use crate::shared::Block;
use crate::{Config, Error, HandshakeId, Name, Result, Shared, Stock, Terms, Time};

/// A reading of the stock covers this many peers from the top of the settings, and up to as many
/// of the peers that have been served, which take turns.
const WATCHED_PEERS: usize = 32;

pub(crate) struct Site {
    pub(crate) cx: Context,
    pub(crate) kmes: BTreeMap<Name, Kme>,
    pub(crate) expansion: Expansion,
    /// The last of the served peers whose stock was read.
    last_watched: Name,
}

/// The gauges of one peer.
#[derive(Clone, Debug)]
pub struct PeerState {
    /// The peer.
    pub name: Name,
    /// Keys in the pool.
    pub ready: usize,
    /// Keys that were announced to its clients.
    pub set_aside: usize,
    /// Keys that its servers announced.
    pub collected_ahead: usize,
    /// The keys that are expanded.
    pub expansion: Service,
    /// What the KME last said of its store.
    pub stock: Stock,
    /// Whether handshakes that need the KME may try it.
    pub is_up: bool,
}

impl Site {
    pub(crate) fn new(config: Config, shared: Shared, store: StoreName, now: Time) -> Self {
        let mut kmes = BTreeMap::new();
        for (position, (name, kme)) in config.kmes.iter().enumerate() {
            kmes.insert(name.clone(), Kme::new(name, kme, &mut shared.kme(position)));
        }
        Self {
            kmes,
            cx: Context::new(config, shared, store, now),
            expansion: Expansion::default(),
            last_watched: Name::default(),
        }
    }

    pub(crate) fn peer(&mut self, sae_id: &str) -> Result<Peer<'_>> {
        Ok(self.peer_parts(sae_id)?.0)
    }

    pub(crate) fn peer_parts(&mut self, sae_id: &str) -> Result<(Peer<'_>, &mut Expansion)> {
        let (name, config) = self.cx.config.peer(sae_id)?;
        let (name, kme) = (name.clone(), self.kmes.get_mut(&config.kme));
        let kme = kme.ok_or_else(|| Error::UnknownPeer(name.clone()))?;
        Ok((kme.peer(&mut self.cx, &name), &mut self.expansion))
    }

    /// Makes the calls that are due, and says whether that has left nothing else to follow up.
    pub(crate) fn schedule(&mut self) -> bool {
        let Self { cx, kmes, .. } = self;
        kmes.values_mut().for_each(|kme| kme.schedule(cx));
        let mut is_settled = cx.resolved.is_empty();
        while let Some(stream) = cx.ledger.next_unwanted_stream() {
            is_settled = false;
            if let Some(kme) = kmes.get_mut(&stream.kme) {
                kme.close(cx.now, stream, 1);
            }
        }
        is_settled
    }

    /// Fails if no key that these terms allow could be collected now.
    pub(crate) fn check_any_up(&self, terms: &Terms) -> Result<()> {
        let in_use = self.cx.config.kmes.keys().map(|name| &self.kmes[name]);
        let in_use = in_use.filter(|kme| kme.peers(&self.cx).any(|it| terms.allow(it)));
        any_ok(in_use.map(|kme| kme.check(&self.cx, terms)))
    }

    /// Reserves the held keys that a hello offers.
    pub(crate) fn offer(&mut self, hello: HandshakeId, terms: &Terms) -> Offers {
        let Self { cx, kmes, .. } = self;
        cx.lookahead.is_trusted = cx.is_agent && cx.config.admission_key.is_some();
        // A store is known only for as long as the link to its peer lasts.
        cx.lookahead.offer(hello, terms, |peer| {
            let kme = &kmes[&cx.config.peers[peer].kme];
            kme.links[peer].collecting(&kme.device, cx.config.max_keys, cx.now)
        })
    }

    /// Takes on new settings. Returns the peers that are gone, or have another KME or another name
    /// there. Nothing that was held for those is kept.
    pub(crate) fn reconfigure(&mut self, config: Config) -> BTreeSet<Name> {
        let Self { cx, kmes, .. } = self;
        let old = cx.reconfigure(config);
        let has_moved = |name: &&Name| {
            let (was, is) = (&old.peers[*name], cx.config.peers.get(*name));
            is.is_none_or(|is| (&is.kme, &is.kme_sae_id) != (&was.kme, &was.kme_sae_id))
                || !cx.config.kme_of(name).is_same_kme(old.kme_of(name))
        };
        let moved: BTreeSet<_> = old.peers.keys().filter(has_moved).cloned().collect();
        for (name, config) in &cx.config.kmes {
            let new = || Kme::new(name, config, &mut Block::private());
            kmes.entry(name.clone()).or_insert_with(new);
        }
        kmes.values_mut().for_each(|it| it.reconfigure(cx, &moved));
        cx.lookahead.forget(|peer| moved.contains(peer));
        self.expansion.forget(|peer| moved.contains(peer));
        self.expire();
        moved
    }

    /// Drops all keys, streams and sessions. A new `store` also keeps two copies of this engine
    /// from making the same nonces.
    pub(crate) fn start_over(&mut self, store: StoreName, error: &Error) {
        for kme in self.kmes.values_mut() {
            kme.start_over(&mut self.cx, |_| Some(error.clone()));
        }
        (self.expansion, self.cx.lookahead, self.cx.reports) = Default::default();
        self.cx.store = store;
    }

    pub(crate) fn expire(&mut self) {
        let Self { cx, expansion, .. } = self;
        cx.lookahead.expire(&cx.config, cx.now);
        cx.reports.expire(cx.now);
        expansion.expire(cx);
    }

    /// Has the stock read at every KME, and for a bounded number of peers however many there are.
    pub(crate) fn read_stock(&mut self) {
        let mut seen = BTreeSet::new();
        let mut peers: Vec<_> = self.cx.config.peers.iter().collect();
        peers.sort_by_key(|(_, it)| it.position);
        peers.retain(|(_, it)| seen.insert(&it.kme) || it.position < WATCHED_PEERS);
        let links = self.kmes.values().flat_map(|kme| kme.links.values());
        let mut served: Vec<_> = (links.filter(|it| it.has_served).map(|it| &it.name)).collect();
        served.sort_by_key(|name| (**name <= self.last_watched, *name));
        served.truncate(WATCHED_PEERS);
        self.last_watched = served.last().copied().cloned().unwrap_or_default();
        let names: Vec<_> = peers.iter().map(|it| it.0).chain(served).cloned().collect();
        for name in names {
            if let Ok(peer) = self.peer(&name) {
                peer.link.gauge.is_wanted = true;
            }
        }
    }

    pub(crate) fn peers(&self) -> impl Iterator<Item = PeerState> {
        let cx = &self.cx;
        self.kmes.values().flat_map(move |kme| {
            kme.links.iter().map(move |(name, link)| PeerState {
                name: name.clone(),
                ready: link.pool.len(),
                set_aside: link.announced.len(),
                collected_ahead: cx.lookahead.held_for(name) + link.source.streams.held(),
                expansion: self.expansion.measure(name, cx.now),
                stock: link.gauge.stock.unwrap_or_default(),
                is_up: kme.check_link(name, cx.now).is_ok(),
            })
        })
    }
}
