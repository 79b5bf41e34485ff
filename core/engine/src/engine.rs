//! The engine's inputs and outputs, and the handshakes that wait for a key.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use qkdkem_hybrid::trailer::StoreName;
use qkdkem_hybrid::{Group, ShareDigest, Side};

use crate::context::Waiter;
use crate::expansion::{Expansion, Input};
use crate::handshake::{self, Progress, Reserved, Rest, Stepped};
use crate::site::Site;
use crate::step::Handshake;
use crate::{
    Call, Config, Error, Exchange, HandshakeId, Health, Hello, Jump, Key, Name, Outcome, PeerState,
    Record, Shared, Terms, Time,
};

const UPKEEP_PERIOD: Duration = Duration::from_secs(1);
/// How often the KME is asked for its stock, when that is watched.
const STOCK_PERIOD: Duration = Duration::from_secs(15);
/// How often a wait is looked at again on a link that has hung lately.
const REVIEW_PERIOD: Duration = Duration::from_millis(25);

/// The key supply of one process.
///
/// After each input, call [`poll`](Self::poll) until it returns `None`, and arrange to call
/// [`tick`](Self::tick) at [`wake_at`](Self::wake_at). Each step of a handshake gets exactly one
/// [`Output::Done`], by its deadline, unless it is abandoned first.
pub struct Engine<K> {
    site: Site<K>,
    steps_begun: u64,
    /// The steps that wait, each with the time at which it is looked at next.
    waiting: BTreeMap<HandshakeId, (Handshake, Rest<K>, Time)>,
    reviews: BTreeSet<(Time, HandshakeId)>,
    /// What hellos have reserved, and how long each waited for that.
    reservations: BTreeMap<HandshakeId, (Reserved<K>, Duration)>,
    done: VecDeque<Output<K>>,
    next_upkeep: Time,
    next_stock_reading: Option<Time>,
    is_shut_down: bool,
}

/// Something for the driver to do.
#[derive(Debug)]
pub enum Output<K> {
    /// Call the KME.
    Call(Call),
    /// Give this step its result.
    Done(HandshakeId, Result<Done<K>, Error>),
    /// Count or log this.
    Record(Record),
}

/// The result of a step.
#[derive(Debug)]
pub struct Done<K> {
    /// The suffix of this end's share. A client's second step has none.
    pub suffix: Vec<u8>,
    /// The key, which a client's first step does not get.
    pub key: Option<K>,
    /// Whether a client's first step has reserved something. If so, its ID must be passed to
    /// [`finish`](Engine::finish) or [`abandon`](Engine::abandon).
    pub has_reservation: bool,
}

impl<K: Key> Engine<K> {
    /// Makes an engine. `shared` must have been made for this `config`, and `store` must be random.
    pub fn new(config: Config, shared: Shared, store: StoreName, now: Time) -> Self {
        Self {
            site: Site::new(config, shared, store, now),
            steps_begun: 0,
            waiting: BTreeMap::new(),
            reviews: BTreeSet::new(),
            reservations: BTreeMap::new(),
            done: VecDeque::new(),
            next_upkeep: now + UPKEEP_PERIOD,
            next_stock_reading: None,
            is_shut_down: false,
        }
    }

    /// A client needs the suffix of its hello. `date` is in seconds since 1970.
    pub fn start(
        &mut self,
        group: &'static Group,
        digest: ShareDigest,
        terms: &Terms,
        date: u64,
        now: Time,
    ) -> HandshakeId {
        let suffix = &[];
        let handshake = self.begin(
            Hello {
                group,
                digest,
                suffix,
            },
            terms,
            Side::Client,
            now,
        );
        self.run(handshake, |site, it| {
            Ok(handshake::start(site, it, date)?.map(Rest::Start))
        })
    }

    /// A server needs the suffix of its reply, and the key. `date` is in seconds since 1970.
    pub fn answer(&mut self, hello: Hello<'_>, terms: &Terms, date: u64, now: Time) -> HandshakeId {
        let handshake = self.begin(hello, terms, Side::Server, now);
        self.run(handshake, |site, it| {
            Ok(handshake::answer(site, it, hello, date)?.map(Rest::Answer))
        })
    }

    /// A client needs the key for the `reply` to its hello. This ends the hello's `reservation`.
    pub fn finish(
        &mut self,
        hello: Hello<'_>,
        reservation: Option<HandshakeId>,
        reply: &[u8],
        terms: &Terms,
        now: Time,
    ) -> HandshakeId {
        let reservation = reservation.and_then(|id| self.reservations.remove(&id));
        let (reserved, waited) = reservation.unzip();
        let mut handshake = self.begin(hello, terms, Side::Client, now);
        handshake.waited_before = waited.unwrap_or_default();
        self.run(handshake, |site, it| {
            let mut reserved = reserved.unwrap_or_else(|| Reserved::nothing(it.id));
            let progress = handshake::finish(site, it, hello, &mut reserved, reply);
            handshake::release(site, reserved);
            Ok(progress?.map(Rest::Finish))
        })
    }

    /// A handshake has gone away: while it waited, or after its first step.
    pub fn abandon(&mut self, id: HandshakeId, now: Time) {
        self.set_time(now);
        if let Some((reserved, _)) = self.reservations.remove(&id) {
            handshake::release(&mut self.site, reserved);
        }
        if let Some((_, Rest::Finish(check))) = self.stop_waiting(id) {
            check.discard(&mut self.site);
        }
        self.settle();
    }

    /// A call has ended.
    pub fn call_ended(&mut self, call: &Call, outcome: Outcome<K>, now: Time) {
        self.set_time(now);
        if let Some(kme) = self.site.kmes.get_mut(&call.kme) {
            kme.call_ended(&mut self.site.cx, call, outcome);
        }
        self.settle();
    }

    /// Time has passed.
    pub fn tick(&mut self, now: Time) {
        let now = self.set_time(now);
        while let Some(&(_, id)) = self.reviews.first().filter(|(due, _)| *due <= now) {
            self.reviews.pop_first();
            if let Some((handshake, rest, _)) = self.waiting.remove(&id) {
                self.park(handshake, rest);
            }
        }
        if self.next_upkeep <= now {
            self.next_upkeep = now + UPKEEP_PERIOD;
            self.site.expire();
            if !self.is_shut_down {
                let Site { cx, kmes, .. } = &mut self.site;
                let is_watched = self.next_stock_reading.is_some();
                kmes.values_mut().for_each(|kme| kme.upkeep(cx, is_watched));
                if self.next_stock_reading.is_some_and(|due| due <= now) {
                    self.watch_stock(now);
                }
            }
        }
        self.settle();
    }

    /// The settings have changed. Keys are kept for peers that remain at the same KME.
    pub fn reconfigure(&mut self, config: Config, now: Time) {
        self.set_time(now);
        let moved = self.site.reconfigure(config);
        for (reserved, _) in self.reservations.values_mut() {
            reserved.forget(|peer| moved.contains(peer));
        }
        for (id, (handshake, ..)) in &self.waiting {
            if let Some(peer) = handshake.peer.clone().filter(|peer| moved.contains(peer)) {
                self.site.cx.fail(*id, Error::Reconfigured(peer));
            }
        }

        self.settle();
        if self.next_stock_reading.is_some() {
            self.watch_stock(now);
        }
    }

    /// The clocks have jumped, so a copy of this engine may have used whatever it holds. Fails all
    /// handshakes, and drops all keys, streams and sessions. `store` must be random.
    pub fn clock_jumped(&mut self, jump: Jump, store: StoreName, now: Time) {
        if self.is_shut_down {
            return;
        }
        self.set_time(now);
        let error = Error::ClockJumped(jump);
        self.end_handshakes(&error);
        let Site {
            cx,
            kmes,
            expansion,
            ..
        } = &mut self.site;
        for kme in kmes.values_mut() {
            kme.start_over(cx, |_| Some(error.clone()));
        }
        *expansion = Expansion::new();
        cx.start_over(store);
        cx.ledger
            .record(Record::BackgroundFailure("dropping all keys", error));
        self.settle();
    }

    /// From now on, asks the KMEs for their stock every 15 s.
    pub fn watch_stock(&mut self, now: Time) {
        self.next_stock_reading = Some(self.set_time(now) + STOCK_PERIOD);
        self.site.read_stock();
        self.settle();
    }

    /// Fails all handshakes and drops all keys. Keep driving it while it [has
    /// streams](Self::has_streams) to close.
    pub fn shut_down(&mut self, now: Time) {
        self.set_time(now);
        self.is_shut_down = true;
        self.end_handshakes(&Error::ShutDown);
        self.site.forget(|_| true);
        self.site.kmes.values_mut().for_each(|kme| kme.shut_down());
        self.settle();
    }

    /// The next thing to do. The records of a step come before its result.
    pub fn poll(&mut self) -> Option<Output<K>> {
        let cx = &mut self.site.cx;
        let record = cx.ledger.next_record().map(Output::Record);
        let call = || cx.calls.pop_front().map(Output::Call);
        record.or_else(call).or_else(|| self.done.pop_front())
    }

    /// When [`tick`](Self::tick) must be called next.
    pub fn wake_at(&self) -> Time {
        let kmes = self.site.kmes.values();
        let review = self.reviews.first().map(|(due, _)| *due);
        let times = kmes.filter_map(|kme| kme.wake_at(self.site.cx.now));
        times.chain(review).fold(self.next_upkeep, Time::min)
    }

    /// Whether a stream may still be open at a KME.
    pub fn has_streams(&self) -> bool {
        self.site.kmes.values().any(|kme| kme.has_streams())
    }

    /// Each KME. One counts as down if none of its peers can be served.
    pub fn kmes(&self) -> impl Iterator<Item = (&Name, Health)> {
        let Site { cx, kmes, .. } = &self.site;
        let kmes = cx.config.kmes.keys().map(|name| (name, &kmes[name]));
        kmes.map(|(name, kme)| (name, kme.health(kme.check(cx, &Terms::default()))))
    }

    /// Each listed peer, and the health of the way to its keys: our KME, and its link to that peer.
    pub fn links(&self) -> impl Iterator<Item = (&Name, Health)> {
        let Site { cx, kmes, .. } = &self.site;
        let peers = cx
            .config
            .peers
            .iter()
            .map(|(name, it)| (name, &kmes[&it.kme]));
        peers.map(|(name, kme)| (name, kme.health(kme.check_link(name, cx.now))))
    }

    /// The peers that have been in use, or whose stock is watched.
    pub fn peers(&self) -> impl Iterator<Item = PeerState> {
        self.site.peers()
    }

    /// How many handshakes, lookups, calls and streams it is keeping track of.
    pub fn backlog(&self) -> usize {
        let at_kmes: usize = self.site.kmes.values().map(|kme| kme.backlog()).sum();
        self.waiting.len() + self.reservations.len() + at_kmes
    }

    fn end_handshakes(&mut self, error: &Error) {
        for id in self.waiting.keys() {
            self.site.cx.fail(*id, error.clone());
        }
        self.resume_resolved();
        self.reservations.clear();
    }

    /// Never moves time backwards: a thread may read the clock first and yet get here second.
    fn set_time(&mut self, now: Time) -> Time {
        self.site.cx.now = self.site.cx.now.max(now);
        self.site.cx.now
    }

    fn begin(&mut self, hello: Hello<'_>, terms: &Terms, side: Side, now: Time) -> Handshake {
        self.steps_begun += 1;
        let id = HandshakeId(self.steps_begun);
        Handshake::new(id, hello, side, terms, self.set_time(now))
    }

    fn run(
        &mut self,
        mut handshake: Handshake,
        step: impl FnOnce(&mut Site<K>, &mut Handshake) -> Stepped<K>,
    ) -> HandshakeId {
        let id = handshake.id;
        let peers = &self.site.cx.config.peers;
        let progress = match self.is_shut_down {
            true => Err(Error::ShutDown),
            false => handshake.terms.check(|it| peers.contains_key(it)),
        };
        let progress = progress.and_then(|()| step(&mut self.site, &mut handshake));
        self.advance(handshake, progress);
        self.settle();
        id
    }

    /// Parks a step that must wait, or ends it.
    fn advance(&mut self, handshake: Handshake, progress: Stepped<K>) {
        let (id, now) = (handshake.id, self.site.cx.now);
        let longest_age = |peer| self.site.cx.config.kme_of(peer).longest_age();
        let (suffix, key, has_reservation) = match progress {
            Ok(Progress::Waiting(rest)) => return self.park(handshake, rest),
            Ok(Progress::Started(suffix, reserved)) if reserved.is_empty() => (suffix, None, false),
            Ok(Progress::Started(suffix, reserved)) => {
                self.reservations
                    .insert(id, (reserved, handshake.waited(now)));
                (suffix, None, true)
            }
            // A hello may hold its key for any length of time, and the timer may be late.
            Ok(Progress::Keyed(_, key)) if key.age(now) > longest_age(key.peer()) => {
                key.expire();
                return self.advance(handshake, Err(Error::ReservationGone));
            }
            Ok(Progress::Keyed(suffix, key)) => {
                let (key, source) = key.spend();
                self.served(handshake.into_exchange(Ok(source), now));
                (suffix, Some(key), false)
            }
            Ok(Progress::Expanded(suffix, Input { key, source })) => {
                self.served(handshake.into_exchange(Ok(source), now));
                (suffix, Some(key), false)
            }
            Err(error) => {
                let exchange = handshake.into_exchange(Err(error.clone()), now);
                self.site.cx.ledger.record(Record::Exchange(exchange));
                return self.done.push_back(Output::Done(id, Err(error)));
            }
        };
        let done = Done {
            suffix,
            key,
            has_reservation,
        };
        self.done.push_back(Output::Done(id, Ok(done)));
    }

    /// Has a step wait, unless its time is up or its link is not worth waiting for.
    fn park(&mut self, handshake: Handshake, rest: Rest<K>) {
        let (id, deadline, now) = (handshake.id, handshake.deadline(), self.site.cx.now);
        let verdict = match handshake.peer.as_ref().filter(|_| now < deadline) {
            Some(name) => {
                (self.site.peer(name)).and_then(|it| it.check_wait(now - handshake.began))
            }
            None => Err(Error::Timeout(handshake.timeout)),
        };
        let due = match verdict {
            Ok(true) => deadline.min(now + REVIEW_PERIOD),
            _ => deadline,
        };
        match verdict {
            Ok(_) => _ = self.reviews.insert((due, id)),
            Err(error) => self.site.cx.fail(id, error),
        }
        self.waiting.insert(id, (handshake, rest, due));
    }

    fn served(&mut self, exchange: Exchange) {
        if let Some(Ok(peer)) = exchange.peer.as_ref().map(|it| self.site.peer(it)) {
            peer.link.has_served = true;
        }
        self.site.cx.ledger.record(Record::Exchange(exchange));
    }

    /// Resumes waiters and schedules calls, until neither has anything left to do.
    fn settle(&mut self) {
        loop {
            self.resume_resolved();
            if self.site.schedule() {
                return;
            }
        }
    }

    fn resume_resolved(&mut self) {
        while let Some((waiter, supplied)) = self.site.cx.resolved.pop_front() {
            let site = &mut self.site;
            match waiter {
                Waiter::Handshake(id) => {
                    if let Some((mut handshake, rest)) = self.stop_waiting(id) {
                        let progress = rest.resume(&mut self.site, &mut handshake, supplied);
                        self.advance(handshake, progress);
                    }
                }
                Waiter::Session(name, id) => {
                    let key = supplied.and_then(|it| it.into_key(&name));
                    if !self.is_shut_down
                        && let Ok((mut peer, expansion)) = site.peer_with_expansion(&name)
                    {
                        expansion.sessions_with(&name).supplied(&mut peer, id, key);
                    }
                }
                Waiter::Expanded(name, id) => {
                    let key = supplied.and_then(|it| it.into_key(&name));
                    site.expansion
                        .client
                        .collected(&mut site.cx, (name, id), key);
                }
            }
        }
    }

    fn stop_waiting(&mut self, id: HandshakeId) -> Option<(Handshake, Rest<K>)> {
        let (handshake, rest, due) = self.waiting.remove(&id)?;
        self.reviews.remove(&(due, id));
        if let Some(name) = &handshake.peer
            && let Ok((peer, expansion)) = self.site.peer_with_expansion(name)
        {
            let session = expansion.sessions_with(name).stop_waiting(id);
            let waiter = session.map_or(id.into(), |it| Waiter::Session(name.clone(), it));
            peer.link.draws.stop_waiting(&waiter);
        }
        Some((handshake, rest))
    }
}
