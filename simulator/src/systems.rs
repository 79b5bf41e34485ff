//! Separate QKD systems, and the hosts that have an SAE in one or more of them.

use std::{
    collections::BTreeMap,
    fmt::Write as _,
    path::{Path, PathBuf},
};

use anyhow::Result;

use crate::{
    Simulator, Site, SiteSpec, Spec, Streams, files,
    network_file::check_systems,
    pki::Authority,
    simulator::claim_dir,
    site::{SETTINGS_HEADER, quote},
};

/// Running QKD systems that share no KME, CA or SAE ID. They stop when this is dropped.
///
/// Each system has its files in `systems/NAME`. Each host has a directory with its `qkdkem.toml`,
/// and with a `server.pem`, `server.key` and `ca.pem` for TLS between the hosts.
pub struct Systems {
    systems: Vec<Simulator>,
    hosts: BTreeMap<String, PathBuf>,
}

impl Systems {
    /// Starts the systems and writes all files under `dir`, as [`Simulator::start`] does.
    pub fn start(specs: Vec<Spec>, dir: &Path) -> Result<Self> {
        check_systems(&specs)?;
        let dir = claim_dir(dir)?;
        let hosts = specs
            .iter()
            .flat_map(|spec| &spec.sites)
            .map(SiteSpec::host);
        let hosts = hosts.map(|host| (host.to_owned(), files::site_dir(&dir, host)));
        let start = |spec: &Spec| {
            Simulator::start(spec.clone(), &dir.join(files::SYSTEMS).join(&spec.name))
        };
        let started = Self {
            hosts: hosts.collect(),
            systems: specs.iter().map(start).collect::<Result<_>>()?,
        };
        let ca = Authority::new()?;
        for (host, dir) in &started.hosts {
            files::write_host(dir, &started.settings(host), &ca)?;
        }
        Ok(started)
    }

    /// The system of this name.
    ///
    /// # Panics
    ///
    /// If there is none.
    #[track_caller]
    pub fn system(&self, name: &str) -> &Simulator {
        let found = self.systems.iter().find(|it| it.spec().name == name);
        found.unwrap_or_else(|| panic!("there is no system {name:?}"))
    }

    /// Each host's directory.
    pub fn hosts(&self) -> &BTreeMap<String, PathBuf> {
        &self.hosts
    }

    /// The systems that a host is in, each with its site there.
    pub fn sites_of(&self, host: &str) -> impl Iterator<Item = (&Spec, &Site)> {
        self.systems.iter().filter_map(move |simulator| {
            let spec = simulator.spec();
            let index = spec.sites.iter().position(|it| it.host() == host)?;
            Some((spec, &simulator.sites()[index]))
        })
    }

    /// The text of a host's `qkdkem.toml`, with paths relative to its directory.
    fn settings(&self, host: &str) -> String {
        let mut text = format!("{SETTINGS_HEADER}sae_id = {}\n", quote(host));
        for (spec, site) in self.sites_of(host) {
            let name = &spec.name;
            let files = Path::new("..").join(files::SYSTEMS).join(name);
            let _ = write!(
                text,
                "\n[kmes.{name}]\nsae_id = {}\n{}",
                quote(site.sae_id()),
                site.kme_keys(spec.api, &files::site_dir(&files, site.sae_id()))
            );
            if spec.streams == Streams::Kept {
                text += "streams = \"kept\"\n";
            }
            for site in spec.sites.iter().filter(|it| it.host() != host) {
                let _ = write!(
                    text,
                    "\n[[peer]]\nsae_id = {}\nkme = {}\nkme_sae_id = {}\n",
                    quote(site.host()),
                    quote(name),
                    quote(&site.sae_id)
                );
            }
        }
        text
    }
}
