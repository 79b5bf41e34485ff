//! What a KME has said of its store of keys for one peer, and when to ask again.

use std::time::Duration;

use super::lookup::{Place, Rank};
use super::work::{Delivered, Ended};
use crate::{Delivery, Stock, Time};

/// Others use the KME too, so we hold at most its store's capacity divided by this.
const SHARE: u64 = 5;
/// The most keys held while the capacity is unknown: before the KME has been asked, and after it
/// has failed to say.
const LIMIT_UNASKED: usize = 2;
const LIMIT_UNSTATED: usize = 32;
/// A store is low when it is less than half full, unless it still has this many keys.
const PLENTY: u64 = 64;
/// A reading is stale once we have drawn what it showed above that mark, divided by this.
const STALE_SHARE: u64 = 8;
/// After this many failures in a row, a KME that has given a reading is taken to give no more.
const PATIENCE: u32 = 6;

#[derive(Default)]
pub(crate) struct Gauge {
    pub(crate) stock: Option<Stock>,
    pub(crate) drawn_since: u64,
    pub(crate) is_wanted: bool,
    next_try: Time,
    failures: u32,
}

impl Gauge {
    /// The most keys to draw ahead of need.
    pub(crate) fn limit(&self) -> usize {
        match self.stock.map(|stock| stock.capacity) {
            Some(Some(capacity @ 1..)) => (capacity / SHARE).clamp(1, u32::MAX.into()) as usize,
            None if self.failures == 0 => LIMIT_UNASKED,
            _ => LIMIT_UNSTATED,
        }
    }

    /// How many keys that no handshake needs may be drawn on the strength of this reading, or `None`
    /// if the store is low. Other hosts draw on it too, so a reading that is used up is taken again.
    pub(crate) fn surplus(&mut self, now: Time) -> Option<usize> {
        let surplus = match self.stock.map(|it| it.stored.zip(it.capacity)) {
            Some(Some((stored, capacity @ 1..))) => {
                let above = stored.checked_sub(PLENTY.min(capacity / 2));
                above.map(|it| (it / STALE_SHARE + 1).saturating_sub(self.drawn_since) as usize)
            }
            None if self.failures == 0 => Some(0),
            Some(None) if (1..PATIENCE).contains(&self.failures) => Some(0),
            _ => Some(usize::MAX),
        };
        let is_stale = self.failures > 0 || surplus.is_none_or(|it| it == 0);
        self.is_wanted |= is_stale && self.next_try <= now;
        surplus
    }

    /// The place of the next reading, if one is wanted. Those that can wait go one at a time.
    pub(crate) fn next(&self, is_urgent: bool, is_asking: bool) -> Option<Place> {
        match self.is_wanted {
            true if is_urgent && self.stock.is_none() => Some((Rank::StoreSize, self.next_try)),
            true if !is_asking => Some((Rank::Last, self.next_try)),
            _ => None,
        }
    }

    pub(crate) fn asked(&mut self, deadline: Time) {
        (self.is_wanted, self.next_try) = (false, deadline);
    }

    pub(crate) fn call_ended(&mut self, ended: &Ended, now: Time) {
        let mut most_doublings = 2;
        match &ended.result {
            Ok(Delivered::Stock(stock)) => (self.stock, self.failures) = (Some(*stock), 0),
            // The KME turned the call away, which says nothing about the store.
            _ if ended.may_retry => return (self.is_wanted, self.next_try) = (true, now),
            result => {
                // An old reading must not hold keys back once the KME gives no new one.
                self.stock.iter_mut().for_each(|it| it.stored = None);
                self.failures += 1;
                // A KME that has refused from the first probably has no status at all.
                if self.stock.is_none()
                    && matches!(result, Err(it) if it.delivery == Delivery::Answered)
                {
                    most_doublings = 10;
                }
            }
        }
        self.drawn_since = 0;
        self.next_try = now + Duration::from_millis(500 << self.failures.min(most_doublings));
    }
}
