//! The loaded configuration: the settings, and the files that they name.
//!
//! It is read at start-up, when root's files can still be opened. Nothing here has a lock, so it
//! survives a fork.

use std::collections::BTreeMap;
use std::sync::Arc;

use etsi_client::tls::Credentials;
use etsi_client::{v004, v014};
use qkdkem_engine as engine;
use qkdkem_hybrid::{Group, Layout};
use zeroize::Zeroizing;

use crate::admission::SigningKey;
use crate::audit::Audit;
use crate::backend::{Backend, Etsi004, Etsi014, Roles};
use crate::error::os_error;
use crate::log::Log;
use crate::settings::{Api, Flow, KmeSettings, Rate};
use crate::{Error, Host, Origin, Reason, Settings};

/// The engine's name for the KME of the section `[kme]`.
const KME: &str = "default";
/// How many keys are remembered against reuse. That takes 4 MiB, and as much again for hellos.
const REPLAY_WINDOW: usize = 32_768;

pub(crate) type Backends = BTreeMap<engine::Name, Arc<dyn Backend>>;

pub(crate) struct Config {
    pub(crate) settings: Settings,
    pub(crate) log: Arc<Log>,
    pub(crate) audit: Option<Arc<Audit>>,
    pub(crate) warnings: Vec<String>,
    admission_key: Option<SigningKey>,
    pub(crate) kme: Result<Access, Error>,
    /// Under the reference's variables, `kme` is the master's KME and this is the slave's.
    slave: Option<Result<Access, Error>>,
}

/// A KME, and what it takes to talk to it.
pub(crate) struct Access {
    settings: KmeSettings,
    pub(crate) credentials: Option<Credentials>,
    token: Option<Zeroizing<String>>,
}

impl Config {
    pub(crate) fn load(settings: Settings, log: Arc<Log>) -> Result<Arc<Self>, Error> {
        let access = |origin| Access::load(settings.kme_for(origin)?);
        let slave = settings.names_roles().then(|| access(Origin::Collected));
        let kme = match access(Origin::Drawn) {
            Err(error) if slave.is_none() => return Err(error),
            kme => kme,
        };
        let audit = settings.log.audit.as_deref();
        let admission_key = settings.admission_key.as_deref();
        Ok(Arc::new(Self {
            audit: audit.map(|path| Audit::open(path, &log)).transpose()?,
            admission_key: admission_key.map(SigningKey::load).transpose()?,
            warnings: settings.exposed_secrets(),
            settings,
            log,
            kme,
            slave,
        }))
    }

    /// Makes the memory that the processes which use this configuration have in common.
    pub(crate) fn share(&self, host: &dyn Host) -> Result<engine::Shared, Error> {
        let allocate = |len| {
            host.shared_words(len)
                .map_err(|it| os_error("map memory", it))
        };
        let peers = self.settings.peers.len();
        engine::Shared::new(1, peers, REPLAY_WINDOW, crate::random()?, allocate)
    }

    /// Fails if the reference's variables do not allow a handshake in `group`. For a client, unusable
    /// credentials are better found now than after the server has spent a key.
    pub(crate) fn check_roles(&self, group: &Group, is_client: bool) -> Result<(), Error> {
        match &self.slave {
            Some(_) if group.layout == Layout::Trailer => {
                let why = "the reference's variables do not say which SAE this host is";
                let detail = format!("{} needs a settings file: {why}", group.name);
                Err(Error::new(Reason::Settings, detail))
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
        let backend = |it: &Result<Access, Error>| {
            it.as_ref().map_err(Error::clone)?.backend(&settings.sae_id)
        };
        let backend: Arc<dyn Backend> = match &self.slave {
            Some(slave) => Arc::new(Roles::new(
                backend(&self.kme),
                backend(slave),
                &settings.sae_id,
            )),
            None => backend(&self.kme)?.into(),
        };
        let addresses = settings.kme.iter().flat_map(|kme| kme.api.addresses());
        let kme = engine::KmeConfig {
            identities: addresses
                .map(|it| format!("{} at {it}", settings.sae_id))
                .collect(),
            opens_streams: backend.opens_streams(),
            kept_stream_ttl: settings.kme.as_ref().and_then(KmeSettings::kept_stream_ttl),
            timeout: settings.timeout,
            max_key_age: settings.max_key_age,
            max_held_age: settings
                .pool
                .max_held_age
                .or(settings.kme.as_ref().map(|it| it.max_held_age))
                .unwrap_or(settings.max_key_age),
            allows_repeats: settings.kme.iter().any(|it| it.danger_allow_repeated_keys),
        };
        let name = engine::Name::from(KME);
        let peers = settings.peers.iter().enumerate().map(|(position, peer)| {
            let config = engine::PeerConfig {
                position,
                kme: name.clone(),
                admission: peer.admission.iter().map(|key| key.0).collect(),
                is_exempt: peer.is_exempt,
            };
            (peer.sae_id.as_str().into(), config)
        });
        let flow = |flow: &Flow| match flow {
            Flow::Server => engine::Flow::Server,
            Flow::Client => engine::Flow::Client,
        };
        let rate = |Rate { per_second, burst }| engine::Rate { per_second, burst };
        let config = engine::Config {
            sae_id: settings.sae_id.as_str().into(),
            flow: flow(&settings.flow),
            accept_flows: settings.accept_flows.iter().map(flow).collect(),
            min_keys: settings.pool.min_keys,
            expansion: settings.expansion,
            max_keys: settings.pool.max_keys,
            lookahead: settings.pool.lookahead,
            key_budget: settings.key_budget.map(rate),
            lookup_budget: rate(settings.lookup_budget),
            admission_key: self
                .admission_key
                .as_ref()
                .map(SigningKey::pair)
                .transpose()?,
            peers: peers.collect(),
            first_peer: settings.peers.first().map_or("", |it| &it.sae_id).into(),
            kmes: [(name.clone(), kme)].into(),
        };
        Ok((config, [(name, backend)].into()))
    }
}

impl Access {
    fn load(kme: &KmeSettings) -> Result<Self, Error> {
        Ok(Self {
            settings: kme.clone(),
            credentials: kme.credentials()?,
            token: kme.token()?,
        })
    }

    fn backend(&self, sae_id: &str) -> Result<Box<dyn Backend>, Error> {
        let token = self.token.as_ref().map(|token| token.as_str());
        Ok(match (&self.settings.api, self.credentials.as_ref()) {
            (Api::V014(addresses), Some(credentials)) => {
                Box::new(Etsi014(v014::Kme::new(addresses, credentials, token)?))
            }
            (Api::V014(_), None) => {
                return Err(Error::new(Reason::Settings, "ETSI 014 needs kme.cert"));
            }
            (Api::V004(addresses, qos), credentials) => {
                let kme = v004::Kme::new(addresses, credentials)?;
                Box::new(Etsi004::new(kme, qos.clone(), sae_id))
            }
        })
    }
}
