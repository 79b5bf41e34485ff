//! Drawing: those who wait for a new key, and what the budget lets them have.

use std::collections::VecDeque;
use std::time::Duration;

use super::lookup::{Place, Rank};
use super::work::{Delivered, Ended, UnderWay};
use crate::budget::KeyBudget;
use crate::context::{Context, Supplied, Waiter};
use crate::ledger::Held;
use crate::{Cause, Delivery, Error, Failure, Record, Result, Standing, Time};

/// How long an empty KME is left alone.
const REST_WHEN_EMPTY: Duration = Duration::from_millis(200);
/// How long nothing is drawn ahead after a failed or short reply.
const PAUSE: Duration = Duration::from_secs(1);

pub(crate) struct Draws {
    /// The anonymous ones come last.
    waiters: VecDeque<Queued>,
    pub(crate) budget: KeyBudget,
    /// The link's calls, as they stood when it was last looked at.
    pub(crate) under_way: UnderWay,
    /// When it last drew, so that links take turns.
    last_draw: Time,
    /// Until this time nothing is drawn ahead.
    pub(crate) paused_until: Time,
    empty_until: Option<(Time, Failure)>,
}

struct Queued {
    waiter: Waiter,
    since: Time,
    standing: Standing,
    /// Whether it would like a key for the pool to come before its own.
    wishes: bool,
}

impl Draws {
    pub(crate) fn new(budget: KeyBudget) -> Self {
        Self {
            waiters: VecDeque::new(),
            budget,
            under_way: UnderWay::default(),
            last_draw: Time::default(),
            paused_until: Time::default(),
            empty_until: None,
        }
    }

    pub(crate) fn waiting(&self) -> usize {
        self.waiters.len()
    }

    pub(crate) fn has_drawn_lately(&self, now: Time) -> bool {
        now - self.last_draw < PAUSE
    }

    /// Fails while the KME is left alone for being empty.
    pub(crate) fn check_not_empty(&self, now: Time) -> Result<()> {
        match &self.empty_until {
            Some((until, failure)) if now < *until => Err(Error::Kme(failure.clone())),
            _ => Ok(()),
        }
    }

    pub(crate) fn rest_if_empty(&mut self, failure: &Failure, now: Time) {
        if failure.cause == Cause::Empty {
            self.empty_until = Some((now + REST_WHEN_EMPTY, failure.clone()));
        }
    }

    /// Has `waiter` wait for a draw, if the budget has a key for it and for `owed` others.
    pub(crate) fn wait(
        &mut self,
        waiter: Waiter,
        standing: Standing,
        owed: usize,
        now: Time,
    ) -> bool {
        let place = match standing.is_known() {
            true => self.known(),
            false => self.waiters.len(),
        };
        let available = self.budget.available(standing, now);
        if place + owed >= self.covered().saturating_add(available) {
            return false;
        }
        // A waiter that jumps the queue takes the next one's time, so that the queue stays sorted.
        let since = self.waiters.get(place).map_or(now, |next| next.since);
        let queued = Queued {
            waiter,
            since,
            standing,
            wishes: false,
        };
        self.waiters.insert(place, queued);
        true
    }

    /// Has a key for the pool drawn together with that of `waiter`, unless `most` are already.
    pub(crate) fn wish(&mut self, waiter: &Waiter, most: usize) {
        let wishes = self.wishes() < most;
        let theirs = self.waiters.iter_mut().filter(|it| it.waiter == *waiter);
        theirs.for_each(|it| it.wishes = wishes);
    }

    pub(crate) fn stop_waiting(&mut self, waiter: &Waiter) {
        self.waiters.retain(|it| it.waiter != *waiter);
    }

    /// How many keys to draw for the waiters, and for as many wishes as the budget allows.
    pub(crate) fn to_order(&self, now: Time) -> usize {
        let wanted = (self.waiters.len() + self.wishes()).saturating_sub(self.covered());
        let wanted = wanted.min(self.budget.available(Standing::Signed, now));
        wanted.max(self.unserved())
    }

    /// For how many of those who have no draw under way the budget can pay.
    pub(crate) fn affordable(&self, now: Time) -> usize {
        let known = self.known().saturating_sub(self.covered());
        let open = self.budget.available(Standing::Anonymous, now);
        (open.saturating_add(known)).min(self.budget.available(Standing::Proved, now))
    }

    /// Fails the waiters for whom no draw is under way, except the first `keep` of them.
    pub(crate) fn fail_unserved(&mut self, cx: &mut Context, keep: usize, error: &Error) {
        let failing = self.unserved().saturating_sub(keep);
        for Queued { waiter, .. } in self.waiters.drain(self.waiters.len() - failing..) {
            cx.resolve(waiter, Err(error.clone()));
        }
    }

    /// The place of the next draw in the KME's queue.
    pub(crate) fn place(&self) -> Place {
        let first = self.waiters.get(self.covered());
        let waiting = first.map(|it| (Rank::Waiting, it.since));
        waiting.unwrap_or((Rank::Ahead, self.last_draw))
    }

    /// Takes up to `count` keys from the budget, and says how many.
    pub(crate) fn pay(&mut self, count: usize, now: Time) -> usize {
        self.last_draw = now;
        self.budget.keys.take(count, now)
    }

    /// Ends a draw that was paid for `count` keys, of which one call can bring `most`. Returns the
    /// keys that it has brought.
    pub(crate) fn call_ended(
        &mut self,
        cx: &mut Context,
        count: usize,
        most: usize,
        ended: Ended,
    ) -> Vec<Held> {
        let (mut keys, mut spent, mut error) = (Vec::new(), 0, None);
        match ended.result {
            Ok(Delivered::Keys(delivered)) => {
                spent = delivered.len();
                for (_, key) in delivered {
                    keys.extend(key.map_err(|repeated| error = Some(repeated)));
                }
                if spent < count.min(most) {
                    self.paused_until = cx.now + PAUSE;
                }
            }
            Ok(Delivered::Stream(stream)) => {
                spent = 1;
                if let Some(Queued { waiter, .. }) = self.waiters.pop_front() {
                    cx.resolve(waiter, Ok(Supplied::Stream(stream)));
                }
            }
            Ok(Delivered::Stock(_)) => {}
            Err(failure) => {
                spent = count * usize::from(failure.delivery == Delivery::PerhapsServed);
                self.rest_if_empty(&failure, cx.now);
                // A draw that was turned away has not had its turn.
                if ended.may_retry {
                    self.last_draw = Time::default();
                }
                error = Some(Error::Kme(failure)).filter(|_| !ended.may_retry);
            }
        }
        // After a reload, the budget may not be the one that paid.
        if ended.has_same_settings {
            self.budget.keys.refund(count.saturating_sub(spent));
        }
        let Some(error) = error else { return keys };
        self.paused_until = cx.now + PAUSE;
        // Those who came after it was sent get a draw of their own.
        let earlier = self.waiters.partition_point(|it| it.since <= ended.sent);
        let failing = earlier.min(count).min(self.unserved());
        let failing = failing.saturating_sub(keys.len());
        if failing == 0 {
            cx.record(Record::BackgroundFailure("drawing ahead", error.clone()));
        }
        for Queued { waiter, .. } in self.waiters.drain(..failing) {
            cx.resolve(waiter, Err(error.clone()));
        }
        keys
    }

    /// Who gets the next key, unless the pool does. A wish yields if any waiter would go without.
    pub(crate) fn next_waiter(&mut self, now: Time) -> Option<Waiter> {
        let is_plenty = self.unserved() <= self.affordable(now);
        let goes_first = |it: &mut Queued| !(std::mem::take(&mut it.wishes) && is_plenty);
        Some(self.waiters.pop_front_if(goes_first)?.waiter)
    }

    fn unserved(&self) -> usize {
        self.waiters.len().saturating_sub(self.covered())
    }

    fn wishes(&self) -> usize {
        self.waiters.iter().filter(|it| it.wishes).count()
    }

    fn known(&self) -> usize {
        self.waiters.partition_point(|it| it.standing.is_known())
    }

    /// How many waiters the draws under way can serve. An overdue draw counts only for those who
    /// were already waiting when it was sent.
    fn covered(&self) -> usize {
        let was_waiting = |it: &Queued| it.since <= self.under_way.last_overdue_draw;
        let earlier = self.waiters.partition_point(was_waiting);
        self.under_way.ordered + self.under_way.overdue_keys.min(earlier)
    }
}
