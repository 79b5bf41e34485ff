//! Expansion at the server: a session for each client, with one key in service and the next ones.
//!
//! A session's first key also gives it a secret, by which later hellos prove that it is theirs.
//! Until one has, the session may be a stranger's, and nothing more is spent on it.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use aws_lc_rs::constant_time::verify_slices_are_equal;
use qkdkem_hybrid::ShareDigest;
use qkdkem_hybrid::expansion::{Grant, Limits, Mark, SessionId, secret_info};
use qkdkem_hybrid::trailer::{Extensions, StoreName};

use super::{InService, Input, Service, derive};
use crate::context::{Context, Supplied, Waiter};
use crate::handshake::Handshake;
use crate::ledger::{Held, expire_old};
use crate::peer::Peer;
use crate::replay::Kind;
use crate::{Cause, Error, HandshakeId, Key, KeyId, Record, Time};

/// The most sessions with one peer that have been proved, and that have not.
const MAX_PROVEN: usize = 1024;
const MAX_UNPROVEN: usize = 256;
/// The pause after a next key could not be had.
const PAUSE: Duration = Duration::from_secs(1);
/// A key leaves service this much before its end, at most, so that no reply brings it too late.
const MARGIN: Duration = Duration::from_secs(1);

pub(crate) struct Sessions<K>(BTreeMap<SessionId, Session<K>>);

struct Session<K> {
    /// The name in the hello that began it. Hellos with that name share its first key, and no other.
    name: Option<StoreName>,
    limits: Limits,
    secret: Option<K>,
    is_proven: bool,
    current: Option<InService<K>>,
    /// The keys that are to follow. The first is announced.
    ahead: VecDeque<Held<K>>,
    /// The handshakes that wait for the draw under way.
    waiting: Option<Vec<HandshakeId>>,
    /// When it may draw ahead. `None` while its client shares no kept stream with us.
    next_draw: Option<Time>,
    last_hello: Time,
    /// The longest recent pause between hellos, and the longest through which keys ahead last.
    pause: Duration,
    max_pause: Duration,
}

/// What a hello that agrees to expansion has asked for.
#[derive(Clone, Copy)]
pub(crate) struct Ask {
    name: StoreName,
    limits: Limits,
    /// The session that it has proved, and the announced key that it holds.
    claim: Option<(SessionId, Mark)>,
}

/// What the reply says, and the handshake's input.
pub(crate) struct Served<K> {
    pub(crate) input: Input<K>,
    pub(crate) grant: Grant,
    pub(crate) announced: Option<KeyId>,
}

impl<K> Default for Sessions<K> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<K: Key> Peer<'_, K> {
    /// Reads a hello's consent and its claim, if both ends agree to expansion.
    pub(crate) fn ask_of(&mut self, hello: &Extensions<'_>, digest: &ShareDigest) -> Option<Ask> {
        let (cx, agreement) = (&*self.cx, hello.agreement.as_ref()?);
        let ours = cx.config.expansion_with(&self.link.name)?;
        if agreement.exempt.contains(&Mark::of(&cx.config.sae_id)) {
            return None;
        }
        let sessions = &mut self.link.sessions;
        let claim = hello.claims.iter().find(|claim| {
            let secret = sessions
                .0
                .get(&claim.session)
                .and_then(|it| it.secret.as_ref());
            let mac = secret.map(|it| it.claim_mac(digest, claim, &agreement.limits));
            mac.is_some_and(|mac| verify_slices_are_equal(&mac, &claim.mac).is_ok())
        });
        // Anyone can copy a hello, so its claim counts once.
        let claim = claim.filter(|it| cx.shared.proofs.insert(Kind::Claim, &it.mac));
        let limits = ours.min(agreement.limits);
        if let Some(claim) = claim
            && let Some(session) = sessions.0.get_mut(&claim.session)
        {
            session.pause = (session.pause * 7 / 8).max(cx.now - session.last_hello);
            (session.last_hello, session.limits) = (cx.now, limits);
            session.drop_failed(claim.failed, claim.ready, cx.now);
            if !std::mem::replace(&mut session.is_proven, true) {
                sessions.trim(true);
            }
            self.link.pool.keeps_reserve = true;
        }
        Some(Ask {
            name: agreement.name,
            limits,
            claim: claim.map(|it| (it.session, it.ready)),
        })
    }

    /// Gives a handshake its input, or `None` if it must wait and then ask again. Unless it
    /// `may_draw`, only keys that are here already can serve it.
    pub(crate) fn expand(
        &mut self,
        handshake: &Handshake,
        ask: Ask,
        may_draw: bool,
    ) -> Result<Option<Served<K>>, Error> {
        let (id, mut session) = self.take_session(ask);
        session.next_draw = may_draw.then(|| session.next_draw.unwrap_or_default());
        let served = self.serve(id, &mut session, handshake, ask);
        if matches!(served, Ok(Some(_))) {
            self.draw_ahead(id, &mut session);
        }
        let served = served.map_err(|error| session.explain(error));
        self.link.sessions.put_back(id, session);
        served
    }

    /// A session's draw has ended.
    pub(crate) fn session_supplied(&mut self, id: SessionId, key: Result<Held<K>, Error>) {
        let Some(mut session) = self.link.sessions.0.remove(&id) else {
            return;
        };
        let waiting = session.waiting.take().unwrap_or_default();
        let result = key.map(|key| session.ahead.push_back(key));
        if let (Err(error), true) = (&result, waiting.is_empty()) {
            self.rest(&mut session, error.clone());
        }
        for handshake in waiting {
            let result = result.clone().map_err(|error| session.explain(error));
            self.cx
                .resolve(handshake, result.map(|()| Supplied::Shared));
        }
        self.link.sessions.put_back(id, session);
    }

    /// The session that a hello has proved, or that it may share, or else a new one.
    fn take_session(&mut self, ask: Ask) -> (SessionId, Session<K>) {
        let (sessions, now, kme) = (&mut self.link.sessions.0, self.cx.now, &self.device.config);
        let is_shared = |it: &Session<K>| {
            // The client collects a key at once, so only the hellos that were under way can lack it.
            let is_new = |key: &InService<K>| key.may_be_named(now) && key.age(now) <= kme.timeout;
            it.name == Some(ask.name)
                && it.limits == ask.limits
                && (it.secret.is_none() || it.current.as_ref().is_some_and(is_new))
        };
        let proven = ask
            .claim
            .map(|(id, _)| id)
            .filter(|id| sessions.contains_key(id));
        let id = proven.or_else(|| Some(*sessions.iter().find(|(_, it)| is_shared(it))?.0));
        id.and_then(|id| sessions.remove_entry(&id))
            .unwrap_or_else(|| {
                let session = Session {
                    name: Some(ask.name),
                    limits: ask.limits,
                    secret: None,
                    is_proven: false,
                    current: None,
                    ahead: VecDeque::new(),
                    waiting: None,
                    next_draw: None,
                    last_hello: now,
                    pause: Duration::ZERO,
                    max_pause: kme.max_held_age / 3,
                };
                (self.cx.random(), session)
            })
    }

    fn serve(
        &mut self,
        id: SessionId,
        session: &mut Session<K>,
        handshake: &Handshake,
        ask: Ask,
    ) -> Result<Option<Served<K>>, Error> {
        let now = self.cx.now;
        let ready = ask
            .claim
            .filter(|(claimed, _)| *claimed == id)
            .map(|(_, ready)| ready);
        session.renew(ready, self.device.config.timeout, now);
        if session.current.is_none() && session.waiting.is_none() {
            let waiter = Waiter::Session(self.link.name.clone(), id);
            let key = match (session.next_draw, session.is_proven) {
                (None, _) => return Err(Error::StreamGone(self.link.name.clone())),
                (_, true) => self.draw_for_session(waiter, true)?,
                (_, false) => self.draw(waiter, false)?,
            };
            match key {
                Some(key) => session.begin(key, now),
                None => session.waiting = Some(Vec::new()),
            }
        }
        let Some(current) = &mut session.current else {
            session.waiting.get_or_insert_default().push(handshake.id);
            return Ok(None);
        };

        if session.secret.is_none() {
            let secret = current.held.key.derive(&secret_info(&id));
            session.secret = Some(secret.map_err(Error::Kme)?);
        }
        let grant = Grant {
            session: id,
            limits: current.limits,
            age: current.age(now),
            number: current.uses + 1,
            nonce: self.cx.random(),
        };
        let ends = (&*self.link.name, &*self.cx.config.sae_id);
        let key = derive(&current.held, ends, &handshake.digest, &grant)?;
        let next = session.ahead.front().map(Held::id);
        Ok(Some(Served {
            input: current.serve(key, &grant, now),
            grant,
            announced: next
                .filter(|id| ready.is_some_and(|it| it != Mark::of(id)))
                .cloned(),
        }))
    }

    /// Gets a key that is to follow: one in time for the renewal, and where hellos are rare a
    /// second, so that the reply which moves to one key can announce the next.
    fn draw_ahead(&mut self, id: SessionId, session: &mut Session<K>) {
        let now = self.cx.now;
        let may_draw = session.is_proven && session.next_draw.is_some_and(|it| it <= now);
        let Some(current) = session.current.as_ref().filter(|_| may_draw) else {
            return;
        };
        let (limits, age) = (current.limits, current.age(now));
        let is_due = age + (limits.renew_after / 2).min(session.max_pause) >= limits.renew_after
            || current.uses >= limits.max_handshakes / 2;
        let wanted = match session.pause {
            pause if pause > session.max_pause => 0,
            pause if pause * 4 > limits.renew_after => 2,
            _ => usize::from(is_due),
        };
        let is_urgent = age > limits.max_age / 2;
        if session.ahead.len() < wanted && session.waiting.is_none() {
            match self.draw_for_session(Waiter::Session(self.link.name.clone(), id), is_urgent) {
                Ok(Some(key)) => session.ahead.push_back(key),
                Ok(None) => session.waiting = Some(Vec::new()),
                Err(error) => self.rest(session, error),
            }
        }
    }

    fn rest(&mut self, session: &mut Session<K>, error: Error) {
        session.next_draw = session.next_draw.map(|_| self.cx.now + PAUSE);
        // A link that has no key to spare is what expansion is for.
        if matches!(&error, Error::Kme(failure) if failure.cause != Cause::Empty) {
            let record = Record::BackgroundFailure("renewing an expanded key", error);
            self.cx.ledger.record(record);
        }
    }
}

impl<K: Key> Session<K> {
    /// Moves to the next key if the client holds it and its time has come. With no key in service,
    /// one that is no older than `fresh` will do, since the KME surely has that.
    fn renew(&mut self, ready: Option<Mark>, fresh: Duration, now: Time) {
        self.retire(now);
        let is_due = self
            .current
            .as_ref()
            .is_none_or(|it| it.age(now) >= it.limits.renew_after);
        let held = self
            .ahead
            .pop_front_if(|key| is_due && ready == Some(Mark::of(key.id())));
        let is_needed = self.current.is_none();
        let new = || {
            self.ahead
                .pop_back_if(|key| is_needed && key.age(now) <= fresh)
        };
        if let Some(key) = held.or_else(new) {
            self.begin(key, now);
        }
    }

    /// Wipes the key in service if it has reached a limit.
    fn retire(&mut self, now: Time) {
        self.current.take_if(|it| {
            it.limits = it.limits.min(self.limits);
            !it.may_be_named(now)
        });
    }

    fn begin(&mut self, key: Held<K>, now: Time) {
        self.name.take_if(|_| self.secret.is_some());
        self.current = Some(InService::new(key, self.limits, now));
    }

    /// Gives up the key that the client could not get or use.
    fn drop_failed(&mut self, failed: Mark, ready: Mark, now: Time) {
        if failed == Mark::default() {
            return;
        }
        self.current.take_if(|it| Mark::of(it.held.id()) == failed);
        let is_failed = |key: &mut Held<K>| failed != ready && Mark::of(key.id()) == failed;
        if let Some(key) = self.ahead.pop_front_if(is_failed) {
            // The KMEs may keep keys for less time than this one waited.
            self.max_pause = self
                .max_pause
                .min((key.age(now) / 2).max(self.limits.max_age));
        }
    }

    fn explain(&self, error: Error) -> Error {
        match error {
            Error::StreamGone(_) => error,
            _ if self.is_proven => Error::ExpansionEnded(error.into()),
            _ => error,
        }
    }
}

impl<K: Key> InService<K> {
    fn may_be_named(&self, now: Time) -> bool {
        self.may_serve(now + MARGIN.min(self.limits.max_age / 10))
    }
}

impl<K: Key> Sessions<K> {
    /// Wipes the keys that have reached their end, and forgets the sessions of clients that are gone.
    pub(crate) fn expire(&mut self, cx: &Context<K>, peer: &str) {
        let (ours, max_held_age) = (
            cx.config.expansion_with(peer),
            cx.config.kme_of(peer).max_held_age,
        );
        self.0.retain(|_, session| {
            session.limits = session.limits.min(ours.unwrap_or(session.limits));
            session.retire(cx.now);
            expire_old(&mut session.ahead, max_held_age, cx.now);
            let is_idle = cx.now - session.last_hello > max_held_age;
            !is_idle || session.current.is_some() || session.waiting.is_some()
        });
    }

    /// Ends all sessions. Those who waited for one ask again.
    pub(crate) fn clear(&mut self, cx: &mut Context<K>) {
        let waiting = std::mem::take(&mut self.0)
            .into_values()
            .filter_map(|it| it.waiting);
        waiting
            .flatten()
            .for_each(|handshake| cx.resolve(handshake, Ok(Supplied::Shared)));
    }

    pub(crate) fn has_proven(&self) -> bool {
        self.0.values().any(|it| it.is_proven)
    }

    pub(crate) fn measure(&self, service: &mut Service, now: Time) {
        for session in self.0.values() {
            service.keys += session.ahead.len() + usize::from(session.current.is_some());
            session.current.iter().for_each(|key| service.add(key, now));
        }
    }

    /// Keeps a session unless its first key could not be had.
    fn put_back(&mut self, id: SessionId, session: Session<K>) {
        let is_proven = session.is_proven;
        if session.secret.is_some() || session.waiting.is_some() || !session.ahead.is_empty() {
            self.0.insert(id, session);
        }
        if !is_proven {
            self.trim(false);
        }
    }

    /// Drops the session of this kind that has been idle longest, if there are too many.
    fn trim(&mut self, is_proven: bool) {
        let of_kind = self.0.iter().filter(|(_, it)| it.is_proven == is_proven);
        if of_kind.clone().count() > if is_proven { MAX_PROVEN } else { MAX_UNPROVEN } {
            let idle = of_kind.filter(|(_, it)| it.waiting.is_none());
            let oldest = idle.min_by_key(|(_, it)| it.last_hello).map(|(id, _)| *id);
            oldest.and_then(|id| self.0.remove(&id));
        }
    }
}
