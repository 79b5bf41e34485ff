//! Drawing: the keys kept ready for one peer, and the handshakes waiting for one.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use etsi_client::v014::Status;
use qkdkem_hybrid::QKD_KEY_LEN;

use super::aside::Aside;
use super::demand::{Conditions, Demand, Plan};
use super::exchange::Exchange;
use super::ledger::Held;
use super::link::{self, Call, Link};
use super::{Active, Peer};
use crate::sync::{Sender, handoff, lock};
use crate::{Error, Origin, Reason};

pub(super) const KEY_BITS: u32 = 8 * QKD_KEY_LEN as u32;

/// Others use the KME too: we hold at most one part in this many of its store.
const STORE_SHARE: u64 = 5;
/// The most keys held until the KME has told the size of its store, and if it never does.
const LIMIT_UNASKED: usize = 2;
const LIMIT_UNSTATED: usize = 32;
/// The most requests under way for one peer: to fill the pool, and in all.
const MAX_CALLS_AHEAD: usize = 12;
const MAX_CALLS: usize = 32;
/// How long an empty KME is left alone.
const REST_WHEN_EMPTY: Duration = Duration::from_millis(200);
/// How long nothing is drawn ahead after a failed or short reply.
const PAUSE: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Pool {
    pub(super) ready: VecDeque<Held>,
    pub(super) aside: Aside,
    /// The link's epoch when the ready keys were drawn.
    epoch: u64,
    waiters: VecDeque<Sender<Result<Held, Error>>>,
    /// Keys asked for and not yet here, and the requests for them.
    ordered: usize,
    calls: usize,
    demand: Demand,
    /// Our share of the KME's store, once asked for.
    share: Option<usize>,
    paused_until: Option<Instant>,
    empty_until: Option<(Instant, Error)>,
}

impl Pool {
    pub(super) fn clear(&mut self) {
        self.ready.clear();
        self.aside = Aside::default();
        self.demand = Demand::default();
    }

    /// Drops keys that the KME at the other end may no longer have.
    pub(super) fn prune(&mut self, active: &Active, link: &Link) {
        let epoch = link.epoch();
        if std::mem::replace(&mut self.epoch, epoch) != epoch {
            self.ready.clear();
        }
        let max_age = active.site.settings.max_key_age;
        while self
            .ready
            .pop_front_if(|key| !key.is_fresh(max_age))
            .is_some()
        {}
    }

    pub(super) fn learn_size(&mut self, status: Option<&Status>) {
        let capacity = status
            .and_then(|status| status.max_key_count)
            .filter(|count| *count > 0);
        self.share = Some(match (capacity, status) {
            (Some(capacity), _) => usize::try_from(capacity / STORE_SHARE)
                .unwrap_or(usize::MAX)
                .max(1),
            (None, Some(_)) => LIMIT_UNSTATED,
            (None, None) => self
                .share
                .filter(|share| *share != LIMIT_UNASKED)
                .unwrap_or(LIMIT_UNSTATED),
        });
    }

    /// The most keys held ahead of need, ready and set aside together.
    pub(super) fn limit(&self, active: &Active) -> usize {
        self.share
            .unwrap_or(LIMIT_UNASKED)
            .min(active.site.settings.pool.max_keys)
    }

    pub(super) fn record(&mut self, count: usize, ran_dry: bool, active: &Active, link: &Link) {
        self.demand
            .record(count, ran_dry, self.conditions(active, link));
    }

    fn conditions(&self, active: &Active, link: &Link) -> Conditions {
        Conditions {
            now: Instant::now(),
            latency: link.latency(),
            max_age: active.site.settings.max_key_age,
            limit: self.limit(active).saturating_sub(self.aside.len()),
        }
    }

    fn plan(&self, active: &Active, link: &Link) -> Plan {
        match self
            .paused_until
            .is_some_and(|until| Instant::now() < until)
            || link.in_outage()
        {
            true => Plan::default(),
            false => self.demand.plan(self.conditions(active, link)),
        }
    }

    /// Fails if asking the KME now would be in vain.
    pub(super) fn check(&self, link: &Link) -> Result<(), Error> {
        match &self.empty_until {
            Some((until, error)) if Instant::now() < *until => Err(error.clone()),
            _ => link.check(),
        }
    }

    /// Leaves the KME alone for a while, if `error` says that it is empty.
    pub(super) fn rest_if_empty(&mut self, error: &Error) {
        if error.reason() == Reason::KmeEmpty {
            self.empty_until = Some((Instant::now() + REST_WHEN_EMPTY, error.clone()));
        }
    }

    /// How many handshakes wait with no request under way for them.
    fn unserved(&self) -> usize {
        self.waiters.len().saturating_sub(self.ordered)
    }

    fn fail_unserved(&mut self, at_most: usize, error: &Error) {
        let keep = self.waiters.len() - self.unserved().min(at_most);
        self.waiters
            .drain(keep..)
            .for_each(|waiter| drop(waiter.send(Err(error.clone()))));
    }

    /// Gives a key to the handshake that has waited longest, or keeps it.
    fn deliver(&mut self, mut key: Held) {
        while let Some(waiter) = self.waiters.pop_front() {
            match waiter.send(Ok(key)) {
                Err(Ok(unwanted)) => key = unwanted,
                _ => return,
            }
        }
        self.ready.push_back(key);
    }
}

impl Peer {
    /// A new key: from the pool at once, or from the KME.
    pub(super) fn draw(self: &Arc<Self>, exchange: &mut Exchange) -> Result<Held, Error> {
        let active = exchange.active.clone();
        let link = active.link(Origin::Drawn)?;
        let mut pool = lock(&self.pool);
        pool.prune(&active, link);
        let ready = pool.ready.pop_front();
        if let Some(key) = ready {
            pool.record(1, false, &active, link);
            self.order(&mut pool, &active, link);
            return Ok(key);
        }
        pool.check(link)?;
        pool.record(1, true, &active, link);
        let (waiter, key) = handoff()?;
        pool.waiters.push_back(waiter);
        self.order(&mut pool, &active, link);
        drop(pool);
        exchange.wait(|host, deadline| key.receive(host, deadline))
    }

    /// Asks the KME for what waiting handshakes and the plan need.
    pub(super) fn order(self: &Arc<Self>, pool: &mut Pool, active: &Arc<Active>, link: &Arc<Link>) {
        pool.waiters.retain(|waiter| !waiter.is_closed());
        let kme = match pool.check(link).and_then(|()| link.v014()) {
            Ok(kme) => kme,
            Err(error) => return pool.fail_unserved(usize::MAX, &error),
        };
        let plan = pool.plan(active, link);
        if plan.target > 0 && pool.share.is_none() {
            pool.share = Some(LIMIT_UNASKED);
            self.core
                .worker
                .spawn(self.clone().ask_status(active.clone()));
        }
        while pool.calls < MAX_CALLS {
            let needed = pool.unserved();
            let short =
                (pool.waiters.len() + plan.target).saturating_sub(pool.ready.len() + pool.ordered);
            let worth_a_call =
                short >= plan.batch.clamp(1, kme.draw_limit()) && pool.calls < MAX_CALLS_AHEAD;
            if needed == 0 && !worth_a_call {
                return;
            }
            let count = self.afford(active, short.max(needed).min(kme.draw_limit()), needed);
            if count == 0 {
                return pool.fail_unserved(usize::MAX, &self.over_budget());
            }
            self.start_fetch(pool, active, link, count);
        }
    }

    /// Asks for one key for the pool, so that no handshake has to find out whether draws still hang.
    pub(super) fn draw_as_probe(self: &Arc<Self>, active: &Arc<Active>, link: &Arc<Link>) {
        let mut pool = lock(&self.pool);
        if pool.calls == 0 && self.afford(active, 1, 1) == 1 {
            self.start_fetch(&mut pool, active, link, 1);
        }
    }

    /// Takes up to `wanted` keys from the budget. Its lower half is kept for the `needed` ones, so
    /// that one worker's pool cannot starve another's handshake.
    pub(super) fn afford(&self, active: &Active, wanted: usize, needed: usize) -> usize {
        let (Some(bucket), Some(rate)) = (
            active.site.key_budget(self.sae_id()),
            active.site.settings.key_budget,
        ) else {
            return wanted;
        };
        let spare = bucket.available().saturating_sub(rate.burst as usize / 2);
        bucket.take(wanted.min(needed.max(spare)))
    }

    pub(super) fn over_budget(&self) -> Error {
        let fix = "if this is real demand and the link can bear it, raise budget.keys_per_second";
        Error::new(
            Reason::Budget,
            format!(
                "no more keys may be drawn for {:?} just now; {fix}",
                self.sae_id()
            ),
        )
    }

    /// Settles the budget for `count` keys that were asked for and did not come.
    pub(super) fn not_delivered(
        &self,
        active: &Active,
        count: usize,
        error: Option<&etsi_client::Error>,
    ) {
        if error.is_some_and(etsi_client::Error::may_have_spent_keys) {
            self.ledger.unconfirmed.inc_by(count as u64);
        } else if let Some(bucket) = active.site.key_budget(self.sae_id()) {
            bucket.refund(count);
        }
    }

    /// Enters a request in the pool's books, from which `fetch` takes it again.
    fn start_fetch(
        self: &Arc<Self>,
        pool: &mut Pool,
        active: &Arc<Active>,
        link: &Arc<Link>,
        count: usize,
    ) {
        pool.ordered += count;
        pool.calls += 1;
        let fetch = self.clone().fetch(active.clone(), link.clone(), count);
        self.core.worker.spawn(fetch);
    }

    async fn fetch(self: Arc<Self>, active: Arc<Active>, link: Arc<Link>, count: usize) {
        let Ok(kme) = link.v014() else { return };
        let is_first_try = !link.in_outage();
        let deadline = link::before(Instant::now() + active.site.settings.timeout);
        let reply = link
            .watch(
                Call::Draw,
                kme.draw(self.sae_id(), count, KEY_BITS, deadline),
            )
            .await;
        let received = reply.as_ref().map_or(0, Vec::len);
        self.not_delivered(
            &active,
            count.saturating_sub(received),
            reply.as_ref().err(),
        );
        // A handshake that failed for this would be tried again, and draw the same extra key.
        let worth_retrying = is_first_try
            && reply
                .as_ref()
                .is_err_and(etsi_client::Error::broke_kept_connection);
        let keys = match reply {
            Ok(keys) => keys
                .into_iter()
                .map(|key| self.ledger.enter(&active, &link, key, Origin::Drawn))
                .collect(),
            Err(error) => vec![Err(error.into())],
        };

        let mut pool = lock(&self.pool);
        pool.ordered -= count;
        pool.calls -= 1;
        pool.prune(&active, &link);
        let mut failure = None;
        for key in keys {
            key.map_or_else(|error| failure = Some(error), |key| pool.deliver(key));
        }
        if failure.is_some() || received < count.min(kme.draw_limit()) {
            pool.paused_until = Some(Instant::now() + PAUSE);
        }
        if let Some(error) = failure.filter(|_| !worth_retrying) {
            if pool.unserved() == 0 {
                active.site.log.error("drawing ahead", &error);
            }
            pool.fail_unserved(count, &error);
            pool.rest_if_empty(&error);
        }
        self.order(&mut pool, &active, &link);
    }
}
