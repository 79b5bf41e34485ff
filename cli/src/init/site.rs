//! A site's `qkdkem.toml`, from flags.

use std::path::{self, Path, PathBuf};

use anyhow::{Context, anyhow, ensure};
use qkdkem_supply::Settings;
use toml::Value;

use super::policy::Policy;

/// The flags that are about the whole site, and so mean nothing with `--add`.
const NOT_ADDED: [&str; 12] = [
    "sae_id",
    "flow",
    "keys_per_second",
    "burst",
    "no_budget",
    "expansion",
    "agent",
    "program",
    "policy",
    "allow_other_tls",
    "only_peer",
    "group",
];

#[derive(clap::Args)]
#[group(id = "site")]
#[command(next_help_heading = "The site")]
pub(super) struct Args {
    /// This host's name at its KME
    #[arg(long, value_name = "ID", required_unless_present_any = ["config", "add"])]
    sae_id: Option<String>,
    /// The SAE ID of another site; repeat it for several
    #[arg(long, value_name = "ID", required_unless_present = "config")]
    peer: Vec<String>,
    /// The KME: https:// for ETSI 014, tls:// or tcp:// for 004; repeat it for spare addresses
    #[arg(
        long,
        visible_alias = "url",
        value_name = "URL",
        required_unless_present = "config"
    )]
    kme: Vec<String>,
    /// Write the KME as [kmes.NAME], one of several
    #[arg(long, value_name = "NAME", value_parser = section_name)]
    kme_section: Option<String>,
    /// Add the KME and its peers to the qkdkem.toml in --dir, and change nothing else
    #[arg(long, requires = "kme_section", conflicts_with_all = NOT_ADDED)]
    pub(super) add: bool,
    /// This host's name at that KME, if it is not --sae-id
    #[arg(long, value_name = "ID", requires = "kme_section")]
    kme_sae_id: Option<String>,
    /// A peer's name at the KME, if it is not --peer; give one for each --peer, or none
    #[arg(long, value_name = "ID")]
    peer_kme_sae_id: Vec<String>,
    /// Whether an ETSI 004 stream serves one handshake or many [default: per-handshake]
    #[arg(long, value_parser = ["per-handshake", "kept"])]
    streams: Option<String>,
    /// The CA that signed the KME's certificate
    #[arg(long, value_name = "FILE")]
    ca: Option<PathBuf>,
    /// That CA's revocation list
    #[arg(long, value_name = "FILE", requires = "ca")]
    crl: Option<PathBuf>,
    /// The KME's public key, beside or in place of --ca
    #[arg(long, value_name = "sha256//BASE64")]
    pin: Vec<String>,
    /// The name in the KME's certificate, if not the host in its address
    #[arg(long, value_name = "NAME")]
    kme_name: Option<String>,
    /// The certificate that the KME knows this host by
    #[arg(long, value_name = "FILE")]
    cert: Option<PathBuf>,
    /// Its private key, unless --cert holds it
    #[arg(long, value_name = "FILE")]
    key: Option<PathBuf>,
    /// The password of that key
    #[arg(long, value_name = "FILE")]
    password_file: Option<PathBuf>,
    /// A bearer token for the KME
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// Let tcp:// carry keys in clear to another host
    #[arg(long)]
    danger_allow_plaintext: bool,
    /// Which end draws the key when this host is the client [default: server; client over ETSI 004]
    #[arg(long, value_parser = ["server", "client"])]
    flow: Option<String>,
    /// The budget: how many keys a second each peer may cost
    #[arg(long, value_name = "RATE", default_value_t = 4.0)]
    keys_per_second: f64,
    /// The budget: how many at once
    #[arg(long, value_name = "KEYS", default_value_t = 20)]
    burst: u32,
    /// Write no budget: whoever reaches a server can then drain its KME
    #[arg(long, conflicts_with_all = ["keys_per_second", "burst"])]
    no_budget: bool,
    /// Let one key serve many handshakes for up to this long, such as 2m, if the peer agrees too
    #[arg(long, value_name = "AGE")]
    expansion: Option<String>,
    /// Get keys through `qkdkem agent`, which alone reads the credentials
    #[arg(long)]
    agent: bool,
    /// The agent's socket
    #[arg(
        long,
        value_name = "PATH",
        default_value = "/run/qkdkem/agent.sock",
        requires = "agent"
    )]
    agent_socket: PathBuf,
    /// A user who may ask the agent for keys, such as www-data; repeat it for several
    #[arg(long, value_name = "USER", requires = "agent")]
    agent_allow: Vec<String>,
    /// Whom the agent runs as
    #[arg(
        long,
        value_name = "USER",
        default_value = "qkdkem",
        requires = "agent"
    )]
    agent_user: String,
    /// Where the agent serves /metrics
    #[arg(long, value_name = "IP:PORT", requires = "agent")]
    metrics: Option<String>,
}

impl Args {
    /// The text of a file in `dir`.
    pub(super) fn toml(&self, dir: &Path, policy: Policy) -> anyhow::Result<String> {
        let only_client_flow = self.is_004() && self.streams.as_deref() != Some("kept");
        let mut toml =
            Toml("# This site's qkdkem settings. Paths are relative to this file.\n".to_owned());
        toml.set("sae_id", self.sae_id.as_deref());
        toml.set(
            "flow",
            self.flow
                .as_deref()
                .or(Some(if only_client_flow { "client" } else { "server" })),
        );

        toml.0 += &self.kme_and_peers(dir)?;
        if !self.no_budget {
            toml.table(
                "# For each peer. A server spends a key before it knows who is calling.\n[budget]",
            );
            toml.set("keys_per_second", Some(self.keys_per_second));
            toml.set("burst", Some(self.burst));
        }
        if let Some(age) = self.expansion.as_deref() {
            toml.table(
                "# One key may serve many handshakes with a peer that has this too.\n[expansion]",
            );
            toml.set("max_age", Some(age));
        }
        if self.agent {
            toml.table("[agent]");
            toml.set("socket", Some(seen_from(dir, &self.agent_socket)?));
            toml.set("users", Some(self.agent_allow.clone()));
            toml.set("user", Some(&self.agent_user[..]));
            toml.set("metrics", self.metrics.as_deref());
        }
        if policy == Policy::Prefer {
            toml.table("# A line for each QKD key, since not every connection has one.\n[log]");
            toml.set("level", Some("info"));
        }
        Ok(toml.0)
    }

    /// The KME's section and those of its peers, for a file in `dir`.
    pub(super) fn kme_and_peers(&self, dir: &Path) -> anyhow::Result<String> {
        ensure!(
            [0, self.peer.len()].contains(&self.peer_kme_sae_id.len()),
            "give one --peer-kme-sae-id for each --peer, in the same order, or none"
        );
        let mut toml = Toml(String::new());
        match &self.kme_section {
            Some(name) => toml.table(&format!("[kmes.{name}]")),
            None => toml.table("[kme]"),
        }
        toml.set("sae_id", self.kme_sae_id.as_deref());
        toml.set("api", Some(if self.is_004() { "004" } else { "014" }));
        toml.set("streams", self.streams.as_deref());
        toml.set("url", one_or_many(&self.kme));
        toml.set(
            "danger_allow_plaintext",
            self.danger_allow_plaintext.then_some(true),
        );
        toml.set("name", self.kme_name.as_deref());
        toml.set("pin", one_or_many(&self.pin));
        for (name, path) in [
            ("ca", &self.ca),
            ("crl", &self.crl),
            ("cert", &self.cert),
            ("key", &self.key),
            ("password_file", &self.password_file),
            ("token_file", &self.token_file),
        ] {
            toml.set(
                name,
                path.as_deref()
                    .map(|path| seen_from(dir, path))
                    .transpose()?,
            );
        }
        for (index, peer) in self.peer.iter().enumerate() {
            toml.table("[[peer]]");
            toml.set("sae_id", Some(&peer[..]));
            toml.set("kme", self.kme_section.as_deref());
            toml.set("kme_sae_id", self.peer_kme_sae_id.get(index).cloned());
        }
        Ok(toml.0)
    }

    fn is_004(&self) -> bool {
        let has_scheme = |scheme| self.kme.iter().any(|url| url.trim().starts_with(scheme));
        has_scheme("tls://") || has_scheme("tcp://")
    }
}

/// Parses what is about to be written. The file does not exist yet, so an error quotes the line.
pub(super) fn check(text: &str, path: &Path) -> anyhow::Result<Settings> {
    Settings::parse(text, path).map_err(|error| {
        let located = error
            .detail()
            .strip_prefix(&format!("{}:", path.display()))
            .and_then(|rest| {
                let (number, mistake) = rest.split_once(": ")?;
                Some((
                    text.lines()
                        .nth(number.parse::<usize>().ok()?.checked_sub(1)?)?,
                    mistake,
                ))
            });
        match located {
            Some((line, mistake)) => {
                anyhow!("the flags give `{line}`: {mistake}. Nothing was written")
            }
            None => anyhow!("{}. Nothing was written", error.detail()),
        }
    })
}

/// What is left to do before these settings work.
pub(super) fn notes(settings: &Settings) -> Vec<String> {
    let mut notes = settings.exposed_secrets();
    let errors = settings
        .kmes
        .iter()
        .filter_map(|kme| kme.credentials().err());
    notes.extend(errors.map(|error| error.detail().to_owned()));
    notes.extend(settings.flow_conflicts());
    notes.extend(crate::doctor::idle_expansion(settings));
    if settings
        .agent
        .as_ref()
        .is_some_and(|agent| agent.users.is_empty())
    {
        let fix =
            "add the user of the service's workers with --agent-allow, or to `users` under [agent]";
        notes.push(format!(
            "only root and the agent's own user may ask it for keys; {fix}"
        ));
    }
    notes
}

/// A name that needs no quotes in TOML. The settings have the other rules.
fn section_name(name: &str) -> Result<String, &'static str> {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || matches!(c, '-' | '_');
    match !name.is_empty() && name.chars().all(is_plain) {
        true => Ok(name.to_owned()),
        false => Err("use only A-Z, a-z, 0-9, - and _"),
    }
}

struct Toml(String);

impl Toml {
    fn table(&mut self, header: &str) {
        self.0 += &format!("\n{header}\n");
    }

    fn set(&mut self, name: &str, value: Option<impl Into<Value>>) {
        if let Some(value) = value {
            self.0 += &format!("{name} = {}\n", value.into());
        }
    }
}

fn one_or_many(values: &[String]) -> Option<Value> {
    match values {
        [] => None,
        [one] => Some(one[..].into()),
        many => Some(many.to_vec().into()),
    }
}

/// A path from the command line, as a file in `dir` has to spell it.
fn seen_from(dir: &Path, path: &Path) -> anyhow::Result<String> {
    let path = path::absolute(path)?;
    let text = path
        .strip_prefix(dir)
        .unwrap_or(&path)
        .to_str()
        .map(str::to_owned);
    text.with_context(|| {
        format!(
            "{} is not UTF-8, which TOML needs; rename it",
            path.display()
        )
    })
}
