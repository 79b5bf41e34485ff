//! This end of a link's ETSI 004 streams. Each is read in order, with one call at a time.
//!
//! Both ends must open a stream before either reads it, so each hello names or offers a spare one.
//! If streams are kept, a server that shares none with the client takes the spare's first key, and
//! may keep it. An end then has one to draw from, and a few that the peer draws from.
//! `docs/protocol.md` has the messages.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::{Arc, Weak};
use std::time::Duration;

use qkdkem_hybrid::trailer::Position;
use uuid::Uuid;

use super::lookup::Spare;
use super::work::{Delivered, Ended};
use crate::ledger::{Held, Stream, expire_old};
use crate::loss::push_bounded;
use crate::{Cause, Delivery, KeyApi, KeyId, Request, Time};

/// The most streams that the peer draws from.
const MAX_COLLECTING: usize = 8;
/// How far beyond a stream's next index a wanted key may be.
const MAX_AHEAD: u32 = 24;
/// How far the drawing end may get ahead of the other, which must read every index in between.
const MAX_LEAD: usize = MAX_AHEAD as usize / 2;
/// A stream that has gone unused for this long may be closed to make room for another.
const IDLE: Duration = Duration::from_secs(2);
/// The pause before a draw that has failed is made again.
const PAUSE: Duration = Duration::from_millis(100);

pub(crate) struct Streams {
    /// How long a stream is drawn from: half of the time that the KME lets it live.
    lifetime: Duration,
    cursors: BTreeMap<Uuid, Cursor>,
}

struct Cursor {
    role: Role,
    /// `None` until the KME has opened it.
    stream: Option<Stream>,
    /// The index that is read next, and those that a lookup has asked for.
    next: u32,
    wanted: BTreeSet<u32>,
    /// Keys that were read on the way to a later one.
    passed: VecDeque<Held>,
    /// When the next call may be made. `None` while one is under way.
    due: Option<Time>,
    made: Time,
    last_used: Time,
}

impl Cursor {
    /// The most keys that a step may have to read past. After a pause they are all wasted ones.
    fn max_gap(&self, now: Time) -> usize {
        MAX_LEAD / if now - self.last_used < IDLE { 1 } else { 3 }
    }

    fn is_spare(&self) -> bool {
        matches!(self.role, Role::Spare(_))
    }

    fn is_wanted(&self, now: Time) -> bool {
        !self.wanted.is_empty() && now - self.last_used < IDLE
    }
}

pub(crate) enum Role {
    /// It is for one hello, and ends with that hello's [`Spare`].
    Spare(Weak<()>),
    /// This end draws from it, and also ahead of need once the peer is known to keep it.
    Drawing {
        is_shared: bool,
    },
    Collecting,
}

impl Role {
    pub(crate) fn of(spare: &Spare) -> Self {
        Self::Spare(Arc::downgrade(spare))
    }

    pub(crate) fn draws(&self) -> bool {
        matches!(self, Self::Drawing { .. })
    }
}

/// A key's ID: `STREAM` for index 0, and `STREAM/INDEX` for all others.
pub(crate) fn key_id(stream: Uuid, index: u32) -> KeyId {
    match index {
        0 => stream.to_string().into(),
        _ => format!("{stream}/{index}").into(),
    }
}

/// The stream and the index that a key's ID names.
pub fn locate(id: &str) -> Option<(Uuid, u32)> {
    let (stream, index) = id.split_once('/').unwrap_or((id, "0"));
    Some((Uuid::try_parse(stream).ok()?, index.parse().ok()?))
}

impl Streams {
    pub(super) fn new(api: KeyApi) -> Self {
        let (lifetime, cursors) = (api.stream_life().unwrap_or_default() / 2, BTreeMap::new());
        Self { lifetime, cursors }
    }

    /// Adds a stream, which may be open already, and says whether it is new.
    pub(crate) fn add(&mut self, id: Uuid, role: Role, stream: Option<Stream>, now: Time) -> bool {
        let is_new = !self.cursors.contains_key(&id);
        self.cursors.entry(id).or_insert(Cursor {
            role,
            stream,
            next: 0,
            wanted: BTreeSet::new(),
            passed: VecDeque::new(),
            due: Some(now),
            made: now,
            last_used: now,
        });
        is_new
    }

    pub(super) fn keep(&mut self, id: Uuid, role: Role, now: Time) {
        match self.cursors.get_mut(&id) {
            Some(it) if it.is_spare() => (it.role, it.last_used) = (role, now),
            _ => _ = self.add(id, role, None, now),
        }
    }

    /// Ends a stream, and says whether it was there.
    pub(super) fn end(&mut self, id: Uuid) -> bool {
        self.cursors.remove(&id).is_some()
    }

    /// Ends the stream of a key whose tag was wrong, so that a forger cannot use up more of it.
    pub(crate) fn distrust(&mut self, id: &str) {
        let stream = locate(id).map(|at| at.0);
        (self.cursors).retain(|id, it| Some(*id) != stream || it.role.draws());
    }

    /// Ends a stream if that is what it takes to have room for one more in this role, and says
    /// whether there is room. One that is in use gives way only if the caller `insists`.
    pub(crate) fn make_room(&mut self, role: &Role, insists: bool, now: Time) -> bool {
        let is_rival = |it: &Cursor| !it.is_spare() && it.role.draws() == role.draws();
        let rivals = self.cursors.iter().filter(|(_, it)| is_rival(it));
        if rivals.clone().count() < if role.draws() { 1 } else { MAX_COLLECTING } {
            return true;
        }
        let gives_way = |(_, it): &(&Uuid, &Cursor)| {
            let is_spent = now - it.last_used >= IDLE || now - it.made >= self.lifetime;
            it.due.is_some() && !it.is_wanted(now) && (insists || is_spent)
        };
        let oldest = rivals.filter(gives_way).min_by_key(|(_, it)| it.last_used);
        oldest.map(|(id, _)| *id).is_some_and(|id| self.end(id))
    }

    /// Where this end has got to in the streams that the peer draws from, and when it used each.
    /// Those that might end before a reply has come, within `timeout`, are left out.
    pub(crate) fn positions(
        &self,
        timeout: Duration,
        now: Time,
    ) -> impl Iterator<Item = (Time, Position)> {
        self.cursors.iter().filter_map(move |(id, it)| {
            let (stream, index) = (id.into_bytes(), it.next);
            let is_young = now - it.made + timeout.max(self.lifetime / 4) < self.lifetime * 3 / 2;
            let is_listed = is_young && matches!(it.role, Role::Collecting);
            is_listed.then_some((it.last_used, Position { stream, index }))
        })
    }

    /// The stream that this end draws from, and the index that it reads next.
    pub(crate) fn drawing(&self) -> Option<(Uuid, u32)> {
        let found = self.cursors.iter().find(|(_, it)| it.role.draws());
        found.map(|(id, it)| (*id, it.next))
    }

    pub(super) fn draws_ahead(&self) -> bool {
        (self.cursors.values()).any(|it| matches!(it.role, Role::Drawing { is_shared: true }))
    }

    /// Says whether a key can be drawn from the stream after those that are `pooled` or waited for, and
    /// if so marks it as in use. The other end reads `theirs` next, and must not be left far behind.
    pub(crate) fn use_for_draw(&mut self, theirs: u32, held: (usize, usize), now: Time) -> bool {
        let Some(cursor) = self.cursors.values_mut().find(|it| it.role.draws()) else {
            return false;
        };
        let (lead, (pooled, waiting)) = (cursor.next.checked_sub(theirs), held);
        let most = MAX_LEAD.min(pooled + cursor.max_gap(now));
        let is_close = lead.is_some_and(|lead| lead as usize + waiting < most);
        let may_draw = is_close && now - cursor.made < self.lifetime;
        if may_draw {
            (cursor.role, cursor.last_used) = (Role::Drawing { is_shared: true }, now);
        }
        may_draw
    }

    /// How many more keys a server must read to reach this one. `None` if it cannot, or if they are
    /// too many.
    pub(crate) fn price(&self, id: &str, now: Time) -> Option<usize> {
        let (stream, index) = locate(id).filter(|at| self.has(*at, id))?;
        let cursor = self.cursors.get(&stream).filter(|it| !it.is_spare())?;
        let price =
            (index + 1).saturating_sub(cursor.wanted.last().map_or(cursor.next, |it| it + 1));
        Some(price as usize).filter(|it| *it <= cursor.max_gap(now))
    }

    /// Whether reading on would bring this key, and soon.
    pub(super) fn reaches(&self, (stream, index): (Uuid, u32)) -> bool {
        let cursor = self.cursors.get(&stream).filter(|it| !it.role.draws());
        cursor.is_some_and(|it| index >= it.next && index - it.next < MAX_AHEAD)
    }

    fn has(&self, at: (Uuid, u32), id: &str) -> bool {
        let is_ahead = self.reaches(at) && *key_id(at.0, at.1) == *id;
        self.cursors.get(&at.0).is_some_and(|it| {
            is_ahead && !it.wanted.contains(&at.1) || it.passed.iter().any(|key| **key.id() == *id)
        })
    }

    /// Notes that this key is wanted, if it can be had, and says whether it can.
    pub(super) fn want(&mut self, at: (Uuid, u32), id: &str, now: Time) -> bool {
        let has_it = self.has(at, id);
        if let Some(cursor) = self.cursors.get_mut(&at.0).filter(|_| has_it) {
            cursor.wanted.extend((at.1 >= cursor.next).then_some(at.1));
            cursor.last_used = now;
        }
        has_it
    }

    /// Holds a key that was read on the way to a later one.
    pub(super) fn pass(&mut self, key: Held) {
        if let Some(cursor) = self.cursor_of(key.id()) {
            push_bounded(&mut cursor.passed, key, MAX_AHEAD as usize);
        }
    }

    pub(crate) fn take_passed(&mut self, id: &KeyId) -> Option<Held> {
        let passed = &mut self.cursor_of(id)?.passed;
        passed.remove(passed.iter().position(|key| key.id() == id)?)
    }

    /// What keeps this stream open, if it is a spare one.
    pub(super) fn spare(&self, id: Uuid) -> Option<Spare> {
        match &self.cursors.get(&id)?.role {
            Role::Spare(spare) => spare.upgrade(),
            _ => None,
        }
    }

    pub(super) fn drop_unused_spares(&mut self) {
        let is_unused = |it: &Role| matches!(it, Role::Spare(spare) if spare.strong_count() == 0);
        self.cursors.retain(|_, it| !is_unused(&it.role));
    }

    pub(super) fn is_unopened(&self, id: Uuid) -> bool {
        self.cursors.get(&id).is_some_and(|it| it.stream.is_none())
    }

    /// A stream's next call, if that can be made now.
    pub(super) fn request(&self, id: Uuid, now: Time) -> Option<Request> {
        let cursor = self.cursors.get(&id)?;
        cursor.due.filter(|due| *due <= now)?;
        Some(match cursor.stream {
            Some(_) => Request::Read(key_id(id, cursor.next)),
            None => Request::Join(key_id(id, 0)),
        })
    }

    pub(super) fn next_draw(&self, now: Time) -> Option<Request> {
        let request = self.request(self.drawing()?.0, now);
        request.filter(|it| matches!(it, Request::Read(_)))
    }

    pub(crate) fn call_sent(&mut self, request: &Request) {
        if let Some(cursor) = request.stream().and_then(|id| self.cursor_of(id)) {
            cursor.due = None;
        }
    }

    pub(super) fn opened(&mut self, stream: Stream) {
        if let Some(cursor) = self.cursor_of(&stream.name.id) {
            cursor.stream = Some(stream);
        }
    }

    /// Moves a stream on after a call, and settles whether that may be made again.
    pub(crate) fn call_ended(&mut self, request: &Request, ended: &mut Ended, now: Time) {
        let Some(cursor) = request.stream().and_then(|id| self.cursor_of(id)) else {
            return;
        };
        cursor.due = Some(now);
        let failure = match (&ended.result, request) {
            (Ok(Delivered::Keys(_)), _) => {
                cursor.wanted.remove(&cursor.next);
                return cursor.next += 1;
            }
            (Err(failure), Request::Read(_)) if failure.delivery != Delivery::NotSent => failure,
            _ => return,
        };
        // An index that may have been read is never read again, except the first of a spare.
        let is_unread = failure.delivery != Delivery::PerhapsServed;
        ended.may_retry &= is_unread || cursor.is_spare() && cursor.next == 0;
        // A KME also reports "empty" once the peer has closed the stream. Hellos then stop using
        // it, so it is kept only while it is in use.
        if !cursor.role.draws() || failure.cause == Cause::Empty && now - cursor.last_used < IDLE {
            // Several lookups would otherwise take turns to ask without a pause.
            return cursor.due = Some(now + PAUSE * u32::from(cursor.wanted.len() > 1));
        }
        // The peer may still be opening its end.
        let is_early = failure.cause == Cause::NotFound && now - cursor.made < IDLE;
        cursor.due = Some(now + PAUSE);
        if !is_unread || !is_early && !ended.may_retry {
            self.cursors.retain(|_, it| !it.role.draws());
        }
        // Those who waited do not fail with the stream, since each has a spare.
        ended.may_retry = true;
    }

    /// Ends the kept streams that are near their time to live, and drops keys older than `max_age`.
    pub(crate) fn expire(&mut self, max_age: Duration, now: Time) {
        self.cursors.retain(|_, it| {
            expire_old(&mut it.passed, max_age, now);
            it.is_spare() || it.is_wanted(now) || now - it.made < self.lifetime * 3 / 2
        });
    }

    pub(super) fn due_times(&self) -> impl Iterator<Item = Time> {
        self.cursors.values().filter_map(|it| it.due)
    }

    pub(super) fn spares(&self) -> usize {
        self.cursors.values().filter(|it| it.is_spare()).count()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.cursors.is_empty()
    }

    pub(crate) fn held(&self) -> usize {
        self.cursors.values().map(|it| it.passed.len()).sum()
    }

    fn cursor_of(&mut self, key_id: &str) -> Option<&mut Cursor> {
        self.cursors.get_mut(&locate(key_id)?.0)
    }
}
