//! OpenVPN between two network namespaces. Each reaches its KME through an agent's socket.

use std::path::Path;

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
fn without_the_recipes_route_packets_go_around_a_tunnel_that_is_down() {
    if !can_run() {
        return;
    }
    let lab = Lab::default();
    let mut client = End::new(&lab, "alice", "openvpn-client", Setup::NoModule);
    client.text = client.text.replace("ip route add", "true");
    assert!(carries(
        &client,
        &End::new(&lab, "bob", "openvpn", Setup::Qkd)
    ));
    assert_eq!(lab.keys(), (0, 0));
}

struct Tunnel {
    client: Peer,
    _server: Peer,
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
             ip route add default via {OUTSIDE}",
            far.id()
        ));
        far.run(&format!(
            "ip address add {OUTSIDE}/24 dev wire; ip link set wire up"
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
            _server: server,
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
        let (_, route) = end.text.split_once("at boot: ").unwrap();
        namespace.run(route.lines().next().unwrap());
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
