//! OpenVPN between two network namespaces. Each reaches its KME through an agent's socket.

use std::path::Path;
use std::thread;

use nix::sys::signal::Signal;
use qkdkem_tests::*;

use super::SECRET;
use super::end::{End, Setup};

/// The server's address on the wire between the two, and in the tunnel.
const OUTSIDE: &str = "192.0.2.1";
const INSIDE: &str = "10.8.0.1";
const PRINT_DATAGRAMS: &str = "
import socket
udp = socket.socket(type=socket.SOCK_DGRAM)
udp.bind(('', 9))
print('listening')
while True: print(udp.recv(100).decode())
";

pub(super) fn can_run() -> bool {
    have(
        is_root() && Path::new("/dev/net/tun").exists(),
        "root and /dev/net/tun",
    )
}

/// Whether a packet gets through, by the tunnel or around it.
pub(super) fn carries(client: &End, server: &End) -> bool {
    Tunnel::new(client, server).carries(SECRET)
}

#[test]
fn each_renegotiation_takes_a_new_key() {
    if !can_run() {
        return;
    }
    let lab = Lab::default();
    let mut client = End::new(&lab, "alice", "openvpn-client", Setup::Qkd);
    let server = End::new(&lab, "bob", "openvpn", Setup::Qkd);
    client.text = client.text.replace("reneg-sec 3600", "reneg-sec 2");
    let tunnel = Tunnel::new(&client, &server);
    assert!(tunnel.carries("first"));
    until("two more keys are used", || lab.keys().1 >= 3);
    assert!(tunnel.carries("second"));
    let restarts = tunnel
        .client
        .openvpn
        .text()
        .matches("Peer Connection Initiated")
        .count();
    assert_eq!(restarts, 1);
}

#[test]
fn nothing_leaves_in_clear_while_either_end_is_stopped() {
    if !can_run() {
        return;
    }
    for outside in ["192.0.2.", "2001:db8::"] {
        let lab = Lab::default();
        let end = |site, program, here, there| {
            let mut end = End::new(&lab, site, program, Setup::Qkd);
            let flags = format!(
                "--program {program} --local-address {outside}{here} --remote-address {outside}{there} \
                 --local-net 10.{here}.0.0/16 --remote-net 10.{there}.0.0/16 --remote-net fd00:{there}::/48"
            );
            let (text, _) = end.init(&Vec::from_iter(flags.split(' ')));
            end.text = text.replace("keepalive 10 60", "keepalive 1 4");
            end
        };
        let alice = end("alice", "openvpn-client", 2, 1);
        let tunnel = Tunnel::new(&alice, &end("bob", "openvpn", 1, 2));
        let (Tunnel { client, server, .. }, far) = (&tunnel, ["10.1.1.2", "fd00:1::2"]);
        let (host, _far) = (
            client.namespace.host_behind(2),
            server.namespace.host_behind(1),
        );
        let in_clear = server.namespace.count_pings("wire");
        for address in far {
            host.ping(address, 60).succeeded();
        }

        let check_held_back = || {
            thread::scope(|scope| {
                for (from, address) in [&host, &client.namespace]
                    .map(|it| far.map(|to| (it, to)))
                    .concat()
                {
                    scope.spawn(move || assert!(!from.ping(address, 1).status.success()));
                }
            });
            assert_eq!(in_clear(), 0);
        };
        server.openvpn.signal(Signal::SIGKILL);
        client.openvpn.wait_for("process restarting");
        // While OpenVPN runs, the recipe alone must do, for routes that were added by hand.
        client.namespace.run("nft flush ruleset");
        check_held_back();
        client.namespace.apply_guards(&alice.dir);
        client.openvpn.signal(Signal::SIGKILL);
        check_held_back();

        client.namespace.run("nft flush ruleset");
        for address in far {
            let before = in_clear();
            until("a ping leaves in clear without the guard", || {
                host.ping(address, 1);
                in_clear() > before
            });
        }
    }
}

#[test]
fn init_refuses_networks_that_openvpn_cannot_carry() {
    let lab = Lab::default();
    let host = lab.host("alice");
    let too_many = String::from_iter((0..=100).map(|it| format!(" --remote-net=10.2.{it}.0/24")));
    for (flags, why) in [
        ("nginx --remote-net=10.2.0.0/16", "are for a tunnel"),
        (
            "openvpn-client --remote-address=10.2.0.1 --remote-net=10.2.0.0/16",
            "10.2.0.1/32 must be reached outside the tunnel",
        ),
        (&format!("openvpn{too_many}"), "at most 100 networks"),
    ] {
        let mut init = qkdkem();
        init.args(["init", "--program"]).args(flags.split(' '));
        init.arg("--config").arg(host.settings());
        run(init.arg("--dir").arg(host.file("d")))
            .failed()
            .says(why);
        assert!(!host.file("d").exists());
    }
}

struct Tunnel {
    client: Peer,
    server: Peer,
    receiver: Process,
    is_up: bool,
}

impl Tunnel {
    /// Waits until the tunnel is up or has failed.
    fn new(client: &End, server: &End) -> Self {
        let [near, far] = [(); 2].map(|()| Namespace::default());
        near.run(&format!(
            "ip link add wire type veth peer name wire netns {}
             ip address add 192.0.2.2/24 dev wire; ip link set wire up
             ip address add 2001:db8::2/64 dev wire nodad
             ip route add default via {OUTSIDE}; ip route add default via 2001:db8::1",
            far.id()
        ));
        far.run(&format!(
            "ip address add {OUTSIDE}/24 dev wire; ip link set wire up
             ip address add 2001:db8::1/64 dev wire nodad"
        ));
        let receiver = Process::spawn(far.command("python3").args(["-uc", PRINT_DATAGRAMS]));
        receiver.wait_for("listening");

        let server = Peer::start(server, far);
        until("the server listens or gives up", || {
            server.has_failed() || server.says("link remote")
        });
        let client = Peer::start(client, near);
        let is_up = || {
            [&client, &server]
                .iter()
                .all(|it| it.says("Initialization Sequence Completed"))
        };
        until("the tunnel is up or has failed", || {
            is_up() || client.has_failed() || server.has_failed()
        });
        eprintln!("{}{}", client.openvpn.text(), server.openvpn.text());
        Self {
            is_up: is_up(),
            client,
            server,
            receiver,
        }
    }

    fn carries(&self, text: &str) -> bool {
        let send = |text, to| format!("echo {text} >/dev/udp/{to}/9");
        if self.is_up {
            until("a packet gets through", || {
                self.client.namespace.run(&send(text, INSIDE));
                self.receiver.text().contains(text)
            });
            return true;
        }
        // A packet that goes around the tunnel arrives before the next one on the wire.
        let both = format!("{} || true; {}", send(text, INSIDE), send("last", OUTSIDE));
        self.client.namespace.run(&both);
        self.receiver.wait_for("last");
        self.receiver.text().contains(text)
    }
}

struct Peer {
    openvpn: Process,
    namespace: Namespace,
    _agent: Agent,
}

impl Peer {
    fn start(end: &End, namespace: Namespace) -> Self {
        let agent = Agent::start(&end.host.clone().with_agent(""));
        namespace.apply_guards(&end.dir);
        end.write("openvpn.conf", &end.text.replace("127.0.0.1", OUTSIDE));
        let mut openvpn = namespace.command("openvpn");
        openvpn
            .current_dir(&end.dir)
            .env("OPENSSL_CONF", end.dir.join("openssl.cnf"));
        Self {
            openvpn: Process::spawn(openvpn.arg("openvpn.conf")),
            namespace,
            _agent: agent,
        }
    }

    fn says(&self, text: &str) -> bool {
        self.openvpn.text().contains(text)
    }

    fn has_failed(&self) -> bool {
        !self.openvpn.is_running() || self.says("TLS handshake failed")
    }
}
