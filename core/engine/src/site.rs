//! A host's KMEs, and the way from a peer's name to its link.

use std::collections::BTreeMap;
use std::time::Duration;

use qkdkem_hybrid::trailer::StoreName;

use crate::context::Context;
use crate::demand::Conditions;
use crate::kme::{Kme, any_ok};
use crate::lookahead::Offers;
use crate::peer::Peer;
use crate::shared::Block;
use crate::{Config, Error, HandshakeId, Key, Name, Shared, Terms, Time};

pub(crate) struct Site<K> {
    pub(crate) cx: Context<K>,
    pub(crate) kmes: BTreeMap<Name, Kme<K>>,
}

impl<K: Key> Site<K> {
    pub(crate) fn new(config: Config, shared: Shared, store: StoreName, now: Time) -> Self {
        let kmes = config
            .kmes
            .iter()
            .enumerate()
            .map(|(position, (name, kme))| {
                let kme = Kme::new(name.clone(), kme.clone(), &mut shared.kme(position));
                (name.clone(), kme)
            });
        Self {
            kmes: kmes.collect(),
            cx: Context::new(config, shared, store, now),
        }
    }

    pub(crate) fn peer(&mut self, sae_id: &str) -> Result<Peer<'_, K>, Error> {
        let (name, config) = self.cx.config.peer(sae_id)?;
        let (name, kme) = (name.clone(), self.kmes.get_mut(&config.kme));
        let kme = kme.ok_or_else(|| Error::UnknownPeer(name.clone()))?;
        Ok(kme.peer(&mut self.cx, &name))
    }

    /// Makes the calls that are due, and says whether that has left nothing else to follow up.
    pub(crate) fn schedule(&mut self) -> bool {
        let Self { cx, kmes } = self;
        kmes.values_mut().for_each(|kme| kme.schedule(cx));
        let mut is_settled = cx.resolved.is_empty();
        while let Some(stream) = cx.ledger.next_unwanted_stream() {
            is_settled = false;
            if let Some(kme) = kmes.get_mut(&stream.kme) {
                kme.close(stream, cx.now);
            }
        }
        is_settled
    }

    /// Fails if no key that these terms allow could be collected now.
    pub(crate) fn check_any_up(&self, terms: &Terms) -> Result<(), Error> {
        let in_use = self.cx.config.kmes.keys().map(|name| &self.kmes[name]);
        let in_use = in_use.filter(|kme| kme.peers(&self.cx).any(|it| terms.allow(it)));
        any_ok(in_use.map(|kme| kme.check(&self.cx, terms)))
    }

    /// Reserves the held keys that a hello offers.
    pub(crate) fn offer(&mut self, hello: HandshakeId, terms: &Terms) -> Offers<K> {
        let Self { cx, kmes } = self;
        let conditions = |peer: &Name| collecting(&cx.config, kmes, peer, cx.now);
        cx.lookahead.offer(hello, terms, conditions)
    }

    pub(crate) fn collecting(&self, peer: &Name) -> Conditions {
        collecting(&self.cx.config, &self.kmes, peer, self.cx.now)
    }

    /// Takes on new settings, and returns the peers that remain at the same KME.
    pub(crate) fn reconfigure(&mut self, config: Config) -> impl Fn(&Name) -> bool + use<K> {
        let cx = &mut self.cx;
        let old = cx.reconfigure(config);
        let mut stay = old.peers;
        stay.retain(|name, was| {
            cx.config
                .peers
                .get(name)
                .is_some_and(|it| it.kme == was.kme && it.kme_sae_id == was.kme_sae_id)
        });
        let mut unchanged = Vec::new();
        for (name, kme) in &mut self.kmes {
            if kme.reconfigure(cx, |peer| stay.contains_key(peer)) {
                unchanged.push(name.clone());
            }
        }
        for (name, config) in &cx.config.kmes {
            let new = || Kme::new(name.clone(), config.clone(), &mut Block::private());
            self.kmes.entry(name.clone()).or_insert_with(new);
        }
        cx.forget(|peer| stay.get(peer).is_none_or(|it| !unchanged.contains(&it.kme)));
        cx.expire_held_keys();
        move |peer| stay.contains_key(peer)
    }
}

/// What the stock of keys collected ahead from a peer depends on.
fn collecting<K: Key>(
    config: &Config,
    kmes: &BTreeMap<Name, Kme<K>>,
    peer: &Name,
    now: Time,
) -> Conditions {
    let mut at = Conditions {
        now,
        latency: Duration::ZERO,
        batch_limit: 1,
        max_age: config.kme_of(peer).max_key_age,
        max_held_age: config.kme_of(peer).max_held_age,
        limit: 0,
        is_thrifty: false,
    };
    if let Some(Kme { device, links, .. }) = config.peers.get(peer).and_then(|it| kmes.get(&it.kme))
    {
        (at.latency, at.batch_limit) = (device.pace.latency(), device.batch.collect);
        // Keys that are announced while they cannot be collected would be wasted.
        if !device.breaker.in_outage() && !links.get(peer).is_some_and(|it| it.is_in_trouble()) {
            at.limit = config.max_keys;
        }
    }
    at
}
