//! Starting and stopping a network.

use std::{
    fs, iter,
    path::{Path, PathBuf},
    sync::Arc,
    thread::{self, JoinHandle},
};

use anyhow::{Context, Result, ensure};
use tokio::sync::oneshot;

use crate::{
    Api, Counts, Site, Spec, control, files,
    ledger::{SiteIndex, kme_id},
    network::Network,
    pki::Authority,
    port::Port,
    tls::Tls,
};

/// A running network of KMEs. It has a thread of its own, and stops when dropped.
pub struct Simulator {
    network: Arc<Network>,
    sites: Arc<[Site]>,
    dir: PathBuf,
    running: Option<(oneshot::Sender<()>, JoinHandle<()>)>,
}

impl Simulator {
    /// Starts the KMEs on loopback ports and writes each site's files under `dir`, which must be
    /// new, empty, or left by an earlier simulator. They accept connections when this returns.
    pub fn start(spec: Spec, dir: &Path) -> Result<Self> {
        let homes = spec.check().and_then(|()| spec.homes())?;
        let dir = claim_dir(dir)?;
        let ca = Authority::new()?;
        files::write_authority(&dir, &ca)?;
        let network = Arc::new(Network::new(spec, homes));
        let (mut sites, mut servers) = (Vec::<Site>::new(), Vec::new());
        for (index, described) in network.spec.sites.iter().enumerate() {
            let dir = files::site_dir(&dir, &described.sae_id);
            let site = match sites.get(network.homes[index]) {
                Some(home) => Site {
                    index,
                    dir,
                    ..home.clone()
                },
                None => {
                    let (site, tls) = prepare_kme(&network, index, dir, &ca)?;
                    servers.push((site.clone(), tls));
                    site
                }
            };
            for fault in &described.faults {
                site.inject(fault.clone());
            }
            for (&limit, &most) in &network.spec.limits {
                site.set_limit(limit, Some(most));
            }
            files::write_site(&site, &ca)?;
            sites.push(site);
        }
        files::write_index(&dir, &sites)?;
        let sites: Arc<[Site]> = sites.into();

        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()
            .context("cannot start the simulator's runtime")?;
        for (site, tls) in servers {
            for port in &site.ports {
                runtime.spawn(port.clone().serve(network.clone(), site.index, tls.clone()));
            }
        }
        let listener = {
            let _inside = runtime.enter();
            control::bind(&dir).context("cannot create the control socket")?
        };
        runtime.spawn(control::serve(listener, sites.clone()));

        let (stop, stopped) = oneshot::channel();
        let thread = thread::Builder::new()
            .name("qkdkem-sim".into())
            .spawn(move || drop(runtime.block_on(stopped)))
            .context("cannot start the simulator's thread")?;
        Ok(Self {
            network,
            sites,
            dir,
            running: Some((stop, thread)),
        })
    }

    /// The network as it was described.
    pub fn spec(&self) -> &Spec {
        &self.network.spec
    }

    /// The directory of its files. `ca.pem` and `ca.key` there can issue more certificates.
    pub fn dir(&self) -> &Path {
        &self.dir
    }

    /// All sites, in the order described.
    pub fn sites(&self) -> &[Site] {
        &self.sites
    }

    /// The site of an SAE.
    ///
    /// # Panics
    ///
    /// If the network has no such SAE.
    #[track_caller]
    pub fn site(&self, sae_id: &str) -> &Site {
        let site = self.sites.iter().find(|site| site.sae_id() == sae_id);
        site.unwrap_or_else(|| panic!("the simulated network has no site {sae_id:?}"))
    }

    /// The counts of every KME and link now.
    pub fn counts(&self) -> Counts {
        self.network.state().ledger.counts()
    }

    /// The true bytes of one of the last 8,192 keys drawn. An ETSI 004 key's ID is its stream's,
    /// followed by `/INDEX` unless the index is 0.
    pub fn key(&self, id: &str) -> Option<Vec<u8>> {
        let state = self.network.state();
        let mut history = state.ledger.history.iter();
        let found = history.find(|(known, _)| known.eq_ignore_ascii_case(id));
        found.map(|(_, key)| key.clone())
    }

    /// The IDs of the last 8,192 keys drawn, oldest first.
    pub fn key_ids(&self) -> Vec<String> {
        let history = &self.network.state().ledger.history;
        history.iter().map(|(id, _)| id.clone()).collect()
    }
}

impl Drop for Simulator {
    fn drop(&mut self) {
        // A `Site` may outlive us and keep its sockets, so stop them listening.
        for port in self.sites.iter().flat_map(|site| &site.ports) {
            let _ = port.set_up(false);
        }
        if let Some((stop, thread)) = self.running.take() {
            let _ = stop.send(());
            let _ = thread.join();
        }
        let _ = files::remove(&self.dir.join(control::SOCKET));
    }
}

/// Creates `dir` if need be, and makes sure that nothing of value in it would be overwritten.
pub(crate) fn claim_dir(dir: &Path) -> Result<PathBuf> {
    let name = dir.display();
    let (absolute, mut entries) = fs::create_dir_all(dir)
        .and_then(|()| Ok((dir.canonicalize()?, dir.read_dir()?)))
        .with_context(|| format!("cannot use the directory {name}"))?;
    ensure!(
        entries.next().is_none() || dir.join(files::INDEX).exists(),
        "{name} holds files that are not the simulator's; name an empty directory"
    );
    ensure!(
        !control::is_served(dir) && control::systems(dir).is_empty(),
        "a simulator is running in {name}; stop it or name another directory"
    );
    files::write_index(&absolute, &[])?;
    Ok(absolute)
}

/// Makes a site with a KME of its own.
fn prepare_kme(
    network: &Arc<Network>,
    index: SiteIndex,
    dir: PathBuf,
    ca: &Authority,
) -> Result<(Site, Arc<Tls>)> {
    let spec = &network.spec;
    let described = &spec.sites[index];
    let kme = match spec.profile.certificate_name() {
        Some(name) => ca.server_without_alt_names(name)?,
        None => ca.server(&kme_id(&described.sae_id))?,
    };
    let ports = iter::once((Api::Etsi014, described.port))
        .chain(iter::repeat_n((Api::Etsi014, 0), spec.addresses - 1))
        .chain([(Api::Etsi004, 0), (Api::Etsi004Tcp, 0)])
        .map(|(api, port)| {
            let cause = || {
                format!(
                    "cannot listen on 127.0.0.1:{port} for {:?}",
                    described.sae_id
                )
            };
            Port::bind(api, port).map(Arc::new).with_context(cause)
        });
    let site = Site {
        network: network.clone(),
        index,
        ports: ports.collect::<Result<_>>()?,
        dir,
        pin: kme.pin(),
    };
    let tls = Tls::new(ca, &kme, spec.profile).context("cannot set up TLS")?;
    Ok((site, Arc::new(tls)))
}
