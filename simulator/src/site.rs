//! One site of a running network: its addresses, files, counts and faults.

use std::{
    fmt::Write as _,
    net::SocketAddr,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use crate::{
    Api, Fault, KmeCounts, Limit,
    ledger::SiteIndex,
    network::{Network, State},
    port::Port,
};

pub(crate) const SETTINGS_HEADER: &str =
    "# Written by the qkdkem simulator. Its keys are not QKD keys.\n";

/// An SAE and its KME, which other sites may share.
#[derive(Clone)]
pub struct Site {
    pub(crate) network: Arc<Network>,
    pub(crate) index: SiteIndex,
    /// The first serves ETSI 014.
    pub(crate) ports: Vec<Arc<Port>>,
    pub(crate) dir: PathBuf,
    pub(crate) pin: String,
}

impl Site {
    /// The SAE's ID.
    pub fn sae_id(&self) -> &str {
        &self.network.spec.sites[self.index].sae_id
    }

    /// The IDs of all other SAEs. Those at the same KME come last.
    pub fn peers(&self) -> impl Iterator<Item = &str> {
        let Network { spec, homes, .. } = &*self.network;
        let mut others = Vec::from_iter((0..homes.len()).filter(|&site| site != self.index));
        others.sort_by_key(|&site| homes[site] == homes[self.index]);
        others.into_iter().map(|site| &*spec.sites[site].sae_id)
    }

    /// The KME's first address for `api`.
    pub fn address(&self, api: Api) -> SocketAddr {
        self.addresses(api)
            .next()
            .expect("every KME serves every API")
    }

    /// The KME's first URL for `api`, as a settings file spells it.
    pub fn url(&self, api: Api) -> String {
        self.urls(api).swap_remove(0)
    }

    /// All its URLs for `api`.
    pub fn urls(&self, api: Api) -> Vec<String> {
        let url = |address| match api {
            Api::Etsi014 => format!("https://{address}{}", self.network.spec.url_prefix),
            Api::Etsi004 => format!("tls://{address}"),
            Api::Etsi004Tcp => format!("tcp://{address}"),
        };
        self.addresses(api).map(url).collect()
    }

    /// The pin of the KME's public key, as `sha256//BASE64`.
    pub fn pin(&self) -> &str {
        &self.pin
    }

    /// The directory of the site's files.
    pub fn dir(&self) -> &Path {
        &self.dir
    }

    /// The site's ready `qkdkem.toml`.
    pub fn settings_file(&self) -> PathBuf {
        self.dir.join("qkdkem.toml")
    }

    /// The CA that signed every certificate in the network.
    pub fn ca(&self) -> PathBuf {
        self.dir.join("ca.pem")
    }

    /// The SAE's client certificate.
    pub fn cert(&self) -> PathBuf {
        self.dir.join("sae.pem")
    }

    /// Its key, in PKCS#8.
    pub fn key(&self) -> PathBuf {
        self.dir.join("sae.key")
    }

    /// A certificate for a TLS server of the site on `localhost` or `127.0.0.1`.
    pub fn server_cert(&self) -> PathBuf {
        self.dir.join("server.pem")
    }

    /// Its key.
    pub fn server_key(&self) -> PathBuf {
        self.dir.join("server.key")
    }

    /// The text of a `qkdkem.toml` for `api`, with paths relative to [`dir`](Self::dir).
    pub fn settings(&self, api: Api) -> String {
        let flow = if api == Api::Etsi014 {
            "server"
        } else {
            "client"
        };
        let mut text = format!(
            "{SETTINGS_HEADER}sae_id = {}\nflow = \"{flow}\"\n\n[kme]\n{}",
            quote(self.sae_id()),
            self.kme_keys(api, Path::new(""))
        );
        for peer in self.peers() {
            let _ = write!(text, "\n[[peer]]\nsae_id = {}\n", quote(peer));
        }
        text
    }

    /// The lines of its KME's section, for settings that find the site's files in `dir`.
    pub(crate) fn kme_keys(&self, api: Api, dir: &Path) -> String {
        let spec = &self.network.spec;
        let url = match self.urls(api).as_slice() {
            [url] => quote(url),
            urls => toml::Value::from(urls.to_vec()).to_string(),
        };
        let version = if api == Api::Etsi014 { "014" } else { "004" };
        let file = |key, name| format!("{key} = {}\n", quote(&dir.join(name).to_string_lossy()));
        let mut text = format!("api = \"{version}\"\nurl = {url}\n");
        if api != Api::Etsi004Tcp {
            text.extend([
                file("ca", "ca.pem"),
                file("cert", "sae.pem"),
                file("key", "sae.key"),
            ]);
            if let Some(name) = spec.profile.certificate_name() {
                let _ = writeln!(text, "name = {}", quote(name));
            }
        }
        if api == Api::Etsi014 && spec.token.is_some() {
            text += &file("token_file", "token.txt");
        }
        text
    }

    /// The KME's counts now.
    pub fn counts(&self) -> KmeCounts {
        self.network.state().ledger.kme_counts(self.index)
    }

    /// Sets a limit, or with `None` takes it away.
    pub fn set_limit(&self, limit: Limit, most: Option<u32>) {
        self.network.state().ledger.kmes[self.index].set_limit(limit, most);
    }

    /// Switches a fault on.
    pub fn inject(&self, fault: Fault) {
        self.set_fault(fault, None);
    }

    /// Switches a fault on until it has struck `times` times: so many requests, connections or
    /// keys, according to what it acts on. Being down is a state, and has no such limit.
    pub fn inject_times(&self, fault: Fault, times: u64) {
        self.set_fault(fault, Some(times));
    }

    /// Switches a fault off.
    pub fn clear(&self, fault: Fault) {
        self.set_fault(fault, Some(0));
    }

    /// Switches every fault off. Limits stay.
    pub fn clear_all(&self) {
        // A hang that has used up its times may still hold requests.
        for fault in self.counts().faults.into_iter().chain([Fault::Hang]) {
            self.clear(fault);
        }
    }

    /// Changes the wait before each TLS handshake.
    pub fn set_connection_delay(&self, delay: Duration) {
        self.network.state().ledger.kmes[self.index].connection_delay = delay;
    }

    /// Changes the wait before each reply.
    pub fn set_request_delay(&self, delay: Duration) {
        self.network.state().ledger.kmes[self.index].request_delay = delay;
    }

    /// Closes the KME's connections without notice, as an idle timeout would.
    pub fn close_connections(&self) {
        self.ports.iter().for_each(|port| port.close_connections());
    }

    /// Restarts the KME: it closes its connections and forgets its streams and drawn keys.
    pub fn restart(&self) {
        self.close_connections();
        let state = &mut *self.network.state();
        for site in self.network.sites_at(self.index) {
            state.keys.forget(&mut state.ledger, site);
            state.streams.forget(&mut state.ledger, site);
        }
    }

    /// Forgets the ETSI 014 keys that wait to be collected here, and gives no sign of it.
    pub fn forget_keys(&self) {
        let State { ledger, keys, .. } = &mut *self.network.state();
        for site in self.network.sites_at(self.index) {
            keys.forget_incoming(ledger, site);
        }
    }

    pub(crate) fn set_fault(&self, fault: Fault, times: Option<u64>) {
        let faults = &mut self.network.state().ledger.kmes[self.index].faults;
        faults.set(fault.clone(), times);
        self.network.cleared.notify_waiters();
        if fault == Fault::Hang && !faults.is_on(fault) {
            self.network.released[self.network.homes[self.index]].notify_waiters();
        }
        for (place, port) in self.ports.iter().enumerate() {
            let down =
                faults.is_on(Fault::Down) || (place == 0 && faults.is_on(Fault::FirstAddressDown));
            port.set_up(!down)
                .expect("a port stays ours while it is down");
        }
    }

    fn addresses(&self, api: Api) -> impl Iterator<Item = SocketAddr> {
        self.ports
            .iter()
            .filter(move |port| port.api == api)
            .map(|port| port.address)
    }
}

/// Text as a TOML value.
pub(crate) fn quote(text: &str) -> String {
    toml::Value::from(text).to_string()
}
