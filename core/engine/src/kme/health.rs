//! What the end of a call says about a KME and about one of its links, and the probes that follow.
//!
//! A probe spends no key at first. If a KME gives its status but the next call for a key hangs too,
//! later probes look up an unknown ID or draw one key for the pool, one at a time and within the budget.

use std::time::Duration;

use uuid::Uuid;

use super::flight::Flight;
use super::{Kme, MAX_CALLS, SECOND};
use crate::breaker::{Breaker, Evidence, Probe};
use crate::context::Context;
use crate::link::{Job, Link};
use crate::{Cause, Delivery, Error, Failure, Health, Key, Name, Record, Request, Terms, Time};

/// The most links that are probed in one second.
const MAX_PROBES: usize = 4;
/// How long a link's calls may keep being refused before that counts as an outage and not as
/// overload: for refusals that name a rate limit, and for those that give no reason.
const RATE_LIMIT_PATIENCE: Duration = Duration::from_secs(3);
const UNAVAILABLE_PATIENCE: Duration = Duration::from_millis(600);

impl<K: Key> Kme<K> {
    /// Updates the breakers and the pace, and says whether a failed call may be made again.
    pub(super) fn learn_from(
        &mut self,
        cx: &mut Context<K>,
        (flight, job): (&Flight, &Job),
        request: &Request,
        failure: Option<&Failure>,
    ) -> bool {
        let (now, device) = (cx.now, &mut self.device);
        let Some(link) = self.links.get_mut(&flight.peer) else {
            return false;
        };
        let Some(failure) = failure else {
            match job {
                Job::Status => device.gives_status = true,
                // A KME may hold the first end that opens a stream until the other comes.
                _ if flight.may_be_held => {}
                Job::Close(_) => {}
                _ => {
                    link.lookups.waits.call_answered();
                    let is_draw = job.draws() > 0;
                    device
                        .pace
                        .delivered(is_draw, flight.sent, device.config.timeout, now);
                }
            }
            self.answered(cx, flight, job);
            return false;
        };
        let is_repeatable = failure.delivery != Delivery::PerhapsServed || job.draws() == 0;
        let in_outage = link.breaker.in_outage() || device.breaker.in_outage();
        let is_for_keys = flight.keys.0 > 0;
        let is_overload = match failure.cause {
            // The call used the old settings, so its failure says nothing about the new ones.
            _ if flight.has_old_settings => return is_repeatable,
            Cause::Local => return false,
            Cause::Empty | Cause::NotFound | Cause::Rejected
                if failure.delivery != Delivery::NotSent =>
            {
                self.answered(cx, flight, job);
                return false;
            }
            // Its status route may be the only thing that is broken.
            Cause::Unavailable if *request == Request::Status && !device.gives_status => {
                self.answered(cx, flight, job);
                return false;
            }
            Cause::RateLimited => link
                .refusals
                .are_brief(RATE_LIMIT_PATIENCE, is_for_keys, now),
            Cause::Unavailable => link
                .refusals
                .are_brief(UNAVAILABLE_PATIENCE, is_for_keys, now),
            // Some KMEs close the connections that exceed their limit.
            Cause::Unreachable => flight.sent.others > 0,
            _ => false,
        };
        if is_overload && !in_outage {
            device.pace.turned_away(flight.sent, now);
            return is_repeatable;
        }
        self.failed(cx, (flight, job), request, failure);
        // Even a draw is repeated after a stale connection. That may cost a key, but so would the
        // client's retry of a failed handshake.
        failure.cause == Cause::StaleConnection && !in_outage
    }

    fn answered(&mut self, cx: &Context<K>, flight: &Flight, job: &Job) {
        let (now, device) = (cx.now, &mut self.device);
        device.pace.answered(flight.sent, now);
        device.last_answer = Some(now);
        let was_down = device.breaker.check(now).is_err();
        if device.breaker.answered(true, now) {
            cx.ledger.record(Record::Up(self.device.name.clone(), None));
            for link in self.links.values_mut() {
                link.pool.clear();
                if was_down {
                    link.breaker.answered(false, now);
                }
            }
        }
        let is_for_keys = !matches!(job, Job::Status | Job::Close(_));
        if let Some(link) = self.links.get_mut(&flight.peer)
            && link.answered(is_for_keys, now)
        {
            let (kme, peer) = (self.device.name.clone(), flight.peer.clone());
            cx.ledger.record(Record::Up(kme, Some(peer)));
        }
    }

    fn failed(
        &mut self,
        cx: &mut Context<K>,
        (flight, job): (&Flight, &Job),
        request: &Request,
        failure: &Failure,
    ) {
        let (now, sent) = (cx.now, flight.sent.at);
        let kind = match request {
            Request::Draw(_) => Probe::Draw,
            Request::Collect(_) => Probe::Collect,
            _ => Probe::Status,
        };
        let Some(link) = self.links.get_mut(&flight.peer) else {
            return;
        };
        // The limit on unknown IDs bounds the waits for a stream that a stranger has invented.
        let may_be_held =
            flight.may_be_held || matches!(request, Request::Join(_)) && job.is_anonymous();
        if failure.cause == Cause::Timeout && flight.keys.0 > 0 && !may_be_held {
            (link.lookups.waits).call_hung(self.device.config.timeout, now);
        }
        let never_left = failure.delivery == Delivery::NotSent;
        let was_witness = *request == Request::Status && !link.breaker.is_failing();
        let of_kme = match never_left || was_witness || failure.cause == Cause::BadGateway {
            true => Evidence::Conclusive,
            false => Evidence::Inconclusive,
        };
        let of_link = match (request, failure.cause) {
            _ if never_left || was_witness => None,
            // A stranger's ID can cause these. A KME may hold a join until the other end appears.
            (Request::Join(_), Cause::Timeout) | (Request::Collect(_), Cause::Unavailable)
                if job.may_be_one_sided() =>
            {
                Some(Evidence::Inconclusive)
            }
            _ => Some(Evidence::Conclusive),
        };

        if *request == Request::Status {
            self.device.last_silent = flight.peer.clone();
        }
        if of_link.is_some_and(|it| link.breaker.failed(kind, failure, it, sent, now)) {
            let peer = Some(flight.peer.clone());
            cx.ledger.record(Record::Down(peer, failure.clone()));
        }
        if self
            .device
            .breaker
            .failed(Probe::Status, failure, of_kme, sent, now)
        {
            cx.ledger.record(Record::Down(None, failure.clone()));
        }
        // If it is unclear whether the link or the KME has failed, probe at once to find out.
        let is_due = |breaker: &Breaker| breaker.due_probe(now).is_some();
        if of_link == Some(Evidence::Inconclusive) && is_due(&link.breaker) {
            self.probe_link(cx, &flight.peer, Probe::Status);
        } else if of_kme == Evidence::Inconclusive && is_due(&self.device.breaker) {
            self.probe_device(cx);
        }
    }

    /// Runs once a second: old keys go, and what has failed is probed.
    pub(crate) fn upkeep(&mut self, cx: &mut Context<K>, is_watched: bool) {
        self.expire(cx);
        let is_unknown = is_watched && self.device.last_answer.is_none() && self.flights.is_empty();
        if is_unknown || self.device.breaker.due_probe(cx.now).is_some() {
            self.probe_device(cx);
        }
        if self.device.breaker.check(cx.now).is_err() {
            return;
        }
        let due = |(name, link): (&Name, &Link<K>)| {
            let (since, probe) = link.breaker.due_probe(cx.now)?;
            // Another worker may have opened the breaker, and then have ended.
            let is_down = link.breaker.in_outage() || link.breaker.check(cx.now).is_err();
            is_down.then(|| (since, name.clone(), probe))
        };
        let mut probes: Vec<_> = self.links.iter().filter_map(due).collect();
        probes.sort_by_key(|(since, ..)| *since);
        for (_, name, probe) in probes.into_iter().take(MAX_PROBES) {
            self.probe_link(cx, &name, probe);
        }

        // Check on an idle KME, or a restart could go unnoticed and leave forgotten keys in the
        // pool.
        if self.flights.is_empty()
            && cx.now - self.device.last_answer.unwrap_or_default() >= SECOND
            && let Some((name, _)) = self.links.iter().find(|(_, link)| link.pool.ready() > 0)
        {
            self.send(cx, name.clone(), Request::Status, Job::Status);
        }
    }

    /// Asks for a status on a link that has not failed, to learn whether the whole KME is down or
    /// only one link. If all links are failing and the KME's breaker is closed, their own probes
    /// suffice.
    fn probe_device(&mut self, cx: &mut Context<K>) {
        if let Some(name) = self.witness(cx).filter(|_| self.flights.len() < MAX_CALLS) {
            let peer = self.peer(cx, &name);
            peer.device.breaker.probe_sent(peer.cx.now);
            self.send(cx, name, Request::Status, Job::Status);
        }
    }

    /// The link on which to probe the KME. Links take turns until one answers, since any of them
    /// may hang without our knowing yet.
    fn witness(&self, cx: &Context<K>) -> Option<Name> {
        let is_down = self.device.breaker.check(cx.now).is_err();
        let is_failing = |name| {
            self.links
                .get(name)
                .is_some_and(|it| it.breaker.is_failing())
        };
        let mut fit = self.peers(cx).filter(|name| is_down || !is_failing(*name));
        let next = fit.clone().find(|name| **name > self.device.last_silent);
        next.or_else(|| fit.next()).cloned()
    }

    fn probe_link(&mut self, cx: &mut Context<K>, name: &Name, probe: Probe) {
        if self.flights.len() >= MAX_CALLS {
            return;
        }
        let mut peer = self.peer(cx, name);
        peer.link.breaker.probe_sent(peer.cx.now);
        let (request, job) = match probe {
            Probe::Status => (Request::Status, Job::Status),
            Probe::Draw if peer.may_draw_as_probe() => (Request::Draw(1), Job::Draw(1)),
            Probe::Draw => return,
            Probe::Collect => {
                let unknown = Uuid::nil().to_string().into();
                (Request::Collect(vec![unknown]), Job::Lookups(Vec::new()))
            }
        };
        self.send(cx, name.clone(), request, job);
    }

    pub(crate) fn peers<'a>(
        &'a self,
        cx: &'a Context<K>,
    ) -> impl Iterator<Item = &'a Name> + Clone {
        let peers = cx.config.peers.iter();
        let ours = peers.filter(|(_, peer)| peer.kme == self.device.name);
        ours.map(|(name, _)| name)
    }

    /// Fails if no handshake on these terms can get a key from this KME now.
    pub(crate) fn check(&self, cx: &Context<K>, terms: &Terms) -> Result<(), Error> {
        self.device.breaker.check(cx.now)?;
        let peers = self.peers(cx).filter(|it| terms.allow(it));
        any_ok(peers.map(|peer| self.check_link(peer, cx.now)))
    }

    /// Fails if no handshake with this peer can get a key now.
    pub(crate) fn check_link(&self, peer: &Name, now: Time) -> Result<(), Error> {
        self.device.breaker.check(now)?;
        let link = self.links.get(peer);
        link.map_or(Ok(()), |it| it.breaker.check(now))
    }

    /// What the result of one of those checks means.
    pub(crate) fn health(&self, check: Result<(), Error>) -> Health {
        match check {
            Err(error) => Health::Down(error),
            Ok(()) if self.device.last_answer.is_some() => Health::Up,
            Ok(()) => Health::Unknown,
        }
    }
}

/// Succeeds if any of the checks does, or there is none. Otherwise gives the first failure.
pub(crate) fn any_ok(mut checks: impl Iterator<Item = Result<(), Error>>) -> Result<(), Error> {
    let first = checks.next().unwrap_or(Ok(()));
    first.or_else(|error| checks.find(Result::is_ok).unwrap_or(Err(error)))
}
