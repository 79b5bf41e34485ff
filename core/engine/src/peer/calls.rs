//! What the scheduler asks of one peer's link: its next call, and to take in a call's end.

use std::time::Duration;

use super::Peer;
use crate::breaker::FAILURES_TO_OPEN;
use crate::context::Supplied;
use crate::link::{Ended, Job, Place, Rank};
use crate::{Error, KeyApi, Request, Standing};

const SHORT_LIFE: Duration = Duration::from_secs(1);

/// A call that a link would like to make.
pub(crate) enum Work {
    Status,
    Draw(usize),
    /// For the lookup with this index, and those that can share its call.
    Lookup(usize),
}

impl Peer<'_> {
    /// The most urgent call that this link could make now. First it fails the waiters that cannot
    /// be served.
    pub(crate) fn next_work(&mut self) -> Option<(Place, Work)> {
        let (now, under_way, limits) = (self.cx.now, self.link.draws.under_way, self.device.batch);
        self.link.source.expire(self.cx, self.device);
        if let Err(down) = self.check_up() {
            self.link.draws.fail_unserved(self.cx, 0, &down);
            self.link.source.fail_if(self.cx, &down, |_| true);
            self.link.gauge.is_wanted = false;
            return None;
        }
        self.fail_unserved();
        // So many calls are stuck that they will open the breaker, and more would only be lost too.
        // A stream's call may just be waiting for the other end.
        let is_stuck = under_way.overdue_calls >= FAILURES_TO_OPEN as usize;
        if is_stuck && self.device.config.api == KeyApi::ById {
            return None;
        }

        let ((count, draws_ahead), link) = (self.shortfall(), &*self.link);
        let is_due = count >= limits.draw || count > 0 && !under_way.merges_draws;
        let draw = link.source.draw(1, now).filter(|_| is_due);
        let lookup = (link.source).next(limits.collect, under_way.merges_lookups, now);
        let status = link.gauge.next(draws_ahead, under_way.asks_status);
        let choices = [
            draw.map(|_| (link.draws.place(), Work::Draw(count))),
            lookup.map(|(place, index)| (place, Work::Lookup(index))),
            status.map(|place| (place, Work::Status)),
        ];
        let ((rank, since), work) = choices.into_iter().flatten().min_by_key(|it| it.0)?;
        // A link that seems to hang goes after those that work.
        let may_hang = under_way.overdue_calls > 0;
        Some(((if may_hang { Rank::Last } else { rank }, since), work))
    }

    /// Commits to the call that [`next_work`](Self::next_work) has just found.
    pub(crate) fn take_work(&mut self, work: Work) -> Option<(Request, Job)> {
        let (link, now, limits) = (&mut *self.link, self.cx.now, self.device.batch);
        let (request, job) = match work {
            Work::Status => {
                link.gauge.asked(now + self.device.config.timeout);
                (Request::Status, Job::Status)
            }
            Work::Draw(count) => {
                // Another worker may have emptied the budget just now.
                let paid = link.draws.pay(count.min(limits.draw), now);
                link.gauge.drawn_since += paid as u64;
                let request = link.source.draw(paid, now).filter(|_| paid > 0)?;
                (request, Job::Draw(paid))
            }
            Work::Lookup(first) => {
                let (request, batch) = link.source.take(first, limits.collect, now);
                (request, Job::Lookups(batch))
            }
        };
        link.source.streams.call_sent(&request);
        Some((request, job))
    }

    pub(crate) fn call_ended(&mut self, request: &Request, job: Job, mut ended: Ended) {
        let (keeps_streams, link, now) = (self.keeps_streams(), &mut *self.link, self.cx.now);
        link.source.streams.call_ended(request, &mut ended, now);
        match (job, &ended.result) {
            (Job::Status, _) => link.gauge.call_ended(&ended, now),
            (Job::Draw(count), _) => self.draw_ended(count, ended),
            (Job::Lookups(batch), result) => {
                if let (Err(failure), false) = (result, keeps_streams) {
                    link.draws.rest_if_empty(failure, now);
                }
                link.source.call_ended(self.cx, self.device, batch, ended);
            }
            (Job::Close(..), _) => {}
        }
    }

    /// Gives new keys to those who have waited longest, and pools the rest.
    fn draw_ended(&mut self, count: usize, ended: Ended) {
        let (keeps_streams, link) = (self.keeps_streams(), &mut *self.link);
        for mut key in (link.draws).call_ended(self.cx, count, self.device.batch.draw, ended) {
            let Some(waiter) = link.draws.next_waiter(self.cx.now) else {
                link.pool.push(key);
                continue;
            };
            // A stream's keys go out in order, or the other end must hold those that it passes.
            if keeps_streams && let Some(oldest) = link.pool.pop() {
                link.pool.push(std::mem::replace(&mut key, oldest));
            }
            link.issued.add(key.id(), key.age(self.cx.now));
            self.cx.resolve(waiter, Ok(Supplied::Key(key)));
        }
    }

    /// How many keys to draw now, and whether the pool wants any.
    ///
    /// Keys fetched ahead are optional. They leave the lower halves of the budget and of the KME's
    /// store to waiting handshakes, so that one worker's pool cannot starve another's.
    fn shortfall(&mut self) -> (usize, bool) {
        let (at, under_way) = (self.conditions(), self.link.draws.under_way);
        let needed = self.link.draws.to_order(at.now);
        if self.in_outage() || self.link.source.pool_limit() == 0 {
            return (needed, false);
        }
        let reserved = match self.link.forecast.is_in_demand(at.now) && at.max_age >= SHORT_LIFE {
            true => self.reserved_from(Standing::Anonymous).min(at.limit),
            false => 0,
        };
        let link = &mut *self.link;
        let lifetime = link.issued.safe_age(at.max_held_age, at.now);
        let aged = link.pool.len() - link.pool.ready();
        let plan = link.forecast.plan(at, aged, lifetime);
        // Keys that expire unused are replaced all the time, which must not keep a KME busy.
        let is_costly = self.device.pace.is_cautious(at.now) || at.max_age < SHORT_LIFE;
        let min_keys = match is_costly && link.draws.has_drawn_lately(at.now) {
            true => 0,
            false => self.cx.config.min_keys.min(link.source.pool_limit()),
        };
        if at.now < link.draws.paused_until || plan.target + min_keys + reserved == 0 {
            return (needed, false);
        }
        let coming = link.pool.ready() + under_way.ordered + under_way.overdue_keys;
        let short_of = |target: usize| (link.draws.waiting() + target).saturating_sub(coming);
        let budget = &link.draws.budget;
        let all_but_one = budget.available(Standing::Proved, at.now).saturating_sub(1);
        let reserve = short_of(reserved).min(all_but_one);
        let ahead = link.gauge.surplus(at.now).map_or(0, |surplus| {
            let for_demand = Some(short_of(plan.target)).filter(|it| *it >= plan.batch);
            short_of(min_keys).min(surplus).max(for_demand.unwrap_or(0))
        });
        let ahead = ahead.min(budget.keys.spare(at.now));
        (needed.max(reserve).max(ahead), true)
    }

    /// Fails those who wait for a draw that cannot be made.
    fn fail_unserved(&mut self) {
        let has_stream = !self.keeps_streams() || self.link.source.streams.drawing().is_some();
        let (name, draws, now) = (self.link.name.clone(), &mut self.link.draws, self.cx.now);

        let (keep, error) = match draws.check_not_empty(now) {
            Err(empty) => (0, empty),
            Ok(()) if !has_stream => (0, Error::StreamGone(name)),
            Ok(()) => (draws.affordable(now), Error::KeyBudget(name)),
        };
        draws.fail_unserved(self.cx, keep, &error);
    }
}
