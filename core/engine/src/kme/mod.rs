//! One KME: its links to peers, and the scheduler that decides what is sent to it when.

mod flight;
mod health;
mod pace;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use self::flight::{Closing, Flight, Reload};
pub(crate) use self::flight::{Job, UnderWay};
pub(crate) use self::health::any_ok;
use self::pace::{Pace, Sent};
use crate::breaker::Breaker;
use crate::context::Context;
use crate::ledger::StreamName;
use crate::link::{Delivered, Ended, Link, Rank};
use crate::peer::Peer;
use crate::shared::Block;
use crate::{
    Answer, BatchLimits, Call, Delivery, Error, Failure, Key, KmeConfig, Name, Origin, Outcome,
    Record, Request, Time,
};

/// The most calls under way, overdue ones included.
const MAX_CALLS: usize = 64;
/// The longest timeout of a status call. One may be sent every second, so this limits how many
/// overlap.
const MAX_PROBE_TIME: Duration = Duration::from_secs(10);
/// After this many tries to close a stream, a second apart, it is left to its time to live.
const CLOSE_TRIES: u32 = 5;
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

/// What is known of a KME as a whole.
pub(crate) struct Device {
    pub(crate) name: Name,
    pub(crate) config: KmeConfig,
    pub(crate) breaker: Breaker,
    pub(crate) pace: Pace,
    pub(crate) batch: BatchLimits,
    /// Whether the last UUID that it found was in upper case.
    pub(crate) upper_case_ids: Option<bool>,
    /// Whether it has ever given a status.
    gives_status: bool,
    last_answer: Time,
    /// The link on which a status last failed.
    last_silent: Name,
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
            under_way: UnderWay::of(&self.flights, name, cx.now),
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
            // A close is as urgent as a waiting handshake, or open streams would pile up under
            // load.
            let goes_first = |closing: &mut Closing| {
                let place = (Rank::Waiting, closing.due);
                closing.due <= cx.now && next.as_ref().is_none_or(|next| place <= next.0)
            };
            if let Some(closing) = self.closing.pop_front_if(goes_first) {
                let StreamName { peer, id, .. } = closing.stream.clone();
                self.send(cx, peer, Request::Close(id), Job::Close(closing));
            } else if let Some((_, name)) = next {
                if let Some((request, job)) = self.peer(cx, &name).take_work() {
                    self.send(cx, name, request, job);
                }
            } else {
                return;
            }
        }
    }

    /// Has the scheduler look at the pools that may want keys though no handshake has asked for one.
    fn top_up(&mut self, cx: &mut Context<K>) {
        let names: Vec<_> = match cx.config.min_keys {
            0 => self
                .links
                .iter()
                .filter(|(_, it)| it.pool.bursts.size(self.device.config.max_held_age, cx.now) > 0)
                .map(|(name, _)| name.clone())
                .collect(),
            _ => self.peers(cx).cloned().collect(),
        };
        names.iter().for_each(|name| _ = self.peer(cx, name));
    }

    fn most_urgent(&mut self, cx: &mut Context<K>) -> Option<((Rank, Time), Name)> {
        let mut best: Option<((Rank, Time), Name)> = None;
        for name in std::mem::take(&mut self.busy) {
            let mut peer = self.peer(cx, &name);
            match peer.next_work().map(|(place, _)| place) {
                Some(place) if best.as_ref().is_none_or(|best| place < best.0) => {
                    best = Some((place, name));
                }
                None if !peer.link.has_queue() => drop(self.busy.remove(&name)),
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
        self.calls_made += 1;
        self.flights.push(Flight {
            id: self.calls_made,
            peer: peer.clone(),
            job,
            sent: Sent {
                at: now,
                others: self.timely_calls(now),
            },
            merges_until: now + pace.merge_for(timeout),
            overdue_at: now + pace.overdue_after(timeout),
            reload: None,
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
        let flight = self.flights.remove(place);
        if flight.reload == Some(Reload::StartedOver) && !matches!(flight.job, Job::Close(_)) {
            return drop(self.enter_in_ledger(cx, call, &flight.job, outcome.result));
        }
        if flight.reload.is_none() && !self.device.config.opens_streams {
            self.device.batch = outcome.batch;
        }
        if outcome.restarted {
            self.drop_pools();
        }
        let may_retry = self.learn_from(cx, &flight, &call.request, outcome.result.as_ref().err());
        let result = self.enter_in_ledger(cx, call, &flight.job, outcome.result);
        let ended = Ended {
            result,
            may_retry,
            sent: flight.sent.at,
            has_same_settings: flight.reload.is_none(),
            has_same_kme: flight.reload != Some(Reload::OtherKme),
        };
        match flight.job {
            Job::Close(closing) => self.close_ended(cx, closing, ended.result.err()),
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
        job: &Job,
        result: Result<Answer<K>, Failure>,
    ) -> Result<Delivered<K>, Failure> {
        let stream = |id| {
            let (kme, peer) = (call.kme.clone(), call.peer.clone());
            cx.ledger.enter_stream(StreamName { kme, peer, id })
        };
        let (origin, count) = match job {
            Job::Draw(count) => (Origin::Drawn, *count),
            Job::DrawFrom(_) => (Origin::Drawn, 1),
            Job::Stream(_, origin) => (*origin, 1),
            Job::Lookups(batch) if batch.iter().any(|it| it.reads_own_stream()) => {
                (Origin::Drawn, 1)
            }
            Job::Lookups(batch) => (Origin::Collected, batch.len()),
            Job::Status | Job::Close(_) => (Origin::Collected, 0),
        };
        let answer = result.inspect_err(|failure| match &call.request {
            _ if failure.delivery != Delivery::PerhapsServed || count == 0 => {}
            // The stream may be open although the reply was lost. Dropping it has it closed.
            Request::Join(id) => drop(stream(id.clone())),
            _ => cx
                .ledger
                .record(Record::Unconfirmed(call.peer.clone(), count)),
        })?;

        let enter = |key: (crate::KeyId, K)| {
            let id = key.0.clone();
            (
                id,
                cx.ledger
                    .enter(&call.peer, key, origin, &self.device.config, cx.now),
            )
        };
        Ok(match answer {
            Answer::Stock(stock) => Delivered::Stock(stock),
            Answer::Keys(keys) => Delivered::Keys(keys.into_iter().map(enter).collect()),
            Answer::Opened(id) => Delivered::Stream(stream(id)),
            Answer::Closed => Delivered::Keys(Vec::new()),
        })
    }

    pub(crate) fn close(&mut self, stream: StreamName, now: Time) {
        let place = self.closing.partition_point(|other| other.due <= now);
        let (due, tries) = (now, 1);
        self.closing.insert(place, Closing { stream, due, tries });
    }

    fn close_ended(&mut self, cx: &Context<K>, closing: Closing, failure: Option<Failure>) {
        match failure {
            Some(_) if closing.tries < CLOSE_TRIES => self.closing.push_back(Closing {
                due: cx.now + SECOND,
                tries: closing.tries + 1,
                ..closing
            }),
            Some(failure) => {
                let record = Record::BackgroundFailure("closing a key stream", Error::Kme(failure));
                cx.ledger.record(record);
            }
            None => {}
        }
    }

    /// Whether a stream may still be open.
    pub(crate) fn has_streams(&self) -> bool {
        let concerns_stream = |flight: &Flight| !matches!(flight.job, Job::Status);
        !self.closing.is_empty()
            || self.device.config.opens_streams && self.flights.iter().any(concerns_stream)
    }

    /// Applies `cx`'s new settings, and says whether they still name the same KME. If they no
    /// longer list it, it only finishes its calls and closes its streams. A peer `stays` if it
    /// keeps its KME and its name there.
    pub(crate) fn reconfigure(
        &mut self,
        cx: &mut Context<K>,
        stays: impl Fn(&Name) -> bool,
    ) -> bool {
        let device = &mut self.device;
        let config = cx
            .config
            .kmes
            .get(&device.name)
            .cloned()
            .unwrap_or_else(|| KmeConfig {
                timeout: device.config.timeout,
                ..KmeConfig::default()
            });
        let known = &device.config.identities;
        let is_same = config.identities.iter().any(|it| known.contains(it));
        for flight in &mut self.flights {
            let reload = match is_same && stays(&flight.peer) {
                true => Reload::SameKme,
                false => Reload::OtherKme,
            };
            flight.reload = flight.reload.max(Some(reload));
            if config.identities != *known {
                (flight.overdue_at, flight.merges_until) = (cx.now, cx.now);
            }
        }
        device.breaker.retry();
        match is_same {
            true => device.config = config,
            false => *device = Device::new(device.name.clone(), config, &mut Block::private()),
        }
        let peers = &cx.config.peers;
        let remains = |name: &Name| peers.get(name).is_some_and(|it| it.kme == device.name);
        self.busy.retain(remains);
        for (_, mut link) in self
            .links
            .extract_if(.., |name, _| !remains(name))
            .collect::<Vec<_>>()
        {
            link.lookups
                .fail_all(cx, &Error::Reconfigured(link.name.clone()));
            link.streams
                .fail_all(cx, &Error::Reconfigured(link.name.clone()));
        }
        for link in self.links.values_mut() {
            link.reconfigure(cx, is_same && stays(&link.name));
        }
        is_same
    }

    /// Drops all keys and streams, and what the calls under way will bring. Those who wait get `error`.
    pub(crate) fn start_over(&mut self, cx: &mut Context<K>, error: &Error) {
        for flight in &mut self.flights {
            flight.reload = Some(Reload::StartedOver);
            (flight.overdue_at, flight.merges_until) = (cx.now, cx.now);
        }
        self.links
            .values_mut()
            .for_each(|link| link.start_over(cx, error));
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
        let flights = self.flights.iter();
        let links = self.busy.iter().filter_map(|name| self.links.get(name));
        let times = flights.flat_map(|flight| [flight.merges_until, flight.overdue_at]);
        let times = times
            .chain(links.flat_map(|link| link.lookups.due_times().chain(link.streams.due_times())));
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

impl Device {
    fn new(name: Name, config: KmeConfig, block: &mut Block) -> Self {
        // The back end sends fewer if it must, and then reports the real limits.
        let most = if config.opens_streams { 1 } else { 128 };
        Self {
            name,
            config,
            breaker: Breaker::new(block),
            pace: Pace::default(),
            batch: BatchLimits {
                draw: most,
                collect: most,
            },
            upper_case_ids: None,
            gives_status: false,
            last_answer: Time::default(),
            last_silent: Name::default(),
        }
    }
}
