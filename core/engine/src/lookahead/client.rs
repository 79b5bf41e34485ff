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
use crate::{HandshakeId, Key, Name, Terms, Time};

/// After this long without a reply, the keys that a hello asked for are no longer expected.
const ASK_LIFETIME: Duration = Duration::from_secs(1);
/// How many stores are remembered.
const MAX_STORES: usize = 64;
/// A store is in use if it answered one of this many latest handshakes.
const IN_USE: u64 = 64;

/// One server process, or one agent.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Store {
    pub(crate) peer: Name,
    pub(crate) name: StoreName,
}

pub(crate) struct Client<K> {
    /// The store that answered last comes first.
    stocks: VecDeque<Stock<K>>,
    handshakes: u64,
}

/// What is held from one store.
struct Stock<K> {
    store: Store,
    held: VecDeque<Held<K>>,
    collecting: usize,
    /// What the hellos under way have asked for, and when.
    asks: Vec<(HandshakeId, Time, u8)>,
    demand: Demand,
    bursts: Bursts,
    /// The number of the last handshake that it answered.
    last_used: u64,
}

/// The keys that one hello offers. They are reserved until they are given back.
pub(crate) struct Offers<K> {
    hello: HandshakeId,
    keys: Vec<Offered<K>>,
    /// Whether a store that is in demand has no key here to be offered.
    pub(crate) want: bool,
}

struct Offered<K> {
    store: Store,
    want: u8,
    key: Held<K>,
}

impl<K> Default for Client<K> {
    fn default() -> Self {
        Self {
            stocks: VecDeque::new(),
            handshakes: 0,
        }
    }
}

impl<K: Key> Client<K> {
    /// Reserves one key of each store that may answer, as the client cannot know which it is calling.
    pub(crate) fn offer(
        &mut self,
        hello: HandshakeId,
        terms: &Terms,
        conditions: impl Fn(&Name) -> Conditions,
    ) -> Offers<K> {
        // With more stores in use than a hello has offers, many keys would expire unoffered.
        let may_answer = |stock: &&mut Stock<K>| terms.allow(&stock.store.peer);
        let crowd = self.stocks.iter_mut().filter(may_answer).nth(MAX_OFFERS);
        let may_ask = crowd.is_none_or(|stock| self.handshakes - stock.last_used >= IN_USE);
        let mut offers = Offers::none(hello);
        for (place, stock) in self.stocks.iter_mut().filter(may_answer).enumerate() {
            if offers.keys.len() == MAX_OFFERS {
                break;
            }
            let at = conditions(&stock.store.peer);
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
    pub(crate) fn give_back(&mut self, offers: Offers<K>) {
        for Offered { store, key, .. } in offers.keys {
            if let Some(stock) = self.stock(&store) {
                stock.asks.retain(|ask| ask.0 != offers.hello);
                let place = stock.held.partition_point(|other| other.is_older(&key));
                stock.held.insert(place, key);
            }
        }
    }

    /// Notes a verified handshake with `store`, and that `collecting` of the keys it announced are
    /// being collected. Returns the key that was offered to it, which is of no further use if the
    /// store did not take it.
    pub(crate) fn answered(
        &mut self,
        store: &Store,
        mut offers: Offers<K>,
        collecting: usize,
        at: Conditions,
    ) -> Option<Held<K>> {
        let known = self.stocks.iter().position(|stock| stock.store == *store);
        let known = known.and_then(|place| self.stocks.remove(place));
        let mut stock = known.unwrap_or_else(|| Stock::new(store.clone()));
        self.handshakes += 1;
        stock.last_used = self.handshakes;
        stock.demand.record(1, offers.is_empty(), at);
        stock.bursts.record(1, at.now);
        stock.asks.retain(|ask| ask.0 != offers.hello);
        stock.collecting += collecting;
        self.stocks.push_front(stock);
        self.stocks.truncate(MAX_STORES);
        offers.keys.pop().map(|offered| offered.key)
    }

    /// Ends the collection of one announced key.
    pub(crate) fn collected(&mut self, store: &Store, key: Option<Held<K>>) {
        if let Some(stock) = self.stock(store) {
            stock.collecting = stock.collecting.saturating_sub(1);
            stock.held.extend(key);
        }
    }

    /// Drops the keys that are too old, and those beyond `limit` for one store.
    pub(crate) fn expire(&mut self, max_age: impl Fn(&Name) -> Duration, limit: usize, now: Time) {
        for stock in &mut self.stocks {
            expire_old(&mut stock.held, max_age(&stock.store.peer), now);
            stock.held.truncate(limit);
        }
    }

    pub(crate) fn forget(&mut self, is_gone: impl Fn(&Name) -> bool) {
        self.stocks.retain(|stock| !is_gone(&stock.store.peer));
    }

    pub(crate) fn held_for(&self, peer: &Name) -> usize {
        let stocks = self.stocks.iter().filter(|stock| stock.store.peer == *peer);
        stocks.map(|stock| stock.held.len()).sum()
    }

    fn stock(&mut self, store: &Store) -> Option<&mut Stock<K>> {
        self.stocks.iter_mut().find(|stock| stock.store == *store)
    }
}

impl<K> Stock<K> {
    fn new(store: Store) -> Self {
        Self {
            store,
            held: VecDeque::new(),
            collecting: 0,
            asks: Vec::new(),
            demand: Demand::default(),
            bursts: Bursts::default(),
            last_used: 0,
        }
    }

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

impl<K: Key> Offers<K> {
    pub(crate) fn none(hello: HandshakeId) -> Self {
        Self {
            hello,
            keys: Vec::new(),
            want: false,
        }
    }

    pub(crate) fn forget(&mut self, has_moved: impl Fn(&Name) -> bool) {
        self.keys.retain(|it| !has_moved(&it.store.peer));
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.keys.is_empty()
    }

    pub(crate) fn encode(&self, digest: &ShareDigest) -> Vec<Offer<'_>> {
        let offers = self.keys.iter().map(|offered| Offer {
            store: offered.store.name,
            want: offered.want,
            mac: offered.key.key.offer_mac(digest),
            key_id: offered.key.id(),
        });
        offers.collect()
    }

    /// Splits off the offer to one store.
    pub(crate) fn split_off(&mut self, store: Option<&Store>) -> Self {
        let is_theirs = |offered: &mut Offered<K>| Some(&offered.store) == store;
        Self {
            keys: self.keys.extract_if(.., is_theirs).collect(),
            ..*self
        }
    }

    /// The key that is offered to one store.
    pub(crate) fn key_for(&self, store: Option<&Store>) -> Option<&Held<K>> {
        let offered = self.keys.iter().find(|it| Some(&it.store) == store)?;
        Some(&offered.key)
    }
}
