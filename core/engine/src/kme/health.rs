//! What the end of a call says about a KME and about one of its links, and the probes that follow.
//!
//! A probe spends no key at first. If a KME gives its status but the next call for a key hangs too,
//! later probes look up an unknown ID or draw one key for the pool, one at a time and within the budget.

use std::time::Duration;

use uuid::Uuid;

use super::flight::Flight;
use super::{Kme, MAX_CALLS, SECOND};
use crate::breaker::Probe;
use crate::context::Context;
use crate::link::{Job, Link};
use crate::{
    Cause, Delivery, Failure, Health, Name, Record, Request, Result, Standing, Terms, Time,
};

/// The most links that are probed in one second.
const MAX_PROBES: usize = 4;
/// How long a link's calls may keep being refused before that counts as an outage and not as
/// overload: for refusals that name a rate limit, and for those that give no reason.
const RATE_LIMIT_PATIENCE: Duration = Duration::from_secs(3);
const UNAVAILABLE_PATIENCE: Duration = Duration::from_millis(600);

impl Kme {
    /// Updates the breakers and the pace, and says whether a failed call may be made again.
    pub(super) fn learn_from(
        &mut self,
        cx: &mut Context,
        flight: &Flight,
        failure: Option<&Failure>,
    ) -> bool {
        let (now, device, job) = (cx.now, &mut self.device, &flight.job);
        let Some(link) = self.links.get_mut(&flight.call.peer) else {
            return false;
        };
        let (is_draw, is_status) = (matches!(job, Job::Draw(_)), matches!(job, Job::Status));
        let Some(failure) = failure else {
            device.gives_status |= is_status;
            // A KME may hold the first end that opens a stream until the other comes.
            if job.is_for_keys() && !flight.may_be_held() {
                link.source.waits.call_answered();
            }
            if !is_status && !flight.may_be_held() {
                (device.pace).delivered(is_draw, flight.sent, device.config.timeout, now);
            }
            self.answered(cx, flight);
            return false;
        };
        let is_repeatable = failure.delivery != Delivery::PerhapsServed || !is_draw;
        let in_outage = link.breaker.in_outage() || device.breaker.in_outage();
        let mut are_brief = |patience| link.refusals.are_brief(patience, job.keys().0 > 0, now);
        let is_answer = match failure.cause {
            Cause::Empty | Cause::NotFound | Cause::Rejected => {
                failure.delivery != Delivery::NotSent
            }
            // Its status route may be the only thing that is broken.
            cause => cause == Cause::Unavailable && is_status && !device.gives_status,
        };
        let is_overload = match failure.cause {
            // The call used the old settings, so its failure says nothing about the new ones.
            _ if flight.has_old_settings => return is_repeatable,
            _ if is_answer => {
                self.answered(cx, flight);
                return false;
            }
            Cause::Local => return false,
            Cause::RateLimited => are_brief(RATE_LIMIT_PATIENCE),
            Cause::Unavailable => are_brief(UNAVAILABLE_PATIENCE),
            // Some KMEs close the connections that exceed their limit.
            cause => cause == Cause::Unreachable && flight.sent.others > 0,
        };
        if is_overload && !in_outage {
            device.pace.turned_away(flight.sent, now);
            return is_repeatable;
        }
        self.failed(cx, flight, failure);
        // Even a draw is repeated after a stale connection. That may cost a key, but so would the
        // client's retry of a failed handshake.
        failure.cause == Cause::StaleConnection && !in_outage
    }

    fn answered(&mut self, cx: &Context, flight: &Flight) {
        let (now, device, peer) = (cx.now, &mut self.device, &flight.call.peer);
        device.pace.answered(flight.sent, now);
        device.last_answer = Some(now);
        let was_down = device.breaker.check(now).is_err();
        if device.breaker.answered(true, now) {
            cx.record(Record::Up(device.name.clone(), None));
            for link in self.links.values_mut() {
                link.pool.clear();
                if was_down {
                    link.breaker.answered(false, now);
                }
            }
        }
        let link = self.links.get_mut(peer);
        if link.is_some_and(|it| it.answered(flight.job.is_for_keys(), now)) {
            cx.record(Record::Up(device.name.clone(), Some(peer.clone())));
        }
    }

    fn failed(&mut self, cx: &mut Context, flight: &Flight, failure: &Failure) {
        let (now, sent, device) = (cx.now, flight.sent.at, &mut self.device);
        let (peer, request, job) = (&flight.call.peer, &flight.call.request, &flight.job);
        let Some(link) = self.links.get_mut(peer) else {
            return;
        };
        // The limit on unknown IDs bounds the waits for a stream that a stranger has invented.
        let may_be_held =
            matches!(request, Request::Join(_)) && !job.hellos().any(Standing::is_known);
        if failure.cause == Cause::Timeout && job.keys().0 > 0 && !may_be_held {
            link.source.waits.call_hung(device.config.timeout, now);
        }
        let was_witness = *request == Request::Status && !link.breaker.is_failing();
        let spares_link = was_witness || failure.delivery == Delivery::NotSent;
        let blames_kme = spares_link || failure.cause == Cause::BadGateway;
        // A stranger's ID can cause these. A KME may hold a join until the other end appears.
        let blames_link = match (request, failure.cause) {
            (Request::Join(_), Cause::Timeout) => false,
            (Request::Collect(_), Cause::Unavailable) => job.hellos().next().is_none(),
            _ => true,
        };
        let kind = match request {
            Request::Draw(_) => Probe::Draw,
            Request::Collect(_) => Probe::Collect,
            _ => Probe::Status,
        };
        if *request == Request::Status {
            device.last_silent = peer.clone();
        }
        if !spares_link && link.breaker.failed(kind, failure, blames_link, sent, now) {
            cx.record(Record::Down(Some(peer.clone()), failure.clone()));
        }
        if (device.breaker).failed(Probe::Status, failure, blames_kme, sent, now) {
            cx.record(Record::Down(None, failure.clone()));
        }
        // If it is unclear whether the link or the KME has failed, probe at once to find out.
        if !spares_link && !blames_link && link.breaker.due_probe(now).is_some() {
            self.probe_link(cx, peer, Probe::Status);
        } else if !blames_kme && device.breaker.due_probe(now).is_some() {
            self.probe_device(cx);
        }
    }

    /// Runs once a second: old keys go, and what has failed is probed.
    pub(crate) fn upkeep(&mut self, cx: &mut Context) {
        self.expire(cx);
        let is_unknown =
            cx.is_agent && self.device.last_answer.is_none() && self.flights.is_empty();
        if is_unknown || self.device.breaker.due_probe(cx.now).is_some() {
            self.probe_device(cx);
        }
        if self.device.breaker.check(cx.now).is_err() {
            return;
        }
        let due = |(name, link): (&Name, &Link)| {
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
    fn probe_device(&mut self, cx: &mut Context) {
        if let Some(name) = self.witness(cx).filter(|_| self.flights.len() < MAX_CALLS) {
            let now = cx.now;
            self.peer(cx, &name).device.breaker.probe_sent(now);
            self.send(cx, name, Request::Status, Job::Status);
        }
    }

    /// The link on which to probe the KME. Links take turns until one answers, since any of them
    /// may hang without our knowing yet.
    fn witness(&self, cx: &Context) -> Option<Name> {
        let is_down = self.device.breaker.check(cx.now).is_err();
        let is_fit = |link: &Link| is_down || !link.breaker.is_failing();
        let mut fit = (self.peers(cx)).filter(|it| self.links.get(*it).is_none_or(is_fit));
        let next = fit.clone().find(|name| **name > self.device.last_silent);
        next.or_else(|| fit.next()).cloned()
    }

    fn probe_link(&mut self, cx: &mut Context, name: &Name, probe: Probe) {
        if self.flights.len() >= MAX_CALLS {
            return;
        }
        let (now, link) = (cx.now, self.peer(cx, name).link);
        let under_way = link.draws.under_way;
        link.breaker.probe_sent(now);
        let (request, job) = match probe {
            Probe::Status => (Request::Status, Job::Status),
            Probe::Draw if under_way.ordered + under_way.overdue_calls > 0 => return,
            Probe::Draw if link.draws.pay(1, now) == 1 => (Request::Draw(1), Job::Draw(1)),
            _ => {
                let unknown = Uuid::nil().to_string().into();
                (Request::Collect(vec![unknown]), Job::Lookups(Vec::new()))
            }
        };
        self.send(cx, name.clone(), request, job);
    }

    pub(crate) fn peers<'a>(&self, cx: &'a Context) -> impl Iterator<Item = &'a Name> + Clone {
        let peers = cx.config.peers.iter();
        let ours = peers.filter(|(_, peer)| peer.kme == self.device.name);
        ours.map(|(name, _)| name)
    }

    /// Fails if no handshake on these terms can get a key from this KME now.
    pub(crate) fn check(&self, cx: &Context, terms: &Terms) -> Result<()> {
        self.device.breaker.check(cx.now)?;
        let peers = self.peers(cx).filter(|it| terms.allow(it));
        any_ok(peers.map(|peer| self.check_link(peer, cx.now)))
    }

    /// Fails if no handshake with this peer can get a key now.
    pub(crate) fn check_link(&self, peer: &Name, now: Time) -> Result<()> {
        self.device.breaker.check(now)?;
        let link = self.links.get(peer);
        link.map_or(Ok(()), |it| it.breaker.check(now))
    }

    /// What the result of one of those checks means.
    pub(crate) fn health(&self, check: Result<()>) -> Health {
        match check {
            Err(error) => Health::Down(error),
            Ok(()) if self.device.last_answer.is_some() => Health::Up,
            Ok(()) => Health::Unknown,
        }
    }
}

/// Succeeds if any of the checks does, or there is none. Otherwise gives the first failure.
pub(crate) fn any_ok(mut checks: impl Iterator<Item = Result<()>>) -> Result<()> {
    let first = checks.next().unwrap_or(Ok(()));
    first.or_else(|error| checks.find(Result::is_ok).unwrap_or(Err(error)))
}
