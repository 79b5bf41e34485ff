//! A network file: a [`Spec`] and what goes beyond it, or several of them.

use std::{
    collections::{BTreeMap, HashSet},
    path::Path,
};

use serde::{Deserialize, de::Error as _};
use toml::{
    Spanned,
    de::{DeTable, DeValue, ValueDeserializer},
};

use crate::{Api, Error, Limit, Spec, ledger::SiteIndex, spec};

const MAX_NAME_BYTES: usize = 64;

type Parsed<T> = Result<T, toml::de::Error>;

/// All that a network file can hold.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct NetworkFile {
    /// The network.
    pub spec: Spec,
    /// The limits of every KME, for [`Site::set_limit`](crate::Site::set_limit).
    pub limits: BTreeMap<Limit, u32>,
    /// The SAEs that have no KME of their own, each with the earlier site whose KME it uses.
    pub shared_kmes: BTreeMap<String, String>,
    /// Separate QKD systems, for [`Systems`](crate::Systems). With any, the other fields are unused.
    pub systems: Vec<SystemSpec>,
}

/// One of several QKD systems, with its own CA and its own SAE IDs.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct SystemSpec {
    /// Its name, as in the hosts' `[kmes.NAME]`.
    pub name: String,
    /// Its KMEs.
    pub network: NetworkFile,
    /// The host at each of its sites, in their order.
    pub hosts: Vec<String>,
    /// Whether the hosts' settings say `streams = "kept"`.
    pub keeps_streams: bool,
}

#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "kebab-case")]
enum Streams {
    PerHandshake,
    Kept,
}

impl NetworkFile {
    /// Reads a TOML file.
    pub fn read(path: &Path) -> Result<Self, Error> {
        spec::read(path, |text| {
            let file = Self::parse(text).map_err(|mut error| {
                error.set_input(Some(text));
                error.to_string()
            })?;
            file.check().map(|()| file)
        })
    }

    fn parse(text: &str) -> Parsed<Self> {
        let mut table = DeTable::parse(text)?;
        if !table.get_ref().contains_key("system") {
            return Self::from_table(table);
        }
        let systems = tables(table.get_mut(), "system").map(SystemSpec::from_table);
        let systems: Vec<_> = systems.collect::<Parsed<_>>()?;
        if systems.is_empty() || table.get_ref().len() > 1 {
            return Err(toml::de::Error::custom(
                "a file with systems has only [[system]] tables; put each key in its system",
            ));
        }
        Ok(Self {
            systems,
            ..Self::default()
        })
    }

    fn from_table(mut table: Spanned<DeTable<'_>>) -> Parsed<Self> {
        let limits = take(table.get_mut(), "limits")?.unwrap_or_default();
        let kmes = take_from_sites(table.get_mut(), "kme")?;
        let spec = Spec::deserialize(toml::Deserializer::from(table))?;
        let shared = spec.sites.iter().zip(kmes);
        let shared = shared.filter_map(|(site, kme)| Some((site.sae_id.clone(), kme?)));
        Ok(Self {
            shared_kmes: shared.collect(),
            spec,
            limits,
            systems: Vec::new(),
        })
    }

    /// For each site, the first site at its KME.
    pub(crate) fn homes(&self) -> Result<Vec<SiteIndex>, String> {
        let mut homes = Vec::new();
        for (index, site) in self.spec.sites.iter().enumerate() {
            let (sae_id, earlier) = (&site.sae_id, &self.spec.sites[..index]);
            let Some(other) = self.shared_kmes.get(sae_id) else {
                homes.push(index);
                continue;
            };
            let mistake = match earlier.iter().position(|it| it.sae_id == *other) {
                None => "no earlier site has that sae_id",
                Some(_) if site.port != 0 => "so it has no `port` of its own",
                Some(_) if self.spec.api == Api::Etsi004Tcp => {
                    "004-tcp has no certificates to tell them apart; use another api"
                }
                Some(other) => {
                    homes.push(homes[other]);
                    continue;
                }
            };
            return Err(format!(
                "{sae_id:?} uses the KME of {other:?}, and {mistake}"
            ));
        }
        Ok(homes)
    }

    pub(crate) fn check(&self) -> Result<(), String> {
        self.spec.check()?;
        self.homes()?;
        check_systems(&self.systems)
    }
}

impl SystemSpec {
    fn from_table(mut table: Spanned<&mut DeTable<'_>>) -> Parsed<Self> {
        let name = take(table.get_mut(), "name")?;
        let streams = take(table.get_mut(), "streams")?;
        let hosts = take_from_sites(table.get_mut(), "host")?;
        let rest = Spanned::new(table.span(), std::mem::take(table.into_inner()));
        let network = NetworkFile::from_table(rest)?;
        let hosts = hosts.into_iter().chain(std::iter::repeat(None));
        let hosts = network.spec.sites.iter().zip(hosts);
        Ok(Self {
            name: name.unwrap_or_default(),
            hosts: hosts
                .map(|(site, host)| host.unwrap_or_else(|| site.sae_id.clone()))
                .collect(),
            keeps_streams: streams == Some(Streams::Kept),
            network,
        })
    }

    fn check(&self) -> Result<(), String> {
        self.network.check()?;
        if self.keeps_streams && self.network.spec.api == Api::Etsi014 {
            return Err("only ETSI 004 has streams; set api = \"004\"".into());
        }
        let fits = |host: &String| (1..=MAX_NAME_BYTES).contains(&host.len());
        match self.hosts.len() == self.network.spec.sites.len() && self.hosts.iter().all(fits) {
            true => Ok(()),
            false => Err(format!(
                "each host must be 1 to {MAX_NAME_BYTES} bytes long"
            )),
        }
    }
}

pub(crate) fn check_systems(systems: &[SystemSpec]) -> Result<(), String> {
    let (mut names, mut pairs) = (HashSet::new(), HashSet::new());
    for system @ SystemSpec { name, hosts, .. } in systems {
        let is_plain = |c: char| c.is_ascii_alphanumeric() || matches!(c, '-' | '_');
        let is_valid = (1..=MAX_NAME_BYTES).contains(&name.len()) && name.chars().all(is_plain);
        if !is_valid || name == "default" || !names.insert(name) {
            return Err(format!(
                "{name:?} cannot name a system; give each a `name` of its own, other than \
                 \"default\", with 1 to {MAX_NAME_BYTES} of A-Z, a-z, 0-9, - and _"
            ));
        }
        system
            .check()
            .map_err(|why| format!("system {name}: {why}"))?;
        for (index, a) in hosts.iter().enumerate() {
            for b in &hosts[..index] {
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

/// Removes a key that [`Spec`] does not have.
fn take<'a, T: Deserialize<'a>>(table: &mut DeTable<'a>, key: &str) -> Parsed<Option<T>> {
    let value = table.remove(key).map(ValueDeserializer::from);
    value.map(T::deserialize).transpose()
}

fn take_from_sites(table: &mut DeTable<'_>, key: &str) -> Parsed<Vec<Option<String>>> {
    tables(table, "site")
        .map(|site| take(site.into_inner(), key))
        .collect()
}

/// The tables in the list at `key`.
fn tables<'t, 'a>(
    table: &'t mut DeTable<'a>,
    key: &str,
) -> impl Iterator<Item = Spanned<&'t mut DeTable<'a>>> {
    let items: &mut [Spanned<DeValue<'a>>] = match table.get_mut(key).map(Spanned::get_mut) {
        Some(DeValue::Array(items)) => items.as_mut(),
        _ => &mut [],
    };
    items.iter_mut().filter_map(|item| {
        let span = item.span();
        match item.get_mut() {
            DeValue::Table(table) => Some(Spanned::new(span, table)),
            _ => None,
        }
    })
}
