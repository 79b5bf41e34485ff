//! The network of `docs/deploy.md`, built and run by that page's own commands.

use std::collections::BTreeSet;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;
use std::{fs, thread};

use nix::sys::signal::Signal;
use qkdkem_harness::audit;
use qkdkem_tests::*;

use crate::cards::at;

const CREDENTIALS: &str = "--ca kme-ca.pem --cert sae.pem --key sae.key";

/// A site's `/etc/qkdkem`, with only what its KME's operator has given it.
struct Machine {
    name: &'static str,
    dir: PathBuf,
    /// The page's examples, each with what stands for it here.
    examples: Vec<(&'static str, String)>,
}

impl Machine {
    fn new(lab: &Lab, name: &'static str, port: u16) -> Self {
        let (site, dir) = (lab.site(name), lab.dir().join(format!("etc-{name}")));
        give_credentials(lab, name, &dir);
        let user = nix::unistd::getuid();
        let examples = vec![
            ("https://kme.hub.example", site.url(Api::Etsi014)),
            ("https://kme.lyon.example", site.url(Api::Etsi014)),
            ("hub.example:8443", format!("localhost:{port}")),
            ("0.0.0.0:8443", format!("127.0.0.1:{port}")),
            ("127.0.0.1:8080", format!("127.0.0.1:{}", origin())),
            ("/etc/qkdkem", dir.display().to_string()),
            ("/srv/web", site.dir().display().to_string()),
            ("--agent ", "--agent --agent-socket agent.sock ".into()),
            ("-o qkdkem", format!("-o {user}")),
            ("-e error.log", "-e error.log -g 'daemon off;'".into()),
        ];
        Self {
            name,
            dir,
            examples,
        }
    }

    /// One of the page's commands. What it says of lyon goes for the branch `branch`.
    #[track_caller]
    fn command(&self, line: &str, branch: &str) -> Command {
        let words =
            |text: &str| Vec::from_iter(text.replace('\\', "").split_whitespace()).join(" ");
        let page = fs::read_to_string(root().join("docs/deploy.md")).unwrap();
        let mut line = words(line);
        assert!(words(&page).contains(&line), "the page lacks {line}");
        for (example, ours) in &self.examples {
            line = line.replace(example, ours);
        }
        for (before, after) in [("--sae-id ", ""), ("", ".card")] {
            line = line.replace(
                &[before, "lyon", after].concat(),
                &[before, branch, after].concat(),
            );
        }
        let bin = built("qkdkem").with_file_name("");
        let mut shell = Command::new("sh");
        shell
            .env_clear()
            .env("QKDKEM_CONFIG", self.dir.join("qkdkem.toml"));
        shell.env("PATH", format!("{}:/usr/sbin:/usr/bin:/bin", bin.display()));
        shell.current_dir(&self.dir).args(["-c", &line]);
        shell
    }

    #[track_caller]
    fn run(&self, line: &str) -> Output {
        run(&mut self.command(line, self.name)).succeeded().clone()
    }

    /// Stands for `systemctl enable --now qkdkem-agent`.
    fn start_agent(&self) -> Process {
        // The one edit, for a busy machine.
        let path = self.dir.join("qkdkem.toml");
        let text = fs::read_to_string(&path).unwrap();
        fs::write(&path, text.replace("[kme]\n", "[kme]\ntimeout = \"30s\"\n")).unwrap();
        let agent = Process::spawn(qkdkem().args(["agent", "--config"]).arg(path));
        agent.wait_for("listening on");
        self.run("qkdkem peer card >lyon.card");
        agent
    }

    fn send_card(&self, to: &Self) {
        let name = format!("{}.card", self.name);
        fs::copy(self.dir.join(&name), to.dir.join(&name)).unwrap();
    }

    /// Sends a branch's card, and has the hub add it.
    fn add_at(&self, hub: &Self) -> Output {
        self.send_card(hub);
        let added = run(&mut hub.command("qkdkem peer add lyon.card", self.name));
        added.succeeded().clone()
    }

    /// Sets a branch up, as far as it can by itself.
    fn open_branch(&self, hub: &Self) -> Process {
        self.run(&format!(
            "qkdkem init --sae-id lyon --kme https://kme.lyon.example {CREDENTIALS} --agent \
             --expansion 2m --program curl --only-peer hub --remote-address hub.example:8443 >fetch.sh"
        ));
        fs::copy(hub.dir.join("kme-ca.pem"), self.dir.join("ca.pem")).unwrap();
        let agent = self.start_agent();
        hub.send_card(self);
        self.run("qkdkem peer add hub.card");
        agent
    }

    fn fetch(&self) -> Output {
        run(&mut self.command("sh fetch.sh", self.name))
    }

    /// The IDs of the keys with `peer` in its audit log: those that were used, or else all.
    fn logged(&self, peer: &str, only_used: bool) -> BTreeSet<String> {
        let lines = audit::final_entries::<serde_json::Value>(&self.dir.join("audit.jsonl"));
        let lines = lines.unwrap().map(Result::unwrap);
        let lines = lines.filter(|it| it["peer"] == peer && (!only_used || it["result"] == "used"));
        lines
            .filter_map(|it| Some(it["key_id"].as_str()?.into()))
            .collect()
    }
}

fn give_credentials(lab: &Lab, name: &str, dir: &Path) {
    let site = lab.site(name);
    fs::create_dir(dir).unwrap();
    fs::set_permissions(dir, PermissionsExt::from_mode(0o755)).unwrap();
    for (from, to) in [
        (site.ca(), "kme-ca.pem"),
        (site.cert(), "sae.pem"),
        (site.key(), "sae.key"),
    ] {
        fs::copy(from, dir.join(to)).unwrap();
    }
}

/// Replaces a site's certificate at its KME with one for a new key, which ends in three days.
fn rotate_credentials(lab: &Lab, machine: &Machine) {
    let expiry = || {
        let status = at(&machine.dir, "status").text;
        status.split_once("cert on ").unwrap().1[..10].to_owned()
    };
    let before = expiry();
    let mut request = Command::new("openssl");
    request
        .env("OPENSSL_CONF", "/dev/null")
        .current_dir(&machine.dir);
    request.args(
        "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -days 3 -keyout new.key \
         -out new.pem -CA kme-ca.pem -CAkey ../ca.key -addext extendedKeyUsage=clientAuth -subj"
            .split(' '),
    );
    run(request.arg(format!("/CN={}", machine.name))).succeeded();
    machine.run("install -o qkdkem -m 600 new.key sae.key && install -m 644 new.pem sae.pem");
    machine.run("qkdkem reload");
    assert_ne!(expiry(), before);
    lab.site(machine.name).close_connections();
}

/// `pass` waits for more handshakes.
fn rotate_admission_key(lyon: &Machine, hub: &Machine, pass: impl Fn()) {
    let key = || {
        at(&lyon.dir, "admission-key --show admission.pem")
            .succeeded()
            .text
            .clone()
    };
    let is_in_use = |key: &str| {
        let list = hub.run("qkdkem peer list").text;
        let row = list
            .lines()
            .find(|it| it.contains(key.trim()))
            .expect(&list);
        let is_dated = row.ends_with('Z');
        assert_eq!(at(&hub.dir, "status").text.contains(key.trim()), is_dated);
        is_dated
    };
    let (old, old_file) = (key(), fs::read(lyon.dir.join("admission.pem")).unwrap());

    lyon.run("qkdkem admission-key --next && qkdkem peer card >lyon.card");
    pass();
    lyon.add_at(hub);
    pass();
    assert!(is_in_use(&old));
    lyon.run("qkdkem admission-key --switch && qkdkem peer card >lyon.card");
    pass();
    assert!(is_in_use(&key()) && !is_in_use(&old));
    lyon.add_at(hub)
        .says(&format!("{} is no longer admitted", old.trim()));
    pass();
    fs::write(lyon.dir.join("old.pem"), old_file).unwrap();
}

#[test]
fn a_network_is_built_rotated_pruned_and_audited_by_the_manual() {
    let lab = Lab::new(Spec::default().sites(["hub", "lyon", "nice"]));
    let west = Lab::new(Spec::default().sites(["hub", "brest"]));
    let port = free_port();
    let [mut hub, lyon, nice] = ["hub", "lyon", "nice"].map(|it| Machine::new(&lab, it, port));
    hub.run(&format!(
        "qkdkem init --sae-id hub --kme https://kme.hub.example {CREDENTIALS} --agent \
         --agent-allow nobody --expansion 2m --program nginx --local-address 0.0.0.0:8443 \
         --origin 127.0.0.1:8080 >/srv/web/nginx.conf"
    ));
    let mut agents = vec![hub.start_agent()];
    let nginx = "OPENSSL_CONF=/etc/qkdkem/openssl.cnf nginx -p /srv/web -c nginx.conf -e error.log";
    let _nginx = listen(&mut hub.command(nginx, ""), port);
    for branch in [&lyon, &nice] {
        agents.push(branch.open_branch(&hub));
        branch.fetch().failed();
        branch.add_at(&hub);
        branch.fetch().succeeded().says(ORIGIN_PAGE);
    }
    hub.run("qkdkem doctor --openssl-conf openssl.cnf")
        .says("2 peers must sign");
    lyon.run("qkdkem probe hub.example:8443 --cafile ca.pem --strict");

    let brest = Machine::new(&west, "brest", port);
    give_credentials(&west, "hub", &hub.dir.join("west"));
    hub.examples.push((
        "https://kme-west.hub.example",
        west.site("hub").url(Api::Etsi014),
    ));
    let fetched = &AtomicU64::new(0);
    thread::scope(|scope| {
        // The traffic ends with this closure, also if that fails.
        let (_running, end) = mpsc::channel::<()>();
        let lyon = &lyon;
        let traffic = scope.spawn(move || {
            while end.recv_timeout(Duration::from_millis(100)) == Err(RecvTimeoutError::Timeout) {
                lyon.fetch().succeeded().says(ORIGIN_PAGE);
                fetched.fetch_add(1, SeqCst);
            }
        });
        let pass = || {
            let wanted = fetched.load(SeqCst) + 2;
            until("lyon has fetched more", || {
                assert!(!traffic.is_finished());
                fetched.load(SeqCst) >= wanted
            });
        };

        agents.push(brest.open_branch(&hub));
        brest.send_card(&hub);
        hub.run(
            "qkdkem peer add brest.card --kme-section west --kme https://kme-west.hub.example \
             --ca west/kme-ca.pem --cert west/sae.pem --key west/sae.key",
        );
        brest.fetch().succeeded();
        for machine in [&hub, lyon] {
            rotate_credentials(&lab, machine);
            pass();
        }
        rotate_admission_key(lyon, &hub, pass);
        hub.run("qkdkem peer remove nice");
        pass();
    });

    nice.fetch().failed();
    let thief = lab.host("lyon").groups(TRIPLE);
    let thief = thief.with(&format!(
        "[admission]\nkey = {:?}",
        lyon.dir.join("old.pem")
    ));
    run(&mut thief.curl(port)).failed();
    agents[0].wait_for("is not signed by a listed key");

    for agent in agents {
        agent.signal(Signal::SIGTERM);
        agent.wait().succeeded();
    }
    for (lab, branch) in [(&lab, &lyon), (&lab, &nice), (&west, &brest)] {
        let (used, drawn) = (
            hub.logged(branch.name, true),
            hub.logged(branch.name, false),
        );
        assert_eq!(used, branch.logged("hub", true));
        assert!(branch.name == "lyon" || used.len() == 1);
        assert_eq!(
            lab.counts().link("hub", branch.name).drawn,
            drawn.len() as u64
        );
    }

    for machine in [&hub, &lyon, &nice, &brest] {
        let logs = hub.dir.join("logs").join(machine.name);
        fs::create_dir_all(&logs).unwrap();
        fs::copy(machine.dir.join("audit.jsonl"), logs.join("audit.jsonl")).unwrap();
    }
    let report = hub.run("qkdkem audit logs/*");
    let rows = report
        .text
        .lines()
        .filter(|it| it.starts_with("hub ") && it.contains(" lyon "));
    let rows = Vec::from_iter(rows.map(|it| Vec::from_iter(it.split_whitespace())));
    // A run across midnight has two rows. The first fetch and the probe came before the traffic.
    let sum = |column: usize| {
        rows.iter()
            .map(|it| it[column].parse::<u64>().unwrap())
            .sum::<u64>()
    };
    assert_eq!(
        [sum(3), sum(4)],
        [fetched.load(SeqCst) + 2; 2],
        "{}",
        report.text
    );
}
