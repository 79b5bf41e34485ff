//! How many keys to keep ahead of need, judged from how they were taken.
//!
//! A stock must cover the keys taken while one KME call is under way, with a margin. It must also
//! be used up well before it expires, and a process that makes a few handshakes should keep none.

use std::collections::VecDeque;
use std::time::Duration;

use crate::Time;

/// Demand is measured over the length of one KME call (the horizon), but at least this long, so
/// that a fast KME is still asked in batches.
const MIN_HORIZON: Duration = Duration::from_millis(100);
/// How long a peak is remembered. With less, demand that resumes after a few seconds orders late.
const PEAK_MEMORY: Duration = Duration::from_secs(10);
/// The same for a shortage, which is a guess.
const SHORTAGE_MEMORY: Duration = Duration::from_secs(3);
/// The stock, as a multiple of the peak.
const MARGIN: f64 = 1.5;
/// The stock at which more is ordered, as a multiple of the keys taken during one call.
const REORDER: f64 = 1.35;
/// If [`Conditions::is_thrifty`], the stock is at most the keys taken lately divided by this.
const THRIFT: f64 = 16.0;

#[derive(Default)]
pub(crate) struct Demand {
    /// When keys were taken within the horizon and how many, and their sum.
    takes: VecDeque<(Time, usize)>,
    taken: usize,
    /// The most taken within one horizon.
    peak: Fading,
    /// Twice that, when the stock ran dry: clients that wait make fewer handshakes than they want.
    shortage: Fading,
    /// All keys taken, decaying with a time constant of half a key's lifetime.
    total: Fading,
}

/// What the estimate depends on, apart from the keys taken.
#[derive(Clone, Copy)]
pub(crate) struct Conditions {
    pub(crate) now: Time,
    pub(crate) latency: Duration,
    /// The most keys that one call can bring.
    pub(crate) batch_limit: usize,
    pub(crate) max_age: Duration,
    pub(crate) max_held_age: Duration,
    /// The largest stock that is allowed.
    pub(crate) limit: usize,
    /// Whether many processes keep stocks like this one, whose leftovers add up.
    pub(crate) is_thrifty: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Plan {
    /// How many keys to have in stock or on their way.
    pub(crate) target: usize,
    /// The smallest shortfall that is worth a request. It is at least 1.
    pub(crate) batch: usize,
}

impl Plan {
    /// Raises the target to `least` if it is lower. Even one missing key is then worth a request.
    pub(crate) fn at_least(self, least: usize) -> Self {
        let batch = if least > self.target { 1 } else { self.batch };
        let target = self.target.max(least);
        Self { target, batch }
    }
}

impl Demand {
    /// Notes that `count` keys were taken. `ran_dry` says that the stock did not cover the need.
    pub(crate) fn record(&mut self, count: usize, ran_dry: bool, at: Conditions) {
        let horizon = at.latency.max(MIN_HORIZON);
        let is_old = |(time, _): &mut (Time, usize)| at.now - *time > horizon;
        while let Some((_, old)) = self.takes.pop_front_if(is_old) {
            self.taken -= old;
        }
        self.takes.push_back((at.now, count));
        self.taken += count;
        let seen = self.taken as f64;
        self.peak.raise(seen, at.now, PEAK_MEMORY);
        if ran_dry {
            self.shortage.raise(2.0 * seen, at.now, SHORTAGE_MEMORY);
        }
        self.total = Fading(self.total.at(at.now, at.max_age / 2) + count as f64, at.now);
    }

    pub(crate) fn plan(&self, at: Conditions) -> Plan {
        let shortage = self.shortage.at(at.now, SHORTAGE_MEMORY);
        let peak = self.peak.at(at.now, PEAK_MEMORY).max(shortage);
        let total = self.total.at(at.now, at.max_age / 2);
        let during_a_call = peak * at.latency.div_duration_f64(at.latency.max(MIN_HORIZON));
        // Under heavy demand, each call brings all that is taken while it is under way. With less,
        // the next order would wait for this call, and come late.
        let bulk = (during_a_call + 1.0).min(1.5 * (during_a_call - 1.0));
        let bulk = bulk.clamp(0.0, (at.batch_limit - 1) as f64);
        let earned = match at.is_thrifty {
            true => total / THRIFT,
            // No stock until four keys have been taken; then half as many, and later nearly as
            // many.
            false => ((total - 1.5) / 2.0).max(total - 12.0),
        };
        let target = ((MARGIN * peak).ceil() + 1.0 + bulk).min(earned) as usize;
        let target = target.min(at.limit);
        let spare = target.saturating_sub((REORDER * during_a_call).ceil() as usize + 1);
        let batch = spare.min(target / 2).max(target / 10);
        let batch = batch.clamp(1, at.batch_limit);
        Plan { target, batch }
    }
}

/// A number that has been decaying exponentially since a time.
#[derive(Clone, Copy, Default)]
struct Fading(f64, Time);

impl Fading {
    fn raise(&mut self, least: f64, now: Time, lifetime: Duration) {
        *self = Self(self.at(now, lifetime).max(least), now);
    }

    fn at(self, now: Time, lifetime: Duration) -> f64 {
        // `f64::exp` would make every program that loads the module load the system's libm too.
        self.0 * libm::exp(-(now - self.1).div_duration_f64(lifetime))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The target after `count` takes, `gap` ms apart, and then `rest` ms of quiet.
    fn target(count: u64, gap: u64, latency: u64, rest: u64) -> usize {
        let at = |millis: u64| Conditions {
            now: Time(millis * 1000),
            latency: Duration::from_millis(latency),
            batch_limit: 1,
            max_age: Duration::from_secs(60),
            max_held_age: Duration::ZERO,
            limit: 500,
            is_thrifty: false,
        };
        let mut demand = Demand::default();
        (1..=count).for_each(|i| demand.record(1, false, at(i * gap)));
        demand.plan(at(count * gap + rest)).target
    }

    #[test]
    fn a_few_or_rare_handshakes_earn_no_stock() {
        assert_eq!(
            [1, 2, 3, 4].map(|count| target(count, 1, 100, 0)),
            [0, 0, 0, 1]
        );
        assert_eq!(target(100, 30_000, 100, 0), 0);
    }

    #[test]
    fn the_stock_follows_rate_and_latency_up_to_the_limit() {
        assert_eq!(target(600, 1000, 100, 0), 3);
        assert_eq!(target(2000, 10, 100, 0), 18);
        assert_eq!(target(2000, 10, 400, 0), 63);
        assert_eq!(target(5000, 1, 400, 0), 500);
    }

    #[test]
    fn the_stock_shrinks_when_demand_ends() {
        assert_eq!(target(2000, 10, 100, 30_000), 2);
        assert_eq!(target(2000, 10, 100, 300_000), 0);
    }
}
