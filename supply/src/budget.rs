//! Token buckets that forked workers share.
//!
//! A bucket is one word: the time at which it will be full again. So it needs no lock, and a
//! worker that dies cannot leave it in a bad state.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crate::settings::Rate;

pub(crate) struct Bucket<'a> {
    full_at: &'a AtomicU64,
    /// Microseconds that one token takes to come back.
    interval: u64,
    burst: u64,
    now: u64,
}

impl<'a> Bucket<'a> {
    /// The bucket in `full_at`, as it stands now.
    pub(crate) fn new(full_at: &'a AtomicU64, rate: Rate) -> Self {
        Self::at(full_at, rate, crate::monotonic_micros())
    }

    fn at(full_at: &'a AtomicU64, rate: Rate, now: u64) -> Self {
        Self {
            full_at,
            interval: (1e6 / rate.per_second).ceil() as u64,
            burst: rate.burst.into(),
            now,
        }
    }

    pub(crate) fn available(&self) -> usize {
        self.tokens(self.full_at.load(Relaxed)) as usize
    }

    /// Takes up to `wanted` tokens, and says how many.
    pub(crate) fn take(&self, wanted: usize) -> usize {
        let granted = |full_at| self.tokens(full_at).min(wanted as u64);
        granted(self.update(|full_at| full_at.max(self.now) + granted(full_at) * self.interval))
            as usize
    }

    /// Takes tokens for work already done, going into debt if need be.
    pub(crate) fn charge(&self, count: usize) {
        self.update(|full_at| full_at.max(self.now) + count as u64 * self.interval);
    }

    pub(crate) fn refund(&self, count: usize) {
        self.update(|full_at| full_at.saturating_sub(count as u64 * self.interval));
    }

    fn tokens(&self, full_at: u64) -> u64 {
        self.burst
            .saturating_sub(full_at.saturating_sub(self.now).div_ceil(self.interval))
    }

    /// Returns the value before.
    fn update(&self, change: impl Fn(u64) -> u64) -> u64 {
        let (Ok(before) | Err(before)) = self
            .full_at
            .fetch_update(Relaxed, Relaxed, |word| Some(change(word)));
        before
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gives_the_burst_then_the_rate() {
        let word = AtomicU64::new(0);
        let at = |millis: u64| {
            Bucket::at(
                &word,
                Rate {
                    per_second: 4.0,
                    burst: 20,
                },
                millis * 1000,
            )
        };
        assert_eq!(at(1000).take(15), 15);
        assert_eq!(at(1000).take(15), 5);
        assert_eq!(at(1249).take(1), 0);
        assert_eq!(at(2000).take(15), 4);
        at(2000).refund(2);
        assert_eq!(at(2000).available(), 2);
        at(2000).charge(6);
        assert_eq!(at(3000).available(), 0);
        assert_eq!(at(3250).available(), 1);
        assert_eq!(at(900_000).available(), 20);
    }
}
