//! Drawing: the keys kept ready for one peer, and the handshakes that wait for one.

use std::collections::VecDeque;
use std::time::Duration;

use super::workers::Workers;
use super::{Delivered, Ended};
use crate::budget::Bucket;
use crate::bursts::Bursts;
use crate::context::{Context, Supplied, Waiter};
use crate::demand::{Conditions, Demand, Plan};
use crate::kme::UnderWay;
use crate::ledger::{Held, expire_old};
use crate::loss::Issued;
use crate::shared::Block;
use crate::{Cause, Delivery, Error, Failure, Key, KmeConfig, Name, Rate, Record, Time};

/// How long an empty KME is left alone.
const REST_WHEN_EMPTY: Duration = Duration::from_millis(200);
/// How long nothing is drawn ahead after a failed or short reply.
const PAUSE: Duration = Duration::from_secs(1);
/// A pool is refilled only for this long after a key was taken, so an idle one draws nothing.
const REFILL_TIME: Duration = Duration::from_secs(3);
/// If the peer's KME loses a key younger than this, we do not take that for its expiry time.
const MIN_KME_EXPIRY: Duration = Duration::from_secs(1);
/// After the peer's KME has lost a key, the shorter age limit holds for at least this long.
const CAUTION_AFTER_LOSS: Duration = Duration::from_secs(3600);
/// How often an unanswered hello may make the next one draw a new key in place of a pooled one.
const DOUBTS: Rate = Rate {
    per_second: 0.1,
    burst: 8,
};

pub(crate) struct Pool<K> {
    ready: VecDeque<Held<K>>,
    /// Keys kept for the next burst that the peer's KME may have dropped by now. Using one directly
    /// could fail a handshake, so they are only announced.
    aged: VecDeque<Held<K>>,
    /// Those who may use the reserve come first.
    waiters: VecDeque<Queued>,
    budget: Bucket,
    /// Whether a part of the budget is reserved for sessions of expansion, and the rate limit on
    /// their renewals that are not urgent.
    pub(crate) keeps_reserve: bool,
    renewals: Bucket,
    max_age: Duration,
    max_held_age: Duration,
    demand: Demand,
    /// The bursts of hellos that use lookahead.
    pub(crate) bursts: Bursts,
    workers: Workers,
    /// When it last drew, so that pools take turns.
    pub(crate) last_draw: Time,
    /// When it may draw ahead.
    paused_until: Time,
    refills_until: Time,
    empty_until: Option<(Time, Failure)>,
    pub(crate) issued: Issued,
    /// A shorter age limit, set after the peer's KME lost a key, and until when it holds.
    learned_age: (Duration, Time),
    /// Whether the last hello that named one of these keys got no reply.
    pub(crate) is_in_doubt: bool,
    doubts: Bucket,
}

struct Queued {
    waiter: Waiter,
    since: Time,
    may_use_reserve: bool,
}

impl<K: Key> Pool<K> {
    pub(super) fn new(block: &mut Block, budget: Option<Rate>, kme: &KmeConfig) -> Self {
        Self {
            ready: VecDeque::new(),
            aged: VecDeque::new(),
            waiters: VecDeque::new(),
            keeps_reserve: false,
            renewals: Bucket::new(Block::private().word(), renewals(budget)),
            max_held_age: kme.max_held_age,
            budget: Bucket::new(block.word(), budget),
            max_age: kme.max_key_age,
            demand: Demand::default(),
            workers: Workers::new(block.word()),
            bursts: Bursts::default(),
            last_draw: Time::default(),
            paused_until: Time::default(),
            refills_until: Time::default(),
            empty_until: None,
            issued: Issued::default(),
            learned_age: Default::default(),
            is_in_doubt: false,
            doubts: Bucket::new(Block::private().word(), Some(DOUBTS)),
        }
    }

    pub(crate) fn len(&self) -> usize {
        self.ready.len()
    }

    pub(crate) fn aged(&self) -> usize {
        self.aged.len()
    }

    pub(crate) fn waiting(&self) -> usize {
        self.waiters.len()
    }

    pub(crate) fn clear(&mut self) {
        self.ready.clear();
        self.aged.clear();
    }

    pub(crate) fn max_age(&self, now: Time) -> Duration {
        self.within_learned(self.max_age, now)
    }

    fn within_learned(&self, age: Duration, now: Time) -> Duration {
        match self.learned_age {
            (learned, until) if now < until => age.min(learned),
            _ => age,
        }
    }

    pub(crate) fn is_one_of_many(&self) -> bool {
        self.workers.are_many()
    }

    /// Drops old keys, except that those drawn for the next burst move to `aged`.
    pub(crate) fn expire(&mut self, now: Time) {
        let (max_age, burst) = (self.max_age(now), self.bursts.size(self.max_held_age, now));

        while let Some(key) = self.ready.pop_front_if(|key| key.age(now) > max_age) {
            match self.bursts.was_quiet_at(key.since) && self.aged.len() < burst {
                true => self.aged.push_back(key),
                false => key.expire(),
            }
        }
        let lifetime = self.within_learned(self.max_held_age, now);
        expire_old(&mut self.aged, lifetime, now);
    }

    /// Whether the pool is so small that the next burst is expected to need all of it for
    /// announcing.
    pub(crate) fn is_for_announcing(&self, now: Time) -> bool {
        self.ready.len() + self.aged.len() <= self.bursts.size(self.max_held_age, now)
    }

    /// Takes the oldest key that is still young enough for a handshake to use directly.
    pub(crate) fn pop(&mut self, now: Time) -> Option<Held<K>> {
        self.ready
            .pop_front()
            .inspect(|key| self.issued.add(key.id(), key.age(now)))
    }

    /// The oldest key of all, if its ID is shorter than `room`.
    pub(crate) fn pop_to_announce(&mut self, room: usize, now: Time) -> Option<Held<K>> {
        let keys = if self.aged.is_empty() {
            &mut self.ready
        } else {
            &mut self.aged
        };
        let key = keys.pop_front_if(|key| key.id().len() < room);
        key.inspect(|key| self.issued.add(key.id(), key.age(now)))
    }

    pub(crate) fn record_demand(&mut self, count: usize, ran_dry: bool, at: Conditions) {
        self.workers.record();
        self.demand.record(count, ran_dry, at);
        self.refills_until = at.now + at.latency + REFILL_TIME;
    }

    /// Fails while the KME is left alone for being empty.
    pub(crate) fn check_not_empty(&self, now: Time) -> Result<(), Error> {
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

    /// Has `waiter` wait for a draw, if the budget has a key for it.
    pub(crate) fn wait(
        &mut self,
        waiter: Waiter,
        may_use_reserve: bool,
        under_way: UnderWay,
        now: Time,
    ) -> bool {
        let place = match may_use_reserve {
            true => self.privileged(),
            false => self.waiters.len(),
        };
        // A waiter that jumps the queue takes the next one's time, so that the queue stays sorted.
        let since = self.waiters.get(place).map_or(now, |next| next.since);
        self.waiters.insert(
            place,
            Queued {
                waiter,
                since,
                may_use_reserve,
            },
        );
        let is_affordable = place
            < self
                .covered(under_way)
                .saturating_add(self.affordable(under_way, now));
        if !is_affordable {
            self.waiters.remove(place);
        }
        is_affordable
    }

    fn privileged(&self) -> usize {
        self.waiters.partition_point(|it| it.may_use_reserve)
    }

    /// Says whether a renewal that is not urgent may draw a key now, and counts it. Such renewals
    /// may use the upper half of the budget's bucket, and otherwise half of its rate.
    pub(crate) fn take_renewal(&self, now: Time) -> bool {
        self.budget.spare(now) > 0 || self.renewals.take(1, now) == 1
    }

    pub(crate) fn stop_waiting(&mut self, waiter: &Waiter) {
        self.waiters.retain(|it| it.waiter != *waiter);
    }

    /// How many waiters the draws under way can serve. An overdue draw counts only for those who
    /// were already waiting when it was sent.
    fn covered(&self, under_way: UnderWay) -> usize {
        let (overdue, sent) = under_way.overdue_keys;
        under_way.ordered + overdue.min(self.waiters.partition_point(|it| it.since <= sent))
    }

    /// How many handshakes wait with no draw under way for them.
    pub(crate) fn unserved(&self, under_way: UnderWay) -> usize {
        self.waiters.len().saturating_sub(self.covered(under_way))
    }

    pub(crate) fn waiting_since(&self, under_way: UnderWay) -> Option<Time> {
        Some(self.waiters.get(self.covered(under_way))?.since)
    }

    /// Fails the waiters for whom no draw is under way, except the first `keep` of them.
    pub(crate) fn fail_unserved(
        &mut self,
        cx: &mut Context<K>,
        under_way: UnderWay,
        keep: usize,
        error: &Error,
    ) {
        let failing = self.unserved(under_way).saturating_sub(keep);
        for Queued { waiter, .. } in self.waiters.drain(self.waiters.len() - failing..) {
            cx.fail(waiter, error.clone());
        }
    }

    /// How many keys to keep: enough for the demand and the next burst, and at least `min_keys`.
    /// During a pause it is none.
    pub(crate) fn plan(&self, at: Conditions, min_keys: usize) -> Plan {
        let limit = if at.now < self.refills_until {
            at.limit
        } else {
            0
        };
        let for_burst = self.next_burst(at).saturating_sub(self.aged.len());
        match at.now < self.paused_until {
            true => Plan {
                target: 0,
                batch: 1,
            },
            false => self
                .demand
                .plan(Conditions { limit, ..at })
                .at_least(for_burst.max(min_keys)),
        }
    }

    /// How many keys to have now, for announcing in the next burst. They are drawn when a burst is over,
    /// or later if the KMEs would not keep them through a pause like the last.
    fn next_burst(&self, at: Conditions) -> usize {
        let lifetime = self.within_learned(self.max_held_age, at.now);
        let is_time = |(quiet, pause): (Time, Duration)| {
            let from = quiet + pause.saturating_sub(lifetime * 3 / 4);
            pause < self.max_held_age / 2 && (from..from + lifetime).contains(&at.now)
        };
        match self.bursts.last_pause().is_some_and(is_time) && !at.is_thrifty {
            true => self.bursts.size(self.max_held_age, at.now).min(at.limit),
            false => 0,
        }
    }

    /// How many keys to draw now. The lower half of the budget is kept for waiting handshakes, so
    /// that one worker's pool cannot starve another's.
    pub(crate) fn shortfall(&self, plan: Plan, under_way: UnderWay, now: Time) -> usize {
        let needed = self.unserved(under_way);
        let coming = self.ready.len() + under_way.ordered + under_way.overdue_keys.0;
        match (self.waiters.len() + plan.target).saturating_sub(coming) {
            short if short < plan.batch => needed,
            short => short.min(self.budget.spare(now)).max(needed),
        }
    }

    /// Takes up to `count` keys from the budget, and says how many.
    pub(crate) fn pay(&mut self, count: usize, now: Time) -> usize {
        self.last_draw = now;
        self.budget.take(count, now)
    }

    /// How many more waiters the budget can pay for, beyond those that the draws under way will
    /// serve.
    pub(crate) fn affordable(&self, under_way: UnderWay, now: Time) -> usize {
        let available = self.budget.available(now);
        let reserve = if self.keeps_reserve {
            self.budget.reserve().min(available)
        } else {
            0
        };
        available - reserve + reserve.min(self.privileged().saturating_sub(self.covered(under_way)))
    }

    /// Charges the budget for `count` keys that are read without a draw, and says whether it had
    /// them.
    pub(crate) fn pay_all(&mut self, count: usize, now: Time) -> bool {
        self.affordable(UnderWay::default(), now) >= count && self.pay(count, now) == count
    }

    /// Hands out what a draw of `count` keys has brought. It was `expected` to bring so many.
    pub(crate) fn draw_ended(
        &mut self,
        cx: &mut Context<K>,
        (count, expected): (usize, usize),
        ended: Ended<K>,
        under_way: UnderWay,
    ) {
        let (mut spent, mut error) = (0, None);
        match ended.result {
            Ok(Delivered::Keys(keys)) => {
                spent = keys.len();
                for (_, key) in keys {
                    match key {
                        Ok(key) => self.deliver(cx, key, ended.has_same_kme),
                        Err(repeated) => error = Some(repeated),
                    }
                }
                if spent < expected {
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
                if failure.delivery == Delivery::PerhapsServed {
                    spent = count;
                }
                self.rest_if_empty(&failure, cx.now);
                error = Some(Error::Kme(failure)).filter(|_| !ended.may_retry);
            }
        }
        // After a reload, the budget may not be the one that paid.
        if ended.has_same_settings {
            self.budget.refund(count.saturating_sub(spent));
        }
        let Some(error) = error else { return };
        self.paused_until = cx.now + PAUSE;
        // Those who came after it was sent get a draw of their own.
        let earlier = self.waiters.partition_point(|it| it.since <= ended.sent);
        let failing = earlier.min(count).min(self.unserved(under_way));
        if failing == 0 {
            let record = Record::BackgroundFailure("drawing ahead", error.clone());
            cx.ledger.record(record);
        }
        for Queued { waiter, .. } in self.waiters.drain(..failing) {
            cx.fail(waiter, error.clone());
        }
    }

    /// Gives a key to the handshake that has waited longest, or else keeps it.
    fn deliver(&mut self, cx: &mut Context<K>, key: Held<K>, may_keep: bool) {
        match self.waiters.pop_front() {
            Some(Queued { waiter, .. }) => {
                self.issued.add(key.id(), Duration::ZERO);
                cx.resolve(waiter, Ok(Supplied::Key(key)));
            }
            None if may_keep => self.ready.push_back(key),
            None => {}
        }
    }

    /// A hello that named a pooled key got no reply, perhaps because the server's KME has lost it.
    pub(crate) fn doubt(&mut self, now: Time) {
        self.is_in_doubt = self.is_in_doubt || self.doubts.take(1, now) == 1;
    }

    /// The peer's KME has lost a key that was pooled for `age`. Drops the pool, which it has
    /// probably lost too, and pools keys for less time in case it expires them sooner than we do.
    pub(crate) fn keys_lost_at_peer(&mut self, cx: &Context<K>, peer: &Name, age: Duration) {
        self.clear();
        self.issued = Issued::default();
        if age >= MIN_KME_EXPIRY {
            let until = cx.now + CAUTION_AFTER_LOSS.max(age * 100);
            self.learned_age = (self.within_learned(age / 2, cx.now), until);
        }
        cx.ledger.record(Record::KeysLostAtPeer(peer.clone(), age));
    }

    pub(super) fn reconfigure(&mut self, budget: Option<Rate>, kme: &KmeConfig, limit: usize) {
        (self.max_age, self.max_held_age) = (kme.max_key_age, kme.max_held_age);
        self.renewals.set_rate(renewals(budget));
        self.budget.set_rate(budget);
        self.ready.drain(..self.ready.len().saturating_sub(limit));
        self.aged.truncate(limit - self.ready.len());
        self.empty_until = None;
    }
}

fn renewals(budget: Option<Rate>) -> Option<Rate> {
    budget.map(|it| Rate {
        per_second: it.per_second / 2.0,
        burst: it.burst.div_ceil(4),
    })
}
