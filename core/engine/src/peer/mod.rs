//! What a handshake can ask of one peer's link: a new key, a key by its ID, and keys to announce.

mod calls;

use std::time::Duration;

use qkdkem_hybrid::ShareDigest;
use qkdkem_hybrid::trailer::{Offer, StoreName};

pub(crate) use self::calls::Work;
use crate::context::{Context, Waiter};
use crate::demand::Conditions;
use crate::device::Device;
use crate::ledger::Held;
use crate::link::{Link, Named, Purpose};
use crate::lookahead::Offers;
use crate::{Error, HandshakeId, KeyApi, KeyId, Result, Standing, Time};

/// The bytes of a trailer that announcements may fill.
const ANNOUNCEMENT_ROOM: usize = 6 << 10;

/// The most keys that are being drawn to be announced in the replies that wait for them.
const MAX_WISHES: usize = 8;
/// How often a wait is looked at again on a link that has hung lately.
const REVIEW_PERIOD: Duration = Duration::from_millis(25);
/// The most pooled keys that are kept from anonymous hellos.
const MAX_RESERVED: usize = 4;

/// One link, with all that decisions about it depend on.
pub(crate) struct Peer<'a> {
    pub(crate) cx: &'a mut Context,
    pub(crate) device: &'a mut Device,
    pub(crate) link: &'a mut Link,
}

/// Why a key is drawn.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Need {
    /// For one handshake, which counts as demand.
    Handshake(Standing),
    /// For a proved session of expansion or a service with fresh keys, which need no pool.
    Planned,
    /// For a session that could go on with the key that it has.
    EarlyRenewal,
}

impl Peer<'_> {
    /// A new key from the pool, or `None` if `waiter` must wait for one. With `wants_fresh` it
    /// waits for a new draw even if the pool has keys, unless no draw can be made.
    pub(crate) fn draw(
        &mut self,
        waiter: impl Into<Waiter>,
        need: Need,
        wants_fresh: bool,
    ) -> Result<Option<Held>> {
        let at = self.expire_pool();
        let standing = match need {
            Need::Handshake(standing) => standing,
            _ => Standing::Proved,
        };
        let has_keys = self.link.pool.ready() > self.reserved_from(standing);
        if !has_keys || wants_fresh {
            match self.wait(waiter.into(), need, standing) {
                Ok(()) if has_keys => return Ok(None),
                Err(error) if !has_keys => return Err(error),
                _ => {}
            }
        }
        if let Need::Handshake(_) = need {
            self.link.forecast.record(1, !has_keys, at);
        }
        let key = has_keys.then(|| self.link.pool.pop()).flatten();
        Ok(key.inspect(|key| self.link.issued.add(key.id(), key.age(at.now))))
    }

    fn wait(&mut self, waiter: Waiter, need: Need, standing: Standing) -> Result<()> {
        let now = self.cx.now;
        self.link.draws.check_not_empty(now)?;
        self.check_up()?;
        let owed = (self.reserved_from(standing)).saturating_sub(self.link.pool.ready());
        let Link { draws, gauge, .. } = &mut *self.link;
        let yields = need == Need::EarlyRenewal
            && !(gauge.surplus(now).is_some() && draws.budget.take_renewal(now));
        match !yields && draws.wait(waiter, standing, owed, now) {
            true => Ok(()),
            false => Err(Error::KeyBudget(self.link.name.clone())),
        }
    }

    /// The pooled keys that a hello of this standing must leave. While the budget is short, they
    /// replace those that proved clients use, who would be anonymous again if they ran out.
    fn reserved_from(&self, standing: Standing) -> usize {
        match standing.is_known() || self.link.draws.budget.keys.spare(self.cx.now) > 0 {
            true => 0,
            false => self.link.announced.for_known().min(MAX_RESERVED),
        }
    }

    /// Charges the key budget for keys that are read from a stream without a draw.
    pub(crate) fn pay(&mut self, count: usize, standing: Standing) -> Result<()> {
        self.check_up()?;
        let (draws, now) = (&mut self.link.draws, self.cx.now);
        match draws.budget.available(standing, now) >= count && draws.pay(count, now) == count {
            true => Ok(()),
            false => Err(Error::KeyBudget(self.link.name.clone())),
        }
    }

    /// Has the key with this ID collected. An ID is honoured once.
    pub(crate) fn collect(&mut self, named: Named, purpose: Purpose, until: Time) -> Result<()> {
        let (now, is_up, config) = (self.cx.now, self.check_up(), &self.device.config);
        let (name, source) = (&self.link.name, &mut self.link.source);
        let lookup = match source.lookup((named, purpose), self.device, (now, until)) {
            // Its stream may still be waiting for a call that hangs.
            Err(repeated @ Error::RepeatedId(..)) => return is_up.and(Err(repeated)),
            lookup => lookup?,
        };
        if let Some(key) = source.streams.take_passed(&lookup.id) {
            lookup.end(self.cx, name, Ok(key));
            return Ok(());
        }
        if !config.allows_repeats && self.cx.ledger.was_collected(name, &lookup.id) {
            return Err(Error::RepeatedId(name.clone(), lookup.id));
        }
        // The end that reads such a stream first is the one that draws its key.
        if config.api == KeyApi::StreamEach && purpose.standing().is_some() {
            self.link.draws.check_not_empty(now)?;
        }
        is_up.and_then(|()| source.add(lookup))
    }

    /// Notes a store's verified reply, and has the keys that it announced collected. Returns the key
    /// that was `offered` to it.
    pub(crate) fn collect_ahead(
        &mut self,
        store: StoreName,
        ids: &[&str],
        offered: Offers,
    ) -> Option<Held> {
        let until = self.cx.now + self.device.config.time_ahead();
        let named = ids.iter().map(|id| Named::Spelled((*id).into()));
        let sent = named.flat_map(|it| self.collect(it, Purpose::Ahead(store), until));
        let (count, store) = (sent.count(), (self.link.name.clone(), store));
        let at = (self.link).collecting(self.device, self.cx.config.max_keys, self.cx.now);
        self.cx.lookahead.answered(store, offered, count, at)
    }

    /// The announced key that a hello offers, if its proof is right.
    pub(crate) fn redeem(&mut self, offer: &Offer<'_>, digest: &ShareDigest) -> Option<Held> {
        let key = self.link.announced.redeem(offer, digest)?;
        if key.age(self.cx.now) > self.device.config.max_held_age {
            key.expire();
            return None;
        }
        Some(key)
    }

    /// Whether the pool is so small that the waiting steps, a step that `is_trusted` and the next
    /// burst are expected to need all of it for announcing.
    pub(crate) fn is_pool_for_announcing(&self, is_trusted: bool) -> bool {
        let (link, lifetime) = (&*self.link, self.device.config.max_held_age);
        let steps = link.draws.waiting() + usize::from(is_trusted);
        link.pool.len() <= link.forecast.bursts.size(lifetime, self.cx.now) + steps
    }

    /// Has a key to announce drawn together with the one that this step waits for.
    pub(crate) fn draw_to_announce(&mut self, step: HandshakeId) {
        let (at, link) = (self.conditions(), &mut *self.link);
        let is_short = link.gauge.surplus(at.now).is_none() || self.device.pace.is_cautious(at.now);
        if !is_short && link.pool.len() < link.draws.waiting() {
            link.draws.wish(&step.into(), MAX_WISHES.min(at.limit / 2));
        }
    }

    /// Sets up to `wanted` pooled keys aside, and returns their IDs. It never waits for the KME.
    /// `redeemed` is the age of the key that the hello has proved, or zero.
    pub(crate) fn announce(
        &mut self,
        wanted: usize,
        standing: Standing,
        redeemed: Duration,
    ) -> Vec<KeyId> {
        // During an outage, the KMEs may be forgetting the very keys that would be announced.
        if wanted == 0 || self.in_outage() {
            return Vec::new();
        }
        let (now, limit) = (self.expire_pool().now, self.limit());
        // A client uses its oldest key first, so a much older key was announced to one that has gone.
        let abandoned = redeemed * 2 + self.device.config.max_key_age;
        let allowed = (self.link.announced).make_room(wanted, standing, limit, (abandoned, now));

        let (mut ids, mut room, mut foreseen) = (Vec::new(), ANNOUNCEMENT_ROOM, 0);
        while ids.len() < allowed
            && self.link.pool.len() > self.reserved_from(standing)
            && let Some(key) = self.link.pool.pop_to_announce(room)
        {
            room -= 1 + key.id().len();
            foreseen += usize::from(self.link.forecast.bursts.was_quiet_at(key.since));
            ids.push(key.id().clone());
            self.link.issued.add(key.id(), key.age(now));
            self.link.announced.set_aside(key, standing);
        }
        // Keys that were drawn for this burst are no sign that more are needed.
        if allowed > foreseen {
            let (taken, at) = (ids.len() - foreseen, self.conditions());
            self.link.forecast.record(taken, ids.len() < allowed, at);
        }
        ids
    }

    /// Fails if a step that `began` then should wait no more. Otherwise says when that may change.
    pub(crate) fn check_wait(&self, began: Time) -> Result<Option<Time>> {
        let (waits, now) = (&self.link.source.waits, self.cx.now);
        let is_late = now - began >= self.device.pace.overdue_after(self.device.config.timeout);
        match waits.allow_wait(self.link.draws.under_way.overdue_calls, is_late, now) {
            true => Ok(waits.has_hung_lately(now).then_some(now + REVIEW_PERIOD)),
            false => Err(Error::Stalled(self.link.name.clone())),
        }
    }

    /// Drops the keys and streams that are too old.
    pub(crate) fn expire(&mut self) {
        let at = self.expire_pool();
        self.link.announced.expire(at.max_held_age, at.now);
        let max_age = self.device.config.longest_age();
        self.link.source.streams.expire(max_age, at.now);
    }

    pub(crate) fn keeps_streams(&self) -> bool {
        self.device.config.api.stream_life().is_some()
    }

    fn expire_pool(&mut self) -> Conditions {
        let (at, link) = (self.conditions(), &mut *self.link);
        let lifetime = link.issued.safe_age(at.max_held_age, at.now);
        link.pool.expire(at, lifetime, &link.forecast.bursts);
        at
    }

    fn check_up(&self) -> Result<()> {
        self.device.breaker.check(self.cx.now)?;
        self.link.breaker.check(self.cx.now)
    }

    fn in_outage(&self) -> bool {
        self.device.breaker.in_outage() || self.link.breaker.in_outage()
    }

    /// The most keys drawn ahead of need, pooled and announced together.
    fn limit(&self) -> usize {
        self.link.gauge.limit().min(self.cx.config.max_keys)
    }

    fn conditions(&self) -> Conditions {
        let (link, now) = (&self.link, self.cx.now);
        let limit = self.limit().saturating_sub(link.announced.len());
        let limit = limit.min(link.source.pool_limit());
        Conditions {
            max_age: link.issued.safe_age(self.device.config.max_key_age, now),
            is_thrifty: link.forecast.is_one_of_many(),
            ..self.device.conditions(self.device.batch.draw, limit, now)
        }
    }
}
