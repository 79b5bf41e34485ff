//! What a key store needs that only start-up can provide: files that root alone may open, and
//! memory that all workers share. Nothing here has a lock, so it survives a fork.

use std::fs::File;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use etsi_client::tls::Credentials;
use zeroize::Zeroizing;

use crate::admission::SigningKey;
use crate::budget::Bucket;
use crate::error::os_error;
use crate::log::{self, Log};
use crate::recent::Recent;
use crate::settings::KmeSettings;
use crate::streak::Streak;
use crate::{Error, Host, Origin, Reason, Settings, Words};

pub(crate) struct Site {
    pub(crate) settings: Settings,
    pub(crate) host: Arc<dyn Host>,
    pub(crate) log: Arc<Log>,
    pub(crate) audit: Option<File>,
    pub(crate) admission_key: Option<SigningKey>,
    pub(crate) recent_keys: Arc<Recent>,
    pub(crate) recent_hellos: Arc<Recent>,
    pub(crate) warnings: Vec<String>,
    pub(crate) drawing: Result<Access, Error>,
    /// `None` if keys are collected where they are drawn.
    pub(crate) collecting: Option<Result<Access, Error>>,
    /// Two buckets for each peer: keys, then lookups.
    buckets: Words,
}

impl Site {
    /// On a reload, what `previous` has seen and spent carries over.
    pub(crate) fn load(
        settings: Settings,
        log: Arc<Log>,
        host: Arc<dyn Host>,
        previous: Option<&Self>,
    ) -> Result<Self, Error> {
        let access = |origin| Access::load(settings.kme_for(origin)?, &*host);
        let collecting = settings.names_roles().then(|| access(Origin::Collected));
        let drawing = match access(Origin::Drawn) {
            Err(error) if collecting.is_none() => return Err(error),
            drawing => drawing,
        };
        let audit = settings
            .log
            .audit
            .as_deref()
            .map(log::append)
            .transpose()
            .map_err(|cause| {
                Error::new(
                    Reason::Settings,
                    format!("log.audit: {cause}; correct the path or its permissions"),
                )
            })?;
        let (recent_keys, recent_hellos) = match previous {
            Some(site) => (site.recent_keys.clone(), site.recent_hellos.clone()),
            None => (
                Arc::new(Recent::new(&*host)?),
                Arc::new(Recent::new(&*host)?),
            ),
        };
        let site = Self {
            admission_key: settings
                .admission_key
                .as_deref()
                .map(SigningKey::load)
                .transpose()?,
            buckets: host
                .shared_words(2 * settings.peers.len())
                .map_err(|error| os_error("map memory", error))?,
            warnings: settings.exposed_secrets(),
            settings,
            host,
            log,
            audit,
            recent_keys,
            recent_hellos,
            drawing,
            collecting,
        };
        if let Some(previous) = previous {
            site.inherit_buckets(previous);
        }
        Ok(site)
    }

    /// `None` if there is no limit.
    pub(crate) fn key_budget(&self, peer: &str) -> Option<Bucket<'_>> {
        Some(Bucket::new(
            &self.words(peer)?[0],
            self.settings.key_budget?,
        ))
    }

    pub(crate) fn lookup_budget(&self, peer: &str) -> Option<Bucket<'_>> {
        Some(Bucket::new(
            &self.words(peer)?[1],
            self.settings.lookup_budget,
        ))
    }

    fn words(&self, peer: &str) -> Option<&[AtomicU64]> {
        Some(&self.buckets[2 * self.settings.peers.position(peer)?..][..2])
    }

    fn inherit_buckets(&self, previous: &Self) {
        let rates = |site: &Self| (site.settings.key_budget, site.settings.lookup_budget);
        // A bucket's word means something only at the rate that wrote it.
        if rates(self) != rates(previous) {
            return;
        }
        for peer in self.settings.peers.iter() {
            let [new, old] =
                [self, previous].map(|site| site.words(&peer.sae_id).unwrap_or_default());
            new.iter()
                .zip(old)
                .for_each(|(new, old)| new.store(old.load(Relaxed), Relaxed));
        }
    }
}

/// A KME, and what it takes to talk to it.
pub(crate) struct Access {
    pub(crate) kme: KmeSettings,
    pub(crate) credentials: Option<Credentials>,
    pub(crate) token: Option<Zeroizing<String>>,
    pub(crate) failures: Arc<Streak>,
}

impl Access {
    fn load(kme: &KmeSettings, host: &dyn Host) -> Result<Self, Error> {
        Ok(Self {
            kme: kme.clone(),
            credentials: kme.credentials()?,
            token: kme.token()?,
            failures: Arc::new(Streak::new(host)?),
        })
    }
}
