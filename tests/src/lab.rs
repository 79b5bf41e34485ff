//! A simulated network, and the settings of hosts at its sites.

use std::ffi::OsStr;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering};

use qkdkem_harness::{Cnf, audit};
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

    /// A new host at a site. It uses `qkd_mlkem768` and the flow that the site's API has by default,
    /// and has an audit log. Its KME timeout is long enough for a busy machine.
    pub fn host(&self, sae_id: &str) -> Host {
        self.host_on(&Version::current(), sae_id)
    }

    /// Like [`host`](Self::host), but its programs load the module of `version`.
    pub fn host_on(&self, version: &Version, sae_id: &str) -> Host {
        self.new_host(Some(version.module.clone()), sae_id)
    }

    /// Like [`host`](Self::host), for a test that uses only the settings and needs no module built.
    pub fn host_without_module(&self, sae_id: &str) -> Host {
        self.new_host(None, sae_id)
    }

    fn new_host(&self, module: Option<PathBuf>, sae_id: &str) -> Host {
        let site = self.site(sae_id).clone();
        let stem = site.dir().join(format!(
            "host-{}",
            self.hosts.fetch_add(1, Ordering::Relaxed)
        ));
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
    /// The sites `alice` and `bob`, whose KMEs answer at once and have plenty of keys.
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

/// One machine at a site: a `qkdkem.toml` and an `openssl.cnf` in the site's directory. The methods
/// that change them write the file at once.
#[derive(Clone)]
pub struct Host {
    /// Its site.
    pub site: Site,
    stem: PathBuf,
    module: Option<PathBuf>,
}

impl Host {
    /// A path with this extension that no other host uses.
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

    /// Writes its `openssl.cnf` anew, with these `Groups`.
    pub fn groups(self, groups: &str) -> Self {
        let cnf = Cnf {
            module: self.module.as_deref(),
            settings: Some(&self.settings()),
        };
        fs::write(self.cnf(), cnf.unguarded(groups).unwrap()).unwrap();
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

    /// Turns on key expansion, with a `max_age` of ten minutes and this `renew_after`.
    pub fn expanding(self, renew_after: &str) -> Self {
        self.with(&format!(
            "[expansion]\nmax_age = \"10m\"\nrenew_after = {renew_after:?}"
        ))
    }

    /// Lowers the `max_age` of [`expanding`](Self::expanding) to a second. `renew_after` must not be
    /// longer than that.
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

    /// Adds an `[agent]` section that admits nginx's workers, which run as `nobody`.
    pub fn with_agent_for_nginx(self) -> Self {
        self.with_agent("users = [\"nobody\"]")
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

    /// The entries of its audit log so far, or none if there is no log yet.
    pub fn audit(&self) -> Vec<Value> {
        audit::let_writers_catch_up();
        let entries = audit::entries(&self.file("jsonl")).into_iter().flatten();
        entries.map(Result::unwrap).collect()
    }

    /// The entries of its audit log, which must be complete by now: this does not pause.
    pub fn final_audit(&self) -> impl Iterator<Item = Value> {
        let entries = audit::final_entries(&self.file("jsonl")).unwrap();
        entries.map(Result::unwrap)
    }

    /// For each of its handshakes that used an expanded key: the key's ID, and which use of that key
    /// it was. They are sorted.
    pub fn expanded_uses(&self) -> Vec<(String, u64)> {
        let of = |line: &Value| Some((line["key_id"].as_str()?.into(), line["key_use"].as_u64()?));
        let mut uses: Vec<_> = self.audit().iter().filter_map(of).collect();
        uses.sort();
        uses
    }

    /// The IDs of the keys that its handshakes used, sorted.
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
