//! What a handshake can ask of one peer's link: a new key, a key by its ID, and keys to announce.

mod calls;

use std::time::Duration;

use qkdkem_hybrid::ShareDigest;
use qkdkem_hybrid::trailer::{Offer, StoreName};

use crate::context::{Context, Waiter};
use crate::demand::Conditions;
use crate::device::Device;
use crate::ledger::{Held, Stream};
use crate::link::{Link, Lookup, Named, Purpose, Source, UnderWay};
use crate::{Error, HandshakeId, Key, KeyId, Standing, Time};

/// The bytes of a trailer that announcements may fill.
const ANNOUNCEMENT_ROOM: usize = 6 << 10;
/// The longest that an announced key is looked for.
const MAX_AHEAD_TIME: Duration = Duration::from_secs(5);
/// How long a client may take to open a spare stream, beside the time of calls.
const SPARE_TIME: Duration = Duration::from_millis(750);
/// The most pooled keys that are kept from anonymous hellos.
const MAX_RESERVED: usize = 4;

/// One link, with all that decisions about it depend on.
pub(crate) struct Peer<'a, K> {
    pub(crate) cx: &'a mut Context<K>,
    pub(crate) device: &'a mut Device,
    pub(crate) link: &'a mut Link<K>,
    pub(crate) under_way: UnderWay,
}

/// Why a key is drawn.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Need {
    /// For one handshake, which counts as demand.
    Handshake(Standing),
    /// For a proved session of expansion, which plans its own keys, or for a service with fresh keys.
    Session,
    /// For such a session, which could go on with the key that it has.
    EarlyRenewal,
}

impl Need {
    /// No pool is filled for a service that insists on fresh keys. A stranger keeps its limits.
    pub(crate) fn of(terms: &crate::Terms, standing: Standing) -> Self {
        match terms.is_fresh && standing.is_known() {
            true => Self::Session,
            false => Self::Handshake(standing),
        }
    }
}

impl<K: Key> Peer<'_, K> {
    /// A new key from the pool, or `None` if `waiter` must wait for one. With `wants_fresh` it
    /// waits for a new draw even if the pool has keys, unless no draw can be made.
    pub(crate) fn draw(
        &mut self,
        waiter: impl Into<Waiter>,
        need: Need,
        wants_fresh: bool,
    ) -> Result<Option<Held<K>>, Error> {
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

    fn wait(&mut self, waiter: Waiter, need: Need, standing: Standing) -> Result<(), Error> {
        let now = self.cx.now;
        self.link.draws.check_not_empty(now)?;
        self.check_up()?;
        let owed = (self.reserved_from(standing)).saturating_sub(self.link.pool.ready());
        let Link { draws, gauge, .. } = &mut *self.link;
        let yields = need == Need::EarlyRenewal
            && !(gauge.surplus(now).is_some() && draws.budget.take_renewal(now));
        match !yields && draws.wait((waiter, standing), owed, self.under_way, now) {
            true => Ok(()),
            false => Err(Error::KeyBudget(self.link.name.clone())),
        }
    }

    /// The pooled keys that a hello of this standing must leave. While the budget is short, they
    /// replace those that proved clients use, who would be anonymous again if they ran out.
    fn reserved_from(&self, standing: Standing) -> usize {
        match standing.is_known() || self.link.draws.budget.spare(self.cx.now) > 0 {
            true => 0,
            false => self.link.announced.for_known().min(MAX_RESERVED),
        }
    }

    /// Charges the key budget for keys that are read from a stream without a draw.
    pub(crate) fn pay(&mut self, count: usize, standing: Standing) -> Result<(), Error> {
        self.check_up()?;
        let (draws, now) = (&mut self.link.draws, self.cx.now);
        match draws.budget.available(standing, now) >= count && draws.pay(count, now) == count {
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
        if let (Source::Kept(streams), Named::Spelled(id)) = (&mut self.link.source, &named)
            && purpose.standing().is_none()
        {
            return streams.collect(self.cx, id, purpose, deadline);
        }
        let mut times = (self.cx.now, deadline);
        // Where streams have gone unopened, a worker waits only for as long as opening should take.
        if matches!(purpose, Purpose::Spare(..))
            && self.link.lookups.waits.has_missed_lately(times.0)
        {
            times.1 = deadline.min(times.0 + SPARE_TIME + self.device.pace.latency() * 4);
        }
        let lookup = (self.link.source).lookup(named, purpose, self.device, times)?;
        let (peer, id) = (self.link.name.clone(), lookup.id().clone());
        if !self.device.config.allows_repeats && self.cx.ledger.was_collected(&peer, &id) {
            return Err(Error::RepeatedId { peer, id });
        }
        self.check_up()?;
        // The end that reads such a stream first is the one that draws its key.
        if let Source::StreamEach = self.link.source {
            self.link.draws.check_not_empty(self.cx.now)?;
        }
        self.link.lookups.add(lookup)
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
        let (id, times) = (stream.name.id.clone(), (self.cx.now, deadline));
        let lookup = Lookup::new(id, Purpose::OwnStream(handshake), times);
        self.link.lookups.add(lookup.with_stream(stream))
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

    /// Whether the pool is so small that the next burst is expected to need all of it for
    /// announcing.
    pub(crate) fn is_pool_for_announcing(&self) -> bool {
        let bursts = &self.link.forecast.bursts;
        self.link.pool.len() <= bursts.size(self.device.config.max_held_age, self.cx.now)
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

    /// Fails if a step that has `waited` so long should wait no more. Otherwise says whether that
    /// may change before its deadline.
    pub(crate) fn check_wait(&self, waited: Duration) -> Result<bool, Error> {
        let (waits, now) = (&self.link.lookups.waits, self.cx.now);
        let is_late = waited >= self.device.pace.overdue_after(self.device.config.timeout);
        match waits.allow_wait(self.under_way.overdue_calls, is_late, now) {
            true => Ok(waits.has_hung_lately(now)),
            false => Err(Error::Stalled(self.link.name.clone())),
        }
    }

    /// Drops the keys and streams that are too old.
    pub(crate) fn expire(&mut self) {
        let at = self.expire_pool();
        self.link.announced.expire(at.max_held_age, at.now);
        if let Some(streams) = self.link.source.kept_mut() {
            streams.expire(self.cx);
        }
    }

    fn expire_pool(&mut self) -> Conditions {
        let (at, link) = (self.conditions(), &mut *self.link);
        let lifetime = link.issued.safe_age(at.max_held_age, at.now);
        link.pool.expire(at, lifetime, &link.forecast.bursts);
        at
    }

    fn check_up(&self) -> Result<(), Error> {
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
        let (link, config, now) = (&self.link, &self.device.config, self.cx.now);
        let limit = self.limit().saturating_sub(link.announced.len());
        Conditions {
            now,
            latency: self.device.pace.latency(),
            batch_limit: self.device.batch.draw,
            max_age: link.issued.safe_age(config.max_key_age, now),
            max_held_age: config.max_held_age,
            limit: limit.min(link.source.pool_limit()),
            is_thrifty: link.forecast.is_one_of_many(),
        }
    }
}
