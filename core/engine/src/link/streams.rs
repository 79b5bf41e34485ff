//! Kept ETSI 004 streams: one that this end draws from, and a few that the peer draws from.
//!
//! Both ends must open a stream before either reads it, so each hello offers a spare one. A server
//! that shares no stream with the client takes the spare's first key, and may keep the stream. Each
//! end reads a kept stream in order, one index at a time. `docs/protocol.md` has the messages.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Weak};
use std::time::Duration;

use qkdkem_hybrid::trailer::Position;
use uuid::Uuid;

use super::lookup::Purpose;
use super::work::{Delivered, Ended, Place, Rank};
use crate::context::Context;
use crate::ledger::{Held, Stream, expire_old};
use crate::{Cause, Delivery, Error, Key, KeyId, Name, Origin, Request, Time};

/// The most streams that the peer draws from.
const MAX_COLLECTING: usize = 8;
/// How far beyond a stream's next index a wanted key may be.
const MAX_AHEAD: u32 = 24;
/// How far the drawing end may get ahead of the other, which must read every index in between.
const MAX_LEAD: u32 = MAX_AHEAD / 2;
/// A stream that has gone unused for this long may be closed to make room for another.
const IDLE: Duration = Duration::from_secs(2);
/// The pause before an index that the KME did not have yet is read again.
const PAUSE: Duration = Duration::from_millis(100);

pub(crate) struct Streams<K> {
    peer: Name,
    /// How long a stream is drawn from: half of the time that the KME lets it live.
    lifetime: Duration,
    cursors: BTreeMap<Uuid, Cursor<K>>,
}

/// This end of one stream.
struct Cursor<K> {
    role: Role,
    /// `None` until the KME has opened it.
    stream: Option<Stream>,
    next: u32,
    /// The indices that are waited for, by whom, and until when.
    wanted: BTreeMap<u32, (Purpose, Time)>,
    /// Keys that were read on the way to a later one.
    passed: VecDeque<Held<K>>,
    /// When the next call may be made. `None` while one is under way.
    due: Option<Time>,
    made: Time,
    last_used: Time,
}

#[derive(Clone)]
pub(crate) enum Role {
    /// A hello has offered it. It ends with the hello's [`Spare`].
    Spare(Weak<()>),
    /// This end draws from it, and also ahead of need once the peer is known to keep it.
    Drawing {
        is_shared: bool,
    },
    Collecting,
}

/// Keeps the streams that a hello offers, one for each server that may answer.
#[derive(Clone, Default)]
pub(crate) struct Spare(Arc<()>);

impl Spare {
    pub(crate) fn role(&self) -> Role {
        Role::Spare(Arc::downgrade(&self.0))
    }
}

/// A key's ID: `STREAM` for index 0, and `STREAM/INDEX` for all others.
pub(crate) fn key_id(stream: Uuid, index: u32) -> KeyId {
    match index {
        0 => stream.to_string().into(),
        _ => format!("{stream}/{index}").into(),
    }
}

/// The stream and the index that a key's ID names, if it is spelled as [`key_id`] would.
pub fn position_of(id: &str) -> Option<Position> {
    let (stream, index) = id.split_once('/').unwrap_or((id, "0"));
    let (stream, index) = (Uuid::try_parse(stream).ok()?, index.parse().ok()?);
    (*key_id(stream, index) == *id).then_some(Position {
        stream: stream.into_bytes(),
        index,
    })
}

impl<K: Key> Streams<K> {
    pub(super) fn new(peer: &Name, ttl: Duration) -> Self {
        Self {
            peer: peer.clone(),
            lifetime: ttl / 2,
            cursors: BTreeMap::new(),
        }
    }

    /// Adds a stream. It is opened at `due`, unless its first key has been read from `stream`.
    pub(crate) fn add(
        &mut self,
        id: Uuid,
        role: Role,
        stream: Option<Stream>,
        due: Time,
        now: Time,
    ) {
        self.cursors.entry(id).or_insert(Cursor {
            role,
            next: stream.is_some().into(),
            stream,
            wanted: BTreeMap::new(),
            passed: VecDeque::new(),
            due: Some(due),
            made: now,
            last_used: now,
        });
    }

    /// Ends a stream if that is what it takes to have room for one more in this role, and says
    /// whether there is room. One that is in use gives way only if the caller `insists`.
    pub(crate) fn make_room(&mut self, role: &Role, insists: bool, now: Time) -> bool {
        let draws = matches!(role, Role::Drawing { .. });
        let rivals = self.cursors.iter().filter(|(_, it)| match it.role {
            Role::Spare(_) => false,
            _ => it.draws() == draws,
        });
        if rivals.clone().count() < if draws { 1 } else { MAX_COLLECTING } {
            return true;
        }
        let gives_way = |(_, it): &(&Uuid, &Cursor<K>)| {
            let is_spent = now - it.last_used >= IDLE || now - it.made >= self.lifetime;
            it.due.is_some() && it.wanted.is_empty() && (insists || is_spent)
        };
        let oldest = rivals.filter(gives_way).min_by_key(|(_, it)| it.last_used);
        let oldest = oldest.map(|(id, _)| *id);
        oldest.is_some_and(|id| self.cursors.remove(&id).is_some())
    }

    /// Keeps a spare that the server has kept.
    pub(crate) fn keep(&mut self, id: Uuid, role: Role, now: Time) {
        if let Some(cursor) = self.cursors.get_mut(&id) {
            (cursor.role, cursor.last_used) = (role, now);
            cursor.due = cursor.due.map(|due| due.min(now));
        }
    }

    /// Where this end has got to in the streams that the peer draws from, and when it used each.
    /// Those that might end before a reply has come are left out.
    pub(crate) fn positions(&self, now: Time) -> impl Iterator<Item = (Time, Position)> {
        self.cursors.iter().filter_map(move |(id, it)| {
            let (stream, index) = (id.into_bytes(), it.next);
            let is_listed =
                matches!(it.role, Role::Collecting) && now - it.made < self.lifetime * 5 / 4;
            is_listed.then_some((it.last_used, Position { stream, index }))
        })
    }

    /// Whether one of these is in the stream that this end draws from.
    pub(crate) fn draws_from_any(&self, positions: &[Position]) -> bool {
        positions.iter().any(|it| {
            self.cursors
                .get(&Uuid::from_bytes(it.stream))
                .is_some_and(Cursor::draws)
        })
    }

    pub(crate) fn has_drawing(&self) -> bool {
        self.cursors.values().any(Cursor::draws)
    }

    pub(crate) fn draws_ahead(&self) -> bool {
        let mut cursors = self.cursors.values();
        cursors.any(|it| matches!(it.role, Role::Drawing { is_shared: true }))
    }

    /// Says whether a key can be drawn from the stream after the `waiting` ones, and if so marks it
    /// as in use. A server passes the `client`'s positions from the hello, so as not to get too far
    /// ahead.
    pub(crate) fn use_for_draw(
        &mut self,
        client: Option<&[Position]>,
        waiting: usize,
        now: Time,
    ) -> bool {
        let Some((id, cursor)) = self.cursors.iter_mut().find(|(_, it)| it.draws()) else {
            return false;
        };
        let theirs = match client {
            Some(all) => all
                .iter()
                .find(|it| it.stream == *id.as_bytes())
                .map(|it| it.index),
            None => Some(cursor.next),
        };
        let lead = theirs.and_then(|index| cursor.next.checked_sub(index));
        let is_close = lead.is_some_and(|lead| lead as usize + waiting < MAX_LEAD as usize);
        let may_draw = is_close && now - cursor.made < self.lifetime;
        if may_draw {
            (cursor.role, cursor.last_used) = (Role::Drawing { is_shared: true }, now);
        }
        may_draw
    }

    /// How many more keys a server must read to reach this one. `None` if it cannot, or if they are
    /// too many.
    pub(crate) fn price(&self, id: &str) -> Option<usize> {
        self.cost(id).filter(|cost| *cost <= MAX_LEAD as usize)
    }

    fn cost(&self, id: &str) -> Option<usize> {
        let Position { stream, index } = position_of(id)?;
        let cursor = self.cursors.get(&Uuid::from_bytes(stream))?;
        let is_ahead = index
            .checked_sub(cursor.next)
            .is_some_and(|it| it < MAX_AHEAD);
        let is_unused = is_ahead && !cursor.wanted.contains_key(&index)
            || cursor.passed.iter().any(|key| **key.id() == *id);
        let bound_for = cursor
            .wanted
            .last_key_value()
            .map_or(cursor.next, |(it, _)| it + 1);
        (is_unused && !cursor.draws()).then(|| (index + 1).saturating_sub(bound_for) as usize)
    }

    /// Has the key with this ID read.
    pub(crate) fn collect(
        &mut self,
        cx: &mut Context<K>,
        id: &str,
        purpose: Purpose,
        deadline: Time,
    ) -> Result<(), Error> {
        let found = self.cost(id).and(position_of(id)).and_then(|it| {
            Some((
                self.cursors.get_mut(&Uuid::from_bytes(it.stream))?,
                it.index,
            ))
        });
        let (cursor, index) = found.ok_or_else(|| Error::StreamGone(self.peer.clone()))?;
        cursor.last_used = cx.now;
        let passed = cursor.passed.iter().position(|key| **key.id() == *id);
        match passed.and_then(|place| cursor.passed.remove(place)) {
            Some(key) => purpose.deliver(cx, &self.peer, id.into(), Ok(key)),
            None => {
                cursor.wanted.insert(index, (purpose, deadline));
                if cursor.stream.is_none() {
                    cursor.due = cursor.due.map(|due| due.min(cx.now));
                }
            }
        }
        Ok(())
    }

    /// Ends the stream of a key whose tag was wrong, so that a forger cannot use up more of its
    /// keys.
    pub(crate) fn distrust(&mut self, cx: &mut Context<K>, id: &str) {
        let stream = position_of(id).map(|it| Uuid::from_bytes(it.stream));
        let error = Error::StreamGone(self.peer.clone());
        self.end_if(cx, &error, |id, it| Some(*id) == stream && !it.draws());
    }

    /// The most urgent call that could be made now, beside a draw.
    pub(crate) fn next(&mut self, now: Time) -> Option<(Place, Uuid)> {
        self.cursors.retain(|_, it| match &it.role {
            Role::Spare(hello) => hello.strong_count() > 0 || !it.wanted.is_empty(),
            _ => true,
        });
        let calls = self.cursors.iter().filter_map(|(id, it)| {
            let rank = it.wanted.values().map(|(purpose, _)| purpose.rank()).min();
            let rank = it.stream.as_ref().map_or(Some(Rank::Waiting), |_| rank)?;
            Some(((rank, it.due.filter(|due| *due <= now)?), *id))
        });
        calls.min()
    }

    /// The stream to draw from, if a key can be read from it now.
    pub(crate) fn next_draw(&self, now: Time) -> Option<Uuid> {
        let is_ready = |it: &Cursor<K>| it.stream.is_some() && it.due.is_some_and(|due| due <= now);
        let found = self
            .cursors
            .iter()
            .find(|(_, it)| it.draws() && is_ready(it));
        found.map(|(id, _)| *id)
    }

    /// A stream's next call.
    pub(crate) fn request(&self, id: Uuid) -> Option<Request> {
        let cursor = self.cursors.get(&id)?;
        Some(match cursor.stream {
            Some(_) => Request::Read(key_id(id, cursor.next)),
            None => Request::Join(key_id(id, 0)),
        })
    }

    /// Whether a stream's keys count as drawn or collected.
    pub(crate) fn origin(&self, id: Uuid) -> Origin {
        match self.cursors.get(&id).map(|it| &it.role) {
            Some(Role::Collecting) => Origin::Collected,
            _ => Origin::Drawn,
        }
    }

    pub(crate) fn call_sent(&mut self, id: Uuid) {
        self.cursors.entry(id).and_modify(|it| it.due = None);
    }

    /// Moves on after a draw. Those who waited for a stream that has failed are not failed with it,
    /// since each has a spare.
    pub(crate) fn draw_ended(&mut self, id: Uuid, ended: &mut Ended<K>, now: Time) {
        let Some(cursor) = self.cursors.get_mut(&id) else {
            return;
        };
        cursor.due = Some(now);
        match &ended.result {
            Ok(_) => cursor.next += 1,
            Err(failure) if failure.delivery == Delivery::NotSent => {}
            // A KME also reports "empty" once the peer has closed the stream. Hellos then stop
            // using it, so it is kept only while it is in use.
            Err(failure) if failure.cause == Cause::Empty && now - cursor.last_used < IDLE => {}
            Err(failure) => {
                // The peer may still be opening its end.
                let is_early = failure.cause == Cause::NotFound && now - cursor.made < IDLE;
                cursor.due = Some(now + PAUSE);
                if failure.delivery == Delivery::PerhapsServed || !is_early && !ended.may_retry {
                    self.cursors.remove(&id);
                }
                ended.may_retry = true;
            }
        }
    }

    pub(crate) fn call_ended(&mut self, cx: &mut Context<K>, id: Uuid, ended: Ended<K>) {
        let Some(cursor) = self.cursors.get_mut(&id) else {
            return;
        };
        cursor.due = Some(cx.now);
        match ended.result {
            Ok(Delivered::Stream(stream)) => cursor.stream = Some(stream),
            Ok(Delivered::Keys(keys)) => {
                let waiter = cursor.wanted.remove(&cursor.next);
                cursor.next += 1;
                match (keys.into_iter().next(), waiter) {
                    (Some((id, key)), Some((purpose, _))) => {
                        purpose.deliver(cx, &self.peer, id, key)
                    }
                    (key, _) => cursor.passed.extend(key.and_then(|(_, key)| key.ok())),
                }
                cursor
                    .passed
                    .drain(..cursor.passed.len().saturating_sub(MAX_AHEAD as usize));
            }
            Ok(Delivered::Stock(_)) => {}
            Err(failure) => {
                // An index that may have been read is never read again.
                let is_unread = failure.delivery != Delivery::PerhapsServed;
                let is_late = cursor.stream.is_some()
                    && matches!(failure.cause, Cause::Empty | Cause::NotFound);
                let has_time = cursor
                    .wanted
                    .values()
                    .all(|(_, deadline)| cx.now + PAUSE * 4 < *deadline);
                if !(is_unread && (ended.may_retry || is_late && has_time)) {
                    return self.end_if(cx, &Error::Kme(failure), |other, _| *other == id);
                }
                cursor.due = Some(cx.now + if is_late { PAUSE } else { Duration::ZERO });
            }
        }
    }

    /// Ends the streams that would make a call, since none can be made.
    pub(crate) fn fail_all(&mut self, cx: &mut Context<K>, error: &Error) {
        self.end_if(cx, error, |_, it| it.has_work());
    }

    /// Ends the streams that are near their time to live, and drops old keys.
    pub(crate) fn expire(&mut self, cx: &mut Context<K>) {
        let (max_age, now) = (cx.config.kme_of(&self.peer).longest_age(), cx.now);
        self.cursors
            .values_mut()
            .for_each(|it| expire_old(&mut it.passed, max_age, now));
        let (error, lifetime) = (Error::StreamGone(self.peer.clone()), self.lifetime);
        self.end_if(cx, &error, |_, it| now - it.made >= lifetime * 3 / 2);
    }

    pub(super) fn end_all(&mut self, cx: &mut Context<K>, error: &Error) {
        self.end_if(cx, error, |_, _| true);
    }

    fn end_if(
        &mut self,
        cx: &mut Context<K>,
        error: &Error,
        ends: impl Fn(&Uuid, &Cursor<K>) -> bool,
    ) {
        for (id, cursor) in self.cursors.extract_if(.., |id, it| ends(id, it)) {
            for (index, (purpose, _)) in cursor.wanted {
                purpose.deliver(cx, &self.peer, key_id(id, index), Err(error.clone()));
            }
        }
    }

    pub(crate) fn due_times(&self) -> impl Iterator<Item = Time> {
        self.cursors.values().filter_map(|it| it.due)
    }

    /// How many streams have a call to make or a hello to wait for.
    pub(super) fn backlog(&self) -> usize {
        let is_pending = |it: &&Cursor<K>| it.has_work() || matches!(it.role, Role::Spare(_));
        self.cursors.values().filter(is_pending).count()
    }

    pub(crate) fn held(&self) -> usize {
        self.cursors.values().map(|it| it.passed.len()).sum()
    }
}

impl<K> Cursor<K> {
    fn draws(&self) -> bool {
        matches!(self.role, Role::Drawing { .. })
    }

    fn has_work(&self) -> bool {
        self.stream.is_none() || !self.wanted.is_empty()
    }
}
