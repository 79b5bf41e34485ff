//! Model KMEs, each with the back end that calls it.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use qkdkem_engine::{Answer, Call, Cause, Delivery, Failure, KeyId, Name, Request, Stock, Time};
use uuid::Uuid;

use crate::{ms, secs};

#[derive(Clone)]
pub(crate) struct Kme {
    pub(crate) latency: Duration,
    pub(crate) batch: usize,
    pub(crate) limit: Limit,
    pub(crate) fault: Option<Fault>,
    pub(crate) blocks_first_caller: bool,
    /// How long a key that was drawn elsewhere takes to get here, and how long it then stays.
    pub(crate) lateness: Duration,
    pub(crate) lifetime: Duration,
    pub(crate) counts: Counts,
    /// When each call that it has taken on will end, and when the last ones came.
    pub(crate) busy_until: Vec<Time>,
    pub(crate) arrivals: VecDeque<Time>,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Counts {
    pub(crate) calls: usize,
    pub(crate) statuses: usize,
    while_half_hung: usize,
    pub(crate) drawn: usize,
    pub(crate) collected: usize,
    pub(crate) turned_away: usize,
    pub(crate) most_at_once: usize,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Limit {
    None,
    /// It works on this many calls, and queues the rest.
    Queue(usize),
    /// It refuses calls beyond this many at once, or in any second.
    AtOnce(usize, Cause),
    PerSecond(usize, Cause),
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Fault {
    Down,
    Hangs,
    HangsOnKeys,
    HangsFor(Name),
    /// One in so many calls for the keys of this peer hangs.
    HangsEvery(Name, usize),
    UnavailableFor(Name),
    BadGateway,
    Empty,
    LosesReplies,
    DifferentKeys,
    NoStatus,
    /// It holds the join of an unknown stream for longer than we wait.
    HoldsJoins,
    /// The back end panics.
    Panics,
}

impl Default for Kme {
    fn default() -> Self {
        Self {
            latency: ms(100),
            batch: 128,
            limit: Limit::None,
            fault: None,
            blocks_first_caller: false,
            lateness: Duration::ZERO,
            lifetime: secs(600),
            counts: Counts::default(),
            busy_until: Vec::new(),
            arrivals: VecDeque::new(),
        }
    }
}

/// What becomes of a call.
pub(crate) enum Reception {
    Served(Time),
    Failed(Time, Failure),
}

impl Kme {
    /// Takes on a call that would need `work`, or does not.
    pub(crate) fn receive(&mut self, call: &Call, work: Duration, now: Time) -> Reception {
        let is_status = call.request == Request::Status;
        self.counts.calls += 1;
        self.counts.statuses += usize::from(is_status);
        let refuse = |delivery, cause| Reception::Failed(now + ms(1), failure(delivery, cause));
        let hang = || Reception::Failed(call.deadline, timeout());
        match &self.fault {
            Some(Fault::Down) => return refuse(Delivery::NotSent, Cause::Unreachable),
            Some(Fault::Panics) => return refuse(Delivery::PerhapsServed, Cause::Local),
            Some(Fault::BadGateway) => return refuse(Delivery::PerhapsServed, Cause::BadGateway),
            Some(Fault::NoStatus) if is_status => {
                return refuse(Delivery::Answered, Cause::Rejected);
            }
            Some(Fault::UnavailableFor(peer)) if *peer == call.peer => {
                return refuse(Delivery::Answered, Cause::Unavailable);
            }
            Some(Fault::Hangs) => return hang(),
            Some(Fault::HangsOnKeys) if !is_status => return hang(),
            Some(Fault::HangsFor(peer)) if *peer == call.peer => return hang(),
            Some(Fault::HangsEvery(peer, count)) if *peer == call.peer && !is_status => {
                self.counts.while_half_hung += 1;
                if self.counts.while_half_hung.is_multiple_of(*count) {
                    return hang();
                }
            }
            _ => {}
        }

        self.busy_until.retain(|end| *end > now);
        while self
            .arrivals
            .pop_front_if(|it| now - *it >= secs(1))
            .is_some()
        {}
        let (start, refusal) = match self.limit {
            Limit::Queue(most) if self.busy_until.len() >= most => {
                self.busy_until.sort();
                (self.busy_until[self.busy_until.len() - most], None)
            }
            Limit::AtOnce(most, cause) => (now, (self.busy_until.len() >= most).then_some(cause)),
            Limit::PerSecond(most, cause) => (now, (self.arrivals.len() >= most).then_some(cause)),
            _ => (now, None),
        };
        if let Some(cause) = refusal {
            self.counts.turned_away += 1;
            return match cause {
                Cause::Unreachable => refuse(Delivery::NotSent, cause),
                _ => refuse(Delivery::Answered, cause),
            };
        }
        self.arrivals.push_back(now);
        self.busy_until.push(start + work);
        self.counts.most_at_once = self.counts.most_at_once.max(self.busy_until.len());
        Reception::Served(start + work)
    }
}

/// The keys that all KMEs hold together. A key's bytes are its serial number.
pub(crate) struct Network {
    /// What each link can store, and how fast it refills.
    pub(crate) capacity: f64,
    pub(crate) keys_per_second: f64,
    stocks: BTreeMap<[Name; 2], (f64, Time)>,
    waiting: BTreeMap<KeyId, Waiting>,
    /// Whether an end can open a stream under an ID of its own choice.
    pub(crate) takes_any_stream_id: bool,
    streams: BTreeMap<Uuid, Stream>,
    /// The keys and the streams that a KME has lost through a fault.
    lost: BTreeSet<Uuid>,
    /// How many keys have been made.
    pub(crate) made: u64,
}

#[derive(Default)]
struct Stream {
    /// The ends that have opened it, and whether each still has it open.
    ends: BTreeMap<Name, bool>,
    keys: BTreeMap<u32, u64>,
    /// The last index that each end has read.
    read: BTreeMap<Name, u32>,
}

struct Waiting {
    key: u64,
    from: Name,
    to: Name,
    since: Time,
}

impl Network {
    pub(crate) fn new() -> Self {
        Self {
            capacity: 1e6,
            keys_per_second: 1e6,
            stocks: BTreeMap::new(),
            waiting: BTreeMap::new(),
            takes_any_stream_id: false,
            streams: BTreeMap::new(),
            lost: BTreeSet::new(),
            made: 0,
        }
    }

    /// The KME at `site` forgets the keys that it could hand out.
    pub(crate) fn forget(&mut self, site: &str) {
        let keys = self.waiting.extract_if(.., |_, key| *key.to == *site);
        self.lost.extend(keys.map(|(id, _)| stream_of(&id).0));
        let streams = self
            .streams
            .extract_if(.., |_, it| it.ends.contains_key(site));
        self.lost.extend(streams.map(|(id, _)| id));
    }

    /// The KME at `site` forgets for good the keys that were drawn more than `age` ago.
    pub(crate) fn forget_older(&mut self, site: &str, age: Duration, now: Time) {
        let keys = self
            .waiting
            .extract_if(.., |_, key| *key.to == *site && now - key.since >= age);
        self.lost.extend(keys.map(|(id, _)| stream_of(&id).0));
    }

    /// The reply with these keys never arrives.
    pub(crate) fn lose_collected(&mut self, call: &Call, result: &Result<Answer<u64>, Failure>) {
        if let (Request::Collect(_), Ok(Answer::Keys(keys))) = (&call.request, result) {
            self.lost.extend(keys.iter().map(|(id, _)| stream_of(id).0));
        }
    }

    pub(crate) fn has_lost(&self, id: &str) -> bool {
        self.lost.contains(&stream_of(id).0)
    }

    pub(crate) fn open_ends(&self) -> usize {
        let ends = self
            .streams
            .values()
            .flat_map(|stream| stream.ends.values());
        ends.filter(|is_open| **is_open).count()
    }

    pub(crate) fn is_joined(&self, id: &str) -> bool {
        self.streams
            .get(&stream_of(id).0)
            .is_some_and(|it| it.ends.len() == 2)
    }

    /// The stream that has been read furthest.
    pub(crate) fn busiest_stream(&self) -> Option<Uuid> {
        Some(*self.streams.iter().max_by_key(|(_, it)| it.keys.len())?.0)
    }

    pub(crate) fn serve(
        &mut self,
        kme: &mut Kme,
        site: &Name,
        call: &Call,
        now: Time,
    ) -> Result<Answer<u64>, Failure> {
        let refusal = |cause| Err(failure(Delivery::Answered, cause));
        let mut ends = [site.clone(), call.peer.clone()];
        ends.sort();
        let (stock, filled) = self.stocks.entry(ends).or_insert((self.capacity, now));
        *stock = self
            .capacity
            .min(*stock + self.keys_per_second * (now - *filled).as_secs_f64());
        *filled = now;
        let is_here = |id: &KeyId| {
            self.waiting.get(id).is_some_and(|key| {
                let age = now - key.since;
                (&key.from, &key.to) == (&call.peer, site)
                    && (kme.lateness..kme.lifetime).contains(&age)
            })
        };
        let error = u64::from(kme.fault == Some(Fault::DifferentKeys)) << 60;
        match &call.request {
            Request::Status => Ok(Answer::Stock(Stock {
                stored: Some(*stock as u64),
                capacity: Some(self.capacity as u64),
            })),
            Request::Draw(_) | Request::Open if *stock < 1.0 || kme.fault == Some(Fault::Empty) => {
                refusal(Cause::Empty)
            }
            Request::Draw(count) => {
                let count = kme.batch.min(*count).min(*stock as usize);
                *stock -= count as f64;
                kme.counts.drawn += count;
                Ok(Answer::Keys(
                    (0..count).map(|_| self.make_key(site, call, now)).collect(),
                ))
            }
            Request::Collect(ids) => {
                let ids: BTreeSet<_> = ids.iter().take(kme.batch).collect();
                if !ids.iter().all(|id| is_here(id)) {
                    return refusal(Cause::NotFound);
                }
                kme.counts.collected += ids.len();
                let take = |id: &KeyId| (id.clone(), self.waiting.remove(id).unwrap().key ^ error);
                Ok(Answer::Keys(ids.into_iter().map(take).collect()))
            }
            Request::Open => {
                let id = Uuid::from_u64_pair(now.0, self.streams.len() as u64);
                self.streams
                    .entry(id)
                    .or_default()
                    .ends
                    .insert(site.clone(), true);
                Ok(Answer::Opened(id.to_string().into()))
            }
            Request::Join(id)
                if self.takes_any_stream_id || self.streams.contains_key(&stream_of(id).0) =>
            {
                let ends = &mut self.streams.entry(stream_of(id).0).or_default().ends;
                if ends.keys().any(|end| *end != call.peer) {
                    return refusal(Cause::NotFound);
                }
                ends.insert(site.clone(), true);
                Ok(Answer::Opened(id.clone()))
            }
            Request::Join(_) if kme.fault == Some(Fault::HoldsJoins) => Err(timeout()),
            Request::Join(_) => refusal(Cause::NotFound),
            Request::Read(id) => {
                let (stream, index) = stream_of(id);
                let is_open = |it: &&mut Stream| {
                    it.ends.contains_key(&call.peer) && it.ends.get(site) == Some(&true)
                };
                let Some(stream) = self.streams.get_mut(&stream).filter(is_open) else {
                    return refusal(Cause::NotFound);
                };
                if !stream.keys.contains_key(&index) {
                    if *stock < 1.0 || kme.fault == Some(Fault::Empty) || !stream.ends[&call.peer] {
                        return refusal(Cause::Empty);
                    }
                    (*stock, self.made) = (*stock - 1.0, self.made + 1);
                    kme.counts.drawn += 1;
                    stream.keys.insert(index, self.made);
                }
                // The first key of a stream that is not kept may be asked for again, if its reply was lost.
                let expected = stream
                    .read
                    .insert(site.clone(), index)
                    .map_or(0, |last| last + 1);
                assert!(
                    index == expected || (index, expected) == (0, 1),
                    "{id} is read out of order"
                );
                match index == expected {
                    true => Ok(Answer::Keys(vec![(
                        id.clone(),
                        stream.keys[&index] ^ error,
                    )])),
                    false => refusal(Cause::Empty),
                }
            }
            Request::Close(id) => {
                let stream = self.streams.get_mut(&stream_of(id).0);
                if let Some(is_open) = stream.and_then(|it| it.ends.get_mut(site)) {
                    *is_open = false;
                }
                Ok(Answer::Closed)
            }
        }
    }

    fn make_key(&mut self, site: &Name, call: &Call, now: Time) -> (KeyId, u64) {
        self.made += 1;
        let id = KeyId::from(Uuid::from_u64_pair(0xabc, self.made).to_string());
        let key = Waiting {
            key: self.made,
            from: site.clone(),
            to: call.peer.clone(),
            since: now,
        };
        self.waiting.insert(id.clone(), key);
        (id, self.made)
    }
}

fn stream_of(id: &str) -> (Uuid, u32) {
    let (stream, index) = id.split_once('/').unwrap_or((id, "0"));
    (stream.parse().unwrap(), index.parse().unwrap())
}

pub(crate) fn failure(delivery: Delivery, cause: Cause) -> Failure {
    let error = Arc::new(std::io::Error::other(format!("{cause:?}")));
    Failure {
        delivery,
        cause,
        error,
    }
}

pub(crate) fn timeout() -> Failure {
    failure(Delivery::PerhapsServed, Cause::Timeout)
}
