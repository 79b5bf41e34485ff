//! The engine's inputs and outputs, and the handshakes that wait for a key.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use qkdkem_hybrid::trailer::StoreName;
use qkdkem_hybrid::{Group, ShareDigest, Side};

use crate::context::Waiter;
use crate::expansion::{self, Input};

use crate::handshake::{self, Handshake, Progress, Reserved, Step};
use crate::site::Site;
use crate::{
    Call, Config, Done, Error, Exchange, HandshakeId, Health, Hello, Jump, Key, Name, Outcome,
    Record, Service, Shared, Standing, Stock, Terms, Time,
};

const UPKEEP_PERIOD: Duration = Duration::from_secs(1);
/// How often the KME is asked for its stock, when that is watched.
const STOCK_PERIOD: Duration = Duration::from_secs(15);
/// Each reading covers this many peers from the top of the settings, and up to as many of the peers
/// that have been served, which take turns.
const WATCHED_PEERS: usize = 32;

/// The key supply of one process.
///
/// After each input, call [`poll`](Self::poll) until it returns `None`, and arrange to call
/// [`tick`](Self::tick) at [`wake_at`](Self::wake_at). Each step of a handshake gets exactly one
/// [`Output::Done`], by its deadline, unless it is abandoned first.
pub struct Engine<K> {
    site: Site<K>,
    steps_begun: u64,
    waiting: BTreeMap<HandshakeId, (Handshake, Step<K>)>,
    deadlines: BTreeSet<(Time, HandshakeId)>,
    /// What hellos have reserved, and how long each waited for that.
    reservations: BTreeMap<HandshakeId, (Reserved<K>, Duration)>,
    done: VecDeque<Output<K>>,
    next_upkeep: Time,
    /// When to read the stock next, and the last peer that had its turn.
    stock_watch: Option<(Time, Name)>,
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

/// The gauges of one peer.
#[derive(Clone, Debug)]
pub struct PeerState {
    /// The peer.
    pub name: Name,
    /// Keys in the pool.
    pub ready: usize,
    /// Keys that were announced to its clients.
    pub set_aside: usize,
    /// Keys that its servers announced.
    pub collected_ahead: usize,
    /// The keys that are expanded.
    pub expansion: Service,
    /// What the KME last said of its store.
    pub stock: Stock,
    /// Whether handshakes that need the KME may try it.
    pub is_up: bool,
}

impl<K: Key> Engine<K> {
    /// Makes an engine. `shared` must have been made for this `config`, and `store` must be random.
    pub fn new(config: Config, shared: Shared, store: StoreName, now: Time) -> Self {
        Self {
            site: Site::new(config, shared, store, now),
            steps_begun: 0,
            waiting: BTreeMap::new(),
            deadlines: BTreeSet::new(),
            reservations: BTreeMap::new(),
            done: VecDeque::new(),
            next_upkeep: now + UPKEEP_PERIOD,
            stock_watch: None,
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
        let handshake = self.begin(group, digest, terms, Side::Client, now);
        self.run(handshake, |site, it| handshake::start(site, it, date))
    }

    /// A server needs the suffix of its reply, and the key. `date` is in seconds since 1970.
    pub fn answer(&mut self, hello: Hello<'_>, terms: &Terms, date: u64, now: Time) -> HandshakeId {
        let handshake = self.begin(hello.group, hello.digest, terms, Side::Server, now);

        self.run(handshake, |site, it| {
            handshake::answer(site, it, hello, date)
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
        let mut handshake = self.begin(hello.group, hello.digest, terms, Side::Client, now);
        handshake.waited_before = waited.unwrap_or_default();
        self.run(handshake, |site, it| {
            let mut reserved = reserved.unwrap_or_else(|| Reserved::nothing(it));
            let progress = handshake::finish(site, it, hello, &mut reserved, reply);
            handshake::release(site, reserved);
            progress
        })
    }

    /// A handshake has gone away: while it waited, or after its first step.
    pub fn abandon(&mut self, id: HandshakeId, now: Time) {
        self.set_time(now);
        if let Some((reserved, _)) = self.reservations.remove(&id) {
            handshake::release(&mut self.site, reserved);
        }
        if let Some((_, Step::Finish(check))) = self.stop_waiting(id) {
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
        let Site { cx, kmes } = &mut self.site;
        for (_, id) in self
            .deadlines
            .iter()
            .take_while(|(deadline, _)| *deadline <= now)
        {
            cx.fail(*id, Error::Timeout(self.waiting[id].0.timeout));
        }
        if self.next_upkeep <= now {
            self.next_upkeep = now + UPKEEP_PERIOD;
            cx.expire_held_keys();
            cx.reports.expire(now);
            if !self.is_shut_down {
                kmes.values_mut().for_each(|kme| kme.upkeep(cx));
                self.read_stock();
            }
        }
        self.settle();
    }

    /// The settings have changed. Keys are kept for peers that remain at the same KME.
    pub fn reconfigure(&mut self, config: Config, now: Time) {
        self.set_time(now);
        let remains = self.site.reconfigure(config);
        for (id, (handshake, _)) in &self.waiting {
            if let Some(peer) = handshake.peer.clone().filter(|peer| !remains(peer)) {
                self.site.cx.fail(*id, Error::Reconfigured(peer));
            }
        }
        if self.stock_watch.is_some() {
            self.watch_stock(now);
        }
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
        let Site { cx, kmes } = &mut self.site;
        kmes.values_mut().for_each(|kme| kme.start_over(cx, &error));
        cx.start_over(store);
        cx.ledger
            .record(Record::BackgroundFailure("dropping all keys", error));
        self.settle();
    }

    /// From now on, asks the KMEs for their stock every 15 s.
    pub fn watch_stock(&mut self, now: Time) {
        self.stock_watch = Some((self.set_time(now), Name::default()));
        self.read_stock();
        self.settle();
    }

    /// Fails all handshakes and drops all keys. Keep driving it while it [has
    /// streams](Self::has_streams) to close.
    pub fn shut_down(&mut self, now: Time) {
        self.set_time(now);
        self.is_shut_down = true;
        self.end_handshakes(&Error::ShutDown);
        self.site.cx.forget(|_| true);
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
        let deadline = self.deadlines.first().map(|(deadline, _)| *deadline);
        let times = kmes.filter_map(|kme| kme.wake_at(self.site.cx.now));
        times.chain(deadline).fold(self.next_upkeep, Time::min)
    }

    /// Whether a stream may still be open at a KME.
    pub fn has_streams(&self) -> bool {
        self.site.kmes.values().any(|kme| kme.has_streams())
    }

    /// Each KME. One counts as down if none of its peers can be served.
    pub fn kmes(&self) -> impl Iterator<Item = (&Name, Health)> {
        let Site { cx, kmes } = &self.site;
        let names = cx.config.kmes.keys();
        names.map(move |name| (name, kmes[name].health(cx, &Terms::default())))
    }

    /// Each listed peer, and the health of the way to its keys: our KME, and its link to that peer.
    pub fn links(&self) -> impl Iterator<Item = (&Name, Health)> {
        let Site { cx, kmes } = &self.site;
        let peers = cx.config.peers.iter();
        peers.map(move |(name, peer)| (name, kmes[&peer.kme].health_of(name, cx.now)))
    }

    /// The peers that have been in use, or whose stock is watched.
    pub fn peers(&self) -> impl Iterator<Item = PeerState> {
        let Site { cx, kmes } = &self.site;
        kmes.values().flat_map(move |kme| {
            kme.links.values().map(move |link| PeerState {
                name: link.name.clone(),
                ready: link.pool.len() + link.pool.aged(),
                expansion: {
                    let mut service = Service::default();
                    link.sessions.measure(&mut service, cx.now);
                    cx.expansion.measure(&link.name, &mut service, cx.now);
                    service
                },
                set_aside: link.announced.len(),
                collected_ahead: cx.lookahead.held_for(&link.name) + link.streams.held(),
                stock: link.status.stock.unwrap_or_default(),
                is_up: kme
                    .device
                    .breaker
                    .check(cx.now)
                    .and(link.breaker.check(cx.now))
                    .is_ok(),
            })
        })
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

    fn begin(
        &mut self,
        group: &'static Group,
        digest: ShareDigest,
        terms: &Terms,
        side: Side,
        now: Time,
    ) -> Handshake {
        let now = self.set_time(now);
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
            began: now,
            waited_before: Duration::ZERO,
            timeout: Duration::ZERO,
        }
    }

    fn run(
        &mut self,
        mut handshake: Handshake,
        step: impl FnOnce(&mut Site<K>, &mut Handshake) -> Result<Progress<K>, Error>,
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
    fn advance(&mut self, handshake: Handshake, progress: Result<Progress<K>, Error>) {
        let (id, now) = (handshake.id, self.site.cx.now);
        let progress = progress.and_then(|it| it.unless_overdue(&self.site.cx));
        let (suffix, key, has_reservation) = match progress {
            Ok(Progress::Waiting(step)) => {
                self.deadlines.insert((handshake.deadline(), id));
                self.waiting.insert(id, (handshake, step));
                return;
            }
            Ok(Progress::Started(suffix, reserved)) => {
                let reserved = reserved.map(|it| (id, (it, handshake.waited(now))));
                let has_reservation = reserved.is_some();
                self.reservations.extend(reserved);
                (suffix, None, has_reservation)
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
                    if let Some((mut handshake, step)) = self.stop_waiting(id) {
                        let progress = step.resume(&mut self.site, &mut handshake, supplied);
                        self.advance(handshake, progress);
                    }
                }
                Waiter::Session(name, id) => {
                    if let Some(mut peer) = site.peer(&name).ok().filter(|_| !self.is_shut_down) {
                        expansion::server::supplied(
                            &mut peer,
                            id,
                            supplied.and_then(|it| it.into_key(&name)),
                        );
                    }
                }
                Waiter::Expanded(name, id) => {
                    let key = supplied.and_then(|it| it.into_key(&name));
                    site.cx.expanded_key_collected((name, id), key);
                }
            }
        }
    }

    fn stop_waiting(&mut self, id: HandshakeId) -> Option<(Handshake, Step<K>)> {
        let (handshake, step) = self.waiting.remove(&id)?;
        self.deadlines.remove(&(handshake.deadline(), id));
        if let Some(Ok(peer)) = handshake.peer.as_ref().map(|it| self.site.peer(it)) {
            let session = peer.link.sessions.stop_waiting(id);
            let waiter =
                session.map_or(id.into(), |it| Waiter::Session(peer.link.name.clone(), it));
            peer.link.pool.stop_waiting(&waiter);
        }
        Some((handshake, step))
    }

    /// Has the stock read, if that is due, for a bounded number of peers however many there are.
    fn read_stock(&mut self) {
        let Site { cx, kmes } = &self.site;
        let Some((due, last)) = self.stock_watch.as_mut().filter(|(due, _)| *due <= cx.now) else {
            return;
        };
        let first = cx
            .config
            .peers
            .iter()
            .filter(|(_, it)| it.position < WATCHED_PEERS);
        let links = kmes.values().flat_map(|kme| kme.links.values());
        let mut served: Vec<_> = links
            .filter(|it| it.has_served)
            .map(|it| &it.name)
            .collect();
        served.sort_by_key(|name| (**name <= *last, *name));
        served.truncate(WATCHED_PEERS);
        *due = cx.now + STOCK_PERIOD;
        *last = served.last().copied().cloned().unwrap_or_default();
        let names: Vec<_> = first.map(|(name, _)| name).chain(served).cloned().collect();
        for name in names {
            if let Ok(peer) = self.site.peer(&name) {
                peer.link.status.is_wanted = true;
            }
        }
    }
}
