//! `--key-file` and `--exec`, on loopback.

use std::collections::BTreeSet;
use std::fs;
use std::io::{self, Read};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::thread;

use base64::prelude::{BASE64_STANDARD, Engine};
use nix::sys::signal::Signal;
use qkdkem_tests::*;

use crate::gateway::{RENEWED, at, hosts, introduce, renewals};

fn start(host: &Host, peer: &str, flags: &[&str]) -> Process {
    let mut command = qkdkem();
    command.args(["wireguard", "--peer", peer]).args(flags);
    Process::spawn(command.arg("--config").arg(host.settings()))
}

/// Alice listens and keeps her key in a file. Bob has these flags.
fn connect([alice, bob]: &[Host; 2], flags: &[&str]) -> [Process; 2] {
    let file = format!("--key-file={}", alice.file("key").display());
    let listener = start(
        alice,
        "bob",
        &[&file, "--listen=127.0.0.1:0", "--max-age=6s"],
    );
    let address = listener.wait_for("listening on ");
    let caller = start(bob, "alice", &[&["--connect", &address], flags].concat());
    [listener, caller]
}

fn read(path: &Path) -> String {
    fs::read_to_string(path).unwrap_or_default()
}

#[test]
fn a_file_and_a_command_get_the_same_keys_which_are_nowhere_else() {
    side_by_side([Api::Etsi014, Api::Etsi004], |api| {
        let lab = Lab::new(Spec::default().api(api));
        let hosts = hosts(&lab, Host::without_pool);
        let (file, list, seen) = (
            hosts[0].file("key"),
            hosts[1].file("keys"),
            hosts[1].file("seen"),
        );
        let command = format!(
            "tee -a {list:?}; tail -n1 {list:?} >&2; cat /proc/$$/cmdline /proc/$$/environ >>{seen:?}"
        );
        let ends = connect(&hosts, &["--every=1s", "--exec", &command]);
        until("both have the fourth key or a later one", || {
            let (key, keys) = (read(&file), read(&list));
            assert!(key.is_empty() || key.len() == 45);
            keys.lines().count() >= 4 && !key.is_empty() && keys.ends_with(&key)
        });
        assert_eq!(file.metadata().unwrap().mode() & 0o777, 0o600);

        let before = renewals(&ends[1]);
        until("a key is new", || renewals(&ends[1]) > before);
        hosts[1].site.inject(Fault::Down);
        ends[0].wait_for("has reached --max-age");
        assert!(!file.exists());
        let list = read(&list);
        let keys = BTreeSet::from_iter(list.lines());
        assert_eq!(
            (keys.len(), hosts[1].used_keys().len()),
            (renewals(&ends[1]), keys.len())
        );
        for key in keys {
            let texts = [
                ends[0].text(),
                ends[1].text(),
                read(&seen),
                read(&hosts[0].file("jsonl")),
            ];
            assert!(!texts.concat().contains(key));
            for end in &ends {
                assert!(!search(end, &[b"--peer"]).is_empty());
                assert_gone(end, &BASE64_STANDARD.decode(key).unwrap(), "an end");
            }
        }

        hosts[1].site.clear_all();
        until("the file is back", || file.exists());
        let [listener, _] = ends;
        listener.signal(Signal::SIGTERM);
        listener.wait().succeeded();
        assert!(!file.exists());
    });
}

#[test]
fn a_command_that_fails_gets_a_new_key_and_a_wrong_path_loses_nothing() {
    let lab = Lab::default();
    let hosts = hosts(&lab, Host::without_pool);
    let flag = hosts[1].file("flag");
    let [_listener, caller] = connect(&hosts, &["--exec", &format!("test -e {flag:?}")]);
    caller.wait_for("the command of --exec has failed");
    fs::write(&flag, "a file of the user's").unwrap();
    caller.wait_for(RENEWED);

    for (path, expected) in [
        (hosts[0].file("key"), "another `qkdkem wireguard` has"),
        (flag.clone(), "is not a key file"),
        (lab.dir().into(), "is not a key file"),
        (hosts[1].file("none").join("key"), "check its directory"),
    ] {
        let flags = format!(
            "--peer alice --listen 127.0.0.1:0 --key-file {}",
            path.display()
        );
        for close in ["--close", ""] {
            at(&hosts[1], &format!("wireguard {flags} {close}"))
                .failed()
                .says(expected);
        }
    }
    assert_eq!(read(&flag), "a file of the user's");
    assert!(hosts[0].file("key").exists());
}

#[test]
fn a_rotated_admission_key_and_a_removed_peer_need_no_restart() {
    side_by_side([false, true], |has_agent| {
        let lab = crate::gateway::three_sites();
        let hosts = hosts(&lab, |it| if has_agent { it.with_agent("") } else { it });
        let _agents = hosts
            .each_ref()
            .map(|it| has_agent.then(|| Agent::start(it)));
        let ends = connect(&hosts, &["--every=1s", "--exec=true"]);
        let renews = || {
            let before = renewals(&ends[1]);
            until("keys are renewed", || renewals(&ends[1]) > before + 2);
        };
        renews();
        for (site, other) in [(&hosts[0], &hosts[1]), (&hosts[1], &hosts[0])] {
            for step in ["--next", "--switch"] {
                at(site, &format!("admission-key {step}")).succeeded();
                introduce(site, other);
            }
            renews();
        }
        at(&hosts[0], "peer remove bob").succeeded();
        ends[0].wait_for("\"bob\" is not a peer");
        until("the key is withdrawn", || !hosts[0].file("key").exists());
        introduce(&hosts[1], &hosts[0]);
        renews();
    });
}

#[test]
fn a_listener_with_another_admission_key_costs_no_key() {
    side_by_side(["server", "client"], |flow| {
        let lab = Lab::default();
        let hosts = hosts(&lab, |it| it.flow(flow).without_pool());
        replace_key(&hosts[0]);
        let ends = connect(&hosts, &["--exec=true"]);
        ends[1].wait_for("its admission key is not the one listed here");
        assert_eq!(lab.keys(), (0, 0));
    });
}

fn replace_key(host: &Host) {
    for step in ["--next", "--switch"] {
        at(host, &format!("admission-key {step}")).succeeded();
    }
}

/// Alice listens for bob there. Returns her address too.
fn listen(alice: &Host, address: &str) -> (Process, SocketAddr) {
    let listener = start(alice, "bob", &["--exec=true", "--listen", address]);
    let address = listener.wait_for("listening on ").parse().unwrap();
    (listener, address)
}

/// Has bob call a relay at this address.
fn call_relay(bob: &Host, address: &str) -> (Process, TcpListener) {
    let relay = TcpListener::bind(address).unwrap();
    let connect = format!("--connect={}", relay.local_addr().unwrap());
    (start(bob, "alice", &["--exec=true", &connect]), relay)
}

fn splice(near: &TcpStream, far: &TcpStream) {
    thread::scope(|scope| {
        for (mut from, mut to) in [(near, far), (far, near)] {
            scope.spawn(move || {
                let _ = io::copy(&mut from, &mut to);
                let _ = to.shutdown(Shutdown::Both);
            });
        }
    });
}

/// Otherwise a backup job at one site could be given the MACsec key of the other.
#[test]
fn a_call_that_is_led_to_another_of_the_sites_listeners_is_refused() {
    let lab = Lab::default();
    let [alice, bob] = hosts(&lab, Host::without_pool);
    let (listener, address) = listen(&alice, "127.0.0.1:0");
    let (caller, relay) = call_relay(&bob, "127.0.0.1:0");
    thread::spawn(move || {
        let near = relay.accept().unwrap().0;
        splice(&near, &TcpStream::connect(address).unwrap());
    });
    caller.wait_for("the other end has refused this one");
    assert_eq!((lab.keys(), renewals(&listener)), ((0, 0), 0));
}

/// Whoever is on the path can pass the challenges on, and then put another in the listener's place.
#[test]
fn tls_refuses_a_listener_that_has_the_qkd_key_and_another_admission_key() {
    let lab = Lab::default();
    let [alice, bob] = hosts(&lab, Host::without_pool);
    let impostor = lab.host("alice").without_pool();
    let key = impostor.file("pem");
    run(qkdkem().arg("admission-key").arg(&key)).succeeded();
    let impostor = impostor.with(&format!("[admission]\nkey = {key:?}"));
    introduce(&bob, &impostor);
    let (_listener, address) = listen(&alice, "127.0.0.1:0");
    let (other, other_address) = listen(&impostor, &format!("127.0.0.2:{}", address.port()));
    let (caller, relay) = call_relay(&bob, &format!("127.0.0.3:{}", address.port()));

    let pass_gate = |address| {
        let (near, far) = (relay.accept().unwrap().0, TcpStream::connect(address));
        let far = far.unwrap();
        for (from, mut to, len) in [(&far, &near, 56), (&near, &far, 120), (&far, &near, 65)] {
            // Bob hangs up on the impostor's signature.
            let mut bytes = vec![0; len];
            (&mut &*from).read_exact(&mut bytes).unwrap();
            let _ = io::copy(&mut &bytes[..], &mut to);
        }
        (near, far)
    };
    let (_, far) = pass_gate(other_address);
    let (near, _) = pass_gate(address);
    splice(&near, &far);
    caller.wait_for("invalid peer certificate");
    other.wait_for("no new key");
    assert_eq!(lab.keys(), (1, 1));
    assert_eq!([&caller, &other].map(renewals), [0; 2]);
}
