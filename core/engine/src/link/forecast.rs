//! How many keys a pool should hold, judged from its demand and its bursts.

use std::time::Duration;

use crate::Time;
use crate::bursts::Bursts;
use crate::demand::{Conditions, Demand, Plan};
use crate::shared::Word;

/// A pool is refilled only for this long after a key was taken, so an idle one draws nothing.
const REFILL_TIME: Duration = Duration::from_secs(3);
/// A pool that serves less than one in this many of the host's handshakes is kept small.
const MANY: f64 = 6.0;

pub(crate) struct Forecast {
    demand: Demand,
    /// The bursts of hellos that use lookahead.
    pub(crate) bursts: Bursts,
    refills_until: Time,
    /// How often the host has taken keys, and how often it had when this process last did.
    host_takes: Word,
    last_seen: u64,
    /// An estimate of how many processes share the demand, and the number of takes behind it.
    workers: f64,
    samples: u32,
}

impl Forecast {
    pub(crate) fn new(host_takes: Word) -> Self {
        Self {
            demand: Demand::default(),
            bursts: Bursts::default(),
            refills_until: Time::default(),
            host_takes,
            last_seen: 0,
            workers: 1.0,
            samples: 0,
        }
    }

    /// Notes that `count` keys were taken. `ran_dry` says that the pool did not cover the need.
    pub(crate) fn record(&mut self, count: usize, ran_dry: bool, at: Conditions) {
        self.demand.record(count, ran_dry, at);
        self.refills_until = at.now + at.latency + REFILL_TIME;
        let seen = self.host_takes.update(|takes| takes + 1) + 1;
        let since_last = seen - std::mem::replace(&mut self.last_seen, seen);
        self.samples = (self.samples + 1).min(16);
        self.workers += (since_last.min(64) as f64 - self.workers) / f64::from(self.samples);
    }

    pub(crate) fn is_in_demand(&self, now: Time) -> bool {
        now < self.refills_until
    }

    pub(crate) fn is_one_of_many(&self) -> bool {
        self.workers > MANY
    }

    /// How many keys to have ready, beside `aged` ones that the KMEs keep for `lifetime`.
    pub(crate) fn plan(&self, mut at: Conditions, aged: usize, lifetime: Duration) -> Plan {
        let for_burst = self.next_burst(at, lifetime).saturating_sub(aged);
        if !self.is_in_demand(at.now) {
            at.limit = 0;
        }
        self.demand.plan(at).at_least(for_burst)
    }

    /// How many keys to have now, for announcing in the next burst. They are drawn when a burst is over,
    /// or later if the KMEs would not keep them through a pause like the last.
    fn next_burst(&self, at: Conditions, lifetime: Duration) -> usize {
        let is_time = |(quiet, pause): (Time, Duration)| {
            let from = quiet + pause.saturating_sub(lifetime * 3 / 4);
            pause < at.max_held_age / 2 && (from..from + lifetime).contains(&at.now)
        };
        match self.bursts.last_pause().is_some_and(is_time) && !at.is_thrifty {
            true => self.bursts.size(at.max_held_age, at.now).min(at.limit),
            false => 0,
        }
    }
}
