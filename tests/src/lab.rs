//! A simulated network, and the settings of hosts at its sites.

use std::ffi::OsStr;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering};

use qkdkem_simulator::{Simulator, Site, Spec};
use serde_json::Value;
use tempfile::TempDir;

use crate::{PAPER, Version, process};

/// A running network in a directory of its own. It derefs to the [`Simulator`].
pub struct Lab {
    network: Simulator,
    hosts: AtomicUsize,
    _dir: TempDir,
}

impl Lab {
    /// Starts a network.
    pub fn new(spec: Spec) -> Self {
        // Programs that drop their privileges must still reach their files.
        let dir = tempfile::Builder::new()
            .permissions(Permissions::from_mode(0o755))
            .tempdir()
            .unwrap();
        Self {
            network: Simulator::start(spec, dir.path()).unwrap(),
            hosts: AtomicUsize::new(0),
            _dir: dir,
        }
    }

    /// A new host at a site, for `qkd_mlkem768` in the site's flow, with an audit log and a
    /// timeout that a busy machine cannot reach.
    pub fn host(&self, sae_id: &str) -> Host {
        self.host_on(&Version::current(), sae_id)
    }

    /// Such a host, whose programs load the module of one version of qkdkem.
    pub fn host_on(&self, version: &Version, sae_id: &str) -> Host {
        let site = self.site(sae_id).clone();
        let stem = site.dir().join(format!(
            "host-{}",
            self.hosts.fetch_add(1, Ordering::Relaxed)
        ));
        let module = version.module.clone();
        let host = Host { site, stem, module };
        let settings = host.site.settings(self.spec().api);
        fs::write(
            host.settings(),
            format!("{settings}\n[log]\naudit = {:?}\n", host.file("jsonl")),
        )
        .unwrap();
        host.kme("timeout = \"30s\"").groups(PAPER)
    }

    /// Keys drawn and keys collected, at all KMEs together.
    pub fn keys(&self) -> (u64, u64) {
        let keys = self.counts().keys();
        (keys.drawn, keys.collected)
    }
}

impl Default for Lab {
    /// Two quick KMEs with keys to spare, at the sites `alice` and `bob`.
    fn default() -> Self {
        Self::new(Spec::default())
    }
}

impl std::ops::Deref for Lab {
    type Target = Simulator;

    fn deref(&self) -> &Simulator {
        &self.network
    }
}

/// A `qkdkem.toml` and an `openssl.cnf` in a site's directory. Each change is written at once.
#[derive(Clone)]
pub struct Host {
    /// Its site.
    pub site: Site,
    stem: PathBuf,
    module: PathBuf,
}

impl Host {
    /// A path of this host's own.
    pub fn file(&self, extension: &str) -> PathBuf {
        self.stem.with_extension(extension)
    }

    /// Its settings file.
    pub fn settings(&self) -> PathBuf {
        self.file("toml")
    }

    /// Its `openssl.cnf`.
    pub fn cnf(&self) -> PathBuf {
        self.file("cnf")
    }

    /// Sets the `Groups` line.
    pub fn groups(self, groups: &str) -> Self {
        fs::write(self.cnf(), cnf(&self.module, &self.settings(), groups)).unwrap();
        self
    }

    /// Changes the settings' text.
    pub fn edit(self, edit: impl FnOnce(String) -> String) -> Self {
        fs::write(
            self.settings(),
            edit(fs::read_to_string(self.settings()).unwrap()),
        )
        .unwrap();
        self
    }

    /// Appends sections to the settings.
    pub fn with(self, sections: &str) -> Self {
        self.edit(|settings| format!("{settings}\n{sections}\n"))
    }

    /// Sets one `key = value` under `[kme]`.
    pub fn kme(self, line: &str) -> Self {
        let key = line.split_inclusive('=').next().unwrap();
        self.edit(|settings| {
            let others: String = settings
                .split_inclusive('\n')
                .filter(|line| !line.starts_with(key))
                .collect();
            others.replace("[kme]\n", &format!("[kme]\n{line}\n"))
        })
    }

    /// Sets the flow that it uses as a client.
    pub fn flow(self, flow: &str) -> Self {
        self.edit(|settings| settings.replace("flow = \"server\"", &format!("flow = {flow:?}")))
    }

    /// Turns pools off, so that each handshake draws exactly one key.
    pub fn without_pool(self) -> Self {
        self.with("[pool]\nmax_keys = 0")
    }

    /// Agrees to expansion, with a `max_age` of ten minutes and this `renew_after`.
    pub fn expanding(self, renew_after: &str) -> Self {
        self.with(&format!(
            "[expansion]\nmax_age = \"10m\"\nrenew_after = {renew_after:?}"
        ))
    }

    /// Lowers that `max_age` to a second. It must be no less than `renew_after`.
    pub fn expanding_briefly(self) -> Self {
        self.edit(|settings| settings.replace("max_age = \"10m\"", "max_age = \"1s\""))
    }

    /// Adds an `[agent]` section with a socket, a metrics port and these further lines.
    pub fn with_agent(self, lines: &str) -> Self {
        let section = format!(
            "[agent]\nsocket = {:?}\nmetrics = \"127.0.0.1:0\"\n{lines}",
            self.file("sock")
        );
        self.with(&section)
    }

    /// A program that will load this host's `openssl.cnf`.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = process::command(program);
        command.env("OPENSSL_CONF", self.cnf());
        command
    }

    /// The system's curl, about to fetch `/` from a loopback port.
    pub fn curl(&self, port: u16) -> Command {
        let mut curl = self.command("curl");
        curl.args(["-q", "-sS", "--fail", "--tlsv1.3", "--cacert"])
            .arg(self.site.ca());
        curl.arg(format!("https://127.0.0.1:{port}/"));
        curl
    }

    /// The lines of its audit log. A thread of the host's writes them, so that gets a moment first.
    pub fn audit(&self) -> Vec<Value> {
        std::thread::sleep(std::time::Duration::from_millis(30));
        let text = fs::read_to_string(self.file("jsonl")).unwrap_or_default();
        let whole_lines = text
            .split_inclusive('\n')
            .filter(|line| line.ends_with('\n'));
        whole_lines
            .map(|line| serde_json::from_str(line).unwrap())
            .collect()
    }

    /// The key ID and the number of the use, for each of its handshakes that expanded a key, sorted.
    pub fn expanded_uses(&self) -> Vec<(String, u64)> {
        let of = |line: &Value| Some((line["key_id"].as_str()?.into(), line["key_use"].as_u64()?));
        let mut uses: Vec<_> = self.audit().iter().filter_map(of).collect();
        uses.sort();
        uses
    }

    /// The IDs of the keys that went into its secrets, sorted.
    pub fn used_keys(&self) -> Vec<String> {
        let used = self
            .audit()
            .into_iter()
            .filter(|line| line["result"] == "used");
        let mut ids: Vec<_> = used
            .map(|line| line["key_id"].as_str().unwrap().to_owned())
            .collect();
        ids.sort();
        ids
    }
}

/// No more than it takes to load the provider, so that no safeguard hides a fault of ours.
pub(crate) fn cnf(module: &Path, settings: &Path, groups: &str) -> String {
    format!(
        "openssl_conf = init\n\
         [init]\nproviders = provider_section\nssl_conf = ssl_section\n\
         [provider_section]\ndefault = default_section\nqkdkem = qkdkem_section\n\
         [default_section]\nactivate = 1\n\
         [qkdkem_section]\nmodule = {}\nconfig = {}\nactivate = 1\n\
         [ssl_section]\nsystem_default = tls_section\n\
         [tls_section]\nMinProtocol = TLSv1.3\nGroups = {groups}\n",
        module.display(),
        settings.display()
    )
}
