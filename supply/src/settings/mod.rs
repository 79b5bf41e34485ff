//! A site's settings. `docs/settings.md` describes each.

mod environment;
mod file;
mod flows;
mod hints;
mod kme;
mod read;
mod shape;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ffi::OsString;
use std::fmt;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use qkdkem_hybrid::Group;
use qkdkem_hybrid::expansion::Limits;

pub(crate) use self::kme::section;
pub use self::kme::{Api, DEFAULT_KME, KmeSettings, sae_uri};
pub use self::read::read_bytes;
pub(crate) use self::read::read_text;
use crate::admission::PublicKey;
use crate::{Error, Origin, Reason};

/// Where the settings are when nothing says otherwise.
pub const DEFAULT_PATH: &str = "/etc/qkdkem/qkdkem.toml";

/// Reads an environment variable.
pub type Environment<'a> = &'a dyn Fn(&str) -> Option<OsString>;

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
    /// The section `[kme]`. `None` in a file that only names an agent, or only other KMEs.
    pub kme: Option<KmeSettings>,
    /// The sections `[kmes.NAME]`, by name.
    pub named_kmes: BTreeMap<String, KmeSettings>,
    /// The longest that a handshake waits for a key, at any of the KMEs.
    pub timeout: Duration,
    /// How long a key from `[kme]` is kept for later.
    pub max_key_age: Duration,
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
    /// Where messages go.
    pub log: LogSettings,
    reference: Option<environment::Roles>,
    code_points: Vec<(&'static Group, u16)>,
}

impl Settings {
    /// Loads `path`; or else `$QKDKEM_CONFIG`, the reference's variables, or [`DEFAULT_PATH`].
    pub fn find(path: Option<&Path>) -> Result<Self, Error> {
        Self::find_with(path, &|name| std::env::var_os(name))
    }

    /// Like [`find`](Self::find), in the given environment.
    pub fn find_with(path: Option<&Path>, environment: Environment<'_>) -> Result<Self, Error> {
        let named = environment("QKDKEM_CONFIG")
            .filter(|path| !path.is_empty())
            .map(PathBuf::from);
        match path.or(named.as_deref()) {
            Some(path) => Self::load(path),
            None => environment::settings(environment)
                .unwrap_or_else(|| Self::load(Path::new(DEFAULT_PATH))),
        }
    }

    /// Loads a settings file.
    pub fn load(path: &Path) -> Result<Self, Error> {
        let text = read_text(path).map_err(|cause| {
            let fix = "name the file with `config =` in openssl.cnf, $QKDKEM_CONFIG or --config, \
                       or write one with `qkdkem init`";
            Error::new(Reason::Settings, format!("{cause}; {fix}"))
        })?;
        Self::parse(&text, path)
    }

    /// Parses the text of a settings file that lies at `path`.
    pub fn parse(text: &str, path: &Path) -> Result<Self, Error> {
        file::parse(text, path)
    }

    /// All KMEs: that of `[kme]`, and then the others by name.
    pub fn kmes(&self) -> impl Iterator<Item = &KmeSettings> {
        self.kme.iter().chain(self.named_kmes.values())
    }

    /// Whether there is any KME. There is none in a file that only names an agent.
    pub fn has_kme(&self) -> bool {
        self.kmes().next().is_some()
    }

    /// The KME that has a link to `peer`. `None` in a file that only names an agent.
    pub fn kme_of(&self, peer: &PeerSettings) -> Option<&KmeSettings> {
        match peer.kme.as_str() {
            DEFAULT_KME => self.kme.as_ref(),
            label => self.named_kmes.get(label),
        }
    }

    /// The peers that `kme` has links to.
    pub fn peers_at(&self, kme: &KmeSettings) -> impl Iterator<Item = &PeerSettings> {
        self.peers.iter().filter(|peer| peer.kme == kme.label)
    }

    /// The KME of `[kme]`. Drawing and collecting differ only under the reference's variables.
    pub fn kme_for(&self, origin: Origin) -> Result<&KmeSettings, Error> {
        match (&self.reference, origin) {
            (Some(roles), Origin::Drawn) => roles.master.as_ref().map_err(Error::clone),
            (Some(roles), Origin::Collected) => roles.slave.as_ref().map_err(Error::clone),
            (None, _) => self.kme.as_ref().ok_or_else(no_kme),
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
        let of_kme = self.kmes().flat_map(|kme| {
            [
                kme.key.as_ref().or(kme.cert.as_ref()),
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
            .chain(self.kmes().filter_map(KmeSettings::unused_credentials))
            .collect()
    }

    fn defaults() -> Self {
        Self {
            path: None,
            sae_id: String::new(),
            flow: Flow::Server,
            accept_flows: vec![Flow::Server, Flow::Client],
            kme: None,
            named_kmes: BTreeMap::new(),
            timeout: kme::TIMEOUT,
            max_key_age: kme::MAX_KEY_AGE,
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
            log: LogSettings::default(),
            reference: None,
            code_points: Vec::new(),
        }
    }
}

pub(crate) fn no_kme() -> Error {
    let fix = "the settings have no [kme] section; the agent needs `sae_id`, [kme] and a [[peer]]";
    Error::new(Reason::Settings, fix)
}

/// Which TLS end draws the key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flow {
    /// The server draws and the client collects.
    Server,
    /// The client draws and the server collects.
    Client,
}

impl Flow {
    /// The flow's name in settings and metrics.
    pub fn name(self) -> &'static str {
        match self {
            Self::Server => "server",
            Self::Client => "client",
        }
    }
}

impl fmt::Display for Flow {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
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

    fn push(&mut self, peer: PeerSettings) {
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
    /// Whether it is left out of expansion.
    pub is_exempt: bool,
}

/// A token bucket.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rate {
    /// How fast it fills.
    pub per_second: f64,
    /// How much it holds.
    pub burst: u32,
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
