//! The state that all listeners and handles share.

use std::{
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use tokio::sync::Notify;

use crate::{
    Fault, KmeCounts, Limit, Spec,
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
    /// Wakes the requests that wait for a fault on their link to be cleared.
    pub(crate) cleared: Notify,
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
            cleared: Notify::new(),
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
        let state = &mut *guard;
        state.keys.expire(&mut state.ledger);
        state.streams.expire(&mut state.ledger);
        guard
    }

    pub(crate) fn strikes(&self, site: SiteIndex, fault: Fault) -> bool {
        self.state().ledger.strikes(site, fault)
    }

    /// Acts on the ETSI 004 streams.
    pub(crate) fn streams<T>(&self, act: impl FnOnce(&mut Streams, &mut Ledger) -> T) -> T {
        let state = &mut *self.state();
        act(&mut state.streams, &mut state.ledger)
    }

    /// Whether the KME has `fault`. Unlike [`strikes`](Self::strikes), it uses up none of its times.
    pub(crate) fn has(&self, site: SiteIndex, fault: Fault) -> bool {
        self.state().ledger.kmes[site].faults.is_on(fault)
    }

    /// Whether the KME queues its calls, and so works on them even if their callers have gone.
    pub(crate) fn queues(&self, site: SiteIndex) -> bool {
        self.state().ledger.kmes[site].queue.is_some()
    }

    /// Waits for as long as the KME has `fault`.
    pub(crate) async fn hold_during(&self, site: SiteIndex, fault: Fault) {
        loop {
            let cleared = self.cleared.notified();
            if !self.has(site, fault.clone()) {
                return;
            }
            cleared.await;
        }
    }

    /// Keeps a request waiting for as long as the KME's queue, delay and faults say.
    pub(crate) async fn hold_request(&self, site: SiteIndex) {
        let queue = self.state().ledger.kmes[site].queue.clone();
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
    count: fn(&mut KmeCounts) -> &mut u64,
}

impl InUse {
    pub(crate) fn call(network: &Arc<Network>, site: SiteIndex) -> Self {
        let counts = &mut network.state().ledger.kmes[site].counts;
        counts.open_calls += 1;
        counts.peak_calls = counts.peak_calls.max(counts.open_calls);
        Self {
            network: network.clone(),
            site,
            count: |counts| &mut counts.open_calls,
        }
    }

    /// Returns `None` if the KME has all the connections that it takes.
    pub(crate) fn connection(network: &Arc<Network>, site: SiteIndex) -> Option<Self> {
        let kme = &mut network.state().ledger.kmes[site];
        if kme.reached(Limit::Connections, kme.counts.open_connections) {
            kme.counts.connections_turned_away += 1;
            return None;
        }
        let counts = &mut kme.counts;
        counts.open_connections += 1;
        counts.peak_connections = counts.peak_connections.max(counts.open_connections);
        Some(Self {
            network: network.clone(),
            site,
            count: |counts| &mut counts.open_connections,
        })
    }
}

impl Drop for InUse {
    fn drop(&mut self) {
        *(self.count)(&mut self.network.state().ledger.kmes[self.site].counts) -= 1;
    }
}

/// Sleeps. A zero delay returns at once, where Tokio would wait for its timer's next tick.
pub(crate) async fn pause(delay: Duration) {
    if !delay.is_zero() {
        tokio::time::sleep(delay).await;
    }
}
