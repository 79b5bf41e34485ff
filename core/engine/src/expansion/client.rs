//! Expansion at the client: the keys that servers name, and a session with each server.
//!
//! Anyone can send a reply. A forged one can make us collect a key, and make us report a key that
//! we have not used yet as failed. Its server then tries to draw another.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use qkdkem_hybrid::expansion::{Agreement, Claim, Grant, MAX_CLAIMS, Mark, SessionId, secret_info};
use qkdkem_hybrid::trailer::{StoreName, Trailer};

use super::service::{InService, Service, derive};
use crate::context::{Context, Waiter};
use crate::ledger::{Held, Input};
use crate::link::{Named, Purpose, locate};
use crate::peer::Peer;
use crate::step::Handshake;
use crate::{Cause, Config, Error, Handle, HandshakeId, KeyId, Name, Result, Terms, Time};

/// How long a key that no session needs is kept for replies that are still on their way.
const LINGER: Duration = Duration::from_secs(10);

type KeyName = (Name, KeyId);

#[derive(Default)]
pub(crate) struct Client {
    /// The name in our hellos. A new one makes a server begin another session.
    name: Option<StoreName>,
    hellos: u64,
    /// The session that was used last comes first.
    sessions: VecDeque<Session>,
    /// The keys that are being collected, and for which session.
    collecting: BTreeMap<KeyName, SessionId>,
    unused: BTreeMap<KeyName, Held>,
    in_service: BTreeMap<KeyName, InService>,
}

struct Session {
    peer: Name,
    id: SessionId,
    secret: Handle,
    /// The keys that the server last named and announced.
    current: KeyId,
    next: Option<KeyId>,
    failed: Mark,
    /// The step whose reply named those. One that came earlier may have waited longer for its key.
    latest: HandshakeId,
    last_used: Time,
}

impl Client {
    /// Adds our agreement to a hello, and a claim for each session whose server may answer.
    pub(crate) fn agree(&mut self, cx: &mut Context, hello: &mut Trailer<'_>, step: &Handshake) {
        let Some(limits) = cx.config.expansion else {
            return;
        };
        let name = self.name.unwrap_or_else(|| cx.random());
        (self.name, self.hellos) = (Some(name), self.hellos + 1);
        let agreement = hello.agreement.insert(Agreement {
            name,
            number: self.hellos,
            limits,
            exempt: cx.exempt.clone(),
        });
        for session in self.sessions_on(&step.terms) {
            // An old key is given up. It is kept a little longer, for a reply that is on its way.
            let max_age = cx.config.kme_of(&session.peer).max_held_age;
            let (ready, failed) = match self.ready(session) {
                Some(key) if key.age(cx.now) <= max_age => (Mark::of(key.id()), session.failed),
                Some(key) if session.failed != Mark::of(&session.current) => {
                    (Mark::default(), Mark::of(key.id()))
                }
                _ => (Mark::default(), session.failed),
            };
            let mut claim = Claim {
                session: session.id,
                ready,
                failed,
                mac: Default::default(),
            };
            claim.mac = session.secret.claim_mac(&step.digest, &claim, agreement);
            hello.claims.push(claim);
        }
    }

    /// Takes in the result of collecting a key for expansion.
    pub(super) fn collected(&mut self, name: KeyName, key: Result<Held>) -> Result<()> {
        if let Some(session) = self.collecting.remove(&name) {
            let key = key.map_err(|error| self.could_not_get(&name, session, error))?;
            self.unused.insert(name, key);
        }
        Ok(())
    }

    /// Gives a handshake its input, or `None` if it must wait and then ask again.
    pub(crate) fn accept(
        &mut self,
        peer: &mut Peer<'_>,
        handshake: &mut Handshake,
        (reply, grant): (&Trailer<'_>, &Grant),
    ) -> Result<Option<Input>> {
        let (server, digest, now) = (peer.link.name.clone(), &handshake.digest, peer.cx.now);
        let ours = peer.cx.config.expansion_with(&server);
        let ours = ours.ok_or_else(|| Error::ExpansionRefused(server.clone()))?;
        let name = (server.clone(), reply.key_id.unwrap_or_default().into());
        if let Entry::Occupied(unused) = self.unused.entry(name.clone())
            && unused.get().age(now) > peer.device.config.longest_age()
        {
            unused.remove().expire();
        }
        let Some(held) = self.key(&name) else {
            self.collect_once(peer, &name, grant.session, Some(handshake.deadline()))?;
            handshake.awaits = Some(Waiter::Expanded(name.0, name.1));
            return Ok(None);
        };
        let key = derive(held, (&peer.cx.config.sae_id, &server), digest, grant)?;
        if Some(key.tag(digest)) != reply.key_tag {
            if self.unused.contains_key(&name) {
                self.report(&name, grant.session);
            }
            return Err(Error::KeyMismatch(server, name.1));
        }
        let next = reply.announced.first().map(|id| KeyId::from(*id));
        self.meet((&name, next.clone()), grant.session, handshake.id, now)?;
        let (limits, age) = (grant.limits.min(ours), grant.age.as_micros() as u64);
        if let Some(held) = self.unused.remove(&name) {
            let key = InService::new(held, limits, Time(handshake.began.0.saturating_sub(age)));
            self.in_service.insert(name.clone(), key);
        }
        let serving = self.in_service.get_mut(&name).and_then(|key| {
            key.limits = key.limits.min(limits);
            key.may_serve(now).then_some(key)
        });
        let Some(serving) = serving else {
            self.report(&name, grant.session);
            return Err(Error::PastLimits(server, name.1));
        };
        // A hello and reply that are replayed together must not get the same input twice.
        if !serving.grants.insert(grant.number.into()) {
            return Err(Error::RepeatedId(server, name.1));
        }
        let input = serving.serve(key, grant, now);
        let next = next.map(|id| (server, id));
        if let Some(next) = next.filter(|it| self.key(it).is_none()) {
            // A failure can be ignored: the server announces the key until we say that we have it.
            let _ = self.collect_once(peer, &next, grant.session, None);
        }
        Ok(Some(input))
    }

    /// Has a key collected, once for all who want it. A step that waits gives its `deadline`.
    fn collect_once(
        &mut self,
        peer: &mut Peer<'_>,
        name: &KeyName,
        session: SessionId,
        deadline: Option<Time>,
    ) -> Result<()> {
        if !self.collecting.contains_key(name) {
            let (named, is_awaited) = (Named::Spelled(name.1.clone()), deadline.is_some());
            let deadline = deadline.unwrap_or(peer.cx.now + peer.device.config.time_ahead());
            let sent = peer.collect(named, Purpose::Expanded { is_awaited }, deadline);
            sent.map_err(|error| self.could_not_get(name, session, error))?;
            self.collecting.insert(name.clone(), session);
        }
        Ok(())
    }

    /// Fails with `error`, the reason why the KME is down, unless some session still has a usable
    /// key.
    pub(crate) fn excuse(&self, error: Error, terms: &Terms, now: Time) -> Result<()> {
        let has_key = |it: &Session| {
            self.current(it).is_some_and(|key| key.may_serve(now)) || self.ready(it).is_some()
        };
        match self.sessions_on(terms).any(has_key) {
            true => Ok(()),
            false if self.sessions_on(terms).next().is_none() => Err(error),
            false => Err(Error::ExpansionEnded(error.into())),
        }
    }

    /// Wipes the keys that have reached their end or that no session needs, and forgets old sessions.
    pub(crate) fn expire(&mut self, config: &Config, now: Time) {
        self.forget(|peer| config.expansion_with(peer).is_none());
        let Some(ours) = config.expansion else { return };
        let sessions = &mut self.sessions;
        self.in_service.retain(|(peer, id), key| {
            key.limits = key.limits.min(ours);
            let is_current = |it: &Session| it.peer == *peer && it.current == *id;
            key.may_serve(now) && (now - key.last_use < LINGER || sessions.iter().any(is_current))
        });
        let old = self.unused.extract_if(.., |(peer, id), key| {
            let is_next = |it: &&mut Session| it.peer == *peer && it.next.as_ref() == Some(id);
            let Some(session) = sessions.iter_mut().find(is_next) else {
                return key.age(now) > LINGER;
            };
            // Its server may have begun to use it, in a reply that was lost.
            let is_old = key.age(now) > config.kme_of(peer).longest_age();
            session.failed = if is_old { Mark::of(id) } else { session.failed };
            is_old
        });
        old.for_each(|(_, key)| key.expire());
        let lifetime = |it: &Session| config.kme_of(&it.peer).max_held_age.max(ours.max_age);
        sessions.retain(|it| now - it.last_used <= lifetime(it));
    }

    pub(crate) fn forget(&mut self, is_gone: impl Fn(&Name) -> bool) {
        self.sessions.retain(|it| !is_gone(&it.peer));
        self.unused.retain(|(peer, _), _| !is_gone(peer));
        self.in_service.retain(|(peer, _), _| !is_gone(peer));
    }

    pub(crate) fn measure(&self, peer: &Name, service: &mut Service, now: Time) {
        let names = self.unused.keys().chain(self.in_service.keys());
        service.keys += names.filter(|name| name.0 == *peer).count();
        let sessions = self.sessions.iter().filter(|it| it.peer == *peer);
        let keys = sessions.filter_map(|it| self.current(it));
        keys.for_each(|key| service.add(key, now));
    }

    fn sessions_on(&self, terms: &Terms) -> impl Iterator<Item = &Session> {
        self.sessions.iter().filter(|it| terms.allow(&it.peer))
    }

    fn key(&self, name: &KeyName) -> Option<&Held> {
        let in_service = self.in_service.get(name).map(|it| &it.held);
        in_service.or_else(|| self.unused.get(name))
    }

    fn current(&self, session: &Session) -> Option<&InService> {
        let name = (session.peer.clone(), session.current.clone());
        self.in_service.get(&name)
    }

    /// The announced key, if it is held and has not served yet.
    fn ready(&self, session: &Session) -> Option<&Held> {
        self.unused
            .get(&(session.peer.clone(), session.next.clone()?))
    }

    /// Updates a session from a verified reply. The first reply creates the session, whose secret
    /// is derived from the key that it names.
    fn meet(
        &mut self,
        (name, next): (&KeyName, Option<KeyId>),
        id: SessionId,
        step: HandshakeId,
        now: Time,
    ) -> Result<()> {
        let known = self.position(&name.0, id);
        let known = known.and_then(|place| self.sessions.remove(place));
        let mut session = match (known, self.key(name)) {
            (Some(session), _) => session,
            (None, None) => return Ok(()),
            (None, Some(first)) => Session {
                peer: name.0.clone(),
                id,
                secret: first.key.derive(&secret_info(&id)).map_err(Error::Kme)?,
                current: name.1.clone(),
                next: None,
                failed: Mark::default(),
                latest: step,
                last_used: now,
            },
        };
        // A reply that arrives out of order names an older key, and must not move the session back.
        if session.current == name.1 || self.unused.contains_key(name) && step >= session.latest {
            (session.current, session.latest) = (name.1.clone(), session.latest.max(step));
            session.next = next.or(session.next);
        }
        if session.failed == Mark::of(&name.1) {
            session.failed = Mark::default();
        }
        session.last_used = now;
        self.sessions.push_front(session);
        self.sessions.truncate(MAX_CLAIMS);
        Ok(())
    }

    /// Reports a key that could not be collected to its server, unless an outage may explain that.
    fn could_not_get(&mut self, name: &KeyName, session: SessionId, error: Error) -> Error {
        let is_outage = match &error {
            Error::Kme(it) => !matches!(it.cause, Cause::NotFound | Cause::Rejected | Cause::Empty),
            error => matches!(error, Error::Down(_) | Error::Timeout(_)),
        };
        let is_known = self.position(&name.0, session).is_some();
        // A key of a stream is gone for good, since the stream has ended.
        if !is_outage || locate(&name.1).is_some_and(|(_, index)| index > 0) {
            self.report(name, session);
        }
        match is_outage && is_known {
            true => Error::ExpansionEnded(error.into()),
            false => error,
        }
    }

    /// Makes the server stop using a key: by marking it as failed in the session's claims, or, if
    /// there is no session yet, by changing the name in our hellos.
    fn report(&mut self, (peer, key): &KeyName, id: SessionId) {
        match self.position(peer, id) {
            Some(place) => self.sessions[place].failed = Mark::of(key),
            None => self.name = None,
        }
    }

    fn position(&self, peer: &Name, id: SessionId) -> Option<usize> {
        let mut sessions = self.sessions.iter();
        sessions.position(|it| it.id == id && it.peer == *peer)
    }
}
