//! The engine's inputs and outputs, and the handshakes that wait for a key.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use qkdkem_hybrid::trailer::StoreName;
use qkdkem_hybrid::{Group, ShareDigest, Side};

use crate::context::{Supplied, Waiter};
use crate::handshake::{self, Progress, Reserved, Resume, Step, Stepped};
use crate::site::Site;
use crate::step::Handshake;
use crate::{
    Call, Config, Error, Handle, HandshakeId, Health, Hello, Jump, Name, Outcome, PeerState,
    Record, Result, Shared, Standing, Terms, Time,
};

const UPKEEP_PERIOD: Duration = Duration::from_secs(1);
/// How often the KME is asked for its stock, when that is watched.
const STOCK_PERIOD: Duration = Duration::from_secs(15);

type Share = (&'static Group, ShareDigest);

/// The key supply of one process.
///
/// After each input, call [`poll`](Self::poll) until it returns `None`, and arrange to call
/// [`tick`](Self::tick) at [`wake_at`](Self::wake_at). Each step of a handshake gets exactly one
/// [`Output::Done`], by its deadline, unless it is abandoned first.
pub struct Engine {
    site: Site,
    steps_begun: u64,
    /// The steps that wait, each with the time at which it is looked at next.
    waiting: BTreeMap<HandshakeId, (Handshake, Resume, Time)>,

    /// What hellos have reserved, and how long each waited for that.
    reservations: BTreeMap<HandshakeId, (Reserved, Duration)>,
    done: VecDeque<Output>,
    next_upkeep: Time,
    next_stock_reading: Time,
    is_shut_down: bool,
}

/// Something for the driver to do.
pub enum Output {
    /// Call the KME.
    Call(Call),
    /// Give this step its result.
    Done(HandshakeId, Result<Done>),
    /// Count or log this.
    Record(Record),
}

/// The result of a step.
#[derive(Default)]
pub struct Done {
    /// The suffix of this end's share. A client's second step has none.
    pub suffix: Vec<u8>,
    /// The key, which a client's first step does not get.
    pub key: Option<Handle>,
    /// Whether a client's first step has reserved something. If so, its ID must be passed to
    /// [`finish`](Engine::finish) or [`abandon`](Engine::abandon).
    pub has_reservation: bool,
}

impl Engine {
    /// Makes an engine. `shared` must have been made for this `config`, and `store` must be random.
    pub fn new(config: Config, shared: Shared, store: StoreName, now: Time) -> Self {
        Self {
            site: Site::new(config, shared, store, now),
            steps_begun: 0,
            waiting: BTreeMap::new(),
            reservations: BTreeMap::new(),
            done: VecDeque::new(),
            next_upkeep: now + UPKEEP_PERIOD,
            next_stock_reading: now,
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
        let handshake = self.begin((group, digest), terms, Side::Client, now);
        self.run(handshake, |site, it| handshake::start(site, it, date))
    }

    /// A server needs the suffix of its reply, and the key. `date` is in seconds since 1970.
    pub fn answer(&mut self, hello: Hello<'_>, terms: &Terms, date: u64, now: Time) -> HandshakeId {
        let step = self.begin((hello.group, hello.digest), terms, Side::Server, now);
        self.run(step, |site, it| handshake::answer(site, it, hello, date))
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
        let (mut reserved, waited) = reservation.unwrap_or_default();
        let mut handshake = self.begin((hello.group, hello.digest), terms, Side::Client, now);
        handshake.waited_before = waited;
        self.run(handshake, |site, it| {
            let progress = handshake::finish(site, it, &mut reserved, (hello.suffix, reply));
            reserved.release(site);
            progress
        })
    }

    /// A handshake has gone away: while it waited, or after its first step.
    pub fn abandon(&mut self, id: HandshakeId, now: Time) {
        self.set_time(now);
        if let Some((reserved, _)) = self.reservations.remove(&id) {
            reserved.release(&mut self.site);
        }
        self.resume(id, Err(Error::ShutDown));
        self.settle();
    }

    /// A call has ended.
    pub fn call_ended(&mut self, call: &Call, outcome: Outcome<Handle>, now: Time) {
        self.set_time(now);
        if let Some(kme) = self.site.kmes.get_mut(&call.kme) {
            kme.call_ended(&mut self.site.cx, call, outcome);
        }
        self.settle();
    }

    /// Time has passed.
    pub fn tick(&mut self, now: Time) {
        let now = self.set_time(now);
        let due: Vec<_> = self.waiting.extract_if(.., |_, it| it.2 <= now).collect();
        for (_, (handshake, rest, _)) in due {
            self.park(handshake, rest);
        }
        if self.next_upkeep <= now {
            self.next_upkeep = now + UPKEEP_PERIOD;
            self.site.expire();
            let Site { cx, kmes, .. } = &mut self.site;
            if !self.is_shut_down {
                kmes.values_mut().for_each(|kme| kme.upkeep(cx));
                self.read_stock_if_due();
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
                self.site.cx.resolve(*id, Err(Error::Reconfigured(peer)));
            }
        }
        self.next_stock_reading = now;
        self.read_stock_if_due();
        self.settle();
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
        self.site.start_over(store, &error);
        (self.site.cx).record(Record::BackgroundFailure("dropping all keys", error));
        self.settle();
    }

    /// This process is an agent. It asks the KMEs for their stock every 15 s, and lives long enough
    /// to use keys that are fetched before any demand has shown.
    pub fn become_agent(&mut self, now: Time) {
        self.set_time(now);
        self.site.cx.is_agent = true;
        self.read_stock_if_due();
        self.settle();
    }

    /// Fails all handshakes and drops all keys. Keep driving it while it [has
    /// streams](Self::has_streams) to close.
    pub fn shut_down(&mut self, now: Time) {
        self.set_time(now);
        self.is_shut_down = true;
        self.end_handshakes(&Error::ShutDown);
        (self.site.expansion, self.site.cx.lookahead) = Default::default();
        self.site.kmes.values_mut().for_each(|kme| kme.shut_down());
        self.settle();
    }

    /// The next thing to do. The records of a step come before its result.
    pub fn poll(&mut self) -> Option<Output> {
        let cx = &mut self.site.cx;
        let record = cx.ledger.next_record().map(Output::Record);
        let call = || cx.calls.pop_front().map(Output::Call);
        record.or_else(call).or_else(|| self.done.pop_front())
    }

    /// When [`tick`](Self::tick) must be called next.
    pub fn wake_at(&self) -> Time {
        let kmes = self.site.kmes.values();
        let reviews = self.waiting.values().map(|it| it.2);
        let times = kmes.filter_map(|kme| kme.wake_at(self.site.cx.now));
        times.chain(reviews).fold(self.next_upkeep, Time::min)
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
        let peers = cx.config.peers.iter();
        let peers = peers.map(|(name, it)| (name, &kmes[&it.kme]));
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

    fn read_stock_if_due(&mut self) {
        if self.site.cx.is_agent && self.next_stock_reading <= self.site.cx.now {
            self.next_stock_reading = self.site.cx.now + STOCK_PERIOD;
            self.site.read_stock();
        }
    }

    fn end_handshakes(&mut self, error: &Error) {
        for id in self.waiting.keys() {
            self.site.cx.resolve(*id, Err(error.clone()));
        }
        self.resume_resolved();
        self.reservations.clear();
    }

    /// Never moves time backwards: a thread may read the clock first and yet get here second.
    fn set_time(&mut self, now: Time) -> Time {
        self.site.cx.now = self.site.cx.now.max(now);
        self.site.cx.now
    }

    fn begin(&mut self, (group, digest): Share, terms: &Terms, side: Side, now: Time) -> Handshake {
        self.steps_begun += 1;
        Handshake {
            id: HandshakeId(self.steps_begun),
            group,
            side,
            digest,
            terms: terms.clone(),
            flow: None,
            peer: None,
            standing: Standing::Anonymous,
            signer: None,
            began: self.set_time(now),
            waited_before: Duration::ZERO,
            timeout: Duration::ZERO,
            awaits: None,
        }
    }

    fn run(
        &mut self,
        mut handshake: Handshake,
        step: impl FnOnce(&mut Site, &mut Handshake) -> Stepped,
    ) -> HandshakeId {
        let (id, peers) = (handshake.id, &self.site.cx.config.peers);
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
    fn advance(&mut self, handshake: Handshake, progress: Stepped) {
        let (id, now, mut done) = (handshake.id, self.site.cx.now, Done::default());
        let result = match progress {
            Ok(Progress::Waiting(rest)) => return self.park(handshake, rest),
            Ok(Progress::Started(suffix, reserved)) => {
                (done.suffix, done.has_reservation) = (suffix, !reserved.is_empty());
                if done.has_reservation {
                    (self.reservations).insert(id, (reserved, handshake.waited(now)));
                }
                return self.done.push_back(Output::Done(id, Ok(done)));
            }
            Ok(Progress::Keyed(suffix, input)) => {
                (done.suffix, done.key) = (suffix, Some(input.key));
                Ok(input.source)
            }
            Err(error) => Err(error),
        };
        let done = result.as_ref().map(|_| done).map_err(Error::clone);
        (self.site.cx).record(Record::Exchange(handshake.into_exchange(result, now)));
        self.done.push_back(Output::Done(id, done));
    }

    /// Has a step wait, unless its time is up or its link is not worth waiting for.
    fn park(&mut self, handshake: Handshake, rest: Resume) {
        let (id, deadline, now) = (handshake.id, handshake.deadline(), self.site.cx.now);
        let verdict = match handshake.peer.as_ref().filter(|_| now < deadline) {
            Some(name) => (self.site.peer(name)).and_then(|it| it.check_wait(handshake.began)),
            None => Err(Error::Timeout(handshake.timeout)),
        };
        let review = verdict.map_err(|error| self.site.cx.resolve(id, Err(error)));
        let review = review.ok().flatten().unwrap_or(deadline).min(deadline);
        self.waiting.insert(id, (handshake, rest, review));
    }

    /// Resumes waiters and schedules calls, until neither has anything left to do.
    fn settle(&mut self) {
        self.resume_resolved();
        while !self.site.schedule() {
            self.resume_resolved();
        }
    }

    fn resume_resolved(&mut self) {
        while let Some((waiter, supplied)) = self.site.cx.resolved.pop_front() {
            if let Waiter::Handshake(id) = waiter {
                let resumed = self.resume(id, supplied).into_iter();
                resumed.for_each(|(handshake, progress)| self.advance(handshake, progress));
                continue;
            }
            let Site { cx, expansion, .. } = &mut self.site;
            let result = expansion.supplied(cx, &waiter, supplied.and_then(Supplied::into_key));
            for (id, (handshake, ..)) in &mut self.waiting {
                if handshake.awaits.take_if(|it| *it == waiter).is_some() {
                    cx.resolve(*id, result.clone().map(|()| Supplied::Retry));
                }
            }
        }
    }

    /// Runs the rest of a step that waits.
    fn resume(&mut self, id: HandshakeId, with: Result<Supplied>) -> Option<(Handshake, Stepped)> {
        let (mut handshake, rest, _) = self.waiting.remove(&id)?;
        let mut waiter = id.into();
        // A session stops waiting for its key with the last of its steps.
        if let awaits @ Some(Waiter::Session(..)) = handshake.awaits.take()
            && self.waiting.values().all(|it| it.0.awaits != awaits)
        {
            waiter = awaits.unwrap_or(waiter);
            (self.site.cx).resolve(waiter.clone(), Err(Error::Timeout(handshake.timeout)));
        }
        let progress = match Step::new(&mut self.site, &mut handshake) {
            Ok(step) => {
                step.peer.link.draws.stop_waiting(&waiter);
                rest(step, with)
            }
            Err(unlisted) => with.and(Err(unlisted)),
        };
        Some((handshake, progress))
    }
}
