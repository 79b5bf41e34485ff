//! What happens between handshakes: old keys go, a KME that is down is probed, gauges are read.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant, UNIX_EPOCH};

use uuid::Uuid;

use super::link::{Call, Kme, Link};
use super::pool::KEY_BITS;
use super::{Active, Peer, Store};
use crate::sync::lock;
use crate::{Error, Origin, suffix};

const TICK: Duration = Duration::from_secs(1);
/// Probes overlap, one a tick, so this bounds how many are under way.
const MAX_PROBE: Duration = Duration::from_secs(10);
/// How many peers have their stock watched before their first handshake.
const WATCHED_WHEN_IDLE: usize = 32;
const POOL_KINDS: [&str; 3] = ["ready", "set_aside", "collected_ahead"];

pub(super) async fn run(store: Weak<Store>) {
    loop {
        tokio::time::sleep(TICK).await;
        match store.upgrade() {
            Some(store) => store.tick(),
            None => return,
        }
    }
}

impl Store {
    fn tick(&self) {
        let active = self.core.active();
        let pooling = self.prune(&active);
        for origin in [Origin::Drawn, Origin::Collected] {
            let Ok(link) = active.link(origin) else {
                continue;
            };
            let is_twin = origin == Origin::Collected && active.site.collecting.is_none();
            // A restart that no call happened to meet would leave a pool of forgotten keys.
            let watched = pooling && origin == Origin::Drawn && !link.answered_within(TICK);
            if !is_twin && (link.in_outage() || watched) {
                match (link.stalled(), self.peer(&active, active.first_peer())) {
                    (Some(Call::Draw), Ok(peer)) => peer.draw_as_probe(&active, link),
                    _ => self.core.worker.spawn(probe(active.clone(), link.clone())),
                }
            }
        }
    }

    /// Drops the keys that are too old, and says whether any pool has some left.
    fn prune(&self, active: &Active) -> bool {
        let max_age = active.site.settings.max_key_age;
        self.ahead.prune(max_age);
        let Ok(link) = active.link(Origin::Drawn) else {
            return false;
        };
        let mut pooling = false;
        for peer in self.active_peers() {
            let mut pool = lock(&peer.pool);
            pool.prune(active, link);
            pool.aside.prune(max_age);
            pooling |= !pool.ready.is_empty();
        }
        pooling
    }

    /// Asks the KME for its stock every `period` from now on, one peer at a time.
    pub(crate) fn watch_stock(self: &Arc<Self>, period: Duration) {
        let store = Arc::downgrade(self);
        self.core.worker.spawn(async move {
            while let Some((active, peers)) = store.upgrade().map(|store| store.watched_peers()) {
                for peer in peers {
                    peer.ask_status(active.clone()).await;
                    if active
                        .link(Origin::Drawn)
                        .is_ok_and(|link| link.in_outage())
                    {
                        break;
                    }
                }
                tokio::time::sleep(period).await;
            }
        });
    }

    fn watched_peers(&self) -> (Arc<Active>, Vec<Arc<Peer>>) {
        let active = self.core.active();
        for listed in active.site.settings.peers.iter().take(WATCHED_WHEN_IDLE) {
            // Makes it one of the active peers.
            let _ = self.peer(&active, &listed.sae_id);
        }
        (active, self.active_peers())
    }

    /// Brings the gauges up to date. Fails with the cause if the KME is down.
    pub(crate) fn read_gauges(&self) -> Result<(), Error> {
        let (active, metrics) = (self.core.active(), &self.core.metrics);
        self.prune(&active);
        for peer in self.active_peers() {
            let ahead = self.ahead.held_for(&peer);
            let pool = lock(&peer.pool);
            for (kind, count) in
                POOL_KINDS
                    .into_iter()
                    .zip([pool.ready.len(), pool.aside.len(), ahead])
            {
                metrics
                    .pool
                    .with_label_values(&[peer.sae_id(), kind])
                    .set(count as i64);
            }
        }
        metrics.credential_expiry.reset();
        if let Some(credentials) = active
            .site
            .drawing
            .as_ref()
            .ok()
            .and_then(|access| access.credentials.as_ref())
        {
            let link = active.link(Origin::Drawn).ok();
            let theirs = link.and_then(|link| match &link.kme {
                Kme::V014(kme) => kme.peer_not_after(),
                Kme::V004(kme, _) => kme.peer_not_after(),
            });
            for (name, time) in [
                ("cert", Some(credentials.identity.not_after())),
                ("ca", credentials.trust.not_after()),
                ("kme", theirs),
            ] {
                let Some(time) = time else { continue };
                let seconds = time
                    .duration_since(UNIX_EPOCH)
                    .unwrap_or_default()
                    .as_secs_f64();
                metrics
                    .credential_expiry
                    .with_label_values(&[name])
                    .set(seconds);
            }
        }
        let health = active.link(Origin::Drawn).and_then(|link| link.check());
        metrics.kme_up.set(health.is_ok().into());
        health
    }

    pub(super) fn forget_gauges(&self, sae_id: &str) {
        let metrics = &self.core.metrics;
        // Each fails if it was never set.
        for kind in POOL_KINDS {
            let _ = metrics.pool.remove_label_values(&[sae_id, kind]);
        }
        let _ = metrics.kme_stock.remove_label_values(&[sae_id]);
        let _ = metrics.kme_capacity.remove_label_values(&[sae_id]);
    }
}

impl Peer {
    /// Learns the size and the stock of the KME's store for this peer.
    pub(super) async fn ask_status(self: Arc<Self>, active: Arc<Active>) {
        let Ok(link) = active.link(Origin::Drawn) else {
            return;
        };
        let Kme::V014(kme) = &link.kme else {
            return probe(active.clone(), link.clone()).await;
        };
        let deadline = Instant::now() + active.site.settings.timeout;
        let status = link
            .watch(Call::Status, kme.status(self.sae_id(), deadline))
            .await
            .ok();
        lock(&self.pool).learn_size(status.as_ref());
        let Some(status) = status else { return };
        let metrics = &self.core.metrics;
        for (gauge, count) in [
            (&metrics.kme_stock, status.stored_key_count),
            (&metrics.kme_capacity, status.max_key_count),
        ] {
            if let Some(count) = count {
                gauge.with_label_values(&[self.sae_id()]).set(count as f64);
            }
        }
    }
}

/// A call that spends no key. The link learns from its outcome.
async fn probe(active: Arc<Active>, link: Arc<Link>) {
    let deadline = Instant::now() + active.site.settings.timeout.min(MAX_PROBE);
    let _ = match &link.kme {
        Kme::V014(kme) if link.stalled() == Some(Call::Collect) => {
            let Ok(unknown) = suffix::key_id(&Uuid::nil().to_string()) else {
                return;
            };
            let master = active.site.settings.master_sae_id(active.first_peer());
            let request = async {
                let results = kme.collect(master, &[unknown], KEY_BITS, deadline).await;
                results.into_iter().try_for_each(|result| result.map(drop))
            };
            link.watch(Call::Collect, request).await
        }
        Kme::V014(kme) => link
            .watch(Call::Status, kme.status(active.first_peer(), deadline))
            .await
            .map(drop),
        Kme::V004(kme, _) => link.watch(Call::Status, kme.ping(deadline)).await,
    };
}
