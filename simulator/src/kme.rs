//! One KME: its faults and counts, and which calls and connections it accepts.

use std::{
    collections::VecDeque,
    sync::Arc,
    time::{Duration, Instant},
};

use tokio::sync::Semaphore;

use crate::{Fault, KmeCounts, Limit, fault::Faults, profile::Model};

/// Who turned a call away.
pub(crate) enum TurnedAway {
    Kme,
    BusyProxy,
    BrokenProxy,
}

#[derive(Default)]
pub(crate) struct Kme {
    pub(crate) faults: Faults,
    pub(crate) counts: KmeCounts,
    pub(crate) connection_delay: Duration,
    pub(crate) request_delay: Duration,
    /// Has one permit for each call that [`Limit::Calls`] allows at a time.
    pub(crate) queue: Option<Arc<Semaphore>>,
    /// When the ETSI 014 calls of the last second were accepted.
    accepted: VecDeque<Instant>,
}

impl Kme {
    pub(crate) fn new(model: &Model) -> Self {
        Self {
            connection_delay: model.connection_delay,
            request_delay: model.request_delay,
            ..Self::default()
        }
    }

    pub(crate) fn set_limit(&mut self, limit: Limit, most: Option<u32>) {
        match most {
            Some(most) => self.counts.limits.insert(limit, most),
            None => self.counts.limits.remove(&limit),
        };
        if limit == Limit::Calls {
            // Closing the old queue lets the calls in it go ahead.
            self.queue.take().inspect(|old| old.close());
            self.queue = most.map(|most| Arc::new(Semaphore::new(most as usize)));
        }
    }

    /// Accepts an ETSI 014 call, or counts it as turned away.
    pub(crate) fn accept_http(&mut self) -> Result<(), TurnedAway> {
        let is_old = |time: &mut Instant| time.elapsed() >= Duration::from_secs(1);
        while self.accepted.pop_front_if(is_old).is_some() {}
        let rate = self.accepted.len() as u64;
        let refusal = if self.faults.is_on(Fault::BadGateway) {
            TurnedAway::BrokenProxy
        } else if self.reached(Limit::ProxyCalls, self.counts.open_calls)
            || self.reached(Limit::ProxyCallsPerSecond, rate)
        {
            TurnedAway::BusyProxy
        } else if self.reached(Limit::CallsPerSecond, rate) {
            TurnedAway::Kme
        } else {
            self.accepted.push_back(Instant::now());
            return Ok(());
        };
        self.counts.calls_turned_away += 1;
        Err(refusal)
    }

    pub(crate) fn reached(&self, limit: Limit, count: u64) -> bool {
        let most = self.counts.limits.get(&limit);
        most.is_some_and(|&most| count >= most.into())
    }
}
