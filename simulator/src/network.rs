//! The state that all listeners and handles share.

use std::{
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use tokio::sync::Notify;

use crate::{
    Condition, Fault, Limit, Spec, Traffic,
    etsi004::streams::Streams,
    etsi014::keys::Keys,
    ledger::{Ledger, SiteIndex},
};

pub(crate) struct Network {
    pub(crate) spec: Spec,
    /// For each site, its home: the first site at its KME, whose index stands for that KME.
    pub(crate) homes: Vec<SiteIndex>,
    state: Mutex<State>,
    /// Per home: wakes the requests that [`Fault::Hang`] holds.
    pub(crate) released: Vec<Notify>,
    /// Wakes the requests that wait for a [`Condition`] to be lifted.
    pub(crate) lifted: Notify,
    /// Wakes the callers that [`Fault::BlocksFirstCaller`] holds.
    pub(crate) stream_joined: Notify,
}

pub(crate) struct State {
    pub(crate) ledger: Ledger,
    pub(crate) keys: Keys,
    pub(crate) streams: Streams,
}

impl Network {
    pub(crate) fn new(spec: Spec, homes: Vec<SiteIndex>) -> Self {
        let state = State {
            ledger: Ledger::new(&spec, &homes),
            keys: Keys::default(),
            streams: Streams::default(),
        };
        Self {
            state: Mutex::new(state),
            released: spec.sites.iter().map(|_| Notify::new()).collect(),
            lifted: Notify::new(),
            stream_joined: Notify::new(),
            spec,
            homes,
        }
    }

    /// All sites at the KME of `site`.
    pub(crate) fn sites_at(&self, site: SiteIndex) -> impl Iterator<Item = SiteIndex> {
        (0..self.homes.len()).filter(move |&other| self.homes[other] == self.homes[site])
    }

    /// Locks the state and brings it up to the present, so that expiry needs no timer.
    pub(crate) fn state(&self) -> MutexGuard<'_, State> {
        let mut guard = self.state.lock().unwrap_or_else(PoisonError::into_inner);
        let State {
            ledger,
            keys,
            streams,
        } = &mut *guard;
        keys.expire(ledger);
        streams.expire(ledger);
        guard
    }

    pub(crate) fn strikes(&self, site: SiteIndex, fault: Fault) -> bool {
        self.state().ledger.strikes(site, fault)
    }

    /// Whether the KME queues its calls, and so works on them even if their callers have gone.
    pub(crate) fn queues(&self, site: SiteIndex) -> bool {
        self.state().ledger.kmes[site].gate.queue.is_some()
    }

    /// Waits for as long as the KME is in `condition`.
    pub(crate) async fn hold_during(&self, site: SiteIndex, condition: &Condition) {
        loop {
            let lifted = self.lifted.notified();
            if !self.state().ledger.kmes[site].gate.has(condition) {
                return;
            }
            lifted.await;
        }
    }

    /// Keeps a request waiting for as long as the KME's queue, delay and faults say.
    pub(crate) async fn hold_request(&self, site: SiteIndex) {
        let queue = self.state().ledger.kmes[site].gate.queue.clone();
        let _place = match &queue {
            Some(queue) => queue.acquire().await.ok(),
            None => None,
        };
        // Made before the fault is read, so that a release in between is not missed.
        let released = self.released[self.homes[site]].notified();
        if self.strikes(site, Fault::Hang) {
            released.await;
        }
        let delay = self.state().ledger.kmes[site].request_delay;
        pause(delay).await;
    }
}

/// Counts a call or a connection as open. Dropping it locks the state, so do not hold that lock.
pub(crate) struct InUse {
    network: Arc<Network>,
    site: SiteIndex,
    count: fn(&mut Traffic) -> &mut u64,
}

impl InUse {
    pub(crate) fn call(network: &Arc<Network>, site: SiteIndex) -> Self {
        let traffic = &mut network.state().ledger.kmes[site].gate.traffic;
        traffic.open_calls += 1;
        traffic.peak_calls = traffic.peak_calls.max(traffic.open_calls);
        Self {
            network: network.clone(),
            site,
            count: |traffic| &mut traffic.open_calls,
        }
    }

    /// Returns `None` if the KME has all the connections that it takes.
    pub(crate) fn connection(network: &Arc<Network>, site: SiteIndex) -> Option<Self> {
        let gate = &mut network.state().ledger.kmes[site].gate;
        if gate.reached(Limit::Connections, gate.traffic.open_connections) {
            gate.traffic.connections_turned_away += 1;
            return None;
        }
        let traffic = &mut gate.traffic;
        traffic.open_connections += 1;
        traffic.peak_connections = traffic.peak_connections.max(traffic.open_connections);
        Some(Self {
            network: network.clone(),
            site,
            count: |traffic| &mut traffic.open_connections,
        })
    }
}

impl Drop for InUse {
    fn drop(&mut self) {
        *(self.count)(&mut self.network.state().ledger.kmes[self.site].gate.traffic) -= 1;
    }
}

/// Sleeps. A zero delay returns at once, where Tokio would wait for its timer's next tick.
pub(crate) async fn pause(delay: Duration) {
    if !delay.is_zero() {
        tokio::time::sleep(delay).await;
    }
}
