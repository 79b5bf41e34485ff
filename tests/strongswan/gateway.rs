//! A daemon in namespaces of its own, configured as `qkdkem init` says.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use qkdkem_tests::*;

use crate::release::Release;

/// Site N is at 192.0.2.N, and has the network 10.N.0.0/16.
const SITES: [&str; 3] = ["alice", "bob", "carol"];
const PLUGINS: &str =
    "openssl kdf nonce pem pkcs1 socket-default kernel-libipsec kernel-netlink vici";

/// A gateway that has not started yet.
pub(crate) struct Plan {
    pub(crate) host: Host,
    pub(crate) settings: PathBuf,
    pub(crate) release: &'static Release,
    pub(crate) daemon: PathBuf,
    pub(crate) plugin: PathBuf,
    /// Flags for `init`, besides those for a connection's addresses and first networks.
    pub(crate) flags: &'static [&'static str],
    /// What to replace in the recipe that it prints.
    edits: Vec<(String, String)>,
    /// More lines for the `charon` section of `strongswan.conf`.
    pub(crate) options: &'static str,
}

impl Plan {
    /// With the recommended method and no pool, so that each exchange draws exactly one key.
    pub(crate) fn new(lab: &Lab, site: &str, release: &'static Release) -> Self {
        Self::on(lab.host(site).without_pool(), release)
    }

    pub(crate) fn on(host: Host, release: &'static Release) -> Self {
        let plan = Self {
            settings: host.settings(),
            host,
            release,
            daemon: release.libraries().join("charon"),
            plugin: release.plugin().into(),
            flags: &[],
            edits: Vec::new(),
            options: "",
        };
        plan.replace("prfsha384-", &format!("prfsha384-{}", release.prefix))
    }

    pub(crate) fn replace(mut self, old: &str, new: &str) -> Self {
        self.edits.push((old.into(), new.into()));
        self
    }

    /// Runs `init` for a connection to site number `peer`, and returns the recipe.
    fn init(&self, peer: usize) -> String {
        let mut init = qkdkem();
        init.args(["init", "--force", "--program", "strongswan", "--config"])
            .arg(&self.settings);
        for (end, site) in [("local", number(self.host.site.sae_id())), ("remote", peer)] {
            init.arg(format!("--{end}-address=192.0.2.{site}"))
                .arg(format!("--{end}-net=10.{site}.0.0/16"));
        }
        init.args(self.flags).arg("--dir").arg(self.host.file("d"));
        let output = init.output().unwrap();
        assert!(output.status.success(), "{output:?}");
        let mut recipe = String::from_utf8(output.stdout).unwrap();
        for (old, new) in &self.edits {
            assert!(recipe.contains(old), "the recipe lacks {old}");
            recipe = recipe.replace(old, new);
        }
        recipe
    }

    /// Takes back the additional exchange that the recipe's comment suggests for 6.0.
    pub(crate) fn without_additional_exchange(self) -> Self {
        let additional = format!("prfsha384-{}", self.release.prefix);
        self.replace(&additional, "prfsha384-")
    }

    pub(crate) fn method(self, keyword: &str) -> Self {
        self.replace(TRIPLE, keyword)
    }

    /// Starts the daemon with its own `/run` and its own directory of plugins.
    pub(crate) fn start(self) -> Gateway {
        let (dir, namespace) = (self.host.file("d"), Namespace::default());
        let (name, libraries) = (self.host.site.sae_id(), self.release.libraries());
        let number = number(name);
        // For qkdkem.conf, which is the same whatever the peer.
        self.init(if number == 2 { 1 } else { 2 });
        namespace.forward(self.host.site.address(Api::Etsi014));
        namespace.forward(self.host.site.address(Api::Etsi004));
        namespace.run(&format!(
            "ip address add 10.{number}.0.1/32 dev lo
             cd {dir:?}; mkdir plugins private x509 x509ca
             for it in {PLUGINS}; do cp {libraries:?}/plugins/libstrongswan-$it.so plugins; done
             ln -s {plugin:?} plugins/libstrongswan-qkdkem.so
             # AppArmor would keep a daemon at Debian's path out of this directory.
             cp {daemon:?} charon
             cp ../ca.pem x509ca
             openssl req -x509 -config /dev/null -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc \
                 -keyout private/site.pem -out x509/site.pem -CA ../ca.pem -CAkey ../../ca.key \
                 -subj /CN={name} -addext subjectAltName=DNS:{name}.example",
            daemon = self.daemon,
            plugin = self.plugin,
        ));
        fs::write(
            dir.join("strongswan.conf"),
            strongswan_conf(&dir, self.options),
        )
        .unwrap();

        let script = format!(
            "mount -t tmpfs none /run; mount --bind plugins {libraries:?}/plugins; exec ./charon"
        );
        let mut charon = namespace.command("unshare");
        charon
            .args(["--mount", "sh", "-ec", &script])
            .current_dir(&dir);
        let daemon = Process::spawn(charon.env("STRONGSWAN_CONF", dir.join("strongswan.conf")));
        daemon.wait_for("worker threads");
        Gateway {
            daemon,
            namespace,
            plan: self,
        }
    }
}

/// As on Debian, plugins are turned on one by one. Here the first listed is loaded first.
fn strongswan_conf(dir: &Path, options: &str) -> String {
    let load = |(name, priority)| format!("{name} {{ load = {priority} }}\n");
    let plugins = String::from_iter(PLUGINS.split(' ').zip((2..100).rev()).map(load));
    let dir = dir.display();
    format!(
        "include {dir}/qkdkem.conf
        charon {{
            load_modular = yes
            plugins {{
                {plugins}
                vici {{ socket = unix://{dir}/vici }}
            }}
            filelog {{ stderr {{ flush_line = yes }} }}
            {options}
        }}
        swanctl {{ load = openssl pem pkcs1 }}\n"
    )
    .replace(" }", "\n}")
}

fn number(site: &str) -> usize {
    SITES.iter().position(|it| *it == site).unwrap() + 1
}

pub(crate) struct Gateway {
    pub(crate) daemon: Process,
    pub(crate) namespace: Namespace,
    pub(crate) plan: Plan,
}

/// Starts two gateways, with a wire between them and each other's connection loaded.
pub(crate) fn pair(a: Plan, b: Plan) -> (Gateway, Gateway) {
    let (a, b) = (a.start(), b.start());
    a.join(&b);
    (a, b)
}

impl Gateway {
    fn name(&self) -> &str {
        self.plan.host.site.sae_id()
    }

    pub(crate) fn join(&self, peer: &Self) {
        self.wire(peer);
        self.load(peer).succeeded();
        peer.load(self).succeeded();
    }

    /// No route over it leads to the networks behind, so a ping can only take the tunnel.
    pub(crate) fn wire(&self, peer: &Self) {
        Namespace::wire([self, peer].map(|it| (&it.namespace, it.name(), number(it.name()))));
        for (end, other) in [(self, peer), (peer, self)] {
            end.daemon
                .wait_for(&format!("interface {} activated", other.name()));
        }
    }

    /// Adds the recipe's connection to `peer`, under that name.
    pub(crate) fn load(&self, peer: &Self) -> Output {
        let recipe = self
            .plan
            .init(number(peer.name()))
            .replace("    qkd {", &format!("    {} {{", peer.name()))
            .replace("bob.example", "REMOTE")
            .replace("alice.example", &format!("{}.example", self.name()))
            .replace("REMOTE", &format!("{}.example", peer.name()));
        let file = self.plan.host.file("d").join("swanctl.conf");
        fs::write(
            &file,
            fs::read_to_string(&file).unwrap_or_default() + &recipe,
        )
        .unwrap();
        run(&mut self.swanctl("--load-all"))
    }

    pub(crate) fn apply_guards(&self) {
        self.namespace.apply_guards(&self.plan.host.file("d"));
    }

    /// Gives both ends a default route over their wire, which leads around the tunnel.
    pub(crate) fn add_default_routes(&self, peer: &Self) {
        for (end, other) in [(self, peer), (peer, self)] {
            let (here, there, wire) = (number(end.name()), number(other.name()), other.name());
            end.namespace.run(&format!(
                "ip route add default via 192.0.2.{there}
                 ip address add 2001:db8::{here}/64 dev {wire} nodad
                 ip route add default via 2001:db8::{there}"
            ));
        }
    }

    fn swanctl(&self, arguments: &str) -> Command {
        let dir = self.plan.host.file("d");
        let mut swanctl = self.namespace.command("swanctl");
        swanctl
            .env("STRONGSWAN_CONF", dir.join("strongswan.conf"))
            .env("SWANCTL_DIR", &dir);
        swanctl.args(arguments.split(' '));
        swanctl.arg(format!("--uri=unix://{}/vici", dir.display()));
        swanctl
    }

    pub(crate) fn initiate(&self, peer: &Self) -> Output {
        run(&mut self.swanctl(&format!("--initiate --child net --ike {}", peer.name())))
    }

    /// Brings the tunnel up, and pings through it.
    #[track_caller]
    pub(crate) fn connect(&self, peer: &Self) {
        self.initiate(peer).succeeded();
        self.ping(peer).succeeded();
    }

    /// Checks that the tunnel does not come up.
    #[track_caller]
    pub(crate) fn fail_to_connect(&self, peer: &Self) {
        self.initiate(peer).failed();
        for end in [self, peer] {
            assert_eq!(end.associations(Sa::Ike), [""; 0]);
        }
        // The trap still takes packets to the daemon, which drops them.
        self.route_to(peer).succeeded().says("dev ipsec0");
    }

    pub(crate) fn ping(&self, peer: &Self) -> Output {
        let [from, to] = [self, peer].map(|it| format!("10.{}.0.1", number(it.name())));
        run(self
            .namespace
            .command("ping")
            .args(["-c1", "-w60", "-I", &from, &to]))
    }

    /// Where the kernel would send that ping.
    pub(crate) fn route_to(&self, peer: &Self) -> Output {
        let [from, to] = [self, peer].map(|it| format!("10.{}.0.1", number(it.name())));
        run(self
            .namespace
            .command("ip")
            .args(["route", "get", &to, "from", &from]))
    }

    pub(crate) fn ask_for_rekey(&self, peer: &Self, sa: Sa) {
        let which = match sa {
            Sa::Ike => format!("--rekey --ike {}", peer.name()),
            Sa::Child => "--rekey --child net".into(),
        };
        run(&mut self.swanctl(&which)).succeeded();
    }

    /// Waits until both ends have replaced their only SA of this kind, and pings through the tunnel.
    #[track_caller]
    pub(crate) fn rekey(&self, peer: &Self, sa: Sa) {
        let before = [self, peer].map(|end| (end, end.only(sa)));
        self.ask_for_rekey(peer, sa);
        for (end, old) in before {
            end.wait_until_replaced(sa, &old);
        }
        self.ping(peer).succeeded();
    }

    #[track_caller]
    pub(crate) fn wait_until_replaced(&self, sa: Sa, old: &str) {
        until(
            "the SA is replaced",
            || matches!(&self.associations(sa)[..], [new] if new != old),
        );
    }

    /// Its SA of this kind, of which it must have exactly one.
    #[track_caller]
    pub(crate) fn only(&self, sa: Sa) -> String {
        let mut all = self.associations(sa);
        assert_eq!(all.len(), 1, "{all:?}");
        all.remove(0)
    }

    /// The headings of the SAs that are in use or being replaced, up to their unique numbers.
    pub(crate) fn associations(&self, sa: Sa) -> Vec<String> {
        let list = run(&mut self.swanctl("--list-sas"));
        let mark = match sa {
            Sa::Ike => ", IKEv2,",
            Sa::Child => ", reqid ",
        };
        let is_live = |line: &&str| {
            ["ESTABLISHED", "INSTALLED", "REKEY", "DELETING"]
                .iter()
                .any(|it| line.contains(it))
        };
        let lines = list
            .succeeded()
            .text
            .lines()
            .filter(|line| line.contains(mark));
        Vec::from_iter(
            lines
                .filter(is_live)
                .map(|it| it.split(',').next().unwrap().into()),
        )
    }

    /// Waits for a line of the plugin's in the daemon's log.
    #[track_caller]
    pub(crate) fn logs(&self, text: &str) {
        self.daemon.wait_for(&format!("qkdkem: {TRIPLE}: {text}"));
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Sa {
    Ike,
    Child,
}
