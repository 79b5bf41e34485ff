//! What can be done with one peer: by a handshake, which needs keys, and by the scheduler, which
//! needs to know the next call.

use std::time::Duration;

use qkdkem_hybrid::ShareDigest;
use qkdkem_hybrid::trailer::{Offer, StoreName};
use uuid::Uuid;

use crate::breaker::FAILURES_TO_OPEN;
use crate::context::{Context, Waiter};
use crate::demand::Conditions;
use crate::kme::{Device, Job, UnderWay};
use crate::ledger::{Held, Stream};
use crate::link::{Delivered, Ended, Link, Lookup, Named, Purpose, Rank};
use crate::{Error, HandshakeId, Key, KeyId, Request, Time};

/// The bytes of a trailer that announcements may fill.
const ANNOUNCEMENT_ROOM: usize = 6 << 10;
/// The largest pool from a kept stream. It is small, since the other end must read and discard each
/// pooled key that is never used.
const MAX_POOL_FROM_STREAM: usize = 8;
/// The longest that an announced key is looked for.
const MAX_AHEAD_TIME: Duration = Duration::from_secs(5);

/// One link, with all that decisions about it depend on.
pub(crate) struct Peer<'a, K> {
    pub(crate) cx: &'a mut Context<K>,
    pub(crate) device: &'a mut Device,
    pub(crate) link: &'a mut Link<K>,
    pub(crate) under_way: UnderWay,
}

/// A call that a link would like to make.
pub(crate) enum Work {
    Status,
    Draw(usize),
    Lookups(Option<usize>),
    Stream(Uuid),
}

impl<K: Key> Peer<'_, K> {
    /// A new key from the pool, or `None` if the handshake must wait for one. With `wants_fresh` it
    /// waits for a new draw even if the pool has keys, unless no draw can be made.
    pub(crate) fn draw(
        &mut self,
        waiter: impl Into<Waiter>,
        wants_fresh: bool,
    ) -> Result<Option<Held<K>>, Error> {
        let (now, at) = (self.cx.now, self.drawing());
        self.link.pool.expire(now);
        let has_keys = self.link.pool.len() > 0;
        let wait = (!has_keys || wants_fresh).then(|| self.wait(waiter.into(), false));
        match wait {
            Some(Ok(())) if has_keys => Ok(None),
            Some(wait) if !has_keys => wait.map(|()| {
                self.link.pool.record_demand(1, true, at);
                None
            }),
            _ => {
                self.link.pool.record_demand(1, false, at);
                Ok(self.link.pool.pop(now))
            }
        }
    }

    /// The same for a proven session of expansion, which plans its own keys and goes before others.
    pub(crate) fn draw_for_session(
        &mut self,
        waiter: Waiter,
        wants_fresh: bool,
        is_urgent: bool,
    ) -> Result<Option<Held<K>>, Error> {
        let (pool, now) = (&mut self.link.pool, self.cx.now);
        pool.expire(now);
        if !wants_fresh && let Some(key) = pool.pop(now) {
            return Ok(Some(key));
        }
        if !is_urgent && !pool.take_renewal(now) {
            return Err(Error::KeyBudget(self.link.name.clone()));
        }
        self.wait(waiter, true).map(|()| None)
    }

    fn wait(&mut self, waiter: Waiter, may_use_reserve: bool) -> Result<(), Error> {
        self.link.pool.check_not_empty(self.cx.now)?;
        self.check_up()?;
        match self
            .link
            .pool
            .wait(waiter, may_use_reserve, self.under_way, self.cx.now)
        {
            true => Ok(()),
            false => Err(Error::KeyBudget(self.link.name.clone())),
        }
    }

    /// Charges the key budget for keys that are read from a stream without a draw.
    pub(crate) fn pay(&mut self, count: usize) -> Result<(), Error> {
        self.check_up()?;
        match self.link.pool.pay_all(count, self.cx.now) {
            true => Ok(()),
            false => Err(Error::KeyBudget(self.link.name.clone())),
        }
    }

    /// Has the key with this ID collected. An ID is honoured once.
    pub(crate) fn collect(
        &mut self,
        named: Named,
        purpose: Purpose,
        deadline: Time,
    ) -> Result<(), Error> {
        let is_from_hello = matches!(purpose, Purpose::Hello { .. });
        let named = match named {
            Named::Spelled(id) if self.device.config.keeps_streams() && !is_from_hello => {
                return self.link.streams.collect(self.cx, &id, purpose, deadline);
            }
            Named::Spelled(id) if self.device.config.opens_streams => {
                let uuid = Uuid::try_parse(&id).ok().filter(|uuid| !uuid.is_nil());
                Named::Uuid(uuid.ok_or(Error::NotAStream(id))?)
            }
            named => named,
        };
        let lookup = Lookup::new(named, purpose, self.device, (self.cx.now, deadline));
        let (peer, id) = (self.link.name.clone(), lookup.id().clone());
        if !self.device.config.allows_repeats && self.cx.ledger.was_collected(&peer, &id) {
            return Err(Error::RepeatedId { peer, id });
        }
        self.check_up()?;
        if self.device.config.opens_streams && !self.device.config.keeps_streams() {
            self.link.pool.check_not_empty(self.cx.now)?;
        }
        self.link.lookups.check_budget(self.cx, &lookup)?;
        self.link.lookups.push(lookup);
        Ok(())
    }

    /// Has announced keys collected in the background, and says how many.
    pub(crate) fn collect_ahead(&mut self, store: StoreName, ids: Vec<KeyId>) -> usize {
        let deadline = self.cx.now + self.device.config.timeout.min(MAX_AHEAD_TIME);
        let collect = |id| self.collect(Named::Spelled(id), Purpose::Ahead(store), deadline);
        ids.into_iter().flat_map(collect).count()
    }

    /// Has the key of the client's own stream read, now that the server has joined it.
    pub(crate) fn read(
        &mut self,
        stream: Stream,
        handshake: HandshakeId,
        deadline: Time,
    ) -> Result<(), Error> {
        self.check_up()?;
        let (named, times) = (
            Named::Spelled(stream.name.id.clone()),
            (self.cx.now, deadline),
        );
        let lookup = Lookup::new(named, Purpose::OwnStream(handshake), self.device, times);
        self.link.lookups.push(lookup.with_stream(stream));
        Ok(())
    }

    /// The announced key that a hello offers, if its proof is right.
    pub(crate) fn redeem(&mut self, offer: &Offer<'_>, digest: &ShareDigest) -> Option<Held<K>> {
        let key = self.link.announced.redeem(offer, digest)?;
        if key.age(self.cx.now) > self.device.config.max_held_age {
            key.expire();
            return None;
        }
        Some(key)
    }

    /// Sets up to `wanted` pooled keys aside, and returns their IDs. It never waits for the KME.
    /// `redeemed` is the age of the key that the hello has proved, if any.
    pub(crate) fn announce(&mut self, wanted: usize, redeemed: Option<Duration>) -> Vec<KeyId> {
        // During an outage, the KMEs may be forgetting the very keys that would be announced.
        if wanted == 0 || self.in_outage() {
            return Vec::new();
        }
        let (limit, is_proven, now) = (self.link.limit(self.cx), redeemed.is_some(), self.cx.now);
        let (announced, pool) = (&mut self.link.announced, &mut self.link.pool);
        // A client uses its oldest key first, so a much older key was announced to one that has
        // gone.
        let abandoned = redeemed.unwrap_or_default() * 2 + self.device.config.max_key_age;
        let needed = if is_proven { wanted } else { 1 };
        while announced.allowance(limit, is_proven) < needed
            && announced.drop_older(abandoned, is_proven, now)
        {}
        let allowed = wanted.min(announced.allowance(limit, is_proven));

        pool.expire(now);
        let (mut ids, mut room, mut foreseen) = (Vec::new(), ANNOUNCEMENT_ROOM, 0);
        while ids.len() < allowed
            && let Some(key) = pool.pop_to_announce(room, now)
        {
            room -= 1 + key.id().len();
            foreseen += usize::from(pool.bursts.was_quiet_at(key.since));
            ids.push(key.id().clone());
            announced.set_aside(key, is_proven);
        }
        // Keys that were drawn for this burst are no sign that more are needed.
        if allowed > foreseen {
            let (taken, at) = (ids.len() - foreseen, self.drawing());
            self.link.pool.record_demand(taken, ids.len() < allowed, at);
        }
        ids
    }

    /// The most urgent call that this link could make now. First it fails the waiters that cannot
    /// be served.
    pub(crate) fn next_work(&mut self) -> Option<((Rank, Time), Work)> {
        let (now, under_way) = (self.cx.now, self.under_way);
        if let Err(down) = self.check_up() {
            self.link.pool.fail_unserved(self.cx, under_way, 0, &down);
            self.link.lookups.fail_all(self.cx, &down);
            self.link.streams.fail_all(self.cx, &down);
            self.link.status.is_wanted = false;
            return None;
        }
        self.link.lookups.expire(self.cx, self.device);
        let keeps_streams = self.device.config.keeps_streams();
        let (affordable, refusal) = match self.link.pool.check_not_empty(now) {
            Ok(()) if keeps_streams && !self.link.streams.has_drawing() => {
                (0, Error::StreamGone(self.link.name.clone()))
            }
            Ok(()) => (
                self.link.pool.affordable(under_way, now),
                Error::KeyBudget(self.link.name.clone()),
            ),
            Err(empty) => (0, empty),
        };
        self.link
            .pool
            .fail_unserved(self.cx, under_way, affordable, &refusal);
        // So many calls are stuck that they will open the breaker, and more would only be lost too.
        if under_way.overdue_calls >= FAILURES_TO_OPEN as usize && !self.device.config.opens_streams
        {
            return None;
        }

        let stream = self
            .link
            .streams
            .next(now)
            .map(|(place, id)| (place, Work::Stream(id)));
        let (link, limits) = (&self.link, self.device.batch);
        let min_keys = if self.may_draw_ahead() {
            self.cx.config.min_keys
        } else {
            0
        };
        let plan = link.pool.plan(self.drawing(), min_keys);
        let count = link.pool.shortfall(plan, under_way, now).min(limits.draw);
        let is_due = count == limits.draw || count > 0 && !under_way.merges_draws;
        let is_possible = !keeps_streams || link.streams.next_draw(now).is_some();
        let draw = (is_due && is_possible).then(|| {
            let since = link.pool.waiting_since(under_way);
            let place = since.map_or((Rank::Ahead, link.pool.last_draw), |it| (Rank::Waiting, it));
            (place, Work::Draw(count))
        });
        let lookups = link
            .lookups
            .next(limits.collect, under_way.merges_lookups, now);
        let lookups = lookups.map(|(place, batch)| (place, Work::Lookups(batch)));
        let needs_size =
            plan.target > 0 && link.status.stock.is_none() && link.status.next_try <= now;
        let status = match needs_size {
            true => Some(Rank::StoreSize),
            false => (link.status.is_wanted && !under_way.asks_status).then_some(Rank::Spare),
        };
        let status = status.map(|rank| ((rank, link.status.next_try), Work::Status));

        let choices = [draw, lookups, stream, status].into_iter().flatten();
        let ((rank, since), work) = choices.min_by_key(|(place, _)| *place)?;
        // A link that seems to hang goes after those that work.
        let is_stuck = under_way.overdue_calls > 0;
        Some(((if is_stuck { Rank::Spare } else { rank }, since), work))
    }

    /// Commits to the call that [`next_work`](Self::next_work) finds.
    pub(crate) fn take_work(&mut self) -> Option<(Request, Job)> {
        let now = self.cx.now;
        Some(match self.next_work()?.1 {
            Work::Status => {
                let status = &mut self.link.status;
                (status.is_wanted, status.next_try) = (false, now + self.device.config.timeout);
                (Request::Status, Job::Status)
            }
            // Another worker may have emptied the budget just now.
            Work::Draw(count) => match self.link.pool.pay(count, now) {
                0 => return None,
                _ if let Some(id) = self.link.streams.next_draw(now) => {
                    (self.link.streams.take(id)?.0, Job::DrawFrom(id))
                }
                _ if self.device.config.opens_streams => (Request::Open, Job::Draw(1)),
                count => (Request::Draw(count), Job::Draw(count)),
            },
            Work::Stream(id) => {
                let (request, origin) = self.link.streams.take(id)?;
                (request, Job::Stream(id, origin))
            }
            Work::Lookups(batch) => {
                let (request, batch) = self.link.lookups.take(batch, self.device);
                (request, Job::Lookups(batch))
            }
        })
    }

    /// Pays for one key for the pool, so that no handshake has to find out whether draws still fail.
    pub(crate) fn may_draw_as_probe(&mut self) -> bool {
        let is_drawing = self.under_way.ordered + self.under_way.overdue_keys.0 > 0;
        !is_drawing && self.link.pool.pay(1, self.cx.now) == 1
    }

    pub(crate) fn call_ended(&mut self, job: Job, mut ended: Ended<K>) {
        let (link, now) = (&mut *self.link, self.cx.now);
        match job {
            Job::Status if ended.has_same_kme => match ended.result {
                Ok(Delivered::Stock(stock)) => link.status.call_ended(Some(stock), now),
                // It was turned away, which says nothing about the store.
                _ if ended.may_retry => link.status.next_try = now,
                _ => link.status.call_ended(None, now),
            },
            Job::Draw(count) => {
                let counts = (count, count.min(self.device.batch.draw));
                link.pool.draw_ended(self.cx, counts, ended, self.under_way);
            }
            Job::DrawFrom(id) => {
                link.streams.draw_ended(id, &mut ended, now);
                link.pool.draw_ended(self.cx, (1, 1), ended, self.under_way);
            }
            Job::Stream(id, _) => link.streams.call_ended(self.cx, id, ended),
            Job::Lookups(batch) => {
                if let Err(failure) = &ended.result {
                    link.pool.rest_if_empty(failure, now);
                }
                link.lookups.call_ended(self.cx, self.device, batch, ended);
            }
            Job::Status | Job::Close(_) => {}
        }
    }

    pub(crate) fn check_up(&self) -> Result<(), Error> {
        self.device.breaker.check(self.cx.now)?;
        self.link.breaker.check(self.cx.now)
    }

    fn in_outage(&self) -> bool {
        self.device.breaker.in_outage() || self.link.breaker.in_outage()
    }

    fn may_draw_ahead(&self) -> bool {
        (!self.device.config.opens_streams || self.link.streams.draws_ahead()) && !self.in_outage()
    }

    fn drawing(&self) -> Conditions {
        let limit = self
            .link
            .limit(self.cx)
            .saturating_sub(self.link.announced.len());

        Conditions {
            now: self.cx.now,
            latency: self.device.pace.latency(),
            batch_limit: self.device.batch.draw,
            max_age: self.link.pool.max_age(self.cx.now),
            max_held_age: self.device.config.max_held_age,
            limit: match self.device.config.opens_streams {
                _ if !self.may_draw_ahead() => 0,
                true => limit.min(MAX_POOL_FROM_STREAM),
                false => limit,
            },
            is_thrifty: self.link.pool.is_one_of_many(),
        }
    }
}
