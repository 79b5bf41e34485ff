//! Where one link's keys come from. This is the only place that knows which calls each
//! [`KeyApi`] takes to draw a key, and to collect one by the ID that the peer has named.

mod answers;

use std::collections::VecDeque;
use std::time::Duration;

use uuid::Uuid;

use super::lookup::{Lookup, Named, Place, Purpose, RETRIES, Spare};
use super::streams::{Role, Streams, key_id, locate};
use crate::budget::Bucket;
use crate::context::Context;
use crate::device::Device;
use crate::shared::Word;
use crate::waits::Waits;
use crate::{Config, Error, KeyApi, KeyId, Name, Origin, Rate, Request, Result, Time};

/// The largest pool from a kept stream. It is small, since the other end must read and discard each
/// pooled key that is never used.
const MAX_POOL_FROM_STREAM: usize = 8;

/// The calls that may miss the spare stream of an honest client, which opens it late.
const SPARE_TRIES: u32 = RETRIES.len() as u32 + 1;

pub(crate) struct Source {
    peer: Name,
    api: KeyApi,
    pub(crate) streams: Streams,
    /// Those that are not at the KME just now, and the number of the last batch that was set apart.
    lookups: Vec<Lookup>,
    last_batch: u64,
    /// The limit on calls for unknown IDs.
    budget: Bucket,
    pub(crate) waits: Waits,
    /// How long keys have lately taken to reach this KME, if they were late.
    lateness: Duration,
    /// The last IDs in hellos that the KME did not have, and when.
    pub(crate) unknown: VecDeque<(KeyId, Time)>,
}

impl Source {
    pub(super) fn new(peer: &Name, config: &Config, budget: Word, waits: Waits) -> Self {
        let api = config.kme_of(peer).api;
        Self {
            peer: peer.clone(),
            api,
            streams: Streams::new(api),
            lookups: Vec::new(),
            last_batch: 0,
            budget: Bucket::new(budget, Some(lookup_rate(config, api))),
            waits,
            lateness: Duration::ZERO,
            unknown: VecDeque::new(),
        }
    }

    /// Drops all streams, and ends all lookups with `error`.
    pub(super) fn start_over(&mut self, cx: &mut Context, error: &Error) {
        self.fail_if(cx, error, |_| true);
        self.api = cx.config.kme_of(&self.peer).api;
        self.streams = Streams::new(self.api);
    }

    pub(super) fn reconfigure(&mut self, config: &Config) {
        self.budget.set_rate(Some(lookup_rate(config, self.api)));
    }

    /// The most keys that can be drawn ahead of need.
    pub(crate) fn pool_limit(&self) -> usize {
        match self.api {
            KeyApi::ById => usize::MAX,
            _ if self.streams.draws_ahead() => MAX_POOL_FROM_STREAM,
            _ => 0,
        }
    }

    /// The call that draws up to `count` keys, if one can be made now.
    pub(crate) fn draw(&self, count: usize, now: Time) -> Option<Request> {
        match self.api {
            KeyApi::ById => Some(Request::Draw(count)),
            KeyApi::StreamEach => Some(Request::Open),
            KeyApi::KeptStreams(_) => self.streams.next_draw(now),
        }
    }

    /// The search for a key that the peer has named. In a stream, a hello can name only the first
    /// key of a new one, and all others only a key that one of ours has yet to give.
    pub(crate) fn lookup(
        &mut self,
        (named, purpose): (Named, Purpose),
        device: &Device,
        (now, deadline): (Time, Time),
    ) -> Result<Lookup> {
        let (id, upper) = match named {
            Named::Spelled(id) => (id, None),
            Named::Uuid(uuid) => (key_id(uuid, 0), Some(format!("{uuid:X}").into())),
        };
        let mut lookup = Lookup::new(id.clone(), purpose, now, deadline);
        if self.api == KeyApi::ById {
            lookup.other_case = upper.filter(|upper| *upper != id);
            if let (Some(upper), Some(true)) = (&mut lookup.other_case, device.upper_case_ids) {
                std::mem::swap(&mut lookup.id, upper);
            }
        } else if purpose.standing().is_some() {
            let stream = Uuid::try_parse(&id).ok().filter(|uuid| !uuid.is_nil());
            let stream = stream.ok_or(Error::NotAStream(id.clone()))?;
            let role = Role::of(lookup.spare.insert(Spare::default()));
            (lookup.id, lookup.at) = (key_id(stream, 0), Some((stream, 0)));
            if !self.streams.add(stream, role, None, now) {
                return Err(Error::RepeatedId(self.peer.clone(), id));
            }
        } else {
            let gone = || Error::StreamGone(self.peer.clone());
            let at = locate(&id).filter(|at| self.streams.want(*at, &id, now));
            lookup.spare = self.streams.spare(lookup.at.insert(at.ok_or_else(gone)?).0);
            // The end that offers a stream counts its first key as drawn.
            if lookup.spare.is_some() {
                lookup.origin = Origin::Drawn;
            }
        }
        Ok(lookup)
    }

    /// Queues a lookup. It fails if its handshake is not to wait for it.
    pub(crate) fn add(&mut self, mut lookup: Lookup) -> Result<()> {
        let now = lookup.began;
        let is_spare = matches!(lookup.purpose, Purpose::Spare(..));
        let tries = if is_spare { SPARE_TRIES } else { 1 };
        if lookup.is_anonymous() && self.budget.available(now) < tries as usize {
            return Err(Error::LookupBudget(self.peer.clone()));
        }
        if lookup.is_anonymous() && !self.waits.admit_lookup(now) {
            // Finding the key would end the refusals. A stream is of no use: its client closes it.
            if lookup.at.is_none() && self.budget.spare(now) > 0 {
                lookup.paid = self.budget.take(1, now);
                self.lookups.push(lookup);
            }
            return Err(Error::LookupsPaused(self.peer.clone()));
        }
        if lookup.is_ahead() && self.lateness >= RETRIES[0] {
            lookup.due = now + self.lateness;
        }
        self.lookups.push(lookup);
        Ok(())
    }

    /// Gives a stream its role, and has it opened after `delay` unless it is open by then.
    pub(crate) fn open(&mut self, cx: &Context, stream: Uuid, role: Role, delay: Duration) {
        self.streams.keep(stream, role, cx.now);
        let (due, timeout) = (cx.now + delay, cx.config.kme_of(&self.peer).timeout);
        let lookup = Lookup::new(key_id(stream, 0), Purpose::Opening, due, due + timeout);
        let at = Some((stream, 0));
        self.lookups.push(Lookup { at, ..lookup });
    }

    /// Ends the lookups that no call can help: their stream is gone, or they have queued so long
    /// that no answer could come in time. Spare streams that nobody has go first.
    pub(crate) fn expire(&mut self, cx: &mut Context, device: &Device) {
        self.streams.drop_unused_spares();
        let streams = &self.streams;
        let is_over = |it: &mut Lookup| match it.at {
            Some((stream, _)) if it.purpose == Purpose::Opening => !streams.is_unopened(stream),
            at => at.is_some_and(|at| !streams.reaches(at)),
        };
        for lookup in self.lookups.extract_if(.., is_over) {
            lookup.end(cx, &self.peer, Err(Error::StreamGone(self.peer.clone())));
        }
        let (now, latency) = (cx.now, device.pace.latency().min(device.config.timeout / 2));
        let is_late = |it: &Lookup| it.began < now && it.deadline <= now + latency;
        self.fail_if(cx, &Error::Timeout(device.config.timeout), is_late);
    }

    pub(crate) fn fail_if(&mut self, cx: &mut Context, error: &Error, f: impl Fn(&Lookup) -> bool) {
        let failed: Vec<_> = self.lookups.extract_if(.., |it| f(it)).collect();
        failed.iter().for_each(|it| self.give_up(cx, it, error));
    }

    /// The most urgent lookup that a call could be made for now. If `merges`, new lookups wait for
    /// the call under way unless they fill a batch.
    pub(crate) fn next(&self, limit: usize, merges: bool, now: Time) -> Option<(Place, usize)> {
        let all = self.lookups.iter().enumerate();
        let ready = all.filter(|(_, it)| match it.at {
            Some((stream, _)) => it.due <= now && self.streams.request(stream, now).is_some(),
            None => it.due <= now,
        });
        let holds = merges && ready.clone().filter(|it| !it.1.was_missed()).count() < limit;
        let free = ready.filter(|(_, it)| it.was_missed() || !holds);
        free.map(|(index, it)| (it.place(), index)).min()
    }

    /// Takes out the `first` lookup, with those that can share its call.
    pub(crate) fn take(&mut self, first: usize, limit: usize, now: Time) -> (Request, Vec<Lookup>) {
        let first = self.lookups.remove(first);
        if let Some(request) = first.at.and_then(|at| self.streams.request(at.0, now)) {
            return (request, vec![first]);
        }
        let number = first.batch;
        let fits = |it: &mut Lookup| it.batch == number && it.due <= now;
        self.lookups.sort_by_key(Lookup::place);
        let mut batch = vec![first];
        batch.extend(self.lookups.extract_if(.., fits).take(limit - 1));
        let ids = batch.iter().map(|it| it.id.clone()).collect();
        (Request::Collect(ids), batch)
    }

    /// The times at which a call that is put off becomes due.
    pub(crate) fn due_times(&self) -> impl Iterator<Item = Time> {
        let lookups = self.lookups.iter().map(|it| it.due);
        lookups.chain(self.streams.due_times())
    }

    pub(super) fn backlog(&self) -> usize {
        self.lookups.len() + self.streams.spares()
    }
}

/// The limit on unknown IDs. With less room than one spare stream needs, none could be used.
fn lookup_rate(config: &Config, api: KeyApi) -> Rate {
    let mut rate = config.lookup_budget;
    rate.burst = rate.burst.max(api.stream_life().map_or(0, |_| SPARE_TRIES));
    rate
}
