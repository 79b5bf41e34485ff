//! What a site's settings say, once they are checked.

use std::collections::{BTreeSet, HashMap};
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use qkdkem_hybrid::Group;
use qkdkem_hybrid::expansion::Limits;

use crate::Error;
use crate::admission::PublicKey;

use super::kme::{self, DEFAULT_KME, KmeSettings};
use super::read;
use qkdkem_engine::{Flow, Origin, Rate};

/// Checked settings. Paths are absolute; no file that they name has been read yet.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Settings {
    /// The file, or `None` if the reference's environment variables were used.
    pub path: Option<PathBuf>,
    /// This host's name in trailers, and by default at its KMEs. Empty in a file that only names an agent.
    pub sae_id: String,
    /// Who draws when this host is the TLS client.
    pub flow: Flow,
    /// The flows that it follows as a TLS server.
    pub accept_flows: Vec<Flow>,
    /// That of `[kme]`, and then the others by name. There is none in a file that only names an agent.
    pub kmes: Vec<KmeSettings>,
    /// The longest that a handshake waits for a key, at any of the KMEs.
    pub timeout: Duration,
    /// The SAEs at the other ends.
    pub peers: Peers,
    /// The limit on drawing keys, for each peer.
    pub key_budget: Option<Rate>,
    /// The limit on KME calls for unknown key IDs, for each peer.
    pub lookup_budget: Rate,
    /// Keys kept ahead of need.
    pub pool: PoolSettings,
    /// The limits on expansion, if this host agrees to it.
    pub expansion: Option<Limits>,
    /// If present, providers ask this agent for keys.
    pub agent: Option<AgentSettings>,
    /// The private key that signs this host's hellos.
    pub admission_key: Option<PathBuf>,
    /// Whether a peer without admission keys is refused.
    pub requires_admission: bool,
    /// Whether hellos in the paper's groups, which cannot be signed, pass all the same.
    pub admits_paper_groups: bool,
    /// Where messages go.
    pub log: LogSettings,
    pub(super) reference: Option<Roles>,
    pub(super) code_points: Vec<(&'static Group, u16)>,
}

/// The reference draws as the "master" and collects as the "slave", each at a KME of its own.
/// A process needs only the variables of the role that it plays.
#[derive(Clone, Debug)]
pub(super) struct Roles {
    pub(super) master: Result<KmeSettings, Error>,
    pub(super) slave: Result<KmeSettings, Error>,
}

impl Settings {
    /// The KME with this label.
    pub fn kme(&self, label: &str) -> Option<&KmeSettings> {
        self.kmes.iter().find(|kme| kme.label == label)
    }

    /// The peers that `kme` has links to.
    pub fn peers_at(&self, kme: &KmeSettings) -> impl Iterator<Item = &PeerSettings> {
        self.peers.iter().filter(|peer| peer.kme == kme.label)
    }

    /// The limit on drawing keys for `peer`.
    pub fn key_budget_of(&self, peer: &PeerSettings) -> Option<Rate> {
        peer.key_budget.or(self.key_budget)
    }

    /// The KME of `[kme]`. Drawing and collecting differ only under the reference's variables.
    pub fn kme_for(&self, origin: Origin) -> Result<&KmeSettings, Error> {
        match (&self.reference, origin) {
            (Some(roles), Origin::Drawn) => roles.master.as_ref().map_err(Error::clone),
            (Some(roles), Origin::Collected) => roles.slave.as_ref().map_err(Error::clone),
            (None, _) => self.kme(DEFAULT_KME).ok_or_else(no_kme),
        }
    }

    /// The SAE ID that `peer`'s keys are collected under.
    pub fn master_sae_id<'a>(&'a self, peer: &'a str) -> &'a str {
        self.reference.as_ref().map_or(peer, |_| &self.sae_id)
    }

    /// Whether these are the reference's 014 variables, which name roles and not hosts.
    pub(crate) fn names_roles(&self) -> bool {
        self.reference.is_some()
    }

    /// The group's code point, which the reference's variables can change.
    pub fn code_point(&self, group: &Group) -> u16 {
        let changed = self
            .code_points
            .iter()
            .find(|(changed, _)| *changed == group);
        changed.map_or(group.code_point, |(_, code_point)| *code_point)
    }

    /// Describes each file of secrets that any user of the machine may read, and each KME whose
    /// credentials protect nothing.
    pub fn exposed_secrets(&self) -> Vec<String> {
        let of_kme = self.kmes.iter().flat_map(|kme| {
            [
                kme.key_file(),
                kme.password_file.as_ref(),
                kme.token_file.as_ref(),
            ]
        });
        let files = of_kme.chain([self.admission_key.as_ref()]).flatten();
        // Several KMEs may share a file.
        BTreeSet::from_iter(files)
            .into_iter()
            .filter(|path| read::others_can_read(path))
            .map(|path| {
                format!(
                    "{0} holds a secret and others can read it; run `chmod o-rwx {0}`",
                    path.display()
                )
            })
            .chain(self.kmes.iter().filter_map(KmeSettings::unused_credentials))
            .collect()
    }

    pub(super) fn defaults() -> Self {
        Self {
            path: None,
            sae_id: String::new(),
            flow: Flow::Server,
            accept_flows: vec![Flow::Server, Flow::Client],
            kmes: Vec::new(),
            timeout: kme::TIMEOUT,
            peers: Peers::default(),
            key_budget: None,
            lookup_budget: Rate {
                per_second: 50.0,
                burst: 250,
            },
            pool: PoolSettings {
                max_keys: 2048,
                min_keys: 0,
                max_held_age: None,
                lookahead: true,
            },
            expansion: None,
            agent: None,
            admission_key: None,
            requires_admission: false,
            admits_paper_groups: false,
            log: LogSettings::default(),
            reference: None,
            code_points: Vec::new(),
        }
    }
}

pub(crate) fn no_kme() -> Error {
    let fix = "the settings have no [kme] section; the agent needs `sae_id`, [kme] and a [[peer]]";
    Error::settings(fix)
}

/// The peers, in the order of the file. Finding one takes the same time however many there are.
#[derive(Clone, Debug, Default)]
pub struct Peers {
    list: Vec<PeerSettings>,
    positions: HashMap<String, usize>,
}

impl Peers {
    /// The position of the peer with this SAE ID.
    pub fn position(&self, sae_id: &str) -> Option<usize> {
        self.positions.get(sae_id).copied()
    }

    /// The peer with this SAE ID.
    pub fn find(&self, sae_id: &str) -> Option<&PeerSettings> {
        Some(&self.list[self.position(sae_id)?])
    }

    pub(super) fn push(&mut self, peer: PeerSettings) {
        self.positions.insert(peer.sae_id.clone(), self.list.len());
        self.list.push(peer);
    }
}

impl std::ops::Deref for Peers {
    type Target = [PeerSettings];

    fn deref(&self) -> &[PeerSettings] {
        &self.list
    }
}

/// An SAE at another site.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PeerSettings {
    /// Its name in trailers, logs and metrics.
    pub sae_id: String,
    /// The [label](KmeSettings::label) of the KME that has a link to it.
    pub kme: String,
    /// Its name at that KME.
    pub kme_sae_id: String,
    /// If there are any, its hellos must be signed by one of these.
    pub admission: Vec<PublicKey>,
    /// Its own limit on drawing keys, in place of the site's.
    pub key_budget: Option<Rate>,
    /// Whether it is left out of expansion.
    pub is_exempt: bool,
}

/// Keys kept ahead of need.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct PoolSettings {
    /// The most that are drawn ahead for one peer, and the most collected ahead from one server.
    pub max_keys: usize,
    /// The fewest that are kept ready for each peer.
    pub min_keys: usize,
    /// How long a key that both ends hold is kept, if the file says.
    pub max_held_age: Option<Duration>,
    /// Whether the triple hybrids announce and offer keys.
    pub lookahead: bool,
}

/// The agent's socket, and who may be at its ends.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct AgentSettings {
    /// The Unix socket.
    pub socket: PathBuf,
    /// Names or numbers of users who may connect, beside root and the agent's own.
    pub users: Vec<String>,
    /// Whom a provider trusts as the agent, beside root and its own user.
    pub user: Option<String>,
    /// Where the agent serves `/metrics`.
    pub metrics: Option<SocketAddr>,
}

/// Where messages go.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct LogSettings {
    /// The log, if not standard error.
    pub file: Option<PathBuf>,
    /// How much is logged.
    pub level: Level,
    /// The audit log.
    pub audit: Option<PathBuf>,
}

/// How much is logged.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Level {
    /// Nothing.
    Off,
    /// Failures and warnings.
    #[default]
    Warn,
    /// Also a line for each secret derived.
    Info,
}
