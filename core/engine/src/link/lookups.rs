//! Collecting: getting keys by the IDs that a peer has named. An ID may be a stranger's invention.
//!
//! Lookups go to the KME in batches. A KME refuses a whole batch for one unknown ID, so such a
//! batch is halved until that ID is alone. It is then asked for a few more times, since a key may
//! reach this end's KME late.

use std::collections::VecDeque;
use std::time::Duration;

use super::lookup::{Lookup, Purpose, RETRIES};
use super::work::{Delivered, Ended, Place, Rank};
use crate::budget::Bucket;
use crate::context::{Context, Supplied};
use crate::device::Device;
use crate::ledger::Held;
use crate::loss::push_bounded;
use crate::shared::Block;
use crate::waits::Waits;
use crate::{Cause, Config, Delivery, Error, Failure, Key, KeyId, Name, Request, Time};

/// An unknown ID counts from this long after its hello at the latest, so that a long timeout does
/// not prolong the refusals.
const LATEST_CHARGE: Duration = Duration::from_secs(2);
/// How many unknown IDs a server tells the peer of.
const MAX_UNKNOWN: usize = 4;

/// The lookups for one peer that are not at the KME just now.
pub(crate) struct Lookups {
    peer: Name,
    /// Those that have not been tried: for handshakes, and for announced keys.
    waiting: VecDeque<Lookup>,
    ahead: VecDeque<Lookup>,
    /// Batches that must not be merged with others, and when each is due.
    later: Vec<(Time, Vec<Lookup>)>,
    budget: Bucket,
    pub(crate) waits: Waits,
    /// How long keys have lately taken to reach this KME, if they were late.
    lateness: Duration,
    /// The last IDs in hellos that the KME did not have, and when.
    unknown: VecDeque<(KeyId, Time)>,
}

impl Lookups {
    pub(super) fn new(block: &mut Block, config: &Config, peer: &Name, waits: Waits) -> Self {
        Self {
            peer: peer.clone(),
            waiting: VecDeque::new(),
            ahead: VecDeque::new(),
            later: Vec::new(),
            budget: Bucket::new(block.word(), Some(config.lookup_budget)),
            waits,
            lateness: Duration::ZERO,
            unknown: VecDeque::new(),
        }
    }

    pub(super) fn reconfigure(&mut self, config: &Config) {
        self.budget.set_rate(Some(config.lookup_budget));
    }

    pub(crate) fn len(&self) -> usize {
        let later: usize = self.later.iter().map(|(_, batch)| batch.len()).sum();
        self.waiting.len() + self.ahead.len() + later
    }

    pub(crate) fn due_times(&self) -> impl Iterator<Item = Time> {
        self.later.iter().map(|(due, _)| *due)
    }

    /// The IDs in this peer's hellos that the KME did not have, since `max_age` ago.
    pub(crate) fn unknown_ids(&self, max_age: Duration, now: Time) -> impl Iterator<Item = &str> {
        let recent = self
            .unknown
            .iter()
            .filter(move |(_, time)| now - *time < max_age);
        recent.map(|(id, _)| &**id)
    }

    /// Queues a lookup. It fails if its handshake is not to wait for it.
    pub(crate) fn add(&mut self, mut lookup: Lookup) -> Result<(), Error> {
        let now = lookup.began;
        if lookup.is_anonymous() && self.budget.available(now) == 0 {
            return Err(Error::LookupBudget(self.peer.clone()));
        }
        if !lookup.is_anonymous() || self.waits.admit_lookup(now) {
            self.push(lookup);
            return Ok(());
        }
        // Finding the key would end the refusals. A stream is of no use: its client now closes it.
        if !lookup.names_stream && self.budget.spare(now) > 0 {
            lookup.paid = self.budget.take(1, now);
            self.push(lookup);
        }
        Err(Error::LookupsPaused(self.peer.clone()))
    }

    fn push(&mut self, lookup: Lookup) {
        let due = lookup.began + self.lateness;
        match (lookup.rank(), self.later.last_mut()) {
            (Rank::Waiting, _) => self.waiting.push_back(lookup),
            _ if self.lateness < RETRIES[0] => self.ahead.push_back(lookup),
            (_, Some((same, batch))) if *same == due && batch[0].misses == 0 => batch.push(lookup),
            _ => self.later.push((due, vec![lookup])),
        }
    }

    /// The most urgent call that could be made now, with its index in `later` if it is from there.
    /// If `merges`, new lookups wait for the call under way unless they fill a batch.
    pub(crate) fn next(
        &self,
        limit: usize,
        merges: bool,
        now: Time,
    ) -> Option<(Place, Option<usize>)> {
        let is_ready = !merges || self.waiting.len() + self.ahead.len() >= limit;
        let first = self
            .waiting
            .front()
            .or(self.ahead.front())
            .filter(|_| is_ready);
        let new = first.map(|lookup| ((lookup.rank(), lookup.began), None));
        let later = self
            .later
            .iter()
            .enumerate()
            .filter_map(|(place, (due, batch))| {
                let rank = batch
                    .iter()
                    .map(Lookup::rank)
                    .min()
                    .filter(|_| *due <= now)?;
                Some(((rank, *due), Some(place)))
            });
        later.chain(new).min()
    }

    /// Takes out the batch that [`next`](Self::next) has chosen.
    pub(crate) fn take(&mut self, later: Option<usize>, device: &Device) -> (Request, Vec<Lookup>) {
        let limit = device.batch.collect;
        let batch: Vec<_> = match later {
            Some(place) if self.later[place].1.len() > limit => {
                self.later[place].1.drain(..limit).collect()
            }
            Some(place) => self.later.remove(place).1,
            None => {
                let next = || self.waiting.pop_front().or_else(|| self.ahead.pop_front());
                std::iter::from_fn(next).take(limit).collect()
            }
        };
        let id = batch[0].id.clone();
        let request = match batch[0].stream {
            Some(_) => Request::Read(id),
            None if batch[0].names_stream => Request::Join(id),
            None => Request::Collect(batch.iter().map(|it| it.id.clone()).collect()),
        };
        (request, batch)
    }

    /// Gives up on those that have queued for so long that no answer could reach them in time.
    pub(crate) fn expire<K: Key>(&mut self, cx: &mut Context<K>, device: &Device) {
        let (now, latency) = (cx.now, device.pace.latency());
        let error = Error::Timeout(device.config.timeout);
        let is_late = |it: &mut Lookup| it.began < now && it.deadline <= now + latency;
        self.fail_if(cx, &error, is_late);
    }

    pub(crate) fn fail_if<K: Key>(
        &mut self,
        cx: &mut Context<K>,
        error: &Error,
        fails: impl Fn(&mut Lookup) -> bool,
    ) {
        let mut failed = Vec::new();
        for queue in [&mut self.waiting, &mut self.ahead] {
            failed.extend(std::iter::from_fn(|| queue.pop_front_if(&fails)));
        }
        self.later.retain_mut(|(_, batch)| {
            failed.extend(batch.extract_if(.., &fails));
            !batch.is_empty()
        });
        for lookup in failed {
            self.give_up(cx, lookup, error.clone());
        }
    }

    pub(crate) fn call_ended<K: Key>(
        &mut self,
        cx: &mut Context<K>,
        device: &mut Device,
        mut batch: Vec<Lookup>,
        ended: Ended<K>,
    ) {
        match ended.result {
            Ok(Delivered::Keys(keys)) => {
                if batch.iter().all(|lookup| lookup.misses == 0) {
                    self.lateness = self.lateness * 15 / 16;
                }
                for (id, key) in keys {
                    let Some(place) = batch.iter().position(|it| it.id == id) else {
                        continue;
                    };
                    let lookup = batch.remove(place);
                    if lookup.other_case.is_some() {
                        device.upper_case_ids = Some(id.contains(|c: char| c.is_ascii_uppercase()));
                    } else if lookup.lone_misses > 0 {
                        self.lateness = (ended.sent - lookup.began).min(device.config.timeout / 2);
                    }
                    self.found(cx, lookup, key);
                }
            }
            Ok(Delivered::Stream(stream)) => batch[0].stream = Some(stream),
            Ok(Delivered::Stock(_)) => {}
            Err(_) if ended.may_retry => {
                // New ones go back to the front, to be merged with those that came since.
                while let Some(lookup) = batch.pop_if(|it| it.misses == 0) {
                    match lookup.rank() {
                        Rank::Waiting => self.waiting.push_front(lookup),
                        _ => self.ahead.push_front(lookup),
                    }
                }
            }
            Err(failure) => return self.call_failed(cx, device, batch, failure),
        }
        self.try_later(cx.now, batch);
    }

    fn call_failed<K: Key>(
        &mut self,
        cx: &mut Context<K>,
        device: &Device,
        mut batch: Vec<Lookup>,
        failure: Failure,
    ) {
        let is_refusal = matches!(failure.cause, Cause::NotFound | Cause::Rejected)
            && failure.delivery == Delivery::Answered;
        // A KME may hold the join of an invented stream until we stop waiting.
        let is_held = failure.cause == Cause::Timeout
            && batch
                .iter()
                .all(|it| it.names_stream && it.stream.is_none());
        let is_missing = failure.cause == Cause::NotFound;
        let error = Error::Kme(failure);
        if is_refusal || is_held {
            batch.iter_mut().for_each(|lookup| lookup.misses += 1);
            if is_missing && let Some(first) = batch.first_mut() {
                self.report(cx, first);
            }
            // A miss costs a token. If none was left, the lookups that are charged give up.
            if let Some(payer) = batch.iter_mut().find(|it| it.is_charged()) {
                payer.paid += 1;
                if self.budget.take(1, cx.now) == 0 {
                    self.budget.charge(1, cx.now);
                    for lookup in batch.extract_if(.., |it| it.is_charged()) {
                        self.give_up(cx, lookup, error.clone());
                    }
                    return self.try_later(cx.now, batch);
                }
            }
        }
        if is_refusal && batch.len() > 1 {
            let second_half = batch.split_off(batch.len() / 2);
            self.try_later(cx.now, batch);
            return self.try_later(cx.now, second_half);
        }
        for mut lookup in batch {
            if !is_missing {
                self.give_up(cx, lookup, error.clone());
                continue;
            }
            match lookup.next_try(device, cx.now) {
                Some(due) => self.try_later(due, vec![lookup]),
                _ => {
                    if lookup.is_reported {
                        cx.reports.lookup_ended(&lookup.id, true);
                    }
                    self.give_up(cx, lookup, error.clone());
                }
            }
        }
    }

    fn try_later(&mut self, due: Time, batch: Vec<Lookup>) {
        if !batch.is_empty() {
            self.later.push((due, batch));
        }
    }

    /// Has the next hellos tell the server that this key is missing, unless keys are often this late.
    fn report<K>(&self, cx: &mut Context<K>, lookup: &mut Lookup) {
        let store = match lookup.purpose {
            Purpose::Reply {
                can_report: true,
                store,
                ..
            } => store,
            Purpose::Expanded { .. } => None,
            Purpose::Ahead(store) => Some(store),
            _ => return,
        };
        if cx.now - lookup.began >= self.lateness * 3 / 2 {
            lookup.is_reported |= cx
                .reports
                .open((self.peer.clone(), store), &lookup.id, cx.now);
        }
    }

    fn found<K: Key>(&mut self, cx: &mut Context<K>, lookup: Lookup, key: Result<Held<K>, Error>) {
        self.budget.refund(lookup.paid);
        if lookup.is_anonymous() && key.is_ok() {
            self.waits.id_found();
        }
        self.end(cx, lookup, key);
    }

    pub(crate) fn give_up<K: Key>(&mut self, cx: &mut Context<K>, lookup: Lookup, error: Error) {
        let is_missing = matches!(&error, Error::Kme(it) if it.cause == Cause::NotFound);
        if lookup.is_from_hello() && is_missing {
            push_bounded(&mut self.unknown, (lookup.id.clone(), cx.now), MAX_UNKNOWN);
        }
        if lookup.is_anonymous() && lookup.misses > 0 {
            // Some KMEs open a stream under any ID, which then has to be closed too.
            let stream_calls = if lookup.stream.is_some() { 2 } else { 0 };
            self.budget.charge(stream_calls, cx.now);
            self.waits
                .id_unknown(cx.now.min(lookup.began + LATEST_CHARGE));
        }
        self.end(cx, lookup, Err(error));
    }

    fn end<K: Key>(&self, cx: &mut Context<K>, lookup: Lookup, key: Result<Held<K>, Error>) {
        if lookup.is_reported {
            cx.reports.lookup_ended(&lookup.id, false);
        }
        match (lookup.purpose, lookup.stream, key) {
            (Purpose::Spare(handshake, _), Some(stream), Ok(key)) => {
                cx.resolve(handshake, Ok(Supplied::FirstKey(key, stream)))
            }
            (purpose, _, key) => purpose.deliver(cx, &self.peer, lookup.id, key),
        }
    }
}
