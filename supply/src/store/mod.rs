//! The key store: it gives each handshake its QKD key, with as little waiting as it can.
//!
//! Handshakes call [`Store::start`] and [`Store::finish`] (in `client`) or [`Store::answer`] (in
//! `server`) on their own threads. Only the `worker` thread talks to the KME.

mod ahead;
mod aside;
mod client;
mod collect;
mod demand;
mod exchange;
mod ledger;
mod link;
mod pool;
mod server;
mod stream;
mod upkeep;
mod vault;
mod worker;

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use qkdkem_hybrid::trailer::StoreName;
use qkdkem_hybrid::{Group, ShareDigest};

use self::ahead::Ahead;
pub(crate) use self::client::Ticket;
use self::ledger::Ledger;
use self::link::Link;
use self::pool::Pool;
use self::stream::Streams;
use self::vault::Vault;
use self::worker::Worker;
use crate::admission::{Signer, SigningKey};
use crate::error::os_error;
use crate::metrics::Metrics;
use crate::site::Site;
use crate::sync::lock;
use crate::{Error, Origin, Reason};

/// What the store knows of a client's share.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Hello<'a> {
    /// The group.
    pub group: &'static Group,
    /// The digest of the share's base.
    pub digest: ShareDigest,
    /// The rest of the share.
    pub suffix: &'a [u8],
}

pub(crate) struct Store {
    core: Arc<Core>,
    /// Tells clients which of their offers are meant for this store.
    name: StoreName,
    /// The peers that have had a handshake.
    peers: Mutex<HashMap<String, Arc<Peer>>>,
    ahead: Arc<Ahead>,
}

/// What all parts of a store share.
struct Core {
    active: Mutex<Arc<Active>>,
    worker: Worker,
    vault: Arc<Vault>,
    metrics: Arc<Metrics>,
    streams: Streams,
}

/// The settings in force. A handshake keeps those it began with, across a reload.
struct Active {
    site: Arc<Site>,
    drawing: Result<Arc<Link>, Error>,
    collecting: Result<Arc<Link>, Error>,
    signer: Option<Signer>,
}

/// All that is kept for one peer.
struct Peer {
    core: Arc<Core>,
    ledger: Arc<Ledger>,
    pool: Mutex<Pool>,
}

impl Store {
    /// Starts the worker thread. The KME is not contacted until a key is needed.
    pub(crate) fn start_up(site: Arc<Site>) -> Result<Arc<Self>, Error> {
        let metrics = Arc::new(Metrics::new().map_err(|error| os_error("set up counters", error))?);
        let core = Core {
            vault: Vault::new(site.host.clone()),
            active: Mutex::new(Active::new(site, &metrics, None)?),
            worker: Worker::start()?,
            streams: Streams::default(),
            metrics,
        };
        let store = Arc::new(Self {
            core: Arc::new(core),
            name: crate::random()?,
            peers: Mutex::default(),
            ahead: Arc::default(),
        });
        store.core.worker.spawn(upkeep::run(Arc::downgrade(&store)));
        Ok(store)
    }

    /// Changes settings and credentials. Keys are kept for peers that remain, at the same KME.
    pub(crate) fn reload(&self, site: Arc<Site>) -> Result<(), Error> {
        let old = self.core.active();
        let same_kme = old.site.settings.sae_id == site.settings.sae_id && {
            let [old, new] = [&old.site, &site]
                .map(|site| site.settings.kme.as_ref().map(|kme| kme.api.addresses()));
            old.iter()
                .flatten()
                .any(|address| new.iter().flatten().any(|other| other == address))
        };
        let active = Active::new(site.clone(), &self.core.metrics, same_kme.then_some(&old))?;
        *lock(&self.core.active) = active;
        self.forget(|peer| !same_kme || site.settings.peers.position(peer).is_none());
        Ok(())
    }

    pub(crate) fn shut_down(&self) {
        stream::close_all(&self.core);
        self.core.worker.stop();
        self.forget(|_| true);
    }

    pub(crate) fn site(&self) -> Arc<Site> {
        self.core.active().site.clone()
    }

    pub(crate) fn metrics(&self) -> &Metrics {
        &self.core.metrics
    }

    fn forget(&self, gone: impl Fn(&str) -> bool) {
        self.ahead.forget(&gone);
        let peers: Vec<_> = lock(&self.peers)
            .extract_if(|sae_id, _| gone(sae_id))
            .collect();
        for (sae_id, peer) in peers {
            lock(&peer.pool).clear();
            self.forget_gauges(&sae_id);
        }
    }

    /// Finds a configured peer. `sae_id` may be a stranger's text.
    fn peer(&self, active: &Active, sae_id: &str) -> Result<Arc<Peer>, Error> {
        if active.site.settings.peers.position(sae_id).is_none() {
            let detail = format!(
                "the SAE {sae_id:?} is not listed; if it should be, add a [[peer]] with that sae_id"
            );
            return Err(Error::new(Reason::UnknownPeer, detail));
        }
        let mut peers = lock(&self.peers);
        if let Some(peer) = peers.get(sae_id) {
            return Ok(peer.clone());
        }
        let ledger = Ledger::new(self.core.clone(), sae_id);
        let peer = Arc::new(Peer {
            core: self.core.clone(),
            ledger,
            pool: Mutex::default(),
        });
        peers.insert(sae_id.to_owned(), peer.clone());
        Ok(peer)
    }

    fn active_peers(&self) -> Vec<Arc<Peer>> {
        lock(&self.peers).values().cloned().collect()
    }
}

impl Core {
    fn active(&self) -> Arc<Active> {
        lock(&self.active).clone()
    }
}

impl Active {
    fn new(
        site: Arc<Site>,
        metrics: &Arc<Metrics>,
        same_kme: Option<&Self>,
    ) -> Result<Arc<Self>, Error> {
        let previous = same_kme.and_then(|active| active.drawing.as_deref().ok());
        let link = |access: &Result<_, Error>| {
            Link::new(
                access.as_ref().map_err(Error::clone)?,
                metrics,
                &site.log,
                previous,
            )
            .map(Arc::new)
        };
        let drawing = link(&site.drawing);
        let collecting = match &site.collecting {
            Some(access) => link(access),
            None => Ok(drawing.clone()?),
        };
        let signer = site
            .admission_key
            .as_ref()
            .map(SigningKey::signer)
            .transpose()?;
        site.warnings
            .iter()
            .for_each(|warning| site.log.warn(warning));
        Ok(Arc::new(Self {
            site,
            drawing,
            collecting,
            signer,
        }))
    }

    fn link(&self, origin: Origin) -> Result<&Arc<Link>, Error> {
        let link = match origin {
            Origin::Drawn => &self.drawing,
            Origin::Collected => &self.collecting,
        };
        link.as_ref().map_err(Error::clone)
    }

    /// The peer that is meant where a share cannot say.
    fn first_peer(&self) -> &str {
        self.site
            .settings
            .peers
            .first()
            .map_or("", |peer| &peer.sae_id)
    }

    fn looks_ahead(&self) -> bool {
        let pool = self.site.settings.pool;
        pool.lookahead && pool.max_keys > 0
    }
}

impl Peer {
    fn sae_id(&self) -> &str {
        &self.ledger.peer
    }
}
