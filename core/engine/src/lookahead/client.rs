//! Lookahead at the client: keys that servers have announced, collected before they are needed.
//!
//! Anyone can send a reply, so nothing here changes until a reply's key tag has verified.

use std::collections::VecDeque;
use std::time::Duration;

use qkdkem_hybrid::ShareDigest;
use qkdkem_hybrid::trailer::{MAX_ANNOUNCED, MAX_OFFERS, Offer, StoreName};

use crate::bursts::Bursts;
use crate::demand::{Conditions, Demand};
use crate::ledger::{Held, expire_old};
use crate::{Config, HandshakeId, Name, Terms, Time};

/// After this long without a reply, the keys that a hello asked for are no longer expected.
const ASK_LIFETIME: Duration = Duration::from_secs(1);
/// How many stores are remembered.
const MAX_STORES: usize = 64;
/// A store is in use if it answered one of this many latest handshakes.
const IN_USE: u64 = 64;

/// One server process or agent, by its peer and its name.
type Store = (Name, StoreName);

#[derive(Default)]
pub(crate) struct Client {
    /// The store that answered last comes first.
    stocks: VecDeque<Stock>,
    handshakes: u64,
    /// Whether servers draw keys for this client before it has shown any demand.
    pub(crate) is_trusted: bool,
}

/// What is held from one store.
#[derive(Default)]
struct Stock {
    store: Store,
    held: VecDeque<Held>,
    collecting: usize,
    /// What the hellos under way have asked for, and when.
    asks: Vec<(HandshakeId, Time, u8)>,
    demand: Demand,
    bursts: Bursts,
    /// The number of the last handshake that it answered.
    last_used: u64,
}

/// The keys that one hello offers. They are reserved until they are given back.
#[derive(Default)]
pub(crate) struct Offers {
    hello: HandshakeId,
    keys: Vec<Offered>,
    /// Whether a store that is in demand has no key here to be offered.
    pub(crate) want: bool,
}

struct Offered {
    store: Store,
    want: u8,
    key: Held,
}

impl Client {
    /// Reserves one key of each store that may answer, as the client cannot know which it is calling.
    pub(crate) fn offer(
        &mut self,
        hello: HandshakeId,
        terms: &Terms,
        conditions: impl Fn(&Name) -> Conditions,
    ) -> Offers {
        // With more stores in use than a hello has offers, many keys would expire unoffered.
        let may_answer = |stock: &&mut Stock| terms.allow(&stock.store.0);
        let crowd = self.stocks.iter_mut().filter(may_answer).nth(MAX_OFFERS);
        let may_ask = crowd.is_none_or(|stock| self.handshakes - stock.last_used >= IN_USE);
        let is_first = !self.stocks.iter().any(|it| terms.allow(&it.store.0));
        let (keys, want) = (Vec::new(), self.is_trusted && is_first);
        let mut offers = Offers { hello, keys, want };
        for (place, stock) in self.stocks.iter_mut().filter(may_answer).enumerate() {
            if offers.keys.len() == MAX_OFFERS {
                break;
            }
            let at = conditions(&stock.store.0);
            expire_old(&mut stock.held, at.max_held_age, at.now);
            stock.asks.retain(|ask| at.now - ask.1 < ASK_LIFETIME);
            let key = stock.held.pop_front();
            let want = match may_ask && place < MAX_OFFERS {
                true => stock.shortfall(at),
                false => 0,
            };
            let Some(key) = key else {
                offers.want |= want > 0;
                continue;
            };
            if want > 0 {
                stock.asks.push((hello, at.now, want));
            }
            let store = stock.store.clone();
            offers.keys.push(Offered { store, want, key });
        }
        offers
    }

    /// Makes offered keys available again.
    pub(crate) fn give_back(&mut self, offers: Offers) {
        for Offered { store, key, .. } in offers.keys {
            if let Some(stock) = self.stock(&store) {
                stock.asks.retain(|ask| ask.0 != offers.hello);
                let place = stock.held.partition_point(|other| other.since < key.since);
                stock.held.insert(place, key);
            }
        }
    }

    /// Notes a verified handshake with `store`, and that `collecting` of the keys it announced are
    /// being collected. Returns the key that was offered to it, which is of no further use if the
    /// store did not take it.
    pub(crate) fn answered(
        &mut self,
        store: Store,
        mut offers: Offers,
        collecting: usize,
        at: Conditions,
    ) -> Option<Held> {
        let known = self.stocks.iter().position(|stock| stock.store == store);
        let known = known.and_then(|place| self.stocks.remove(place));
        let mut stock = known.unwrap_or_default();
        self.handshakes += 1;
        (stock.store, stock.last_used) = (store, self.handshakes);
        stock.demand.record(1, offers.is_empty(), at);
        stock.bursts.record(1, self.is_trusted, at.now);
        stock.asks.retain(|ask| ask.0 != offers.hello);
        stock.collecting += collecting;
        self.stocks.push_front(stock);
        self.stocks.truncate(MAX_STORES);
        offers.keys.pop().map(|offered| offered.key)
    }

    /// Ends the collection of one announced key.
    pub(crate) fn collected(&mut self, store: &Store, key: Option<Held>) {
        if let Some(stock) = self.stock(store) {
            stock.collecting = stock.collecting.saturating_sub(1);
            stock.held.extend(key);
        }
    }

    /// Drops the keys that are too old, and those beyond the limit for one store.
    pub(crate) fn expire(&mut self, config: &Config, now: Time) {
        let limit = if config.lookahead { config.max_keys } else { 0 };
        for stock in &mut self.stocks {
            let max_age = config.kme_of(&stock.store.0).max_held_age;
            expire_old(&mut stock.held, max_age, now);
            stock.held.truncate(limit);
        }
    }

    pub(crate) fn forget(&mut self, is_gone: impl Fn(&Name) -> bool) {
        self.stocks.retain(|stock| !is_gone(&stock.store.0));
    }

    pub(crate) fn held_for(&self, peer: &Name) -> usize {
        let stocks = self.stocks.iter().filter(|stock| stock.store.0 == *peer);
        stocks.map(|stock| stock.held.len()).sum()
    }

    fn stock(&mut self, store: &Store) -> Option<&mut Stock> {
        self.stocks.iter_mut().find(|stock| stock.store == *store)
    }
}

impl Stock {
    /// How many keys to ask of this store now.
    fn shortfall(&self, at: Conditions) -> u8 {
        let next_burst = self.bursts.size(at.max_held_age, at.now).min(at.limit);
        let plan = self.demand.plan(at).at_least(next_burst);
        let asked: usize = self.asks.iter().map(|ask| usize::from(ask.2)).sum();
        let coming = self.held.len() + self.collecting + asked;
        match plan.target.saturating_sub(coming).min(MAX_ANNOUNCED) {
            short if short < plan.batch.min(MAX_ANNOUNCED) => 0,
            short => short as u8,
        }
    }
}

impl Offers {
    pub(crate) fn forget(&mut self, has_moved: impl Fn(&Name) -> bool) {
        self.keys.retain(|it| !has_moved(&it.store.0));
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.keys.is_empty()
    }

    pub(crate) fn encode(&self, digest: &ShareDigest) -> Vec<Offer<'_>> {
        let offers = self.keys.iter().map(|offered| Offer {
            store: offered.store.1,
            want: offered.want,
            mac: offered.key.key.offer_mac(digest),
            key_id: offered.key.id(),
        });
        offers.collect()
    }

    /// Splits off the offer to one store.
    pub(crate) fn split_off(&mut self, store: Option<Store>) -> Self {
        let is_theirs = |it: &mut Offered| Some(&it.store) == store.as_ref();
        let keys = self.keys.extract_if(.., is_theirs).collect();
        Self { keys, ..*self }
    }

    /// The key of an offer that has been split off.
    pub(crate) fn key(&self) -> Option<&Held> {
        Some(&self.keys.first()?.key)
    }
}
