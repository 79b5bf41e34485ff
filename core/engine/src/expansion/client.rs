//! Expansion at the client: the keys that servers name, and a session with each server.
//!
//! Anyone can send a reply. A forged one can make us collect a key, and make us report a key that
//! we have not used yet as failed. Its server then tries to draw another.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use qkdkem_hybrid::ShareDigest;
use qkdkem_hybrid::expansion::{
    Agreement, Claim, Grant, Limits, MAX_CLAIMS, Mark, SessionId, secret_info,
};
use qkdkem_hybrid::trailer::{StoreName, TAG_LEN, Trailer};

use super::service::{InService, Input, Service, derive};
use crate::context::{Context, Supplied};
use crate::ledger::Held;
use crate::link::{Named, Purpose};
use crate::peer::Peer;
use crate::step::Handshake;
use crate::{Cause, Config, Error, HandshakeId, Key, KeyId, Name, Record, Terms, Time};

/// How long a key that no session needs is kept for replies that are still on their way.
const LINGER: Duration = Duration::from_secs(10);

type KeyName = (Name, KeyId);

pub(crate) struct Client<K> {
    /// The name in our hellos. A new one makes a server begin another session.
    name: Option<StoreName>,
    hellos: u64,
    /// The session that was used last comes first.
    sessions: VecDeque<Session<K>>,
    collecting: BTreeMap<KeyName, Collecting>,
    unused: BTreeMap<KeyName, Held<K>>,
    in_service: BTreeMap<KeyName, InService<K>>,
}

struct Session<K> {
    peer: Name,
    id: SessionId,
    secret: K,
    /// The keys that the server last named and announced.
    current: KeyId,
    next: Option<KeyId>,
    failed: Mark,
    /// The step whose reply named those. One that came earlier may have waited longer for its key.
    latest: HandshakeId,
    last_used: Time,
}

/// A key that is being collected, for a session and the handshakes that wait for it.
struct Collecting {
    session: SessionId,
    waiting: Vec<HandshakeId>,
    deadline: Time,
}

/// What a reply that expands a key says.
pub(crate) struct Granted {
    pub(crate) grant: Grant,
    pub(crate) id: KeyId,
    pub(crate) tag: [u8; TAG_LEN],
    pub(crate) announced: Option<KeyId>,
}

impl<K: Key> Client<K> {
    pub(super) fn new() -> Self {
        Self {
            name: None,
            hellos: 0,
            sessions: VecDeque::new(),
            collecting: BTreeMap::new(),
            unused: BTreeMap::new(),
            in_service: BTreeMap::new(),
        }
    }

    /// Adds our agreement to a hello, and a claim for each session whose server may answer.
    pub(crate) fn agree(
        &mut self,
        cx: &mut Context<K>,
        hello: &mut Trailer<'_>,
        digest: &ShareDigest,
        terms: &Terms,
    ) {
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
        for session in self.sessions_on(terms) {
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
            claim.mac = session.secret.claim_mac(digest, &claim, agreement);
            hello.claims.push(claim);
        }
    }

    /// Takes in the result of collecting a key for expansion, and resumes those who waited for it.
    pub(crate) fn collected(
        &mut self,
        cx: &mut Context<K>,
        name: KeyName,
        key: Result<Held<K>, Error>,
    ) {
        let Some(Collecting {
            session, waiting, ..
        }) = self.collecting.remove(&name)
        else {
            return;
        };
        let key = key.map_err(|error| self.could_not_get(&name, session, error));
        let result = key.map(|key| self.unused.extend([(name, key)]));
        if let (Err(error), true) = (&result, waiting.is_empty()) {
            cx.ledger
                .record(Record::BackgroundFailure("collecting ahead", error.clone()));
        }
        for handshake in waiting {
            cx.resolve(handshake, result.clone().map(|()| Supplied::Retry));
        }
    }

    /// Gives a handshake its input, or `None` if it must wait and then ask again.
    pub(crate) fn accept(
        &mut self,
        peer: &mut Peer<'_, K>,
        handshake: &Handshake,
        reply: &Granted,
    ) -> Result<Option<Input<K>>, Error> {
        let digest = &handshake.digest;
        let (server, grant, now) = (peer.link.name.clone(), &reply.grant, peer.cx.now);
        let ours = peer.cx.config.expansion_with(&server);
        let limits = grant
            .limits
            .min(ours.ok_or_else(|| Error::ExpansionRefused(server.clone()))?);
        let name = (server.clone(), reply.id.clone());
        if let Entry::Occupied(unused) = self.unused.entry(name.clone())
            && unused.get().age(now) > peer.device.config.longest_age()
        {
            unused.remove().expire();
        }
        let Some(held) = self.key(&name) else {
            self.collect_once(
                peer,
                &name,
                grant.session,
                Some(handshake.id),
                handshake.deadline(),
            )?;
            return Ok(None);
        };
        let key = derive(held, (&peer.cx.config.sae_id, &server), digest, grant)?;
        if key.tag(digest) != reply.tag {
            if self.unused.contains_key(&name) {
                self.report(&name, grant.session);
            }
            return Err(Error::KeyMismatch {
                peer: server,
                id: name.1,
            });
        }
        self.meet(&name, reply, handshake.id, now)?;
        let first_use = Time(
            handshake
                .began
                .0
                .saturating_sub(grant.age.as_micros() as u64),
        );
        let Some(serving) = self.serve(&name, (limits, first_use), now) else {
            self.report(&name, grant.session);
            return Err(Error::PastLimits {
                peer: server,
                id: name.1,
            });
        };
        // A hello and reply that are replayed together must not get the same input twice.
        if !serving.grants.insert(grant.number.into()) {
            return Err(Error::RepeatedId {
                peer: server,
                id: name.1,
            });
        }
        let input = serving.serve(key, grant, now);
        if let Some(next) = reply.announced.clone().map(|id| (server, id))
            && self.key(&next).is_none()
        {
            // A failure can be ignored: the server announces the key until we say that we have it.
            let _ = self.collect_once(
                peer,
                &next,
                grant.session,
                None,
                now + peer.device.config.timeout,
            );
        }
        Ok(Some(input))
    }

    /// Has a key collected, once for all who want it.
    fn collect_once(
        &mut self,
        peer: &mut Peer<'_, K>,
        name: &KeyName,
        session: SessionId,
        waiter: Option<HandshakeId>,
        deadline: Time,
    ) -> Result<(), Error> {
        if !self.collecting.contains_key(name) {
            let purpose = Purpose::Expanded {
                is_awaited: waiter.is_some(),
            };
            let sent = peer.collect(Named::Spelled(name.1.clone()), purpose, deadline);
            sent.map_err(|error| self.could_not_get(name, session, error))?;
        }
        let entry = self.collecting.entry(name.clone());
        entry
            .or_insert(Collecting {
                session,
                waiting: Vec::new(),
                deadline,
            })
            .waiting
            .extend(waiter);
        Ok(())
    }

    /// Fails with `error`, the reason why the KME is down, unless some session still has a usable
    /// key.
    pub(crate) fn excuse(&self, error: Error, terms: &Terms, now: Time) -> Result<(), Error> {
        let has_key = |it: &Session<K>| {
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
        let max_held_age = |peer: &str| config.kme_of(peer).max_held_age;
        self.forget(|peer| config.expansion_with(peer).is_none());
        // If a reload removed the link, its lookups never end, so their entries are dropped here.
        self.collecting.retain(|_, it| now < it.deadline + LINGER);
        let sessions = &self.sessions;
        let of = |peer: &Name| {
            sessions
                .iter()
                .filter(move |it| it.peer == *peer)
                .collect::<Vec<_>>()
        };
        self.in_service.retain(|(peer, id), key| {
            key.limits = key.limits.min(config.expansion.unwrap_or(key.limits));
            let is_needed =
                now - key.last_use < LINGER || of(peer).iter().any(|it| it.current == *id);
            is_needed && key.may_serve(now)
        });
        let old = self.unused.extract_if(.., |(peer, id), key| {
            let is_next = of(peer).iter().any(|it| it.next.as_ref() == Some(id));
            key.age(now)
                > if is_next {
                    config.kme_of(peer).longest_age()
                } else {
                    LINGER
                }
        });
        for ((peer, id), key) in old.collect::<Vec<_>>() {
            // Its server may have begun to use it, in a reply that was lost.
            let was_next = |it: &&mut Session<K>| it.peer == peer && it.next.as_ref() == Some(&id);
            if let Some(session) = self.sessions.iter_mut().find(was_next) {
                session.failed = Mark::of(&id);
            }
            key.expire();
        }
        let max_age = config.expansion.map_or(Duration::ZERO, |it| it.max_age);
        self.sessions
            .retain(|it| now - it.last_used <= max_held_age(&it.peer).max(max_age));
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
        sessions
            .filter_map(|it| self.current(it))
            .for_each(|key| service.add(key, now));
    }

    fn sessions_on(&self, terms: &Terms) -> impl Iterator<Item = &Session<K>> {
        self.sessions.iter().filter(|it| terms.allow(&it.peer))
    }

    fn key(&self, name: &KeyName) -> Option<&Held<K>> {
        let in_service = self.in_service.get(name).map(|it| &it.held);
        in_service.or_else(|| self.unused.get(name))
    }

    fn current(&self, session: &Session<K>) -> Option<&InService<K>> {
        self.in_service
            .get(&(session.peer.clone(), session.current.clone()))
    }

    /// The announced key, if it is held and has not served yet.
    fn ready(&self, session: &Session<K>) -> Option<&Held<K>> {
        self.unused
            .get(&(session.peer.clone(), session.next.clone()?))
    }

    /// Updates a session from a verified reply. The first reply creates the session, whose secret
    /// is derived from the key that it names.
    fn meet(
        &mut self,
        name: &KeyName,
        reply: &Granted,
        step: HandshakeId,
        now: Time,
    ) -> Result<(), Error> {
        let (peer, id) = (name.0.clone(), reply.grant.session);
        let known = self
            .sessions
            .iter()
            .position(|it| it.id == id && it.peer == peer);
        let mut session = match (
            known.and_then(|place| self.sessions.remove(place)),
            self.key(name),
        ) {
            (Some(session), _) => session,
            (None, None) => return Ok(()),
            (None, Some(first)) => Session {
                peer,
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
            session.next = reply.announced.clone().or(session.next);
        }
        if session.failed == Mark::of(&name.1) {
            session.failed = Mark::default();
        }
        session.last_used = now;
        self.sessions.push_front(session);
        self.sessions.truncate(MAX_CLAIMS);
        Ok(())
    }

    /// Puts a key into service if it is not yet, and returns it if it may serve once more.
    fn serve(
        &mut self,
        name: &KeyName,
        (limits, first_use): (Limits, Time),
        now: Time,
    ) -> Option<&mut InService<K>> {
        if let Some(held) = self.unused.remove(name) {
            self.in_service
                .insert(name.clone(), InService::new(held, limits, first_use));
        }
        let key = self.in_service.get_mut(name)?;
        key.limits = key.limits.min(limits);
        key.may_serve(now).then_some(key)
    }

    /// Reports a key that could not be collected to its server, unless an outage may explain that.
    fn could_not_get(&mut self, name: &KeyName, session: SessionId, error: Error) -> Error {
        let is_outage = match &error {
            Error::Kme(failure) => !matches!(
                failure.cause,
                Cause::NotFound | Cause::Rejected | Cause::Empty
            ),
            error => matches!(error, Error::Down(_) | Error::Timeout(_)),
        };
        let is_known = self.sessions.iter().any(|it| it.id == session);
        match is_outage {
            true if is_known => return Error::ExpansionEnded(error.into()),
            true => {}
            false => self.report(name, session),
        }
        error
    }

    /// Makes the server stop using a key: by marking it as failed in the session's claims, or, if
    /// there is no session yet, by changing the name in our hellos.
    fn report(&mut self, (peer, key): &KeyName, id: SessionId) {
        match self
            .sessions
            .iter_mut()
            .find(|it| it.id == id && it.peer == *peer)
        {
            Some(session) => session.failed = Mark::of(key),
            None => self.name = None,
        }
    }
}
