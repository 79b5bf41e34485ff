//! A site in namespaces of its own, configured by `qkdkem init` and run as the package's unit says.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use qkdkem_tests::*;

/// Site N is at 192.0.2.N, and at 10.N.0.1 inside the tunnel. Of two, the earlier one listens.
const SITES: [&str; 3] = ["alice", "bob", "carol"];
pub(crate) const RENEWED: &str = "is in place";
/// How soon traffic must be back after a fault.
pub(crate) const RECOVERY: Duration = Duration::from_secs(15);

pub(crate) fn can_run() -> bool {
    let is_there = |path: &str| Path::new(path).exists();
    have(
        is_root() && is_there("/dev/net/tun"),
        "root and /dev/net/tun",
    ) && have(can_unshare_mounts(), "mounts of its own")
        && have(
            is_there("/usr/bin/wireguard-go"),
            "scripts/setup.sh test-wireguard",
        )
}

pub(crate) fn three_sites() -> Lab {
    Lab::new(Spec::default().sites(SITES))
}

/// Runs `qkdkem` with a host's settings.
#[track_caller]
pub(crate) fn at(host: &Host, line: &str) -> Output {
    let mut command = qkdkem();
    command.env("QKDKEM_CONFIG", host.settings());
    run(command.args(line.split_whitespace()))
}

#[track_caller]
pub(crate) fn introduce(from: &Host, to: &Host) {
    let card = from.file("card");
    fs::write(&card, &at(from, "peer card").succeeded().text).unwrap();
    at(to, &format!("peer add {}", card.display())).succeeded();
}

/// Hosts at the first sites, each with the others' cards.
pub(crate) fn hosts<const N: usize>(lab: &Lab, adjust: impl Fn(Host) -> Host) -> [Host; N] {
    let hosts = std::array::from_fn(|number| {
        let host = adjust(lab.host(SITES[number]));
        let key = host.file("pem");
        run(qkdkem().arg("admission-key").arg(&key)).succeeded();
        host.with(&format!("[admission]\nkey = {key:?}\nrequired = true"))
    });
    for from in &hosts {
        let others = hosts.iter().filter(|it| it.settings() != from.settings());
        others.for_each(|to| introduce(from, to));
    }
    hosts
}

pub(crate) fn renewals(process: &Process) -> usize {
    process.text().matches(RENEWED).count()
}

pub(crate) struct Gateway {
    /// Its process group has wireguard-go.
    interface: Option<Process>,
    pub(crate) namespace: Namespace,
    pub(crate) host: Host,
    pub(crate) public_key: String,
}

/// Alice and bob, whose interfaces are up.
pub(crate) fn pair(lab: &Lab, adjust: impl Fn(Host) -> Host) -> [Gateway; 2] {
    let mut pair = hosts(lab, adjust).map(Gateway::new);
    pair[0].join(&pair[1]);
    pair.iter_mut().for_each(Gateway::up);
    pair
}

impl Gateway {
    pub(crate) fn new(host: Host) -> Self {
        let namespace = Namespace::with_own_run();
        namespace.forward(host.site.address(Api::Etsi014));
        let mut gateway = Self {
            interface: None,
            namespace,
            host,
            public_key: String::new(),
        };
        gateway.public_key = gateway.init("--remote-net 10.9.0.0/16");
        gateway
    }

    pub(crate) fn name(&self) -> &str {
        self.host.site.sae_id()
    }

    fn number(&self) -> usize {
        SITES.iter().position(|it| *it == self.name()).unwrap() + 1
    }

    pub(crate) fn inside(&self) -> String {
        format!("10.{}.0.1", self.number())
    }

    pub(crate) fn file(&self) -> PathBuf {
        self.host.file("d").join("wg0.conf")
    }

    fn init(&self, flags: &str) -> String {
        let mut init = qkdkem();
        init.args(["init", "--program", "wireguard", "--config"]);
        init.arg(self.host.settings())
            .arg("--dir")
            .arg(self.host.file("d"));
        init.arg(format!("--local-net={}/32", self.inside()));
        let output = init.args(flags.split_whitespace()).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        String::from_utf8(output.stdout).unwrap().trim().into()
    }

    /// Lays a wire, and adds each to the other's files. This end does not know the other's address.
    pub(crate) fn join(&self, caller: &Self) {
        Namespace::wire([self, caller].map(|it| (&it.namespace, it.name(), it.number())));
        for (end, peer, side) in [(self, caller, "local"), (caller, self, "remote")] {
            end.init(&format!(
                "--only-peer {} --public-key {} --remote-net 10.{}.0.0/16 --{side}-address 192.0.2.{} \
                 --key-port {}",
                peer.name(),
                peer.public_key,
                peer.number(),
                self.number(),
                51819 + caller.number(),
            ));
            end.namespace.apply_guards(&end.host.file("d"));
        }
    }

    pub(crate) fn up(&mut self) {
        let script = format!("wg-quick up {:?} && echo is up && exec cat", self.file());
        let process = Process::spawn(self.namespace.command("sh").args(["-c", &script]));
        process.wait_for("is up");
        self.interface = Some(process);
    }

    pub(crate) fn down(&mut self) {
        let script = format!("wg-quick down {:?}", self.file());
        self.namespace.run(&script);
        self.interface = None;
    }

    /// What `systemctl reload wg-quick@wg0` does.
    pub(crate) fn reload(&self) {
        let script = format!("wg syncconf wg0 <(wg-quick strip {:?})", self.file());
        self.namespace.run(&script);
    }

    /// What `wg show wg0 FIELD` says of a peer.
    pub(crate) fn show(&self, peer: &Self, field: &str) -> String {
        let output = run(self.namespace.command("wg").args(["show", "wg0", field]));
        let mut lines = output.succeeded().text.lines();
        let value = lines.find_map(|line| line.strip_prefix(&peer.public_key));
        value.unwrap().trim().into()
    }

    /// A line of the unit for `peer`, with the unit's capabilities and more `flags`.
    pub(crate) fn unit(&self, peer: &Self, line: &str, flags: &str) -> Command {
        let unit = root().join("packaging/systemd/qkdkem-wireguard@.service");
        let unit = fs::read_to_string(unit).unwrap();
        let value = |name| {
            let value = unit
                .lines()
                .find_map(|it| it.strip_prefix(name)?.strip_prefix('='));
            value.unwrap().trim_start_matches('-')
        };
        let capabilities = value("CapabilityBoundingSet")
            .replace(' ', "")
            .replace("CAP_", ",+");
        let drop_in = format!("qkdkem-wireguard@wg0-{}.conf", peer.name());
        let script = format!(
            "eval \"$(sed -n 's/^Environment=/export /p' {:?})\"
             exec setpriv --bounding-set=-all{} {} {flags}",
            self.host.file("d").join(drop_in),
            capabilities.to_lowercase(),
            value(line).replace("@BINDIR@/qkdkem", &format!("{:?}", built("qkdkem"))),
        );
        let mut command = self.namespace.command("bash");
        command.args(["-ec", &script]);
        command
    }

    pub(crate) fn start(&self, peer: &Self, flags: &str) -> Process {
        Process::spawn(&mut self.unit(peer, "ExecStart", flags))
    }

    /// Starts both ends, this one first, and waits for their first key and a ping.
    #[track_caller]
    pub(crate) fn connect(&self, caller: &Self, flags: &str) -> [Process; 2] {
        let listener = self.start(caller, flags);
        listener.wait_for("listening on");
        let ends = [listener, caller.start(self, flags)];
        for end in &ends {
            end.wait_for(RENEWED);
        }
        self.reaches(caller, Instant::now());
        ends
    }

    /// Checks that a ping gets through within 15 s of a fault's `end`.
    #[track_caller]
    pub(crate) fn reaches(&self, peer: &Self, end: Instant) {
        until("a ping gets through", || self.pings(peer));
        assert!(end.elapsed() < RECOVERY, "after {:?}", end.elapsed());
    }

    pub(crate) fn pings(&self, peer: &Self) -> bool {
        self.namespace.ping(&peer.inside(), 1).status.success()
    }

    /// Starts to count WireGuard's packets from `peer` that carry data, which a keepalive does not.
    pub(crate) fn count_data(&self, peer: &Self) -> impl Fn() -> u64 + use<'_> {
        let data = format!(
            "iifname {} udp dport 51820 udp length > 40 @th,64,8 4",
            peer.name()
        );
        self.namespace.count(peer.name(), &[data])
    }

    /// Has it drop the packets that arrive or leave and fit an nftables match.
    pub(crate) fn block(&self, what: &str) {
        self.namespace.run(&format!(
            "nft 'table inet block {{
                 chain in {{ type filter hook input priority 0; {what} drop; }}
                 chain out {{ type filter hook output priority 0; {what} drop; }}
             }}'"
        ));
    }

    pub(crate) fn unblock(&self) {
        self.namespace.run("nft delete table inet block");
    }
}

/// Checks that pings fail both ways, and that neither end sends data to the other meanwhile.
#[track_caller]
pub(crate) fn assert_closed(a: &Gateway, b: &Gateway) {
    let counts = [a.count_data(b), b.count_data(a)];
    let before = counts.each_ref().map(|it| it());
    assert!(!a.pings(b) && !b.pings(a));
    assert_eq!(counts.map(|it| it()), before);
}
