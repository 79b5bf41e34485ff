//! A site's `qkdkem.toml`, from flags.

use std::path::{Path, PathBuf};

use anyhow::ensure;
use qkdkem_hybrid::Layout;
use qkdkem_supply::settings::{DEFAULT_KME, DEFAULT_PATH};
use toml_edit::{Array, Value};

use super::policy::{Choice, Policy};
use crate::admission_key;
use crate::edit::{Draft, KmeFlags, seen_from, set};

/// The flags that are about the whole site, and so mean nothing with `--add`.
const NOT_ADDED: [&str; 13] = [
    "sae_id",
    "flow",
    "keys_per_second",
    "burst",
    "no_budget",
    "no_admission",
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
    /// The SAE ID of another site, which `peer add` would also list; repeat it for several
    #[arg(long, value_name = "ID", required_if_eq("add", "true"))]
    peer: Vec<String>,
    /// Make no admission key, and serve anyone who uses a peer's name; the paper's groups imply it
    #[arg(long)]
    no_admission: bool,
    /// Add the KME and its peers to the qkdkem.toml in --dir, and change nothing else
    #[arg(long, requires = "kme_section", conflicts_with_all = NOT_ADDED)]
    pub(super) add: bool,
    /// Which end draws the key when this host is the client [default: server; client over ETSI 004]
    #[arg(long, value_parser = ["server", "client"])]
    flow: Option<String>,
    /// The budget: how many keys a second each peer may cost
    #[arg(long, value_name = "RATE", default_value_t = 4.0)]
    keys_per_second: f64,
    /// The budget: how many at once
    #[arg(long, value_name = "KEYS", default_value_t = 20)]
    burst: u32,
    /// Write no budget: one peer can then drain the KME
    #[arg(long, conflicts_with_all = ["keys_per_second", "burst"])]
    no_budget: bool,
    /// Let one key serve many handshakes for up to this long, such as 2m, if the peer agrees too
    #[arg(long, value_name = "AGE")]
    expansion: Option<String>,
    /// Get keys through `qkdkem agent`, which alone reads the credentials, and keep an audit log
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
    /// The text of the file at `path`.
    pub(super) fn toml(
        &self,
        path: &Path,
        kme: &KmeFlags,
        choice: &Choice,
    ) -> anyhow::Result<String> {
        // A hello in the paper's groups has no room for a signature.
        let is_open = self.no_admission || choice.group.layout == Layout::Paper;
        ensure!(
            !is_open || !self.peer.is_empty(),
            "a site without admission needs a peer from the start; name it with --peer"
        );
        let mut toml =
            Toml("# This site's qkdkem settings. Paths are relative to this file.\n".to_owned());
        toml.set("sae_id", self.sae_id.as_deref());
        toml.set(
            "flow",
            self.flow.as_deref().or(Some(if kme.opens_streams() {
                "client"
            } else {
                "server"
            })),
        );

        let mut draft = Draft::new(&toml.0, path)?;
        self.add_to(&mut draft, kme)?;
        let (mut toml, dir) = (Toml(draft.to_string()), draft.dir());
        if !is_open {
            toml.table("# A peer is refused until `qkdkem peer add` has its card.\n[admission]");
            toml.set("key", Some(admission_key::FILE));
            toml.set("required", Some(true));
        }
        if !self.no_budget {
            toml.table("# The most that each peer may cost.\n[budget]");
            toml.set("keys_per_second", Some(self.keys_per_second));
            toml.set("burst", Some(i64::from(self.burst)));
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
            toml.set("users", Some(Array::from_iter(&self.agent_allow)));
            toml.set("user", Some(&self.agent_user[..]));
            toml.set("metrics", self.metrics.as_deref());
        }
        let is_mixed = choice.policy == Policy::Prefer;
        if self.agent || is_mixed {
            toml.table("[log]");
            toml.set("audit", self.agent.then(|| audit_log(dir)));
        }
        if is_mixed {
            toml.0 += "# A line for each QKD key, since not every connection has one.\n";
            toml.set("level", Some("info"));
        }
        Ok(toml.0)
    }

    /// Adds the KME's section, and those of its peers.
    pub(super) fn add_to(&self, draft: &mut Draft, kme: &KmeFlags) -> anyhow::Result<()> {
        let names = kme.peer_names(self.peer.len())?;
        let label = kme.kme_section.as_deref().unwrap_or(DEFAULT_KME);
        draft.add_kme(label, kme.table(draft.dir())?)?;
        for (peer, name) in self.peer.iter().zip(names) {
            let table = draft.add_peer(peer);
            set(table, "kme", kme.kme_section.as_deref());
            set(table, "kme_sae_id", name);
        }
        Ok(())
    }
}

/// The packaged agent can write only under `/var/log/qkdkem`.
fn audit_log(dir: &Path) -> &'static str {
    match Path::new(DEFAULT_PATH)
        .parent()
        .is_some_and(|it| dir.starts_with(it))
    {
        true => "/var/log/qkdkem/audit.jsonl",
        false => "audit.jsonl",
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
