//! The settings that decisions depend on.

use std::collections::BTreeMap;
use std::sync::LazyLock;
use std::time::Duration;

use aws_lc_rs::signature::Ed25519KeyPair;
use qkdkem_hybrid::expansion::Limits;

use crate::{Error, Flow, Name, Result};

/// The settings in force.
#[derive(Debug)]
pub struct Config {
    /// This host's name in trailers.
    pub sae_id: Name,
    /// Who draws when this host is the TLS client.
    pub flow: Flow,
    /// The flows that it follows as a TLS server.
    pub accept_flows: Vec<Flow>,
    /// The fewest keys kept ready for each peer.
    pub min_keys: usize,
    /// The most keys drawn ahead for one peer, and the most collected ahead from one server.
    pub max_keys: usize,
    /// Whether the triple hybrids announce and offer keys.
    pub lookahead: bool,
    /// The limits on expansion, if this host agrees to it.
    pub expansion: Option<Limits>,
    /// The limit on drawing keys, for each peer that has none of its own.
    pub key_budget: Option<Rate>,
    /// The limit on KME calls for unknown key IDs, for each peer.
    pub lookup_budget: Rate,
    /// The key that signs this host's hellos.
    pub admission_key: Option<Ed25519KeyPair>,
    /// Whether a peer without admission keys is refused.
    pub requires_admission: bool,
    /// Whether hellos in the paper's groups, which cannot be signed, are served all the same.
    pub admits_paper_groups: bool,
    /// The KMEs.
    pub kmes: BTreeMap<Name, KmeConfig>,
    /// The peers. Each names one of `kmes`.
    pub peers: BTreeMap<Name, PeerConfig>,
    /// The peer to assume when a share does not name one.
    pub first_peer: Name,
}

impl Config {
    /// Finds a peer. `sae_id` may be a stranger's text.
    pub(crate) fn peer(&self, sae_id: &str) -> Result<(&Name, &PeerConfig)> {
        let found = self.peers.get_key_value(sae_id);
        found.ok_or_else(|| Error::UnknownPeer(sae_id.into()))
    }

    /// The KME that has a link to this peer. An unlisted peer gets a placeholder whose limits are
    /// zero.
    pub(crate) fn kme_of(&self, peer: &str) -> &KmeConfig {
        static NONE: LazyLock<KmeConfig> = LazyLock::new(KmeConfig::default);
        let kme = self.peers.get(peer).and_then(|it| self.kmes.get(&it.kme));
        kme.unwrap_or(&NONE)
    }

    /// Our limits on expansion with this peer, if we agree to it.
    pub(crate) fn expansion_with(&self, peer: &str) -> Option<Limits> {
        let agreed = self.peers.get(peer).filter(|it| !it.is_exempt);
        agreed.and(self.expansion)
    }

    /// The limit on drawing keys for this peer.
    pub(crate) fn key_budget_of(&self, peer: &str) -> Option<Rate> {
        let own = self.peers.get(peer).and_then(|it| it.key_budget);
        own.or(self.key_budget)
    }

    pub(crate) fn looks_ahead(&self) -> bool {
        self.lookahead && self.max_keys > 0
    }
}

/// One KME, and what its back end can do.
#[derive(Clone, Debug, Default)]
pub struct KmeConfig {
    /// The names that it goes by. After a reload it is the same KME if one of them remains.
    pub identities: Vec<String>,
    /// How it gives keys.
    pub api: KeyApi,
    /// The longest that a handshake waits for a key.
    pub timeout: Duration,
    /// How long a key may wait for the other end to collect it.
    pub max_key_age: Duration,
    /// How long a key is kept if no handshake would fail because the KME has dropped it.
    pub max_held_age: Duration,
    /// Whether a key or an ID that was seen before is used all the same.
    pub allows_repeats: bool,
    /// Whether it stands for the KMEs at both ends of a link, as under the reference's variables. One
    /// process may then collect a key that it has drawn itself.
    pub is_both_ends: bool,
}

impl KmeConfig {
    /// Whether the keys from a KME with the `old` settings are still good under these.
    pub(crate) fn is_same_kme(&self, old: &Self) -> bool {
        self.api == old.api && self.identities.iter().any(|it| old.identities.contains(it))
    }

    /// How long an end is given to collect a key that no handshake of its waits for.
    pub(crate) fn time_ahead(&self) -> Duration {
        self.timeout.min(Duration::from_secs(5))
    }

    /// The age of a key that a handshake took at the last moment, and used at its deadline.
    pub(crate) fn longest_age(&self) -> Duration {
        self.max_key_age.max(self.max_held_age) + self.timeout
    }
}

/// The ways in which a KME gives keys.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum KeyApi {
    /// One end draws keys, and the other collects them by their IDs, as in ETSI 014.
    #[default]
    ById,
    /// Both ends open a stream for each key, so none can be fetched ahead.
    StreamEach,
    /// Both ends keep a stream for many keys. The KME lets one live for this long.
    KeptStreams(Duration),
}

impl KeyApi {
    /// How long a stream lives, if streams are kept.
    pub(crate) fn stream_life(self) -> Option<Duration> {
        match self {
            Self::KeptStreams(life) => Some(life),
            _ => None,
        }
    }
}

/// An SAE at another site.
#[derive(Clone, Debug, Default)]
pub struct PeerConfig {
    /// Its place in the settings, counted from zero.
    pub position: usize,
    /// The KME that has a link to it.
    pub kme: Name,
    /// Its name at that KME. If a reload changes this, the keys held for it were another SAE's.
    pub kme_sae_id: Name,
    /// If there are any, its hellos must be signed by one of these Ed25519 keys.
    pub admission: Vec<[u8; 32]>,
    /// Its own limit on drawing keys, in place of the site's.
    pub key_budget: Option<Rate>,
    /// Whether it is left out of expansion.
    pub is_exempt: bool,
}

/// The size of a token bucket.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rate {
    /// How fast it fills.
    pub per_second: f64,
    /// How much it holds.
    pub burst: u32,
}
