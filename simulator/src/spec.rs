//! The description of a network, as built in code or read from a file.

use std::{
    collections::{BTreeMap, HashSet},
    time::Duration,
};

use anyhow::{Result, bail, ensure};
use serde::{Deserialize, Deserializer, de::Error as _};

use crate::{Fault, Limit, Profile, profile::Model};

const MAX_SAE_ID_BYTES: usize = 64;
const MAX_ADDRESSES: usize = 8;
const MAX_KEYS_PER_REQUEST: u64 = 4096;
const MAX_DURATION: Duration = Duration::from_secs(365 * 24 * 3600);

/// A network of sites, each joined to every other by a link with a key store of its own.
///
/// A figure left as `None` is the profile's.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Spec {
    /// The kind of KME at every site.
    pub profile: Profile,
    /// The API that the written settings use. Every KME serves all three.
    pub api: Api,
    /// How many keys a link holds. It starts full.
    pub store: Option<u64>,
    /// How fast a link refills.
    pub keys_per_second: Option<f64>,
    /// How long a drawn key waits to be collected.
    #[serde(deserialize_with = "duration")]
    pub key_lifetime: Option<Duration>,
    /// The size of a key when the request names none.
    pub key_bits: Option<u64>,
    /// The largest batch.
    pub max_keys_per_request: Option<u64>,
    /// The wait before each TLS handshake.
    #[serde(deserialize_with = "duration")]
    pub connection_delay: Option<Duration>,
    /// The wait before each reply.
    #[serde(deserialize_with = "duration")]
    pub request_delay: Option<Duration>,
    /// How late [`Fault::LateKeys`] makes a key; 100 ms by default.
    #[serde(deserialize_with = "duration")]
    pub lateness: Option<Duration>,
    /// A path before `/api/v1/keys`, such as `/kms`.
    pub url_prefix: String,
    /// A bearer token that ETSI 014 requests must carry.
    pub token: Option<String>,
    /// How many ports each KME serves ETSI 014 on.
    pub addresses: usize,
    /// The limits of every KME.
    pub limits: BTreeMap<Limit, u32>,
    /// For one of several [`Systems`](crate::Systems): its name, as in the hosts' `[kmes.NAME]`.
    pub name: String,
    /// Likewise: how the hosts' settings use ETSI 004 streams.
    pub streams: Streams,
    /// The sites; `alice` and `bob` by default.
    #[serde(rename = "site")]
    pub sites: Vec<SiteSpec>,
}

/// One KME and the SAE that it serves.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SiteSpec {
    /// The SAE's ID, which is also the common name in its certificate.
    pub sae_id: String,
    /// The ETSI 014 port; any free one if zero.
    #[serde(default)]
    pub port: u16,
    /// Faults that are on from the start.
    #[serde(default)]
    pub faults: Vec<Fault>,
    /// The earlier site whose KME it uses, if it has none of its own.
    pub kme: Option<String>,
    /// In one of several [`Systems`](crate::Systems): the host that has this SAE.
    pub host: Option<String>,
}

impl SiteSpec {
    /// Its host, which by default has the SAE's name.
    pub fn host(&self) -> &str {
        self.host.as_ref().unwrap_or(&self.sae_id)
    }
}

/// How long an ETSI 004 stream serves.
#[derive(Clone, Copy, Debug, Default, Deserialize, Eq, PartialEq)]
#[serde(rename_all = "kebab-case")]
pub enum Streams {
    /// For one handshake.
    #[default]
    PerHandshake,
    /// For many.
    Kept,
}

/// A way to reach a KME.
#[derive(Clone, Copy, Debug, Default, Deserialize, Eq, PartialEq, clap::ValueEnum)]
pub enum Api {
    /// ETSI GS QKD 014 over mutual TLS.
    #[default]
    #[serde(rename = "014")]
    #[value(name = "014")]
    Etsi014,
    /// ETSI GS QKD 004, in QUBIP's format, over mutual TLS.
    #[serde(rename = "004")]
    #[value(name = "004")]
    Etsi004,
    /// The same without TLS.
    #[serde(rename = "004-tcp")]
    #[value(name = "004-tcp")]
    Etsi004Tcp,
}

impl Default for Spec {
    fn default() -> Self {
        let unpopulated = Self {
            profile: Profile::default(),
            api: Api::default(),
            store: None,
            keys_per_second: None,
            key_lifetime: None,
            key_bits: None,
            max_keys_per_request: None,
            connection_delay: None,
            request_delay: None,
            lateness: None,
            url_prefix: String::new(),
            token: None,
            addresses: 1,
            limits: BTreeMap::new(),
            name: String::new(),
            streams: Streams::default(),
            sites: Vec::new(),
        };
        unpopulated.sites(["alice", "bob"])
    }
}

impl Spec {
    /// Replaces the sites with ones of these SAE IDs.
    pub fn sites(mut self, sae_ids: impl IntoIterator<Item = impl Into<String>>) -> Self {
        let site = |sae_id| SiteSpec {
            sae_id,
            ..SiteSpec::default()
        };
        self.sites = sae_ids.into_iter().map(Into::into).map(site).collect();
        self
    }

    /// Sets the profile.
    pub fn profile(self, profile: Profile) -> Self {
        Self { profile, ..self }
    }

    /// Sets the API that the written settings use.
    pub fn api(self, api: Api) -> Self {
        Self { api, ..self }
    }

    /// Sets each link's capacity and refill rate.
    pub fn store(self, keys: u64, keys_per_second: f64) -> Self {
        Self {
            store: Some(keys),
            keys_per_second: Some(keys_per_second),
            ..self
        }
    }

    /// Sets the waits before each connection and each reply.
    pub fn delays(self, connection: Duration, request: Duration) -> Self {
        Self {
            connection_delay: Some(connection),
            request_delay: Some(request),
            ..self
        }
    }

    /// Takes away the profile's delays and leaves its other habits.
    pub fn without_delays(self) -> Self {
        self.delays(Duration::ZERO, Duration::ZERO)
    }

    pub(crate) fn model(&self) -> Model {
        let base = self.profile.model();
        Model {
            store: self.store.unwrap_or(base.store),
            keys_per_second: self.keys_per_second.unwrap_or(base.keys_per_second),
            key_lifetime: self.key_lifetime.unwrap_or(base.key_lifetime),
            key_bits: self.key_bits.unwrap_or(base.key_bits),
            max_keys_per_request: self
                .max_keys_per_request
                .unwrap_or(base.max_keys_per_request),
            connection_delay: self.connection_delay.unwrap_or(base.connection_delay),
            request_delay: self.request_delay.unwrap_or(base.request_delay),
            ..base
        }
    }

    /// For each site, the first site at its KME.
    pub(crate) fn homes(&self) -> Result<Vec<usize>> {
        let mut homes = Vec::new();
        for (index, site) in self.sites.iter().enumerate() {
            let (sae_id, earlier) = (&site.sae_id, &self.sites[..index]);
            let Some(other) = &site.kme else {
                homes.push(index);
                continue;
            };
            let mistake = match earlier.iter().position(|it| it.sae_id == *other) {
                None => "no earlier site has that sae_id",
                Some(_) if site.port != 0 => "so it has no `port` of its own",
                Some(_) if self.api == Api::Etsi004Tcp => {
                    "004-tcp has no certificates to tell them apart; use another api"
                }
                Some(other) => {
                    homes.push(homes[other]);
                    continue;
                }
            };
            bail!("{sae_id:?} uses the KME of {other:?}, and {mistake}");
        }
        Ok(homes)
    }

    pub(crate) fn check(&self) -> Result<()> {
        let model = self.model();
        ensure!(
            self.sites.len() >= 2,
            "a network needs at least two [[site]] tables"
        );
        let mut seen = HashSet::new();
        for SiteSpec { sae_id, .. } in &self.sites {
            ensure!(
                (1..=MAX_SAE_ID_BYTES).contains(&sae_id.len()),
                "sae_id {sae_id:?} must be 1 to {MAX_SAE_ID_BYTES} bytes long"
            );
            ensure!(seen.insert(sae_id), "two sites have the sae_id {sae_id:?}");
        }
        ensure!(
            model.keys_per_second.is_finite() && model.keys_per_second >= 0.0,
            "keys_per_second must be a number, zero or more"
        );
        let (min, max) = (model.min_key_bits, model.max_key_bits);
        ensure!(
            (min..=max).contains(&model.key_bits) && model.key_bits.is_multiple_of(8),
            "key_bits must be a multiple of 8 from {min} to {max}"
        );
        ensure!(
            (1..=MAX_KEYS_PER_REQUEST).contains(&model.max_keys_per_request),
            "max_keys_per_request must be 1 to {MAX_KEYS_PER_REQUEST}"
        );
        ensure!(
            (1..=MAX_ADDRESSES).contains(&self.addresses),
            "addresses must be 1 to {MAX_ADDRESSES}"
        );
        let durations = [
            self.key_lifetime,
            self.connection_delay,
            self.request_delay,
            self.lateness,
        ];
        ensure!(
            durations.iter().flatten().all(|it| *it <= MAX_DURATION),
            "a lifetime or delay may be at most a year"
        );
        self.homes()?;
        let prefix = &self.url_prefix;
        ensure!(
            prefix.is_empty() || (prefix.starts_with('/') && !prefix.ends_with('/')),
            "url_prefix must start with a slash and not end with one, like \"/kms\""
        );
        Ok(())
    }
}

fn duration<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Duration>, D::Error> {
    let text = String::deserialize(from)?;
    humantime::parse_duration(&text)
        .map(Some)
        .map_err(|error| D::Error::custom(format!("{error}; write it like \"100ms\" or \"10m\"")))
}
