//! All that is kept for a KME's link to one peer.

mod draws;
mod forecast;
mod gauge;
mod lookup;
mod lookups;
mod pool;
mod source;
mod streams;
mod work;

use std::time::Duration;

use self::draws::Draws;
use self::forecast::Forecast;
use self::gauge::Gauge;
pub(crate) use self::lookup::{Lookup, Named, Purpose};
use self::lookups::Lookups;
use self::pool::Pool;
pub(crate) use self::source::{Job, Source};
pub use self::streams::position_of;
pub(crate) use self::streams::{Role, Spare, Streams, key_id};
pub(crate) use self::work::{Delivered, Ended, Place, Rank, UnderWay};
use crate::breaker::{Breaker, Refusals};
use crate::budget::KeyBudget;
use crate::context::Context;
use crate::loss::Issued;
use crate::waits::Waits;
use crate::{Error, Key, Name, Record, Time, lookahead};

pub(crate) struct Link<K> {
    pub(crate) name: Name,
    pub(crate) source: Source<K>,
    pub(crate) draws: Draws,
    pub(crate) lookups: Lookups,
    pub(crate) pool: Pool<K>,
    pub(crate) forecast: Forecast,
    pub(crate) announced: lookahead::Server<K>,
    pub(crate) issued: Issued,
    pub(crate) gauge: Gauge,
    pub(crate) breaker: Breaker,
    pub(crate) refusals: Refusals,
    /// Whether a handshake has got a key on it.
    pub(crate) has_served: bool,
}

impl<K: Key> Link<K> {
    pub(crate) fn new(cx: &Context<K>, name: &Name) -> Self {
        let block = &mut cx.block_for(name);
        let waits = Waits::new(block, &mut cx.shared.host());
        Self {
            name: name.clone(),
            source: Source::new(name, cx.config.kme_of(name).api),
            draws: Draws::new(KeyBudget::new(block, cx.config.key_budget_of(name))),
            lookups: Lookups::new(block, &cx.config, name, waits),
            pool: Pool::new(),
            forecast: Forecast::new(block.word()),
            announced: lookahead::Server::new(),
            issued: Issued::default(),
            gauge: Gauge::default(),
            breaker: Breaker::new(block),
            refusals: Refusals::default(),
            has_served: false,
        }
    }

    /// Notes an answer, and says whether it ended an outage.
    pub(crate) fn answered(&mut self, is_for_keys: bool, now: Time) -> bool {
        self.refusals.answered(is_for_keys);
        let ends_outage = self.breaker.answered(is_for_keys, now);
        if ends_outage {
            self.pool.clear();
        }
        ends_outage
    }

    /// Whether keys that were asked for now would probably not come.
    pub(crate) fn is_in_trouble(&self, now: Time) -> bool {
        self.breaker.in_outage() || self.refusals.go_on(now)
    }

    /// The peer's KME has lost a key that was pooled for `age`, and so probably the whole pool.
    pub(crate) fn keys_lost_at_peer(&mut self, cx: &Context<K>, age: Duration) {
        self.pool.clear();
        self.issued.lost(age, cx.now);
        cx.ledger
            .record(Record::KeysLostAtPeer(self.name.clone(), age));
    }

    pub(crate) fn reconfigure(&mut self, cx: &Context<K>) {
        let (config, limit) = (&cx.config, cx.config.max_keys);
        self.breaker.retry();
        self.refusals = Refusals::default();
        self.announced
            .truncate(if config.lookahead { limit } else { 0 });
        self.pool.truncate(limit - self.announced.len());
        self.draws.budget.set_rate(config.key_budget_of(&self.name));
        self.lookups.reconfigure(config);
    }

    /// Drops all keys and streams, and what it knew of the KME. Lookups end with `error`.
    pub(crate) fn start_over(&mut self, cx: &mut Context<K>, error: &Error) {
        self.pool.clear();
        self.announced.truncate(0);
        self.lookups.fail_if(cx, error, |_| true);
        if let Some(streams) = self.source.kept_mut() {
            streams.end_all(cx, error);
        }
        self.source = Source::new(&self.name, cx.config.kme_of(&self.name).api);
        self.gauge = Gauge::default();
        self.breaker.retry();
    }

    /// The times at which a call that is put off becomes due.
    pub(crate) fn due_times(&self) -> impl Iterator<Item = Time> {
        let streams = self.source.kept().into_iter().flat_map(Streams::due_times);
        self.lookups.due_times().chain(streams)
    }

    /// How many things wait for a call.
    pub(crate) fn backlog(&self) -> usize {
        let streams = self.source.kept().map_or(0, Streams::backlog);
        self.draws.waiting() + self.lookups.len() + streams
    }
}
