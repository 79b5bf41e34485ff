//! The loaded configuration: the settings, and the files that they name.
//!
//! It is read at start-up, when root's files can still be opened. Nothing here has a lock, so it
//! survives a fork.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::Arc;

use etsi_client::tls::Credentials;
use etsi_client::{v004, v014};
use qkdkem_engine as engine;
use qkdkem_hybrid::{Group, Layout};
use zeroize::Zeroizing;

use crate::admission::{Rules, SigningKey};
use crate::audit::Audit;
use crate::backend::{Backend, Etsi004, Etsi014, Roles, Unusable};
use crate::error::os_error;
use crate::log::Log;
use crate::process::memory::Mapping;
use crate::settings::{self, Api, Flow, KmeSettings};
use crate::{Error, Origin, Settings};

/// How many keys are remembered against reuse. That takes 4 MiB, and as much again for hellos.
const REPLAY_WINDOW: usize = 32_768;

pub(crate) type Backends = BTreeMap<engine::Name, Arc<dyn Backend>>;

type Loaded = Result<Arc<Access>, Error>;

pub(crate) struct Config {
    pub(crate) settings: Settings,
    pub(crate) log: Arc<Log>,
    pub(crate) audit: Option<Arc<Audit>>,
    pub(crate) warnings: Vec<String>,
    admission_key: Option<SigningKey>,
    /// The KMEs that have a peer, by label. Only a reload or the reference's variables may leave one
    /// unusable.
    pub(crate) kmes: BTreeMap<String, Loaded>,
    /// Those that a reload has found to be no longer trusted. Keys held from them are dropped.
    pub(crate) distrusted: BTreeSet<String>,
    /// Under the reference's variables, the one KME is the master's and this is the slave's.
    slave: Option<Loaded>,
}

/// A KME, and what it takes to talk to it.
pub(crate) struct Access {
    settings: KmeSettings,
    pub(crate) credentials: Option<Credentials>,
    token: Option<Zeroizing<String>>,
}

impl Config {
    pub(crate) fn load(settings: Settings, log: Arc<Log>) -> Result<Arc<Self>, Error> {
        Self::load_with(settings, log, |kme| Access::load(kme).map(Ok)).map(Arc::new)
    }

    /// Like [`load`](Self::load), but keeps the error of a KME whose credentials cannot be used.
    pub(crate) fn load_what_can_be(settings: Settings, log: Arc<Log>) -> Result<Self, Error> {
        let usable = |access: Arc<Access>| access.backend().map(|_| access);
        Self::load_with(settings, log, |kme| Ok(Access::load(kme).and_then(usable)))
    }

    fn load_with(
        settings: Settings,
        log: Arc<Log>,
        load: impl Fn(&KmeSettings) -> Result<Loaded, Error>,
    ) -> Result<Self, Error> {
        let access = |origin| Access::load(settings.kme_for(origin)?);
        let slave = settings.names_roles().then(|| access(Origin::Collected));
        if settings.kmes.is_empty() {
            return Err(settings::no_kme());
        }
        let mut kmes = BTreeMap::new();
        for kme in &settings.kmes {
            let access = match slave {
                Some(_) => access(Origin::Drawn),
                None if settings.peers_at(kme).next().is_none() => continue,
                None => load(kme)?,
            };
            kmes.insert(kme.label.clone(), access);
        }
        let audit = settings.log.audit.as_deref();
        let admission_key = settings.admission_key.as_deref();
        Ok(Self {
            audit: audit
                .map(|path| Audit::open(path, &settings, &log))
                .transpose()?,
            admission_key: admission_key.map(SigningKey::load).transpose()?,
            warnings: settings.exposed_secrets(),
            settings,
            log,
            kmes,
            distrusted: BTreeSet::new(),
            slave,
        })
    }

    /// Goes on with the `old` certificate, key and token at `kme`. The old trust stays only if the
    /// new cannot be read.
    pub(crate) fn keep_identity(&mut self, kme: &KmeSettings, old: &Self) {
        let kept = old.kmes[&kme.label].clone().map(|old| {
            let credentials = old.credentials.as_ref().map(|old| Credentials {
                identity: old.identity.clone(),
                trust: kme.trust().unwrap_or_else(|_| old.trust.clone()),
            });
            Arc::new(Access {
                settings: old.settings.clone(),
                credentials,
                token: old.token.clone(),
            })
        });
        self.kmes.insert(kme.label.clone(), kept);
    }

    /// Makes the memory that the processes which use this configuration have in common.
    pub(crate) fn share(
        &self,
        map: fn(usize) -> io::Result<Mapping>,
    ) -> Result<engine::Shared, Error> {
        let allocate = |len| {
            let mapping = map(len).map_err(|it| os_error("map memory", it))?;
            Ok(Box::new(mapping) as engine::Words)
        };
        let peers = self.settings.peers.len();
        engine::Shared::new(
            self.kmes.len(),
            peers,
            REPLAY_WINDOW,
            crate::random()?,
            allocate,
        )
    }

    /// Fails if the reference's variables do not allow a handshake in `group`. For a client, unusable
    /// credentials are better found now than after the server has spent a key.
    pub(crate) fn check_roles(&self, group: &Group, is_client: bool) -> Result<(), Error> {
        match &self.slave {
            Some(_) if group.layout == Layout::Trailer => {
                let why = "the reference's variables do not say which SAE this host is";
                let detail = format!("{} needs a settings file: {why}", group.name);
                Err(Error::settings(detail))
            }
            Some(Err(error)) if is_client && self.settings.flow == Flow::Server => {
                Err(error.clone())
            }
            _ => Ok(()),
        }
    }

    /// Makes one process's back ends, without connecting, and the engine's view of the settings.
    pub(crate) fn instantiate(&self) -> Result<(engine::Config, Backends), Error> {
        let settings = &self.settings;
        let (mut kmes, mut backends) = (BTreeMap::new(), Backends::new());
        for kme in self.kmes_in_use() {
            let (name, backend) = (engine::Name::from(&*kme.label), self.backend(kme)?);
            kmes.insert(name.clone(), self.kme_config(kme));
            backends.insert(name, backend);
        }
        let peers = settings.peers.iter().enumerate().map(|(position, peer)| {
            let config = engine::PeerConfig {
                position,
                kme: peer.kme.as_str().into(),
                kme_sae_id: peer.kme_sae_id.as_str().into(),
                admission: peer.admission.iter().map(|key| key.0).collect(),
                key_budget: peer.key_budget,
                is_exempt: peer.is_exempt,
            };
            (peer.sae_id.as_str().into(), config)
        });
        let config = engine::Config {
            sae_id: settings.sae_id.as_str().into(),
            flow: settings.flow,
            accept_flows: settings.accept_flows.clone(),
            min_keys: settings.pool.min_keys,
            expansion: settings.expansion,
            max_keys: settings.pool.max_keys,
            lookahead: settings.pool.lookahead,
            key_budget: settings.key_budget,
            lookup_budget: settings.lookup_budget,
            admission_key: self
                .admission_key
                .as_ref()
                .map(SigningKey::pair)
                .transpose()?,
            requires_admission: settings.requires_admission,
            admits_paper_groups: settings.admits_paper_groups,
            peers: peers.collect(),
            first_peer: settings.peers.first().map_or("", |it| &it.sae_id).into(),
            kmes,
        };
        Ok((config, backends))
    }

    /// The admission that it runs with.
    pub(crate) fn admission(&self) -> Rules {
        let key = self.admission_key.as_ref();
        Rules::new(&self.settings, key.and_then(|key| key.public_key().ok()))
    }

    /// The settings of the KMEs that have a peer.
    pub(crate) fn kmes_in_use(&self) -> impl Iterator<Item = &KmeSettings> {
        let kmes = self.settings.kmes.iter();
        kmes.filter(|kme| self.kmes.contains_key(&kme.label))
    }

    pub(crate) fn backend(&self, kme: &KmeSettings) -> Result<Arc<dyn Backend>, Error> {
        let backend = |it: &Loaded| it.as_ref().map_err(Error::clone)?.backend();
        let own = &self.kmes[&kme.label];
        Ok(match (&self.slave, own) {
            (Some(slave), _) => Arc::new(Roles::new(backend(own), backend(slave), &kme.sae_id)),
            (None, Ok(own)) => own.backend().map_err(|it| it.at_kme(&kme.label))?.into(),
            (None, Err(error)) => Arc::new(Unusable(error.clone())),
        })
    }

    fn kme_config(&self, kme: &KmeSettings) -> engine::KmeConfig {
        let addresses = kme.api.addresses().into_iter();
        engine::KmeConfig {
            // Without a name in common, the engine takes it for another KME.
            identities: addresses
                .filter(|_| !self.distrusted.contains(&kme.label))
                .map(|it| format!("{} at {it}", kme.sae_id))
                .collect(),
            api: match kme.kept_stream_ttl() {
                Some(ttl) => engine::KeyApi::KeptStreams(ttl),
                None if matches!(kme.api, Api::V004(..)) => engine::KeyApi::StreamEach,
                None => engine::KeyApi::ById,
            },
            timeout: kme.timeout,
            max_key_age: kme.max_key_age,
            max_held_age: self.settings.pool.max_held_age.unwrap_or(kme.max_held_age),
            allows_repeats: kme.danger_allow_repeated_keys,
            is_both_ends: self.slave.is_some(),
        }
    }
}

impl Access {
    fn load(kme: &KmeSettings) -> Result<Arc<Self>, Error> {
        Ok(Arc::new(Self {
            settings: kme.clone(),
            credentials: kme.credentials()?,
            token: kme.token()?,
        }))
    }

    fn backend(&self) -> Result<Box<dyn Backend>, Error> {
        let token = self.token.as_ref().map(|token| token.as_str());
        Ok(match (&self.settings.api, self.credentials.as_ref()) {
            (Api::V014(addresses), Some(credentials)) => {
                Box::new(Etsi014(v014::Kme::new(addresses, credentials, token)?))
            }
            (Api::V014(_), None) => {
                return Err(Error::settings("ETSI 014 needs `cert`"));
            }
            (Api::V004(addresses, qos), credentials) => {
                let kme = v004::Kme::new(addresses, credentials)?;
                Box::new(Etsi004::new(kme, qos.clone(), &self.settings.sae_id))
            }
        })
    }
}
