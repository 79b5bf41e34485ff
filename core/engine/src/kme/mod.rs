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
use crate::peer::Peer;
use crate::shared::Block;
use crate::{
    Answer, Call, Delivery, Error, Failure, Key, KeyApi, KeyId, KmeConfig, Name, Origin, Outcome,
    Record, Request, Time,
};

/// The most calls under way, overdue ones included.
const MAX_CALLS: usize = 64;
/// The longest timeout of a status call. One may be sent every second, so this limits how many
/// overlap.
const MAX_PROBE_TIME: Duration = Duration::from_secs(10);
/// After this many tries to close a stream, a second apart, it is left to its time to live.
const CLOSE_TRIES: u32 = 5;
/// How long a KME may hold the join of a stream, while the other end is getting there.
const JOIN_TIME: Duration = Duration::from_millis(750);
const SECOND: Duration = Duration::from_secs(1);

pub(crate) struct Kme<K> {
    pub(crate) device: Device,
    pub(crate) links: BTreeMap<Name, Link<K>>,
    /// The links that may have something to send. Only these are looked at.
    busy: BTreeSet<Name>,
    flights: Vec<Flight>,
    closing: VecDeque<Closing>,
    calls_made: u64,
}

/// A stream that is to be closed.
struct Closing {
    peer: Name,
    id: KeyId,
    due: Time,
    tries: u32,
}

impl<K: Key> Kme<K> {
    pub(crate) fn new(name: Name, config: KmeConfig, block: &mut Block) -> Self {
        Self {
            device: Device::new(name, config, block),
            links: BTreeMap::new(),
            busy: BTreeSet::new(),
            flights: Vec::new(),
            closing: VecDeque::new(),
            calls_made: 0,
        }
    }

    /// The link to a configured peer, which the scheduler will then look at.
    pub(crate) fn peer<'a>(&'a mut self, cx: &'a mut Context<K>, name: &Name) -> Peer<'a, K> {
        self.busy.insert(name.clone());
        let link = self.links.entry(name.clone());
        Peer {
            link: link.or_insert_with(|| Link::new(cx, name)),
            under_way: under_way(&self.flights, name, cx.now),
            device: &mut self.device,
            cx,
        }
    }

    /// Sends what the KME can take now, the most urgent first.
    pub(crate) fn schedule(&mut self, cx: &mut Context<K>) {
        loop {
            let next = self.most_urgent(cx);
            if !self.device.pace.allows(self.timely_calls(cx.now), cx.now)
                || self.flights.len() >= MAX_CALLS
            {
                return;
            }
            // Handshakes go before a few closes, but open streams must not pile up under load.
            let rank = if self.closing.len() > MAX_CALLS {
                Rank::Waiting
            } else {
                Rank::Ahead
            };
            // They can wait for a KME that is behind, which they would only keep from catching up.
            let mut closes = self
                .flights
                .iter()
                .filter(|it| matches!(it.job, Some(Job::Close(_))));
            let is_behind =
                closes.any(|it| it.overdue_at <= cx.now || self.device.breaker.is_failing());
            let goes_first = |closing: &mut Closing| {
                let place = (rank, closing.due);
                !is_behind
                    && closing.due <= cx.now
                    && next.as_ref().is_none_or(|next| place <= next.0)
            };
            if let Some(closing) = self.closing.pop_front_if(goes_first) {
                let job = Job::Close(closing.tries);
                self.send(cx, closing.peer, Request::Close(closing.id), job);
            } else if let Some((_, name)) = next {
                if let Some((request, job)) = self.peer(cx, &name).take_work() {
                    self.send(cx, name, request, job);
                }
            } else {
                return;
            }
        }
    }

    /// Drops old keys, and has the scheduler look at the pools that may want new ones unasked.
    fn expire(&mut self, cx: &mut Context<K>) {
        let is_idle = |it: &Link<K>| {
            let burst = it
                .forecast
                .bursts
                .size(self.device.config.max_held_age, cx.now);
            burst + it.pool.len() + it.announced.len() == 0 && it.source.kept().is_none()
        };
        let in_use = self.links.values().filter(|it| !is_idle(it));
        let names: Vec<_> = match cx.config.min_keys {
            0 => in_use.map(|it| it.name.clone()).collect(),
            _ => self.peers(cx).cloned().collect(),
        };
        names.iter().for_each(|name| self.peer(cx, name).expire());
    }

    fn most_urgent(&mut self, cx: &mut Context<K>) -> Option<(Place, Name)> {
        let mut best: Option<(Place, Name)> = None;
        for name in std::mem::take(&mut self.busy) {
            let mut peer = self.peer(cx, &name);
            match peer.next_work().map(|(place, _)| place) {
                Some(place) if best.as_ref().is_none_or(|best| place < best.0) => {
                    best = Some((place, name));
                }
                None if peer.link.backlog() == 0 && !peer.link.gauge.is_wanted => {
                    self.busy.remove(&name);
                }
                _ => {}
            }
        }
        best
    }

    fn timely_calls(&self, now: Time) -> usize {
        let flights = self.flights.iter();
        flights.filter(|flight| now < flight.overdue_at).count()
    }

    fn send(&mut self, cx: &mut Context<K>, peer: Name, request: Request, job: Job) {
        let (now, pace) = (cx.now, &self.device.pace);
        let timeout = match job {
            Job::Status => self.device.config.timeout.min(MAX_PROBE_TIME),
            _ => self.device.config.timeout,
        };
        let (overdue_at, is_join) = (
            now + pace.overdue_after(timeout),
            matches!(request, Request::Join(_)),
        );
        self.calls_made += 1;
        self.flights.push(Flight {
            id: self.calls_made,
            peer: peer.clone(),
            keys: job.keys(),
            may_be_held: is_join && matches!(job, Job::Stream(..)),
            job: Some(job),
            sent: Sent {
                at: now,
                others: self.timely_calls(now),
            },
            merges_until: now + pace.merge_for(timeout),
            overdue_at,
            hangs_at: if is_join {
                overdue_at.max(now + JOIN_TIME)
            } else {
                overdue_at
            },
            has_old_settings: false,
        });
        self.device.pace.call_sent(now);
        // The call times out just before its handshake, so that the handshake reports the call's
        // error.
        let margin = (timeout / 20).min(Duration::from_millis(25));
        cx.calls.push_back(Call {
            id: self.calls_made,
            kme: self.device.name.clone(),
            peer,
            request,
            deadline: now + (timeout - margin),
        });
    }

    pub(crate) fn call_ended(&mut self, cx: &mut Context<K>, call: &Call, outcome: Outcome<K>) {
        let Some(place) = self.flights.iter().position(|it| it.id == call.id) else {
            return;
        };
        let mut flight = self.flights.remove(place);
        let Some(job) = flight.job.take() else {
            return drop(self.enter_in_ledger(cx, call, flight.keys, outcome.result));
        };
        if !flight.has_old_settings {
            self.device.set_batch(outcome.batch);
        }
        if outcome.restarted {
            self.links.values_mut().for_each(|link| link.pool.clear());
        }
        let failure = outcome.result.as_ref().err();
        let ended = Ended {
            may_retry: self.learn_from(cx, (&flight, &job), &call.request, failure),
            result: self.enter_in_ledger(cx, call, flight.keys, outcome.result),
            sent: flight.sent.at,
            has_same_settings: !flight.has_old_settings,
        };
        match job {
            Job::Close(tries) => self.close_ended(cx, call, tries, ended.result.err()),
            job if self.links.contains_key(&call.peer) => {
                self.peer(cx, &call.peer).call_ended(job, ended);
            }
            _ => {}
        }
    }

    /// Records the keys and streams that a call has brought or may have spent, even if nobody still
    /// waits for them.
    fn enter_in_ledger(
        &self,
        cx: &Context<K>,
        call: &Call,
        (count, origin): (usize, Origin),
        result: Result<Answer<K>, Failure>,
    ) -> Result<Delivered<K>, Failure> {
        let stream = |id| {
            let (kme, peer) = (call.kme.clone(), call.peer.clone());
            cx.ledger.enter_stream(StreamName { kme, peer, id })
        };
        let answer = result.inspect_err(|failure| match &call.request {
            _ if failure.delivery != Delivery::PerhapsServed || count == 0 => {}
            // The stream may be open although the reply was lost. Dropping it has it closed.
            Request::Join(id) => drop(stream(id.clone())),
            _ => cx
                .ledger
                .record(Record::Unconfirmed(call.peer.clone(), count)),
        })?;

        let (kme, now) = (&self.device.config, cx.now);
        let enter = |key: (KeyId, K)| {
            (
                key.0.clone(),
                cx.ledger.enter(&call.peer, key, origin, kme, now),
            )
        };
        Ok(match answer {
            Answer::Stock(stock) => Delivered::Stock(stock),
            Answer::Keys(keys) => Delivered::Keys(keys.into_iter().map(enter).collect()),
            Answer::Opened(id) => Delivered::Stream(stream(id)),
            Answer::Closed => Delivered::Keys(Vec::new()),
        })
    }

    pub(crate) fn close(&mut self, StreamName { peer, id, .. }: StreamName, due: Time) {
        let place = self.closing.partition_point(|other| other.due <= due);
        let tries = 1;
        self.closing.insert(
            place,
            Closing {
                peer,
                id,
                due,
                tries,
            },
        );
    }

    fn close_ended(&mut self, cx: &Context<K>, call: &Call, tries: u32, failure: Option<Failure>) {
        match (failure, &call.request) {
            (Some(_), Request::Close(id)) if tries < CLOSE_TRIES => {
                self.closing.push_back(Closing {
                    peer: call.peer.clone(),
                    id: id.clone(),
                    due: cx.now + SECOND,
                    tries: tries + 1,
                })
            }
            (Some(failure), _) => {
                let record = Record::BackgroundFailure("closing a key stream", Error::Kme(failure));
                cx.ledger.record(record);
            }
            (None, _) => {}
        }
    }

    /// Whether a stream may still be open.
    pub(crate) fn has_streams(&self) -> bool {
        let concerns_stream = |flight: &Flight| !matches!(flight.job, Some(Job::Status));
        !self.closing.is_empty()
            || self.device.config.api != KeyApi::ById && self.flights.iter().any(concerns_stream)
    }

    /// Applies `cx`'s new settings. If they no longer list this KME, it only finishes its calls and
    /// closes its streams. The links to peers that have `moved` start over.
    pub(crate) fn reconfigure(&mut self, cx: &mut Context<K>, moved: impl Fn(&Name) -> bool) {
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
        self.start_over(cx, |peer| {
            moved(peer).then(|| Error::Reconfigured(peer.clone()))
        });
        let remains = |peer: &Name| cx.config.peers.get(peer).is_some_and(|it| it.kme == name);
        self.busy.retain(remains);
        self.links.retain(|peer, _| remains(peer));
        self.links
            .values_mut()
            .for_each(|link| link.reconfigure(cx));
        self.expire(cx);
    }

    /// Drops the keys and streams of each link for which there is a `reason`, and what its calls
    /// under way will bring.
    pub(crate) fn start_over(
        &mut self,
        cx: &mut Context<K>,
        reason: impl Fn(&Name) -> Option<Error>,
    ) {
        for (name, link) in &mut self.links {
            let Some(error) = reason(name) else { continue };
            for flight in self.flights.iter_mut().filter(|it| it.peer == *name) {
                (flight.overdue_at, flight.merges_until) = (cx.now, cx.now);
                let job = flight.job.take_if(|job| !matches!(job, Job::Close(_)));
                if let Some(Job::Lookups(batch)) = job {
                    let give_up = |it| link.lookups.give_up(cx, it, error.clone());
                    batch.into_iter().for_each(give_up);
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
        let times = times.chain(links.flat_map(Link::due_times));
        let times = times.chain(self.closing.front().map(|closing| closing.due));
        let times = times.chain([self.device.pace.next_send()]);
        times.filter(|time| *time > now).min()
    }

    /// The number of things that it keeps track of, beside keys.
    pub(crate) fn backlog(&self) -> usize {
        let queued: usize = self.links.values().map(Link::backlog).sum();
        queued + self.flights.len() + self.closing.len()
    }
}
