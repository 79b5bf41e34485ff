//! Limits on what handshakes may cost. Forked workers share them.

use std::time::Duration;

use crate::shared::{Block, Until, Word};
use crate::{Rate, Standing, Time};

/// An empty bucket owes at most what it gains in this time.
const MAX_DEBT: Duration = Duration::from_secs(1);
/// For this long after a proved hello, a part of the key budget is kept for such hellos.
const PROOF_MEMORY: Duration = Duration::from_secs(3600);

/// A token bucket in one word, which holds the time at which it will be full again.
pub(crate) struct Bucket {
    full_at: Word,
    /// `None` means that there is no limit.
    rate: Option<Rate>,
}

impl Bucket {
    pub(crate) fn new(full_at: Word, rate: Option<Rate>) -> Self {
        Self { full_at, rate }
    }

    /// The stored time depends on the rate, so a change of rate refills the bucket.
    pub(crate) fn set_rate(&mut self, rate: Option<Rate>) {
        if std::mem::replace(&mut self.rate, rate) != rate {
            self.full_at.update(|_| 0);
        }
    }

    pub(crate) fn available(&self, now: Time) -> usize {
        self.tokens(self.full_at.get(), now)
    }

    /// The tokens in the upper half of the bucket, which are for what no handshake waits for.
    pub(crate) fn spare(&self, now: Time) -> usize {
        let reserve = self.rate.map_or(0, |rate| rate.burst as usize / 2);
        self.available(now).saturating_sub(reserve)
    }

    /// Takes up to `wanted` tokens, and says how many.
    pub(crate) fn take(&self, wanted: usize, now: Time) -> usize {
        let granted = |full_at| self.tokens(full_at, now).min(wanted);
        let spend = |full_at: u64| full_at.max(now.0) + self.cost(granted(full_at));
        granted(self.full_at.update(spend))
    }

    /// Takes tokens for work already done, going into debt if need be.
    pub(crate) fn charge(&self, count: usize, now: Time) {
        let burst = self.rate.map_or(0, |rate| rate.burst as usize);
        let (cost, most) = (self.cost(count), (now + MAX_DEBT).0 + self.cost(burst));
        self.full_at
            .update(|full_at| most.min(full_at.max(now.0) + cost).max(full_at));
    }

    pub(crate) fn refund(&self, count: usize) {
        let cost = self.cost(count);
        self.full_at.update(|full_at| full_at.saturating_sub(cost));
    }

    fn tokens(&self, full_at: u64, now: Time) -> usize {
        self.rate.map_or(usize::MAX, |rate| {
            let spent = full_at.saturating_sub(now.0).div_ceil(self.cost(1));
            u64::from(rate.burst).saturating_sub(spent) as usize
        })
    }

    /// The microseconds that `count` tokens take to come back.
    fn cost(&self, count: usize) -> u64 {
        let interval = |rate: Rate| (1e6 / rate.per_second).ceil() as u64;
        self.rate.map_or(0, interval) * count as u64
    }
}

/// The limit on drawing keys for one peer, and who may use which part of it.
pub(crate) struct KeyBudget {
    pub(crate) keys: Bucket,
    renewals: Bucket,
    proved_lately: Until,
}

impl KeyBudget {
    pub(crate) fn new(block: &mut Block, rate: Option<Rate>) -> Self {
        Self {
            keys: Bucket::new(block.word(), rate),
            renewals: Bucket::new(Block::private().word(), rate.map(for_renewals)),
            proved_lately: Until(block.word()),
        }
    }

    pub(crate) fn set_rate(&mut self, rate: Option<Rate>) {
        self.keys.set_rate(rate);
        self.renewals.set_rate(rate.map(for_renewals));
    }

    /// Notes a proved hello. Until there has been one, nobody is there to keep keys for.
    pub(crate) fn proved(&self, now: Time) {
        self.proved_lately.set(now + PROOF_MEMORY);
    }

    /// An anonymous hello must leave the last quarter of the bucket, which is never all of it.
    pub(crate) fn available(&self, standing: Standing, now: Time) -> usize {
        let rate =
            (self.keys.rate).filter(|_| !standing.is_known() && self.proved_lately.is_set(now));
        let reserve = rate.map_or(0, |rate| (rate.burst as usize + 2) / 4);
        self.keys.available(now).saturating_sub(reserve)
    }

    /// Says whether an early renewal may draw a key now. Such renewals may use what is spare, and
    /// otherwise half of the rate.
    pub(crate) fn take_renewal(&self, now: Time) -> bool {
        self.keys.spare(now) > 0 || self.renewals.take(1, now) == 1
    }
}

fn for_renewals(rate: Rate) -> Rate {
    let (per_second, burst) = (rate.per_second / 2.0, rate.burst.div_ceil(4));
    Rate { per_second, burst }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bucket_gives_the_burst_then_the_rate() {
        let rate = Rate {
            per_second: 4.0,
            burst: 20,
        };
        let bucket = Bucket::new(Block::private().word(), Some(rate));
        let at = |millis: u64| Time(millis * 1000);
        assert_eq!(bucket.take(15, at(1000)), 15);
        assert_eq!(bucket.take(15, at(1000)), 5);
        assert_eq!(bucket.take(1, at(1249)), 0);
        assert_eq!(bucket.take(15, at(2000)), 4);
        bucket.refund(2);
        assert_eq!(bucket.available(at(2000)), 2);
        bucket.charge(6, at(2000));
        assert_eq!(bucket.available(at(3000)), 0);
        assert_eq!(bucket.available(at(3250)), 1);
        assert_eq!(bucket.available(at(900_000)), 20);
    }
}
