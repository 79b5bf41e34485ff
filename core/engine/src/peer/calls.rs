//! What the scheduler asks of one peer's link: its next call, and to take in a call's end.

use std::time::Duration;

use uuid::Uuid;

use super::Peer;
use crate::breaker::FAILURES_TO_OPEN;
use crate::context::Supplied;
use crate::link::{Delivered, Ended, Job, Place, Rank, Source};
use crate::{Error, Key, Request, Standing};

const SHORT_LIFE: Duration = Duration::from_secs(1);

/// A call that a link would like to make.
pub(crate) enum Work {
    Status,
    Draw(usize),
    Lookups(Option<usize>),
    Stream(Uuid),
}

impl<K: Key> Peer<'_, K> {
    /// The most urgent call that this link could make now. First it fails the waiters that cannot
    /// be served.
    pub(crate) fn next_work(&mut self) -> Option<(Place, Work)> {
        let (now, under_way) = (self.cx.now, self.under_way);
        if let Err(down) = self.check_up() {
            self.fail_all(&down);
            return None;
        }
        self.link.lookups.expire(self.cx, self.device);
        self.fail_unserved();
        // So many calls are stuck that they will open the breaker, and more would only be lost too.
        // A stream's call may just be waiting for the other end.
        let is_stuck = under_way.overdue_calls >= FAILURES_TO_OPEN as usize;
        if is_stuck && matches!(self.link.source, Source::ById) {
            return None;
        }

        let (count, draws_ahead) = self.shortfall();
        let (link, limits) = (&mut *self.link, self.device.batch);
        let is_due = count >= limits.draw || count > 0 && !under_way.merges_draws;
        let draw = (is_due && link.source.draw(1, now).is_some()).then(|| {
            (
                link.draws.place(under_way),
                Work::Draw(count.min(limits.draw)),
            )
        });
        let lookups = (link.lookups).next(limits.collect, under_way.merges_lookups, now);
        let stream = link.source.kept_mut().and_then(|it| it.next(now));
        let status = link.gauge.next(draws_ahead, under_way.asks_status);
        let choices = [
            draw,
            lookups.map(|(place, batch)| (place, Work::Lookups(batch))),
            stream.map(|(place, id)| (place, Work::Stream(id))),
            status.map(|place| (place, Work::Status)),
        ];
        let ((rank, since), work) = choices.into_iter().flatten().min_by_key(|it| it.0)?;
        // A link that seems to hang goes after those that work.
        let may_hang = under_way.overdue_calls > 0;
        Some(((if may_hang { Rank::Last } else { rank }, since), work))
    }

    /// Commits to the call that [`next_work`](Self::next_work) finds.
    pub(crate) fn take_work(&mut self) -> Option<(Request, Job)> {
        let (work, link, now) = (self.next_work()?.1, &mut *self.link, self.cx.now);
        let (request, job) = match work {
            Work::Status => {
                link.gauge.asked(now + self.device.config.timeout);
                (Request::Status, Job::Status)
            }
            // Another worker may have emptied the budget just now.
            Work::Draw(count) => match link.draws.pay(count, now) {
                0 => return None,
                count => link.source.draw(count, now)?,
            },
            Work::Stream(id) => {
                let streams = link.source.kept()?;
                (streams.request(id)?, Job::Stream(id, streams.origin(id)))
            }
            Work::Lookups(batch) => {
                let (request, batch) = link.lookups.take(batch, self.device);
                (request, Job::Lookups(batch))
            }
        };
        if let Job::DrawFrom(id) | Job::Stream(id, _) = job {
            link.source.kept_mut()?.call_sent(id);
        }
        link.gauge.drawn(job.draws());
        Some((request, job))
    }

    /// Pays for one key for the pool, so that no handshake has to find out whether draws still fail.
    pub(crate) fn may_draw_as_probe(&mut self) -> bool {
        let is_drawing = self.under_way.ordered + self.under_way.overdue_calls > 0;
        !is_drawing && self.link.draws.pay(1, self.cx.now) == 1
    }

    pub(crate) fn call_ended(&mut self, job: Job, mut ended: Ended<K>) {
        let (link, now) = (&mut *self.link, self.cx.now);
        match (job, link.source.kept_mut()) {
            (Job::Status, _) => match ended.result {
                Ok(Delivered::Stock(stock)) => link.gauge.call_ended(Some(stock), now),
                _ if ended.may_retry => link.gauge.turned_away(now),
                _ => link.gauge.call_ended(None, now),
            },
            (Job::Draw(count), _) => self.draw_ended(count, ended),
            (Job::DrawFrom(id), Some(streams)) => {
                streams.draw_ended(id, &mut ended, now);
                self.draw_ended(1, ended);
            }
            (Job::Stream(id, _), Some(streams)) => streams.call_ended(self.cx, id, ended),
            (Job::Lookups(batch), _) => {
                if let Err(failure) = &ended.result {
                    link.draws.rest_if_empty(failure, now);
                }
                link.lookups.call_ended(self.cx, self.device, batch, ended);
            }
            _ => {}
        }
    }

    /// Gives new keys to those who have waited longest, and pools the rest.
    fn draw_ended(&mut self, count: usize, ended: Ended<K>) {
        let (link, counts) = (&mut *self.link, (count, self.device.batch.draw));
        for mut key in (link.draws).call_ended(self.cx, counts, ended, self.under_way) {
            match link.draws.next_waiter() {
                Some(waiter) => {
                    // A stream's keys go out in order, or the other end must hold those it passes.
                    if link.source.kept().is_some()
                        && let Some(oldest) = link.pool.pop()
                    {
                        link.pool.push(std::mem::replace(&mut key, oldest));
                    }
                    link.issued.add(key.id(), key.age(self.cx.now));
                    self.cx.resolve(waiter, Ok(Supplied::Key(key)));
                }
                None => link.pool.push(key),
            }
        }
    }

    /// How many keys to draw now, and whether the pool wants any.
    ///
    /// Keys fetched ahead are optional. They leave the lower halves of the budget and of the KME's
    /// store to waiting handshakes, so that one worker's pool cannot starve another's.
    fn shortfall(&mut self) -> (usize, bool) {
        let (at, under_way) = (self.conditions(), self.under_way);
        let needed = self.link.draws.unserved(under_way);
        if self.in_outage() || self.link.source.pool_limit() == 0 {
            return (needed, false);
        }
        let reserved = match self.link.forecast.is_in_demand(at.now) {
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
        if link.draws.is_paused(at.now) || plan.target + min_keys + reserved == 0 {
            return (needed, false);
        }
        let coming = link.pool.ready() + under_way.ordered + under_way.overdue_keys;
        let short_of = |target: usize| (link.draws.waiting() + target).saturating_sub(coming);
        let budget = &link.draws.budget;
        let reserve = short_of(reserved).min(budget.available(Standing::Proved, at.now));
        let ahead = link.gauge.surplus(at.now).map_or(0, |surplus| {
            let for_demand = Some(short_of(plan.target)).filter(|it| *it >= plan.batch);
            short_of(min_keys).min(surplus).max(for_demand.unwrap_or(0))
        });
        (
            needed.max(reserve).max(ahead.min(budget.spare(at.now))),
            true,
        )
    }

    /// Fails those who wait for a draw that cannot be made.
    fn fail_unserved(&mut self) {
        let (link, now) = (&mut *self.link, self.cx.now);
        let has_stream = link.source.kept().is_none_or(|it| it.has_drawing());
        let (keep, error) = match link.draws.check_not_empty(now) {
            Err(empty) => (0, empty),
            Ok(()) if !has_stream => (0, Error::StreamGone(link.name.clone())),
            Ok(()) => {
                let affordable = link.draws.affordable(self.under_way, now);
                (affordable, Error::KeyBudget(link.name.clone()))
            }
        };
        (link.draws).fail_unserved(self.cx, self.under_way, keep, &error);
    }

    fn fail_all(&mut self, down: &Error) {
        let link = &mut *self.link;
        link.draws.fail_unserved(self.cx, self.under_way, 0, down);
        link.lookups.fail_if(self.cx, down, |_| true);
        if let Some(streams) = link.source.kept_mut() {
            streams.fail_all(self.cx, down);
        }
        link.gauge.is_wanted = false;
    }
}
