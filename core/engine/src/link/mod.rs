//! All that is kept for a KME's link to one peer.

mod draws;
mod forecast;
mod gauge;
mod lookup;
mod pool;
mod source;
mod streams;
mod work;

use std::time::Duration;

use self::draws::Draws;
use self::forecast::Forecast;
use self::gauge::Gauge;
pub(crate) use self::lookup::{Named, Place, Purpose, Rank, Spare};
use self::pool::Pool;
use self::source::Source;
pub use self::streams::locate;
pub(crate) use self::streams::{Role, key_id};
pub(crate) use self::work::{Delivered, Ended, Job, UnderWay};
use crate::breaker::{Breaker, Refusals};
use crate::budget::KeyBudget;
use crate::context::Context;
use crate::demand::Conditions;
use crate::device::Device;
use crate::loss::Issued;
use crate::waits::Waits;
use crate::{Error, Name, Record, Time, lookahead};

pub(crate) struct Link {
    pub(crate) name: Name,
    pub(crate) source: Source,
    pub(crate) draws: Draws,
    pub(crate) pool: Pool,
    pub(crate) forecast: Forecast,
    pub(crate) announced: lookahead::Server,
    pub(crate) issued: Issued,
    pub(crate) gauge: Gauge,
    pub(crate) breaker: Breaker,
    pub(crate) refusals: Refusals,
    /// Whether a handshake has got a key on it.
    pub(crate) has_served: bool,
}

impl Link {
    pub(crate) fn new(cx: &Context, name: &Name) -> Self {
        let block = &mut cx.block_for(name);
        let waits = Waits::new(block, &mut cx.shared.host());
        Self {
            name: name.clone(),
            source: Source::new(name, &cx.config, block.word(), waits),
            draws: Draws::new(KeyBudget::new(block, cx.config.key_budget_of(name))),
            pool: Pool::default(),
            forecast: Forecast::new(block.word()),
            announced: lookahead::Server::default(),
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

    /// What the stock of keys that are collected ahead from this peer depends on.
    pub(crate) fn collecting(&self, device: &Device, max_keys: usize, now: Time) -> Conditions {
        // Keys that are announced while they cannot be collected would be wasted.
        let is_down = device.breaker.in_outage() || self.breaker.in_outage();
        let is_down = is_down || self.refusals.go_on(now);
        let limit = if is_down { 0 } else { max_keys };
        device.conditions(device.batch.collect, limit, now)
    }

    /// Whether it has no key or stream to look after, and expects no burst within a key's `lifetime`.
    pub(crate) fn is_idle(&self, lifetime: Duration, now: Time) -> bool {
        let keys = self.pool.len() + self.announced.len();
        keys + self.forecast.bursts.size(lifetime, now) == 0 && self.source.streams.is_empty()
    }

    /// The peer's KME has lost a key that was pooled for `age`, and so probably the whole pool.
    pub(crate) fn keys_lost_at_peer(&mut self, cx: &Context, age: Duration) {
        self.pool.clear();
        self.issued.lost(age, cx.now);
        cx.record(Record::KeysLostAtPeer(self.name.clone(), age));
    }

    pub(crate) fn reconfigure(&mut self, cx: &Context) {
        let (config, limit) = (&cx.config, cx.config.max_keys);
        self.breaker.retry();
        self.refusals = Refusals::default();
        let announced = if config.lookahead { limit } else { 0 };
        self.announced.truncate(announced);
        self.pool.truncate(limit - self.announced.len());
        self.draws.budget.set_rate(config.key_budget_of(&self.name));
        self.source.reconfigure(config);
    }

    /// Drops all keys and streams, and what it knew of the KME. Lookups end with `error`.
    pub(crate) fn start_over(&mut self, cx: &mut Context, error: &Error) {
        self.pool.clear();
        self.announced.truncate(0);
        self.source.start_over(cx, error);
        self.gauge = Gauge::default();
        self.breaker.retry();
    }

    /// How many things wait for a call or a hello.
    pub(crate) fn backlog(&self) -> usize {
        self.draws.waiting() + self.source.backlog()
    }
}
