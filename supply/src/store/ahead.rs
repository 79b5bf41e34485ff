//! Lookahead at the client: keys that servers have announced, collected before they are needed.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use etsi_client::KeyId;
use qkdkem_hybrid::ShareDigest;
use qkdkem_hybrid::trailer::{MAX_ANNOUNCED, MAX_OFFERS, Offer, StoreName};

use super::demand::{Conditions, Demand};
use super::ledger::Held;
use super::{Active, Peer};
use crate::Origin;
use crate::sync::lock;

/// A hello that has gone unanswered for this long no longer counts as bringing keys.
const ASK_LIFETIME: Duration = Duration::from_secs(1);

/// The stores met last, the latest first.
#[derive(Default)]
pub(super) struct Ahead(Mutex<VecDeque<Source>>);

/// One server's store.
struct Source {
    name: StoreName,
    peer: Arc<Peer>,
    held: VecDeque<Held>,
    collecting: usize,
    /// What hellos under way have asked for, and when.
    asks: Vec<(Instant, u8)>,
    demand: Demand,
}

/// The keys that one hello offers. Dropping it makes them available again.
pub(crate) struct Offers {
    ahead: Arc<Ahead>,
    made: Instant,
    reserved: Vec<Reserved>,
    /// Whether a store that is in demand has no key here to be offered.
    pub(super) want: bool,
}

struct Reserved {
    store: StoreName,
    peer: Arc<Peer>,
    want: u8,
    key: Held,
}

impl Ahead {
    /// Reserves one key of each store, as the client cannot know which it is calling.
    pub(super) fn reserve(self: &Arc<Self>, active: &Active) -> Offers {
        let at = conditions(active);
        let mut offers = Offers {
            ahead: self.clone(),
            made: at.now,
            reserved: Vec::new(),
            want: false,
        };
        for source in lock(&self.0).iter_mut() {
            source.prune(at.max_age);
            let key = source.held.pop_front();
            let want = source.shortfall(at);
            let Some(key) = key else {
                offers.want |= want > 0;
                continue;
            };
            if want > 0 {
                source.asks.push((at.now, want));
            }
            offers.reserved.push(Reserved {
                store: source.name,
                peer: source.peer.clone(),
                want,
                key,
            });
        }
        offers
    }

    /// Notes a handshake with a store, and starts to collect what it announced.
    pub(super) fn met(
        self: &Arc<Self>,
        active: &Arc<Active>,
        peer: &Arc<Peer>,
        name: StoreName,
        ran_dry: bool,
        announced: Vec<KeyId>,
    ) {
        let mut sources = lock(&self.0);
        let known = sources.iter().position(|source| source.is(peer, name));
        let mut source = known
            .and_then(|index| sources.remove(index))
            .unwrap_or_else(|| Source {
                name,
                peer: peer.clone(),
                held: VecDeque::new(),
                collecting: 0,
                asks: Vec::new(),
                demand: Demand::default(),
            });
        source.demand.record(1, ran_dry, conditions(active));
        source.collecting += announced.len();
        sources.push_front(source);
        sources.truncate(MAX_OFFERS);
        drop(sources);

        if !announced.is_empty() {
            let (ahead, active, collector) = (self.clone(), active.clone(), peer.clone());
            peer.core.worker.spawn(async move {
                let count = announced.len();
                let keys = collector.collect_ahead(&active, announced).await;
                if let Some(source) = lock(&ahead.0)
                    .iter_mut()
                    .find(|source| source.is(&collector, name))
                {
                    source.collecting = source.collecting.saturating_sub(count);
                    source.held.extend(keys);
                }
            });
        }
    }

    pub(super) fn prune(&self, max_age: Duration) {
        lock(&self.0)
            .iter_mut()
            .for_each(|source| source.prune(max_age));
    }

    pub(super) fn forget(&self, gone: impl Fn(&str) -> bool) {
        lock(&self.0).retain(|source| !gone(source.peer.sae_id()));
    }

    pub(super) fn held_for(&self, peer: &Arc<Peer>) -> usize {
        lock(&self.0)
            .iter()
            .filter(|source| Arc::ptr_eq(&source.peer, peer))
            .map(|source| source.held.len())
            .sum()
    }
}

impl Source {
    fn is(&self, peer: &Arc<Peer>, name: StoreName) -> bool {
        self.name == name && Arc::ptr_eq(&self.peer, peer)
    }

    fn prune(&mut self, max_age: Duration) {
        while self
            .held
            .pop_front_if(|key| !key.is_fresh(max_age))
            .is_some()
        {}
        self.asks.retain(|(made, _)| made.elapsed() < ASK_LIFETIME);
    }

    /// How many keys to ask of this store now.
    fn shortfall(&self, at: Conditions) -> u8 {
        let plan = self.demand.plan(at);
        let asked: usize = self.asks.iter().map(|(_, count)| usize::from(*count)).sum();
        match plan
            .target
            .saturating_sub(self.held.len() + self.collecting + asked)
        {
            short if short < plan.batch.min(MAX_ANNOUNCED) => 0,
            short => short.min(MAX_ANNOUNCED) as u8,
        }
    }
}

fn conditions(active: &Active) -> Conditions {
    let settings = &active.site.settings;
    let link = active.link(Origin::Collected).ok();
    Conditions {
        now: Instant::now(),
        latency: link.map(|link| link.latency()).unwrap_or_default(),
        max_age: settings.max_key_age,
        // Keys announced while they cannot be collected would be wasted.
        limit: if link.is_some_and(|link| link.in_outage()) {
            0
        } else {
            settings.pool.max_keys
        },
    }
}

impl Offers {
    pub(super) fn is_empty(&self) -> bool {
        self.reserved.is_empty()
    }

    pub(super) fn encode(&self, digest: &ShareDigest) -> Vec<Offer<'_>> {
        let offers = self.reserved.iter().map(
            |Reserved {
                 store, want, key, ..
             }| Offer {
                store: *store,
                want: *want,
                mac: key.with(|key| digest.offer_mac(key)),
                key_id: key.id().as_str(),
            },
        );
        offers.collect()
    }

    /// The key offered to the store that has answered. It is of no further use, whether or not
    /// that store took it.
    pub(super) fn take(&mut self, peer: &Arc<Peer>, store: StoreName) -> Option<Held> {
        let index = self
            .reserved
            .iter()
            .position(|it| it.store == store && Arc::ptr_eq(&it.peer, peer))?;
        let reserved = self.reserved.swap_remove(index);
        self.withdraw(&reserved, &mut lock(&self.ahead.0));
        Some(reserved.key)
    }

    fn withdraw<'a>(
        &self,
        reserved: &Reserved,
        sources: &'a mut VecDeque<Source>,
    ) -> Option<&'a mut Source> {
        let source = sources
            .iter_mut()
            .find(|source| source.is(&reserved.peer, reserved.store))?;
        source.asks.retain(|(made, _)| *made != self.made);
        Some(source)
    }
}

impl Drop for Offers {
    fn drop(&mut self) {
        for reserved in std::mem::take(&mut self.reserved) {
            if let Some(source) = self.withdraw(&reserved, &mut lock(&self.ahead.0)) {
                source.held.push_front(reserved.key);
            }
        }
    }
}
