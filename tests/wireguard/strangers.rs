//! Others call the port.

use std::collections::VecDeque;
use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use qkdkem_tests::*;

use crate::gateway::*;

const PORT: &str = "192.0.2.1:51821";

/// Has a site call alice at this address.
fn call(from: &Gateway, alice: &Gateway, address: &str) -> Process {
    let mut command = from.namespace.command(built("qkdkem"));
    command.args(["wireguard", "wg0", "--peer", "alice", "--connect", address]);
    command.args(["--public-key", &alice.public_key, "--config"]);
    Process::spawn(command.arg(from.host.settings()))
}

/// All that bob sends in one renewal.
fn record(alice: &Gateway, bob: &Gateway) -> Vec<u8> {
    let relay = bob
        .namespace
        .enter(|| TcpListener::bind("127.0.0.1:1").unwrap());
    let caller = call(bob, alice, "127.0.0.1:1");
    let near = relay.accept().unwrap().0;
    let far = bob.namespace.enter(|| TcpStream::connect(PORT).unwrap());
    thread::scope(|scope| {
        scope.spawn(|| io::copy(&mut &far, &mut &near));
        scope.spawn(move || caller.wait_for(RENEWED));
        let (mut recorded, mut buffer) = (Vec::new(), [0; 4096]);
        while let Ok(len @ 1..) = (&near).read(&mut buffer) {
            (&far).write_all(&buffer[..len]).unwrap();
            recorded.extend(&buffer[..len]);
        }
        far.shutdown(std::net::Shutdown::Write).unwrap();
        recorded
    })
}

#[test]
fn a_replay_another_site_and_a_crowd_cost_no_key_and_delay_no_renewal() {
    if !can_run() {
        return;
    }
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, most, most).unwrap();
    let lab = three_sites();
    let mut sites = hosts::<3>(&lab, Host::without_pool).map(Gateway::new);
    sites[0].join(&sites[1]);
    sites[0].join(&sites[2]);
    sites.iter_mut().for_each(Gateway::up);
    let [alice, bob, carol] = &sites;
    let listener = alice.start(bob, "");
    listener.wait_for("listening on");
    let recorded = record(alice, bob);
    // A new process remembers no hello.
    drop(listener);
    let [listener, caller] = alice.connect(bob, "");
    let state = || ["preshared-keys", "latest-handshakes"].map(|it| alice.show(bob, it));
    let before = state();

    // The second is a hello without the signature and the challenge before it.
    for bytes in [
        &recorded[..],
        &recorded[120..],
        b"GET / HTTP/1.0\r\n\r\n".repeat(9).as_slice(),
    ] {
        let mut stream = bob.namespace.enter(|| TcpStream::connect(PORT).unwrap());
        stream.write_all(bytes).unwrap();
        let mut answer = Vec::new();
        let _ = stream.read_to_end(&mut answer);
        assert!(answer.len() <= 56, "it got more than the challenge");
    }
    listener.wait_for("refused a call from");
    call(carol, alice, PORT).wait_for("the other end has refused this one");
    assert_eq!(
        (state(), lab.keys(), renewals(&listener)),
        (before, (2, 2), 1)
    );
    assert_eq!(
        alice
            .host
            .audit()
            .iter()
            .filter(|it| it["result"] == "used")
            .count(),
        2
    );

    // A renewal ends while the listener still waits for strangers who came before it.
    drop(caller);
    let silent = [bob, carol].map(|site| {
        let mut stream = site.namespace.enter(|| TcpStream::connect(PORT).unwrap());
        stream.read_exact(&mut [0; 56]).unwrap();
        stream.set_nonblocking(true).unwrap();
        stream
    });
    bob.start(alice, "").wait_for(RENEWED);
    for mut stream in silent {
        let outcome = stream.read(&mut [0]).map_err(|it| it.kind());
        assert_eq!(outcome, Err(io::ErrorKind::WouldBlock));
    }

    // Each crowd is larger than the listener's room, and one is at bob's own address.
    let (is_over, began) = (AtomicBool::new(false), Instant::now());
    let is_on = || !is_over.load(Relaxed) && began.elapsed() < Duration::from_secs(60);
    let crowd = |size| {
        let mut open = VecDeque::new();
        while is_on() {
            let mut stream = TcpStream::connect(PORT).unwrap();
            let _ = stream.write_all(&recorded[..open.len() % 2]);
            open.push_back(stream);
            if open.len() > size {
                open.pop_front();
                thread::sleep(Duration::from_millis(10));
            }
        }
    };
    thread::scope(|scope| {
        for site in [bob, carol] {
            scope.spawn(|| site.namespace.enter(|| crowd(600)));
        }
        until("the listener is full", || {
            listener.descriptors().len() > 500
        });
        let (caller, data) = (bob.start(alice, "--every 1s"), alice.count_data(bob));
        until("there are five keys", || renewals(&caller) >= 5);
        bob.reaches(alice, Instant::now());
        assert!(data() > 0 && listener.descriptors().len() < 600);
        assert!(!caller.text().contains("no new key"));
        until("each key is a renewal", || {
            let count = 3 + renewals(&caller) as u64;
            lab.keys() == (count, count)
        });
        is_over.store(true, Relaxed);
    });
    assert_eq!(listener.text().matches("refused a call").count(), 1);
}
