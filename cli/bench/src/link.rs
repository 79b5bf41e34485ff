//! The two KMEs that a suite runs on, and variants of the two sites' settings.

use std::collections::HashMap;
use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use qkdkem_harness::audit;
use qkdkem_simulator::{Counts, Simulator, Spec};
use qkdkem_supply::Settings;
use qkdkem_supply::admission::SigningKey;
use qkdkem_supply::settings::{Api, DEFAULT_KME, Flow};
use serde::Deserialize;
use toml::{Table, Value};

use crate::scratch::Scratch;

/// The most keys drawn ahead from a user's own KME, for each arm that draws ahead.
pub(crate) const OWN_POOL: usize = 4;

/// The settings that name files, which are relative to the settings file.
const PATHS: [(&str, &[&str]); 3] = [
    (
        "kme",
        &["ca", "crl", "cert", "key", "password_file", "token_file"],
    ),
    ("admission", &["key"]),
    ("log", &["audit"]),
];

/// How far ahead of a handshake its key is fetched.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Ahead {
    Nothing,
    Pool,
    Lookahead,
}

/// What a suite changes in both sites' settings.
#[derive(Clone, Copy)]
pub(crate) struct Tuning {
    pub(crate) flow: Flow,
    pub(crate) ahead: Ahead,
    pub(crate) agent: bool,
    pub(crate) admission: bool,
    pub(crate) audit: bool,
    pub(crate) expansion: bool,
    /// Log each secret, for programs that do not tell their group.
    pub(crate) verbose: bool,
}

impl Tuning {
    /// The product's defaults.
    pub(crate) const DEFAULT: Self = Self {
        flow: Flow::Server,
        ahead: Ahead::Lookahead,
        agent: false,
        admission: false,
        audit: false,
        expansion: false,
        verbose: false,
    };

    /// As `qkdkem init` sets a site up.
    pub(crate) const DEPLOYED: Self = Self {
        agent: true,
        admission: true,
        audit: true,
        ..Self::DEFAULT
    };

    /// As in the paper: the client draws, and both ends call their KMEs during the handshake.
    pub(crate) const PAPER: Self = Self {
        flow: Flow::Client,
        ahead: Ahead::Nothing,
        ..Self::DEFAULT
    };
}

pub(crate) struct Link {
    /// The TLS client's site, then the server's.
    sites: [(Settings, Table); 2],
    /// It runs in this process, and what is timed runs in others.
    simulator: Option<Simulator>,
    /// Whether to wait long for keys, so that a busy machine fails no quick run.
    patient: bool,
}

impl Link {
    pub(crate) fn simulated(spec: Spec, scratch: &Scratch, patient: bool) -> Result<Self> {
        let simulator = Simulator::start(spec, &scratch.dir()?)?;
        let [client, server] = ["alice", "bob"].map(|site| simulator.site(site).settings_file());
        Ok(Self {
            simulator: Some(simulator),
            patient,
            ..Self::between(&client, &server)?
        })
    }

    pub(crate) fn between(client: &Path, server: &Path) -> Result<Self> {
        let sites = [read_site(client)?, read_site(server)?];
        for (path, here, there) in [(client, 0, 1), (server, 1, 0)] {
            let peer = &sites[there].0.sae_id;
            ensure!(
                sites[here].0.peers.position(peer).is_some(),
                "{} has no [[peer]] {peer:?}; give the settings of the two ends of one link",
                path.display()
            );
        }
        Ok(Self {
            sites,
            simulator: None,
            patient: false,
        })
    }

    /// Whether both KMEs speak ETSI 014, and so allow either flow.
    pub(crate) fn is_014(&self) -> bool {
        let mut kmes = self.sites.iter().flat_map(|(settings, _)| &settings.kmes);
        kmes.all(|kme| matches!(kme.api, Api::V014(_)))
    }

    pub(crate) fn simulator(&self) -> Result<&Simulator> {
        let simulator = self.simulator.as_ref();
        simulator.context("this suite needs simulated KMEs")
    }

    /// What the simulated KMEs have counted.
    pub(crate) fn counts(&self) -> Result<Counts> {
        Ok(self.simulator()?.counts())
    }

    /// Writes settings for both ends.
    pub(crate) fn ends(&self, tuning: Tuning, scratch: &Scratch) -> Result<Ends> {
        let keys = [SigningKey::generate()?, SigningKey::generate()?];
        let end = |here: usize| -> Result<PathBuf> {
            let (mut table, peer) = (self.sites[here].1.clone(), &self.sites[1 - here].0.sae_id);
            table.insert("flow".into(), tuning.flow.name().into());
            // The paper's groups reach only the first peer.
            if let Some(Value::Array(peers)) = table.get_mut("peer") {
                peers.retain(|it| it.get("sae_id").and_then(Value::as_str) == Some(peer));
                if let (true, [Value::Table(peer)]) = (tuning.admission, &mut peers[..]) {
                    let key = keys[1 - here].public_key()?.to_string();
                    peer.insert("admission".into(), vec![key].into());
                }
            }
            let mut set = |section: &str, key: &str, value: Value| {
                if let Value::Table(section) = table.entry(section).or_insert(Table::new().into()) {
                    section.insert(key.into(), value);
                }
            };
            let looks_ahead = tuning.ahead == Ahead::Lookahead;
            set("pool", "lookahead", looks_ahead.into());
            if tuning.ahead == Ahead::Nothing {
                set("pool", "max_keys", 0.into());
            } else if self.simulator.is_none() {
                set("pool", "max_keys", (OWN_POOL as u32).into());
            }
            let level = if tuning.verbose { "info" } else { "warn" };
            set("log", "level", level.into());
            if self.patient {
                set("kme", "timeout", "30s".into());
            }
            if tuning.agent {
                set("agent", "socket", "agent.sock".into());
            }
            if tuning.admission {
                let key = scratch.file("admission.key", keys[here].to_pem())?;
                set("admission", "key", key.to_string_lossy().as_ref().into());
                set("admission", "required", true.into());
            }
            if tuning.expansion {
                set("expansion", "max_age", "2m".into());
            }
            if tuning.audit {
                set("log", "audit", "audit.jsonl".into());
            }
            scratch.file("qkdkem.toml", table.to_string())
        };
        Ok(Ends {
            client: end(0)?,
            server: end(1)?,
        })
    }

    /// The variables that configure the reference. Whichever end draws is its "master".
    pub(crate) fn reference_variables(&self) -> Result<Vec<(String, OsString)>> {
        let mut variables = Vec::new();
        for (role, (settings, _)) in ["MASTER", "SLAVE"].iter().zip(&self.sites) {
            let kme = settings.kmes.first().filter(|_| self.is_014());
            let kme = kme.context("the reference arm needs ETSI 014 KMEs")?;
            let (Some(ca), Some(cert), Some(key)) = (&kme.ca, &kme.cert, &kme.key) else {
                bail!("the reference arm needs kme.ca, kme.cert and kme.key in both settings");
            };
            let url = kme.api.addresses().swap_remove(0);
            let values: [(_, OsString); 5] = [
                ("SAE", settings.sae_id.clone().into()),
                ("KME_HOSTNAME", url.trim_end_matches('/').into()),
                ("CA_CERT_PATH", ca.into()),
                ("CERT_PATH", cert.into()),
                ("KEY_PATH", key.into()),
            ];
            variables.extend(values.map(|(name, value)| (format!("QKD_{role}_{name}"), value)));
        }
        Ok(variables)
    }
}

/// The settings, and the same as a table that can be written to another directory.
fn read_site(path: &Path) -> Result<(Settings, Table)> {
    let settings = Settings::load(path)?;
    ensure!(
        settings.kmes.iter().all(|it| it.label == DEFAULT_KME),
        "{} has a [kmes.NAME] section; give settings with the link's KME under [kme]",
        path.display()
    );
    ensure!(
        !settings.kmes.is_empty(),
        "{} has no [kme] section; give the agent's own settings",
        path.display()
    );
    let text = fs::read_to_string(path)
        .with_context(|| format!("cannot read {} as UTF-8", path.display()))?;
    let mut table: Table = text.trim_start_matches('\u{feff}').parse()?;
    let path = std::path::absolute(path)?;
    for (section, keys) in PATHS {
        for key in keys {
            if let Some(Value::String(name)) = table.get_mut(section).and_then(|it| it.get_mut(key))
            {
                let dir = path.parent().unwrap_or(&path);
                *name = dir.join(&name).to_string_lossy().into_owned();
            }
        }
    }
    // The site's own agent, pool, expansion and log stay out of it. Its budget and audit log still apply.
    table.retain(|key, _| !["accept_flows", "agent", "expansion", "pool"].contains(&key));
    if let Some(Value::Table(log)) = table.get_mut("log") {
        log.remove("file");
    }
    Ok((settings, table))
}

/// The settings files of a TLS client and its server.
pub(crate) struct Ends {
    pub(crate) client: PathBuf,
    pub(crate) server: PathBuf,
}

/// Whether each end of a handshake waited for its KME.
#[derive(Clone, Copy)]
pub(crate) struct Waited {
    pub(crate) client: bool,
    pub(crate) server: bool,
}

impl Waited {
    pub(crate) fn either(self) -> bool {
        self.client || self.server
    }
}

impl Ends {
    /// Each handshake so far, in order, from the two audit logs.
    pub(crate) fn waits(&self) -> Result<Vec<Waited>> {
        audit::let_writers_catch_up();
        let at_server: HashMap<_, _> = used_keys(&self.server)?.into_iter().collect();
        let waits = used_keys(&self.client)?.into_iter().map(|(id, client)| {
            let server = *at_server
                .get(&id)
                .with_context(|| format!("the server's audit log lacks the key {}", id.0))?;
            Ok(Waited { client, server })
        });
        waits.collect()
    }
}

/// A key's ID, and which use of it this is if it is expanded.
type KeyUse = (String, Option<u32>);

/// Each use of a key under these settings, and whether it was waited for.
fn used_keys(settings: &Path) -> Result<Vec<(KeyUse, bool)>> {
    #[derive(Deserialize)]
    struct Line {
        key_id: String,
        key_use: Option<u32>,
        waited_us: Option<u64>,
    }

    let mut keys = Vec::new();
    for line in audit::entries::<Line>(&settings.with_file_name("audit.jsonl"))? {
        let line = line?;
        let key = (line.key_id, line.key_use);
        keys.extend(line.waited_us.map(|micros| (key, micros > 0)));
    }
    Ok(keys)
}
