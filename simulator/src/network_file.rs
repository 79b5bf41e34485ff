//! A network file, which describes one network or several separate systems.

use std::{collections::HashSet, fs::File, io::Read, path::Path};

use serde::Deserialize;

use crate::{Api, Error, SiteSpec, Spec, Streams};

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
    pub fn read(path: &Path) -> Result<Self, Error> {
        let name = path.display();
        let mut bytes = Vec::new();
        File::open(path)
            .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes))
            .map_err(Error::io(format!("read {name}")))?;
        let invalid = |why: &str| Error::Invalid(format!("{name}: {why}"));
        if bytes.len() as u64 > MAX_FILE_BYTES {
            return Err(invalid("a network file may be at most 1 MiB"));
        }
        let text = str::from_utf8(&bytes).map_err(|_| invalid("not UTF-8; save it as UTF-8"))?;
        Self::parse(text).map_err(|why| invalid(&why))
    }

    fn parse(text: &str) -> Result<Self, String> {
        let explain = |error: toml::de::Error| error.to_string();
        let table: toml::Table = toml::from_str(text).map_err(explain)?;
        if !table.contains_key("system") {
            let spec: Spec = toml::from_str(text).map_err(explain)?;
            let has_hosts = spec.sites.iter().any(|site| site.host.is_some());
            if has_hosts || table.contains_key("name") || table.contains_key("streams") {
                return Err("`name`, `streams` and `host` belong in a [[system]]".into());
            }
            return spec.check().map(|()| Self::Network(spec.into()));
        }
        let WithSystems { system } = toml::from_str(text).map_err(explain)?;
        if system.is_empty() || table.len() > 1 {
            return Err(
                "a file with systems has only [[system]] tables; put each key in its system".into(),
            );
        }
        check_systems(&system).map(|()| Self::Systems(system))
    }
}

pub(crate) fn check_systems(systems: &[Spec]) -> Result<(), String> {
    let (mut names, mut pairs) = (HashSet::new(), HashSet::new());
    for system @ Spec { name, sites, .. } in systems {
        let hosts = Vec::from_iter(sites.iter().map(SiteSpec::host));
        let is_plain = |c: char| c.is_ascii_alphanumeric() || matches!(c, '-' | '_');
        let is_valid = (1..=MAX_NAME_BYTES).contains(&name.len()) && name.chars().all(is_plain);
        if !is_valid || name == "default" || !names.insert(name) {
            return Err(format!(
                "{name:?} cannot name a system; give each a `name` of its own, other than \
                 \"default\", with 1 to {MAX_NAME_BYTES} of A-Z, a-z, 0-9, - and _"
            ));
        }
        check_system(system).map_err(|why| format!("system {name}: {why}"))?;
        for (index, a) in hosts.iter().copied().enumerate() {
            for &b in &hosts[..index] {
                if a == b {
                    return Err(format!("system {name}: two sites have the host {a:?}"));
                }
                if !pairs.insert((a.min(b), a.max(b))) {
                    return Err(format!(
                        "system {name}: another system joins {b:?} and {a:?}, and a peer has only one KME"
                    ));
                }
            }
        }
    }
    Ok(())
}

fn check_system(system: &Spec) -> Result<(), String> {
    system.check()?;
    if system.streams == Streams::Kept && system.api == Api::Etsi014 {
        return Err("only ETSI 004 has streams; set api = \"004\"".into());
    }
    let fits = |site: &SiteSpec| (1..=MAX_NAME_BYTES).contains(&site.host().len());
    match system.sites.iter().all(fits) {
        true => Ok(()),
        false => Err(format!(
            "each host must be 1 to {MAX_NAME_BYTES} bytes long"
        )),
    }
}
