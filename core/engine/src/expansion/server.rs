//! Expansion at the server: finding a hello's session, and drawing the keys that sessions need.
//!
//! A session waits in the pool's queue like a handshake. When its key has come, each step that
//! waited for it runs again.

use std::collections::BTreeMap;
use std::time::Duration;

use qkdkem_hybrid::ShareDigest;
use qkdkem_hybrid::expansion::{Agreement, Claim, Limits, Mark, SessionId};
use qkdkem_hybrid::trailer::StoreName;

use super::service::Service;
use super::session::{Served, Session};
use crate::context::{Context, Supplied, Waiter};
use crate::ledger::{Held, expire_old};
use crate::peer::{Need, Peer};
use crate::step::Handshake;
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
pub(crate) enum Supply {
    Pool,
    /// The client has reported that its KME lacks a pooled key.
    PastThePool,
    /// The client shares no kept stream with us.
    Nowhere,
}

pub(crate) enum Granting<K> {
    Served(Served<K>),
    /// The step must wait, and then ask again.
    Waiting,
    /// It must get a fresh key, or its spare stream.
    Declined,
}

/// A key for a session, or `None` if the session now waits for one.
fn draw<K: Key>(
    peer: &mut Peer<'_, K>,
    session: &mut Session<K>,
    id: SessionId,
    supply: Supply,
    need: Need,
) -> Result<Option<Held<K>>, Error> {
    let name = peer.link.name.clone();
    if supply == Supply::Nowhere {
        return Err(Error::StreamGone(name));
    }
    let key = peer.draw(
        Waiter::Session(name, id),
        need,
        supply == Supply::PastThePool,
    )?;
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

impl<K: Key> Sessions<K> {
    pub(super) fn new() -> Self {
        Self(BTreeMap::new())
    }

    /// Takes in a hello's consent, and the first of its claims that is right.
    pub(super) fn receive(
        &mut self,
        agreement: &Agreement,
        claims: &[Claim],
        digest: &ShareDigest,
        now: Time,
    ) -> Ask {
        let mut was_proven = true;
        let claim = claims.iter().find(|claim| {
            self.0.get_mut(&claim.session).is_some_and(|session| {
                was_proven = session.is_proven;
                session.honour(claim, agreement, digest, now)
            })
        });
        if claim.is_some() && !was_proven {
            self.trim(true, MAX_PROVEN);
        }
        Ask {
            name: agreement.name,
            limits: agreement.limits,
            claim: claim.map(|it| (it.session, it.ready)),
        }
    }

    /// Gives a handshake its input.
    pub(crate) fn expand(
        &mut self,
        peer: &mut Peer<'_, K>,
        handshake: &Handshake,
        ask: Ask,
        supply: Supply,
    ) -> Result<Granting<K>, Error> {
        let Some((id, mut session)) = self.take_session(peer, ask) else {
            return Ok(Granting::Declined);
        };
        let now = peer.cx.now;
        let ready = ask
            .claim
            .filter(|(claimed, _)| *claimed == id)
            .map(|(_, ready)| ready);
        expire_old(&mut session.ahead, peer.device.config.max_held_age, now);
        session.renew(ready, peer.device.config.timeout, now);
        let mut drawn = Ok(());
        if session.needs_key() && session.waiting.is_none() {
            let need = match session.is_proven {
                true => Need::Session,
                false => Need::Handshake(handshake.standing),
            };
            drawn = draw(peer, &mut session, id, supply, need)
                .map(|key| _ = key.map(|it| session.begin(it, now)));
            session.is_in_doubt &= drawn.is_ok();
        }

        let nonce = peer.cx.random();
        let ends = (&*peer.link.name, &*peer.cx.config.sae_id);
        let expansion = match session.serve((id, ready), ends, (&handshake.digest, nonce), now) {
            Ok(Some(served)) => {
                if let Some(need) = session.wants_key(now) {
                    match draw(peer, &mut session, id, supply, need) {
                        Ok(key) => session.ahead.extend(key),
                        Err(error) => rest(peer, &mut session, error),
                    }
                }
                Ok(Granting::Served(served))
            }
            Ok(None) if supply == Supply::Nowhere && session.waiting.is_none() => {
                Ok(Granting::Declined)
            }
            Ok(None) => {
                session
                    .waiting
                    .iter_mut()
                    .for_each(|it| it.push(handshake.id));
                drawn
                    .map(|()| Granting::Waiting)
                    .map_err(|error| session.explain(error))
            }
            Err(error) => Err(error),
        };
        self.put_back(id, session);
        expansion
    }

    /// A session's draw has ended.
    pub(crate) fn supplied(
        &mut self,
        peer: &mut Peer<'_, K>,
        id: SessionId,
        key: Result<Held<K>, Error>,
    ) {
        let Some(mut session) = self.0.remove(&id) else {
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
        self.put_back(id, session);
    }

    /// The session that a hello has proved, or that it may share, or else a new one if there is room.
    fn take_session(
        &mut self,
        peer: &mut Peer<'_, K>,
        ask: Ask,
    ) -> Option<(SessionId, Session<K>)> {
        let limits = peer
            .cx
            .config
            .expansion_with(&peer.link.name)?
            .min(ask.limits);
        let (now, kme) = (peer.cx.now, &peer.device.config);
        let proven = ask
            .claim
            .map(|(id, _)| id)
            .filter(|id| self.0.contains_key(id));
        let is_open =
            |(_, it): &(_, &Session<K>)| it.is_open_to(ask.name, limits, kme.timeout, now);
        let id = proven.or_else(|| Some(*self.0.iter().find(is_open)?.0));
        if let Some((id, mut session)) = id.and_then(|id| self.0.remove_entry(&id)) {
            session.limits = limits;
            return Some((id, session));
        }
        let has_room = self.trim(false, MAX_UNPROVEN - 1);
        has_room.then(|| (peer.cx.random(), Session::new(ask.name, limits, kme, now)))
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
    /// Says whether any session is left.
    pub(super) fn expire(&mut self, cx: &mut Context<K>, peer: &str) -> bool {
        let Some(ours) = cx.config.expansion_with(peer) else {
            self.clear(cx);
            return false;
        };
        let max_held_age = cx.config.kme_of(peer).max_held_age;
        self.0.retain(|_, session| {
            session.limits = session.limits.min(ours);
            session.retire(cx.now);
            expire_old(&mut session.ahead, max_held_age, cx.now);
            let is_idle = cx.now - session.last_hello > max_held_age;
            !is_idle || session.current.is_some() || session.waiting.is_some()
        });
        !self.0.is_empty()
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
