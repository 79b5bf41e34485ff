//! Limits on what handshakes may cost. Forked workers share them.

use std::time::Duration;

use crate::shared::{Block, Until, Word};
use crate::{Rate, Time};

/// The longest that one unknown ID can keep others from being looked up.
const MAX_REFUSAL: Duration = Duration::from_secs(20);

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

    /// The tokens in the upper half of the bucket.
    pub(crate) fn spare(&self, now: Time) -> usize {
        let reserve = self.rate.map_or(0, |rate| rate.burst as usize / 2);
        self.available(now).saturating_sub(reserve)
    }

    /// The tokens kept for sessions of expansion: about a quarter of the bucket, and never all.
    pub(crate) fn reserve(&self) -> usize {
        self.rate.map_or(0, |rate| (rate.burst as usize + 2) / 4)
    }

    /// Takes up to `wanted` tokens, and says how many.
    pub(crate) fn take(&self, wanted: usize, now: Time) -> usize {
        let granted = |full_at| self.tokens(full_at, now).min(wanted);
        let spend = |full_at: u64| full_at.max(now.0) + self.cost(granted(full_at));
        granted(self.full_at.update(spend))
    }

    /// Takes tokens for work already done, going into debt if need be.
    pub(crate) fn charge(&self, count: usize, now: Time) {
        let cost = self.cost(count);
        self.full_at.update(|full_at| full_at.max(now.0) + cost);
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

/// Bounds the time that a whole host waits for key IDs in hellos which prove to be unknown.
///
/// A waiting nginx worker serves nobody, and a stranger can use every listed name, so a budget for
/// each peer is not enough. Names are judged by their [`Reputation`], so that a flood under some of
/// them leaves the others alone.
pub(crate) struct UnknownIds {
    /// For names under which an unknown ID came lately.
    suspects: TimeShare,
    /// For names of which nothing is known.
    newcomers: TimeShare,
    /// For the pauses in which a late key might still arrive.
    retries: TimeShare,
}

impl UnknownIds {
    pub(crate) fn new(block: &mut Block) -> Self {
        let mut share = |one_in, millis| TimeShare {
            repaid_at: block.word(),
            one_in,
            allowance: Duration::from_millis(millis),
        };
        Self {
            suspects: share(40, 50),
            newcomers: share(40, 3000),
            retries: share(100, 600),
        }
    }

    pub(crate) fn may_look_up(&self, name: &Reputation, now: Time) -> bool {
        if !name.suspect.is_set(now) {
            return name.proven.is_set(now) || self.newcomers.has_time(now);
        }
        let allowed = self.suspects.has_time(now);
        if !allowed {
            // The flood is still going on, so the name stays suspect.
            name.suspect.set(now + Reputation::SUSPECT);
        }
        allowed
    }

    pub(crate) fn may_retry(&self, name: &Reputation, now: Time) -> bool {
        name.proven.is_set(now) && !name.suspect.is_set(now) || self.retries.has_time(now)
    }

    /// Charges a lookup that found nothing: its time in `calls`, and in `pauses` between them.
    pub(crate) fn charge(&self, name: &Reputation, calls: Duration, pauses: Duration, now: Time) {
        match name.suspect.is_set(now) {
            true => self.suspects.spend(calls, now),
            false => self.newcomers.spend(calls, now),
        }
        self.retries.spend(pauses, now);
        name.suspect.set(now + Reputation::SUSPECT);
    }
}

/// How the key IDs that came under one peer's name have turned out.
pub(crate) struct Reputation {
    suspect: Until,
    proven: Until,
}

impl Reputation {
    const SUSPECT: Duration = Duration::from_secs(60);
    const PROVEN: Duration = Duration::from_secs(24 * 3600);

    pub(crate) fn new(block: &mut Block) -> Self {
        Self {
            suspect: Until(block.word()),
            proven: Until(block.word()),
        }
    }

    pub(crate) fn key_found(&self, now: Time) {
        self.proven.set(now + Self::PROVEN);
    }
}

/// Limits an activity to 1/`one_in` of each worker's time, once it has used up `allowance`.
struct TimeShare {
    repaid_at: Word,
    one_in: u32,
    allowance: Duration,
}

impl TimeShare {
    fn has_time(&self, now: Time) -> bool {
        Time(self.repaid_at.get()) - now < self.allowance * self.one_in
    }

    /// Charges `time`. Once the allowance is used up, waits that overlap count only once, since
    /// they held up different workers. A short flood thus cannot block lookups for minutes.
    fn spend(&self, time: Duration, now: Time) {
        let most = now + self.allowance * self.one_in;
        self.repaid_at.update(|before| {
            let from = Time(before).clamp(now, most);
            (from + (time * self.one_in).min(MAX_REFUSAL)).0.max(before)
        });
    }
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
