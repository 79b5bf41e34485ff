//! Expansion at the server: finding a hello's session, and drawing the keys that sessions need.
//!
//! A session waits in the pool's queue like a handshake. When its key has come, each step that
//! waited for it runs again.

use std::collections::BTreeMap;
use std::time::Duration;

use qkdkem_hybrid::ShareDigest;
use qkdkem_hybrid::expansion::{Limits, Mark, SessionId};
use qkdkem_hybrid::trailer::{StoreName, Trailer};

use super::Service;
use super::session::{Served, Session};
use crate::context::{Context, Supplied, Waiter};
use crate::handshake::Handshake;
use crate::ledger::{Held, expire_old};
use crate::peer::Peer;
use crate::{Cause, Error, HandshakeId, Key, Record, Time};

/// The most sessions with one peer: those for which a hello has made a valid claim, and the rest.
const MAX_PROVEN: usize = 1024;
const MAX_UNPROVEN: usize = 256;
/// How long a session waits before it draws again, after it failed to get its next key.
const PAUSE: Duration = Duration::from_secs(1);

pub(crate) struct Sessions<K>(BTreeMap<SessionId, Session<K>>);

/// What a hello that agrees to expansion has asked for.
#[derive(Clone, Copy)]
pub(crate) struct Ask {
    name: StoreName,
    limits: Limits,
    /// The session that it has proved, and the announced key that it holds.
    pub(crate) claim: Option<(SessionId, Mark)>,
}

/// Where new keys for a hello can come from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Source {
    Pool,
    /// The client has reported that its KME lacks a pooled key.
    PastThePool,
    /// The client shares no kept stream with us.
    Nowhere,
}

pub(crate) enum Expansion<K> {
    Served(Served<K>),
    /// The step must wait, and then ask again.
    Waiting,
    /// It must get a fresh key.
    Declined,
}

/// Gives a handshake its input.
pub(crate) fn expand<K: Key>(
    peer: &mut Peer<'_, K>,
    handshake: &Handshake,
    ask: Ask,
    source: Source,
) -> Result<Expansion<K>, Error> {
    let Some((id, mut session)) = take_session(peer, ask) else {
        return Ok(Expansion::Declined);
    };
    let (waiter, now) = (Waiter::Session(peer.link.name.clone(), id), peer.cx.now);
    let ready = ask
        .claim
        .filter(|(claimed, _)| *claimed == id)
        .map(|(_, ready)| ready);
    expire_old(&mut session.ahead, peer.device.config.max_held_age, now);
    session.renew(ready, peer.device.config.timeout, now);
    let mut drawn = Ok(());
    if session.needs_key() && session.waiting.is_none() {
        drawn = draw(peer, &mut session, waiter.clone(), source, true)
            .map(|key| _ = key.map(|it| session.begin(it, now)));
        session.is_in_doubt &= drawn.is_ok();
    }

    let nonce = peer.cx.random();
    let ends = (&*peer.link.name, &*peer.cx.config.sae_id);
    let expansion = match session.serve((id, ready), ends, (&handshake.digest, nonce), now) {
        Ok(Some(served)) => {
            if let Some(is_urgent) = session.wants_key(now) {
                match draw(peer, &mut session, waiter, source, is_urgent) {
                    Ok(key) => session.ahead.extend(key),
                    Err(error) => rest(peer, &mut session, error),
                }
            }
            Ok(Expansion::Served(served))
        }
        Ok(None) => {
            session
                .waiting
                .iter_mut()
                .for_each(|it| it.push(handshake.id));
            drawn
                .map(|()| Expansion::Waiting)
                .map_err(|error| session.explain(error))
        }
        Err(error) => Err(error),
    };
    peer.link.sessions.put_back(id, session);
    expansion
}

/// A session's draw has ended.
pub(crate) fn supplied<K: Key>(peer: &mut Peer<'_, K>, id: SessionId, key: Result<Held<K>, Error>) {
    let Some(mut session) = peer.link.sessions.0.remove(&id) else {
        return;
    };
    let waiting = session.waiting.take().unwrap_or_default();
    let mut result = key.map(|key| session.ahead.push_back(key));
    if session.current.is_some()
        && let Err(error) = std::mem::replace(&mut result, Ok(()))
    {
        session.is_in_doubt = false;
        rest(peer, &mut session, error);
    }
    for handshake in waiting {
        let result = result.clone().map_err(|error| session.explain(error));
        peer.cx.resolve(handshake, result.map(|()| Supplied::Retry));
    }
    peer.link.sessions.put_back(id, session);
}

/// The session that a hello has proved, or that it may share, or else a new one if there is room.
fn take_session<K: Key>(peer: &mut Peer<'_, K>, ask: Ask) -> Option<(SessionId, Session<K>)> {
    let limits = peer
        .cx
        .config
        .expansion_with(&peer.link.name)?
        .min(ask.limits);
    let (sessions, now, kme) = (&mut peer.link.sessions, peer.cx.now, &peer.device.config);
    let proven = ask
        .claim
        .map(|(id, _)| id)
        .filter(|id| sessions.0.contains_key(id));
    let is_open = |(_, it): &(_, &Session<K>)| it.is_open_to(ask.name, limits, kme.timeout, now);
    let id = proven.or_else(|| Some(*sessions.0.iter().find(is_open)?.0));
    if let Some((id, mut session)) = id.and_then(|id| sessions.0.remove_entry(&id)) {
        session.limits = limits;
        return Some((id, session));
    }
    let has_room = sessions.trim(false, MAX_UNPROVEN - 1);
    has_room.then(|| (peer.cx.random(), Session::new(ask.name, limits, kme, now)))
}

/// A key for a session, or `None` if the session now waits for one.
fn draw<K: Key>(
    peer: &mut Peer<'_, K>,
    session: &mut Session<K>,
    waiter: Waiter,
    source: Source,
    is_urgent: bool,
) -> Result<Option<Held<K>>, Error> {
    let wants_fresh = source == Source::PastThePool;
    let key = match source {
        Source::Nowhere => return Err(Error::StreamGone(peer.link.name.clone())),
        _ if session.is_proven => peer.draw_for_session(waiter, wants_fresh, is_urgent)?,
        _ => peer.draw(waiter, wants_fresh)?,
    };
    session.waiting = key.is_none().then(Vec::new);
    Ok(key)
}

fn rest<K: Key>(peer: &Peer<'_, K>, session: &mut Session<K>, error: Error) {
    session.next_draw = peer.cx.now + PAUSE;
    // An empty KME is not logged, since expansion is meant for links that run out of keys.
    if matches!(&error, Error::Kme(failure) if failure.cause != Cause::Empty) {
        peer.cx
            .ledger
            .record(Record::BackgroundFailure("renewing an expanded key", error));
    }
}

impl<K> Default for Sessions<K> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<K: Key> Sessions<K> {
    /// Takes in a hello's consent and its claim, if it agrees to expansion with this host.
    pub(crate) fn receive(
        &mut self,
        cx: &Context<K>,
        hello: &Trailer<'_>,
        digest: &ShareDigest,
    ) -> Option<Ask> {
        let agreement = hello.agreement.as_ref()?;
        if agreement.exempt.contains(&Mark::of(&cx.config.sae_id)) {
            return None;
        }
        let mut was_proven = true;
        let claim = hello.claims.iter().find(|claim| {
            self.0.get_mut(&claim.session).is_some_and(|session| {
                was_proven = session.is_proven;
                session.honour(claim, agreement, digest, cx.now)
            })
        });
        if claim.is_some() && !was_proven {
            self.trim(true, MAX_PROVEN);
        }
        let claim = claim.map(|it| (it.session, it.ready));
        Some(Ask {
            name: agreement.name,
            limits: agreement.limits,
            claim,
        })
    }

    /// Removes a handshake from the waiters. If that leaves a new session with none, ends the
    /// session and returns its ID.
    pub(crate) fn stop_waiting(&mut self, handshake: HandshakeId) -> Option<SessionId> {
        let ended = self.0.extract_if(.., |_, session| {
            let Some(waiting) = &mut session.waiting else {
                return false;
            };
            waiting.retain(|it| *it != handshake);
            waiting.is_empty() && !session.has_served()
        });
        ended.last().map(|(id, _)| id)
    }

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
            .for_each(|handshake| cx.resolve(handshake, Ok(Supplied::Retry)));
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
        if session.has_served() || session.waiting.is_some() || !session.ahead.is_empty() {
            self.0.insert(id, session);
        }
    }

    /// If there are more than `limit` sessions of this kind, drops the one that has been idle longest.
    /// Says whether that has been enough.
    fn trim(&mut self, is_proven: bool, limit: usize) -> bool {
        let of_kind = self.0.iter().filter(|(_, it)| it.is_proven == is_proven);
        if of_kind.clone().count() <= limit {
            return true;
        }
        let idle = of_kind.filter(|(_, it)| it.has_served() && it.waiting.is_none());
        let oldest = idle.min_by_key(|(_, it)| it.last_hello).map(|(id, _)| *id);
        oldest.is_some_and(|id| self.0.remove(&id).is_some())
    }
}
