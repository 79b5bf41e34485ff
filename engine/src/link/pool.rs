//! Drawing: the keys kept ready for one peer, and the handshakes that wait for one.

use std::collections::VecDeque;
use std::time::Duration;

use super::{Delivered, Ended};
use crate::budget::Bucket;
use crate::context::{Context, Supplied};
use crate::demand::{Conditions, Demand, Plan};
use crate::kme::UnderWay;
use crate::ledger::{Held, expire_old};
use crate::loss::Issued;
use crate::shared::{Block, Word};
use crate::{
    Cause, Config, Delivery, Error, Failure, HandshakeId, Key, KmeConfig, Name, Rate, Record, Time,
};

/// How long an empty KME is left alone.
const REST_WHEN_EMPTY: Duration = Duration::from_millis(200);
/// How long nothing is drawn ahead after a failed or short reply.
const PAUSE: Duration = Duration::from_secs(1);
/// A pool is refilled only for this long after a key was taken, so it does not outlive its demand.
const REFILL_TIME: Duration = Duration::from_secs(3);
/// A pool that serves less than one in this many of the host's handshakes is kept small.
const MANY_WORKERS: f64 = 6.0;
/// A key that was lost sooner than this is not thought to have expired.
const MIN_KME_EXPIRY: Duration = Duration::from_secs(1);
/// How long keys are pooled for less time after a peer has lost one.
const CAUTION_AFTER_LOSS: Duration = Duration::from_secs(3600);
/// How often an unanswered hello makes the next one go past the pool.
const DOUBTS: Rate = Rate {
    per_second: 0.1,
    burst: 8,
};

pub(crate) struct Pool<K> {
    ready: VecDeque<Held<K>>,
    /// The handshakes that wait, and since when.
    waiters: VecDeque<(HandshakeId, Time)>,
    budget: Bucket,
    max_age: Duration,
    demand: Demand,
    workers: Workers,
    /// When it last drew, so that pools take turns.
    pub(crate) last_draw: Time,
    /// When it may draw ahead.
    paused_until: Time,
    refills_until: Time,
    empty_until: Option<(Time, Failure)>,
    pub(crate) issued: Issued,
    /// A limit on the keys' age that a loss has taught, and until when it holds.
    learned_age: (Duration, Time),
    /// Whether the last hello that named one of these keys got no reply.
    pub(crate) is_in_doubt: bool,
    doubts: Bucket,
}

/// An estimate of how many processes share this peer's handshakes.
struct Workers {
    host_takes: Word,
    last_seen: u64,
    own_takes: u32,
    count: f64,
}

impl<K: Key> Pool<K> {
    pub(super) fn new(block: &mut Block, config: &Config, kme: &KmeConfig) -> Self {
        Self {
            ready: VecDeque::new(),
            waiters: VecDeque::new(),
            budget: Bucket::new(block.word(), config.key_budget),
            max_age: kme.max_key_age,
            demand: Demand::default(),
            workers: Workers {
                host_takes: block.word(),
                last_seen: 0,
                own_takes: 0,
                count: 1.0,
            },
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

    pub(crate) fn waiting(&self) -> usize {
        self.waiters.len()
    }

    pub(crate) fn clear(&mut self) {
        self.ready.clear();
    }

    pub(crate) fn max_age(&self, now: Time) -> Duration {
        match self.learned_age {
            (age, until) if now < until => age.min(self.max_age),
            _ => self.max_age,
        }
    }

    pub(crate) fn is_one_of_many(&self) -> bool {
        self.workers.count > MANY_WORKERS
    }

    pub(crate) fn expire(&mut self, cx: &Context<K>) {
        let max_age = self.max_age(cx.now);
        expire_old(&mut self.ready, max_age, cx.now);
    }

    /// The oldest key, if `fits` accepts it.
    pub(crate) fn pop_if(&mut self, now: Time, fits: impl Fn(&Held<K>) -> bool) -> Option<Held<K>> {
        let key = self.ready.pop_front_if(|key| fits(key))?;
        self.issued.add(key.id(), key.age(now));
        Some(key)
    }

    pub(crate) fn record_demand(&mut self, count: usize, ran_dry: bool, at: Conditions) {
        let workers = &mut self.workers;
        let seen = workers.host_takes.update(|takes| takes + 1) + 1;
        let since_last = seen - std::mem::replace(&mut workers.last_seen, seen);
        workers.own_takes = (workers.own_takes + 1).min(16);
        workers.count += (since_last.min(64) as f64 - workers.count) / f64::from(workers.own_takes);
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

    /// Whether the budget has a key for one more waiting handshake.
    pub(crate) fn can_afford_waiter(&self, under_way: UnderWay, now: Time) -> bool {
        self.waiters.len()
            < self
                .covered(under_way)
                .saturating_add(self.budget.available(now))
    }

    pub(crate) fn wait(&mut self, handshake: HandshakeId, now: Time) {
        self.waiters.push_back((handshake, now));
    }

    pub(crate) fn stop_waiting(&mut self, handshake: HandshakeId) {
        self.waiters.retain(|waiter| waiter.0 != handshake);
    }

    /// How many waiters the draws under way can serve. An overdue one is left to those who were
    /// waiting when it was sent.
    fn covered(&self, under_way: UnderWay) -> usize {
        let (overdue, sent) = under_way.overdue_keys;
        under_way.ordered + overdue.min(self.waiters.partition_point(|waiter| waiter.1 <= sent))
    }

    /// How many handshakes wait with no draw under way for them.
    pub(crate) fn unserved(&self, under_way: UnderWay) -> usize {
        self.waiters.len().saturating_sub(self.covered(under_way))
    }

    pub(crate) fn waiting_since(&self, under_way: UnderWay) -> Option<Time> {
        Some(self.waiters.get(self.covered(under_way))?.1)
    }

    /// Fails the latest waiters that have no draw, and spares the first `keep` of them.
    pub(crate) fn fail_unserved(
        &mut self,
        cx: &mut Context<K>,
        under_way: UnderWay,
        keep: usize,
        error: &Error,
    ) {
        let failing = self.unserved(under_way).saturating_sub(keep);
        for (handshake, _) in self.waiters.drain(self.waiters.len() - failing..) {
            cx.fail(handshake, error.clone());
        }
    }

    pub(crate) fn plan(&self, at: Conditions) -> Plan {
        let may_draw = (self.paused_until..self.refills_until).contains(&at.now);
        let limit = if may_draw { at.limit } else { 0 };
        self.demand.plan(Conditions { limit, ..at })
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

    pub(crate) fn affordable(&self, now: Time) -> usize {
        self.budget.available(now)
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
                if let Some((handshake, _)) = self.waiters.pop_front() {
                    let stream = Supplied::Stream(stream);
                    cx.resolved.push_back((handshake, Ok(stream)));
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
        let earlier = self
            .waiters
            .partition_point(|waiter| waiter.1 <= ended.sent);
        let failing = earlier.min(count).min(self.unserved(under_way));
        if failing == 0 {
            let record = Record::BackgroundFailure("drawing ahead", error.clone());
            cx.ledger.record(record);
        }
        for (handshake, _) in self.waiters.drain(..failing) {
            cx.fail(handshake, error.clone());
        }
    }

    /// Gives a key to the handshake that has waited longest, or else keeps it.
    fn deliver(&mut self, cx: &mut Context<K>, key: Held<K>, may_keep: bool) {
        match self.waiters.pop_front() {
            Some((handshake, _)) => {
                self.issued.add(key.id(), Duration::ZERO);
                cx.resolved.push_back((handshake, Ok(Supplied::Key(key))));
            }
            None if may_keep => self.ready.push_back(key),
            None => {}
        }
    }

    /// A hello that named a pooled key got no reply, perhaps because the server's KME has lost it.
    pub(crate) fn doubt(&mut self, now: Time) {
        self.is_in_doubt = self.is_in_doubt || self.doubts.take(1, now) == 1;
    }

    /// The peer's KME has lost a key that was pooled for `age`, and so probably these too. It may
    /// keep keys for less time than we do.
    pub(crate) fn keys_lost_at_peer(&mut self, cx: &Context<K>, peer: &Name, age: Duration) {
        self.clear();
        self.issued = Issued::default();
        if age >= MIN_KME_EXPIRY {
            self.learned_age = (
                self.max_age(cx.now).min(age / 2),
                cx.now + CAUTION_AFTER_LOSS,
            );
        }
        cx.ledger.record(Record::KeysLostAtPeer(peer.clone(), age));
    }

    pub(super) fn reconfigure(&mut self, config: &Config, kme: &KmeConfig, limit: usize) {
        self.max_age = kme.max_key_age;
        self.budget.set_rate(config.key_budget);
        self.ready.drain(..self.ready.len().saturating_sub(limit));
        self.empty_until = None;
    }
}
