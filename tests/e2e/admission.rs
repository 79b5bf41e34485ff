//! Only a peer's own, fresh hellos may touch its keys.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::thread;

use qkdkem_tests::*;

use crate::drain::flood;

/// A new host at alice's site with a new admission key, and the key's public half.
fn signer(lab: &Lab) -> (Host, String) {
    let host = lab.host("alice").groups(TRIPLE);
    let key = host.file("pem");
    let made = run(qkdkem().arg("admission-key").arg(&key));
    let public = made.succeeded().text.lines().next().unwrap().to_owned();
    (host.with(&format!("[admission]\nkey = {key:?}")), public)
}

/// Has `server` admit alice by these keys alone.
fn admit(server: Host, keys: &[&str]) -> Host {
    server.edit(|text| {
        let rest: String = text
            .split_inclusive('\n')
            .filter(|it| !it.starts_with("admission"))
            .collect();
        rest.replace("[[peer]]\n", &format!("[[peer]]\nadmission = {keys:?}\n"))
    })
}

/// The record with the hello that a client sends.
fn record_hello(client: &Host) -> Vec<u8> {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    listener.set_nonblocking(true).unwrap();
    let _curl = Process::spawn(&mut client.curl(listener.local_addr().unwrap().port()));
    let mut accepted = None;
    until("the client connects", || {
        accepted = listener.accept().ok();
        accepted.is_some()
    });
    let (mut stream, mut record) = (accepted.unwrap().0, vec![0; 5]);
    stream.read_exact(&mut record).unwrap();
    record.resize(
        5 + usize::from(u16::from_be_bytes([record[3], record[4]])),
        0,
    );
    stream.read_exact(&mut record[5..]).unwrap();
    record
}

/// Sends a recorded hello `count` times, and says how often the answer was a handshake record.
fn replay(port: u16, record: &[u8], count: usize) -> usize {
    let is_answered = || {
        let (mut stream, mut kind) = (TcpStream::connect(("127.0.0.1", port)).unwrap(), [0]);
        stream
            .write_all(record)
            .and_then(|()| stream.read_exact(&mut kind))
            .unwrap();
        kind == [22]
    };
    (0..count).filter(|_| is_answered()).count()
}

#[test]
fn strangers_and_replays_draw_no_key_while_the_peer_connects() {
    for with_agent in [false, true] {
        let lab = Lab::default();
        let ((alice, public), (stranger, _)) = (signer(&lab), signer(&lab));
        let mut bob = admit(lab.host("bob"), &[&public]).groups(&format!("{TRIPLE}:{PAPER}"));
        if with_agent {
            bob = bob.with_agent_for_nginx();
        }
        let (agent, nginx) = (
            with_agent.then(|| Agent::start(&bob)),
            Nginx::start(&bob, 4),
        );
        let (wrong, good, port) = (record_hello(&stranger), record_hello(&alice), nginx.port);
        assert_eq!(replay(port, &good, 1), 1);

        thread::scope(|scope| {
            scope.spawn(|| assert_eq!(flood(port, 40), 0));
            scope.spawn(|| assert_eq!(replay(port, &wrong, 40), 0));
            scope.spawn(|| assert_eq!(replay(port, &good, 40), 0));
            for _ in 0..2 {
                run(&mut alice.curl(port)).succeeded();
            }
        });
        nginx.reload();
        agent.iter().for_each(Agent::reload);
        assert_eq!(replay(port, &good, 1), 0);
        assert!(!is_served(port, "alice", Some("an ID to look up")));

        // The paper's groups cannot carry a signature, even from the real peer.
        run(&mut alice.groups(PAPER).curl(port)).failed();
        for cause in [
            "is not signed;",
            "is not signed by a listed key",
            "was served before",
        ] {
            nginx.wait_for(cause);
        }
        let kme = lab.site("bob").counts();
        assert_eq!(
            (kme.keys.drawn, kme.requests.enc_keys, kme.requests.dec_keys),
            (3, 3, 0)
        );
        if let Some(agent) = agent {
            assert_eq!(agent.metric("key_exchanges_total", "\"admission\""), 123);
        }
    }
}

#[test]
fn a_key_is_rotated_through_reloads_without_a_refusal() {
    let lab = Lab::default();
    let ((alice, old), (next, new)) = (signer(&lab), signer(&lab));
    let retired = lab
        .host("alice")
        .groups(TRIPLE)
        .with(&format!("[admission]\nkey = {:?}", alice.file("pem")));
    let alice = alice.with_agent("");
    let bob = admit(lab.host("bob"), &[&old])
        .groups(TRIPLE)
        .with_agent("");
    let (alices_agent, bobs_agent) = (Agent::start(&alice), Agent::start(&bob));
    let server = OpenSsl::system().server(&bob, &[]);
    let connect = |host: &Host| run(&mut host.curl(server.port));
    connect(&alice).succeeded();
    connect(&next).failed();

    let bob = admit(bob, &[&old, &new]);
    bobs_agent.reload();
    connect(&alice).succeeded();

    let [from, to] = [&alice, &next].map(|host| format!("{:?}", host.file("pem")));
    let alice = alice.edit(|text| text.replace(&from, &to));
    alices_agent.reload();
    connect(&alice).succeeded();
    connect(&retired).succeeded();

    admit(bob, &[&new]);
    bobs_agent.reload();
    connect(&alice).succeeded();
    connect(&retired).failed();
}
