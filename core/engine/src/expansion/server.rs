//! Expansion at the server: finding a hello's session, and drawing the keys that sessions need.
//!
//! A session waits in the pool's queue like a handshake. When its key has come, each step that
//! waited for it runs again.

use std::collections::BTreeMap;
use std::time::Duration;

use qkdkem_hybrid::expansion::{Limits, Mark, SessionId};
use qkdkem_hybrid::trailer::StoreName;
use qkdkem_hybrid::{ShareDigest, Trailer};

use super::service::Service;
use super::session::{Served, Session};
use crate::context::{Context, Waiter};
use crate::ledger::{Held, expire_old};
use crate::link::locate;
use crate::peer::{Need, Peer};
use crate::step::Handshake;
use crate::{Cause, Error, KeyId, Record, Result, Time};

/// The most sessions with one peer: those for which a hello has made a valid claim, and the rest.
const MAX_PROVEN: usize = 1024;
const MAX_UNPROVEN: usize = 256;
/// How long a session waits before it draws again, after it failed to get its next key.
const PAUSE: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(crate) struct Sessions(BTreeMap<SessionId, Session>);

/// What a hello that agrees to expansion has asked for.
#[derive(Clone, Copy)]
pub(crate) struct Ask {
    name: StoreName,
    limits: Limits,
    /// The session that it has proved, and the announced key that it holds.
    pub(crate) claim: Option<(SessionId, Mark)>,
}

/// How keys may be drawn for a hello.
pub(crate) struct Supply {
    /// Not if the client shares no kept stream with us.
    pub(crate) can_draw: bool,
    /// If the client has reported that its KME lacks a pooled key.
    pub(crate) wants_fresh: bool,
    /// If the client is an agent that has signed it.
    pub(crate) is_trusted: bool,
}

pub(crate) enum Granting {
    Served(Served),
    /// The step must wait, and then ask again.
    Waiting,
    /// It must get a fresh key, or its spare stream.
    Declined,
}

fn rest(cx: &Context, session: &mut Session, error: Error) {
    session.next_draw = cx.now + PAUSE;
    // An empty KME is not logged, since expansion is meant for links that run out of keys.
    if matches!(&error, Error::Kme(failure) if failure.cause != Cause::Empty) {
        cx.record(Record::BackgroundFailure("renewing an expanded key", error));
    }
}

impl Sessions {
    /// Takes in a hello's consent, and the first of its claims that is right.
    pub(super) fn receive(&mut self, hello: &Trailer, id: &ShareDigest, now: Time) -> Option<Ask> {
        let agreement = hello.agreement.as_ref()?;
        let mut was_proven = true;
        let claim = hello.claims.iter().find(|claim| {
            self.0.get_mut(&claim.session).is_some_and(|session| {
                was_proven = session.is_proven;
                session.honour(claim, agreement, id, now)
            })
        });
        if claim.is_some() && !was_proven {
            self.trim(true, MAX_PROVEN);
        }
        Some(Ask {
            name: agreement.name,
            limits: agreement.limits,
            claim: claim.map(|it| (it.session, it.ready)),
        })
    }

    /// Gives a handshake its input.
    pub(crate) fn expand(
        &mut self,
        peer: &mut Peer<'_>,
        handshake: &mut Handshake,
        (ask, supply): (Ask, Supply),
    ) -> Result<Granting> {
        let Some((id, mut session)) = self.take_session(peer, ask) else {
            return Ok(Granting::Declined);
        };
        let (now, nonce, name) = (peer.cx.now, peer.cx.random(), peer.link.name.clone());
        let ready = ask.claim.filter(|it| it.0 == id).map(|it| it.1);
        let waiter = Waiter::Session(name.clone(), id);
        let draw = |peer: &mut Peer<'_>, session: &mut Session, need| {
            let key = match supply.can_draw {
                true => peer.draw(waiter.clone(), need, supply.wants_fresh),
                false => Err(Error::StreamGone(name.clone())),
            };
            key.inspect(|key| session.is_drawing = key.is_none())
        };
        expire_old(&mut session.ahead, peer.device.config.max_held_age, now);
        // The client may have read past an older key of a stream, and not have kept it.
        let fresh = peer.device.config.time_ahead() * u32::from(!peer.keeps_streams());
        // Nor can it collect a key from a stream that it no longer shares.
        let drawing = peer.link.source.streams.drawing();
        let shared = drawing.filter(|_| supply.can_draw).map(|at| at.0);
        let is_gone = |id: &KeyId| locate(id).map(|at| at.0) != shared;
        // Doubt must not come back just after a draw has failed, or its steps would draw for ever.
        let may_doubt = peer.keeps_streams() && (session.next_draw <= now || !supply.can_draw);
        session.is_in_doubt |= may_doubt && session.unconfirmed.iter().any(is_gone);
        session.renew(ready, fresh, now);
        let mut refusal = None;
        if session.needs_key() && !session.is_drawing {
            let need = match session.is_proven {
                true => Need::Planned,
                false => Need::Handshake(handshake.standing),
            };
            match draw(peer, &mut session, need) {
                Ok(key) => key.into_iter().for_each(|it| session.begin(it, now)),
                Err(error) => refusal = Some(error),
            }
            // A doubted key serves on only if no other can be had, not even from a spare stream.
            session.is_in_doubt &= refusal.is_none() || !supply.can_draw;
        }

        let ends = (&*name, &*peer.cx.config.sae_id);
        let served = session.serve((id, ready), ends, (&handshake.digest, nonce), now);
        let granting = served.and_then(|served| match (served, refusal) {
            (Some(served), _) => {
                let need = session.wants_key(supply.is_trusted, now);
                match need.map_or(Ok(None), |need| draw(peer, &mut session, need)) {
                    Ok(key) => session.ahead.extend(key),
                    Err(error) => rest(peer.cx, &mut session, error),
                }
                Ok(Granting::Served(served))
            }
            (None, None) => {
                handshake.awaits = Some(waiter.clone());
                Ok(Granting::Waiting)
            }
            _ if !supply.can_draw => Ok(Granting::Declined),
            (None, Some(error)) => Err(session.explain(error)),
        });
        self.put_back(id, session);
        granting
    }

    /// A session's draw has ended. It fails if no key is in service, or a spare stream must take over.
    pub(super) fn supplied(
        &mut self,
        cx: &Context,
        id: SessionId,
        key: Result<Held>,
    ) -> Result<()> {
        let Some(mut session) = self.0.remove(&id) else {
            return Ok(());
        };
        let mut result = Ok(());
        match key {
            Ok(key) => session.ahead.push_back(key),
            Err(error @ Error::StreamGone(_)) => result = Err(error),
            Err(error) if session.current.is_none() => result = Err(session.explain(error)),
            Err(error) => {
                session.is_in_doubt = false;
                rest(cx, &mut session, error);
            }
        }
        (session.is_drawing, session.drawn) = (false, cx.now);
        self.put_back(id, session);
        result
    }

    /// The session that a hello has proved, or that it may share, or else a new one if there is room.
    fn take_session(&mut self, peer: &mut Peer<'_>, ask: Ask) -> Option<(SessionId, Session)> {
        let ours = peer.cx.config.expansion_with(&peer.link.name)?;
        let (limits, now, kme) = (ours.min(ask.limits), peer.cx.now, &peer.device.config);
        let proven = ask.claim.and_then(|(id, _)| self.0.get(&id).map(|_| id));
        let is_open =
            |it: &(_, &Session)| it.1.is_open_to((ask.name, limits), kme.time_ahead(), now);
        let id = proven.or_else(|| Some(*self.0.iter().find(is_open)?.0));
        if let Some((id, mut session)) = id.and_then(|id| self.0.remove_entry(&id)) {
            session.limits = limits;
            return Some((id, session));
        }
        let has_room = self.trim(false, MAX_UNPROVEN - 1);
        has_room.then(|| (peer.cx.random(), Session::new(ask.name, limits, kme, now)))
    }

    /// Wipes the keys that have reached their end, and forgets the sessions of clients that are gone.
    /// Says whether any session is left.
    pub(super) fn expire(&mut self, cx: &Context, peer: &str) -> bool {
        let Some(ours) = cx.config.expansion_with(peer) else {
            return false;
        };
        let max_held_age = cx.config.kme_of(peer).max_held_age;
        self.0.retain(|_, session| {
            session.limits = session.limits.min(ours);
            session.retire(cx.now);
            expire_old(&mut session.ahead, max_held_age, cx.now);
            let is_idle = cx.now - session.last_hello > max_held_age;
            !is_idle || session.current.is_some() || session.is_drawing
        });
        !self.0.is_empty()
    }

    pub(crate) fn measure(&self, service: &mut Service, now: Time) {
        for session in self.0.values() {
            service.keys += session.ahead.len() + usize::from(session.current.is_some());
            session.current.iter().for_each(|key| service.add(key, now));
        }
    }

    /// Keeps a session unless its first key could not be had.
    fn put_back(&mut self, id: SessionId, session: Session) {
        if session.has_served() || session.is_drawing || !session.ahead.is_empty() {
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
        let idle = of_kind.filter(|(_, it)| !it.is_drawing);
        let oldest = idle.min_by_key(|(_, it)| it.last_hello).map(|(id, _)| *id);
        oldest.is_some_and(|id| self.0.remove(&id).is_some())
    }
}
