//! One KME: its links to peers, and the scheduler that decides what is sent to it when.

mod flight;
mod health;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use self::flight::{Flight, under_way};
pub(crate) use self::health::any_ok;
use crate::context::Context;
use crate::device::{Device, Sent};
use crate::ledger::StreamName;
use crate::link::{Delivered, Ended, Job, Link, Place, Rank};
use crate::peer::{Peer, Work};
use crate::shared::Block;
use crate::{
    Answer, Call, Delivery, Error, Failure, Handle, KeyApi, KmeConfig, Name, Outcome, Record,
    Request, Time,
};

/// The most calls under way, overdue ones included.
const MAX_CALLS: usize = 64;
/// The longest timeout of a status call. One may be sent every second, so this limits how many
/// overlap.
const MAX_PROBE_TIME: Duration = Duration::from_secs(10);
/// After this many tries to close a stream, a second apart, it is left to its time to live.
const CLOSE_TRIES: u32 = 5;

const SECOND: Duration = Duration::from_secs(1);

pub(crate) struct Kme {
    pub(crate) device: Device,
    pub(crate) links: BTreeMap<Name, Link>,
    /// The links that may have something to send. Only these are looked at.
    busy: BTreeSet<Name>,
    flights: Vec<Flight>,
    /// The streams that are to be closed: when, and for the so-manieth time.
    closing: VecDeque<(Time, StreamName, u32)>,
    next_close: Time,
    /// Whether a stream has been opened since one was last closed.
    has_opened: bool,
    calls_made: u64,
}

impl Kme {
    pub(crate) fn new(name: &Name, config: &KmeConfig, block: &mut Block) -> Self {
        Self {
            device: Device::new(name.clone(), config.clone(), block),
            links: BTreeMap::new(),
            busy: BTreeSet::new(),
            flights: Vec::new(),
            closing: VecDeque::new(),
            next_close: Time::default(),
            has_opened: false,
            calls_made: 0,
        }
    }

    /// The link to a configured peer, which the scheduler will then look at.
    pub(crate) fn peer<'a>(&'a mut self, cx: &'a mut Context, name: &Name) -> Peer<'a> {
        self.busy.insert(name.clone());
        let (link, device) = (self.links.entry(name.clone()), &mut self.device);
        let link = link.or_insert_with(|| Link::new(cx, name));
        link.draws.under_way = under_way(&self.flights, name, cx.now);
        Peer { cx, device, link }
    }

    /// Sends what the KME can take now, the most urgent first.
    pub(crate) fn schedule(&mut self, cx: &mut Context) {
        loop {
            let (next, now) = (self.most_urgent(cx), cx.now);
            let has_room = self.flights.len() < MAX_CALLS;
            if !has_room || !self.device.pace.allows(self.timely_calls(now), now) {
                return;
            }
            if let Some((_, stream, tries)) = self.take_close(next.as_ref().map(|it| it.0), now) {
                let (peer, request) = (stream.peer.clone(), Request::Close(stream.id.clone()));
                self.send(cx, peer, request, Job::Close(stream, tries));
                self.has_opened = false;
                self.next_close = now + (self.device.pace.latency() * 3).clamp(SECOND / 3, SECOND);
                continue;
            }
            let Some((_, name, work)) = next else { return };
            if let Some((request, job)) = self.peer(cx, &name).take_work(work) {
                self.send(cx, name, request, job);
            }
        }
    }

    fn most_urgent(&mut self, cx: &mut Context) -> Option<(Place, Name, Work)> {
        let names = std::mem::take(&mut self.busy).into_iter();
        let wanted = names.filter_map(|name| {
            let mut peer = self.peer(cx, &name);
            let work = peer.next_work();
            if work.is_none() && peer.link.backlog() == 0 && !peer.link.gauge.is_wanted {
                self.busy.remove(&name);
            }
            work.map(|(place, work)| (place, name, work))
        });
        wanted.min_by_key(|it| it.0)
    }

    /// The stream to close now, unless the `rival` call is more urgent.
    fn take_close(&mut self, rival: Option<Place>, now: Time) -> Option<(Time, StreamName, u32)> {
        // Handshakes go before closes, but beyond a limit one stream is closed for each that is opened.
        let has_turn = self.closing.len() > MAX_CALLS && self.has_opened;
        let rank = if has_turn { Rank::Waiting } else { Rank::Ahead };
        // A KME that is behind gets none, and a busy one gets them one by one, with pauses.
        let is_busy = self.device.pace.is_busy(now) && !(has_turn && rival.is_some());
        let is_paced = (is_busy || self.device.breaker.is_failing()) && !self.links.is_empty();
        let mut closes = (self.flights.iter()).filter(|it| matches!(it.job, Job::Close(..)));
        let is_behind = closes.any(|it| is_paced || it.overdue_at <= now);
        let waits = is_behind || is_paced && now < self.next_close;
        let goes_first = |due| !waits && due <= now && rival.is_none_or(|it| (rank, due) <= it);
        self.closing.pop_front_if(|it| goes_first(it.0))
    }

    /// Drops old keys, and has the scheduler look at the pools that may want new ones unasked.
    fn expire(&mut self, cx: &mut Context) {
        let is_idle = |it: &Link| it.is_idle(self.device.config.max_held_age, cx.now);
        let in_use = self.links.values().filter(|it| !is_idle(it));
        let names: Vec<_> = match cx.config.min_keys {
            0 => in_use.map(|it| it.name.clone()).collect(),
            _ => self.peers(cx).cloned().collect(),
        };
        names.iter().for_each(|name| self.peer(cx, name).expire());
    }

    fn timely_calls(&self, now: Time) -> usize {
        self.flights.iter().filter(|it| now < it.overdue_at).count()
    }

    fn send(&mut self, cx: &mut Context, peer: Name, request: Request, job: Job) {
        let (at, others, pace) = (cx.now, self.timely_calls(cx.now), &mut self.device.pace);
        let timeout = match job {
            Job::Status => self.device.config.timeout.min(MAX_PROBE_TIME),
            _ => self.device.config.timeout,
        };
        // It times out just before its handshake, so that the handshake reports the call's error.
        let margin = (timeout / 20).min(Duration::from_millis(25));
        self.calls_made += 1;
        self.has_opened |= matches!(request, Request::Open | Request::Join(_));
        let call = Call {
            id: self.calls_made,
            kme: self.device.name.clone(),
            peer,
            request,
            deadline: at + (timeout - margin),
        };
        cx.calls.push_back(call.clone());
        self.flights.push(Flight {
            call,
            job,
            sent: Sent { at, others },
            merges_until: at + pace.merge_for(timeout),
            overdue_at: at + pace.overdue_after(timeout),
            has_old_settings: false,
            is_void: false,
        });
        pace.call_sent(at);
    }

    pub(crate) fn call_ended(&mut self, cx: &mut Context, call: &Call, outcome: Outcome<Handle>) {
        let Some(place) = self.flights.iter().position(|it| it.call.id == call.id) else {
            return;
        };
        let flight = self.flights.remove(place);
        let failure = outcome.result.as_ref().err();
        let may_retry = !flight.is_void && self.learn_from(cx, &flight, failure);
        let result = self.enter_in_ledger(cx, &flight, may_retry, outcome.result);
        if flight.is_void {
            return;
        }
        // A stream gives one key at a time, whatever the back end says.
        if !flight.has_old_settings && self.device.config.api == KeyApi::ById {
            self.device.batch = outcome.batch;
        }
        if outcome.restarted {
            self.links.values_mut().for_each(|link| link.pool.clear());
        }
        let ended = Ended {
            may_retry,
            result,
            sent: flight.sent.at,
            has_same_settings: !flight.has_old_settings,
        };

        match (flight.job, &ended.result) {
            (Job::Close(stream, tries @ ..CLOSE_TRIES), Err(_)) => {
                self.close(cx.now + SECOND, stream, tries + 1)
            }
            (Job::Close(..), Err(failure)) => {
                let error = Error::Kme(failure.clone());
                cx.record(Record::BackgroundFailure("closing a key stream", error));
            }
            _ if !self.links.contains_key(&call.peer) => {}
            (job, _) => (self.peer(cx, &call.peer)).call_ended(&call.request, job, ended),
        }
    }

    /// Records the keys and streams that a call has brought or may have spent, even if nobody still
    /// waits for them.
    fn enter_in_ledger(
        &self,
        cx: &Context,
        Flight { call, job, .. }: &Flight,
        may_retry: bool,
        result: Result<Answer<Handle>, Failure>,
    ) -> Result<Delivered, Failure> {
        let stream = |id| {
            let (kme, peer) = (call.kme.clone(), call.peer.clone());
            cx.ledger.enter_stream(StreamName { kme, peer, id })
        };
        let ((count, origin), kme) = (job.keys(), &self.device.config);
        let answer = result.inspect_err(|failure| match &call.request {
            _ if failure.delivery != Delivery::PerhapsServed || count == 0 => {}
            // The stream may be open although the reply was lost. Dropping it has it closed.
            Request::Join(id) => drop((!may_retry).then(|| stream(id.clone()))),
            _ => cx.record(Record::Unconfirmed(call.peer.clone(), count)),
        })?;
        let enter = |key| cx.ledger.enter(&call.peer, key, origin, kme, cx.now);
        Ok(match answer {
            Answer::Stock(stock) => Delivered::Stock(stock),
            Answer::Keys(keys) => Delivered::Keys(keys.into_iter().map(enter).collect()),
            Answer::Opened(id) => Delivered::Stream(stream(id)),
            Answer::Closed => Delivered::Keys(Vec::new()),
        })
    }

    pub(crate) fn close(&mut self, due: Time, stream: StreamName, tries: u32) {
        let place = self.closing.partition_point(|other| other.0 <= due);
        self.closing.insert(place, (due, stream, tries));
    }

    /// Whether a stream may still be open.
    pub(crate) fn has_streams(&self) -> bool {
        let is_calling = self.flights.iter().any(|it| !matches!(it.job, Job::Status));
        !self.closing.is_empty() || self.device.config.api != KeyApi::ById && is_calling
    }

    /// Applies `cx`'s new settings. If they no longer list this KME, it only finishes its calls and
    /// closes its streams. The links to peers that have `moved` start over.
    pub(crate) fn reconfigure(&mut self, cx: &mut Context, moved: &BTreeSet<Name>) {
        let (name, old) = (self.device.name.clone(), &self.device.config);
        let config = cx.config.kmes.get(&name).cloned().unwrap_or(KmeConfig {
            timeout: old.timeout,
            ..KmeConfig::default()
        });
        for flight in &mut self.flights {
            flight.has_old_settings = true;
            if config.identities != old.identities {
                (flight.overdue_at, flight.merges_until) = (cx.now, cx.now);
            }
        }
        self.device.breaker.retry();
        match config.is_same_kme(old) {
            true => self.device.config = config,
            false => self.device = Device::new(name.clone(), config, &mut Block::private()),
        }
        self.start_over(cx, |it| moved.get(it).cloned().map(Error::Reconfigured));
        let remains = |peer: &Name| cx.config.peers.get(peer).is_some_and(|it| it.kme == name);
        self.busy.retain(remains);
        self.links.retain(|peer, _| remains(peer));
        self.links.values_mut().for_each(|it| it.reconfigure(cx));
        self.expire(cx);
    }

    /// Drops the keys and streams of each link for which there is a `reason`, and what its calls
    /// under way will bring.
    pub(crate) fn start_over(&mut self, cx: &mut Context, reason: impl Fn(&Name) -> Option<Error>) {
        for (name, link) in &mut self.links {
            let Some(error) = reason(name) else { continue };
            for flight in
                (self.flights.iter_mut()).filter(|it| it.call.peer == *name && !it.is_void)
            {
                (flight.overdue_at, flight.merges_until) = (cx.now, cx.now);
                flight.is_void = !matches!(flight.job, Job::Close(..));
                for lookup in flight.job.lookups() {
                    lookup.end(cx, name, Err(error.clone()));
                }
            }
            link.start_over(cx, &error);
        }
    }

    /// Drops all keys, and has all streams closed.
    pub(crate) fn shut_down(&mut self) {
        self.links.clear();
        self.busy.clear();
    }

    /// The next time at which a call that is being held back may be sent.
    pub(crate) fn wake_at(&self, now: Time) -> Option<Time> {
        if self.busy.is_empty() && self.closing.is_empty() {
            return None;
        }
        let links = self.busy.iter().filter_map(|name| self.links.get(name));
        let times = self.flights.iter().flat_map(Flight::times);
        let times = times.chain(links.flat_map(|it| it.source.due_times()));
        let times = times.chain(self.closing.front().map(|it| it.0));
        let times = times.chain([self.device.pace.next_send, self.next_close]);
        times.filter(|time| *time > now).min()
    }

    /// The number of things that it keeps track of, beside keys.
    pub(crate) fn backlog(&self) -> usize {
        let queued: usize = self.links.values().map(Link::backlog).sum();
        queued + self.flights.len() + self.closing.len()
    }
}
