//! A network file, which describes one network or several separate systems.

use std::{collections::HashSet, fs::File, io::Read, path::Path};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use crate::{Api, SiteSpec, Spec, Streams};

const MAX_FILE_BYTES: u64 = 1 << 20;
const MAX_NAME_BYTES: usize = 64;

/// What a network file holds.
#[derive(Clone, Debug)]
pub enum NetworkFile {
    /// One network, for a [`Simulator`](crate::Simulator).
    Network(Box<Spec>),
    /// QKD systems with their own CAs and SAE IDs, for [`Systems`](crate::Systems).
    Systems(Vec<Spec>),
}

#[derive(Deserialize)]
struct WithSystems {
    system: Vec<Spec>,
}

impl NetworkFile {
    /// Reads a TOML file.
    pub fn read(path: &Path) -> Result<Self> {
        let name = path.display();
        let mut bytes = Vec::new();
        File::open(path)
            .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes))
            .with_context(|| format!("cannot read {name}"))?;
        Self::parse(&bytes).with_context(|| name.to_string())
    }

    fn parse(bytes: &[u8]) -> Result<Self> {
        ensure!(
            bytes.len() as u64 <= MAX_FILE_BYTES,
            "a network file may be at most 1 MiB"
        );
        let text = str::from_utf8(bytes).ok();
        let text = text.context("not UTF-8; save it as UTF-8")?;
        let table: toml::Table = toml::from_str(text)?;
        if !table.contains_key("system") {
            let spec: Spec = toml::from_str(text)?;
            let has_hosts = spec.sites.iter().any(|site| site.host.is_some());
            ensure!(
                !(has_hosts || table.contains_key("name") || table.contains_key("streams")),
                "`name`, `streams` and `host` belong in a [[system]]"
            );
            return spec.check().map(|()| Self::Network(spec.into()));
        }
        let WithSystems { system } = toml::from_str(text)?;
        ensure!(
            !system.is_empty() && table.len() == 1,
            "a file with systems has only [[system]] tables; put each key in its system"
        );
        check_systems(&system).map(|()| Self::Systems(system))
    }
}

pub(crate) fn check_systems(systems: &[Spec]) -> Result<()> {
    let (mut names, mut pairs) = (HashSet::new(), HashSet::new());
    for system @ Spec { name, sites, .. } in systems {
        let hosts = Vec::from_iter(sites.iter().map(SiteSpec::host));
        let is_plain = |c: char| c.is_ascii_alphanumeric() || matches!(c, '-' | '_');
        let is_valid = (1..=MAX_NAME_BYTES).contains(&name.len()) && name.chars().all(is_plain);
        ensure!(
            is_valid && name != "default" && names.insert(name),
            "{name:?} cannot name a system; give each a `name` of its own, other than \
             \"default\", with 1 to {MAX_NAME_BYTES} of A-Z, a-z, 0-9, - and _"
        );
        check_system(system).with_context(|| format!("system {name}"))?;
        for (index, a) in hosts.iter().copied().enumerate() {
            for &b in &hosts[..index] {
                ensure!(a != b, "system {name}: two sites have the host {a:?}");
                ensure!(
                    pairs.insert((a.min(b), a.max(b))),
                    "system {name}: another system joins {b:?} and {a:?}, and a peer has only one KME"
                );
            }
        }
    }
    Ok(())
}

fn check_system(system: &Spec) -> Result<()> {
    system.check()?;
    ensure!(
        system.streams != Streams::Kept || system.api != Api::Etsi014,
        "only ETSI 004 has streams; set api = \"004\""
    );
    let fits = |site: &SiteSpec| (1..=MAX_NAME_BYTES).contains(&site.host().len());
    ensure!(
        system.sites.iter().all(fits),
        "each host must be 1 to {MAX_NAME_BYTES} bytes long"
    );
    Ok(())
}
