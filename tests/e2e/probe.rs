//! `qkdkem probe`. What `--strict` catches is in `downgrades.rs`.

use std::fs;
use std::io::{self, Read};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::thread;

use qkdkem_tests::*;
use serde_json::Value;

fn sites(lab: &Lab) -> [Service; 2] {
    ["alice", "bob"].map(|site| Service::new(lab, site, &OpenSsl::system()))
}

#[track_caller]
fn json(service: &Service, port: u16, flags: &[&str]) -> Value {
    let output = service
        .probe_command(port, flags)
        .arg("--json")
        .output()
        .unwrap();
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(
        output.status.code(),
        Some(if report["ok"] == true { 0 } else { 1 }),
        "{report}"
    );
    report
}

#[test]
fn it_reports_the_key_that_the_kmes_gave_out() {
    for (group, peer) in [(TRIPLE, Some("bob")), (PAPER, None)] {
        for flow in ["server", "client"] {
            let lab = Lab::default();
            let [alice, bob] = sites(&lab);
            alice.host.clone().flow(flow);
            let server = bob.s_server(&["-groups", group]);
            let report = json(
                &alice,
                server.port,
                &["--group", &group.to_uppercase(), "--strict"],
            );
            assert_eq!(lab.keys(), (1, 1), "the further checks spend no key");
            assert_eq!(report["ok"], true, "{report}");
            assert_eq!(
                ["group", "key_id", "flow", "peer"].map(|name| report[name].as_str()),
                [Some(group), Some(&lab.key_ids()[0]), Some(flow), peer],
            );
        }
    }
}

#[test]
fn it_counts_the_bytes_that_cross_the_wire() {
    let lab = Lab::default();
    let [alice, bob] = sites(&lab);
    let server = bob.s_server(&["-num_tickets", "0"]);
    let relay = TcpListener::bind("127.0.0.1:0").unwrap();
    let (port, upstream) = (
        relay.local_addr().unwrap().port(),
        ("127.0.0.1", server.port),
    );
    let counts = thread::spawn(move || {
        let (near, far) = (
            relay.accept().unwrap().0,
            TcpStream::connect(upstream).unwrap(),
        );
        let pass = |from: &TcpStream, mut to: &TcpStream| {
            let mut counted = from.take(u64::MAX);
            let _ = io::copy(&mut counted, &mut to).and(to.shutdown(Shutdown::Write));
            u64::MAX - counted.limit()
        };
        thread::scope(|scope| {
            let sent = scope.spawn(|| pass(&near, &far));
            let received = pass(&far, &near);
            [sent.join().unwrap(), received]
        })
    });
    let report = json(&alice, port, &[]);
    let [sent, received] = counts.join().unwrap();
    // After the handshake comes only the notice of closing, which s_server may leave out.
    const CLOSE_NOTIFY: u64 = 24;
    assert_eq!(report["bytes_sent"], sent - CLOSE_NOTIFY);
    assert!([0, CLOSE_NOTIFY].contains(&(received - report["bytes_received"].as_u64().unwrap())));
}

#[test]
fn a_classical_handshake_is_a_failure_or_a_comparison() {
    let lab = Lab::default();
    let [alice, bob] = sites(&lab);
    let bob = bob.unlocked();
    let (mixed, strict) = (
        bob.s_server(&["-groups", &format!("{TRIPLE}:X25519")]),
        bob.s_server(&[]),
    );
    alice
        .probe(mixed.port, &["--group", "X25519"])
        .failed()
        .says("takes no QKD key");

    let other = format!("--compare=127.0.0.1:{}", mixed.port);
    for (port, flag) in [(mixed.port, "--compare"), (strict.port, &other)] {
        let report = json(&alice, port, &[flag]);
        assert!(
            report["classical"]["group"]
                .as_str()
                .unwrap()
                .eq_ignore_ascii_case("x25519")
        );
        let sent = |it: &Value| it["bytes_sent"].as_u64().unwrap();
        assert!(
            sent(&report) - sent(&report["classical"]) > 1000,
            "an ML-KEM key is large: {report}"
        );
    }
    alice
        .probe(mixed.port, &["--compare"])
        .succeeded()
        .says("QKD adds");
    alice
        .probe(strict.port, &["--compare"])
        .succeeded()
        .says("no classical handshake");
}

#[test]
fn it_verifies_the_certificate() {
    let lab = Lab::default();
    let [alice, bob] = sites(&lab);
    let server = bob.s_server(&[]);
    let probe = |flags: &[&str]| alice.probe(server.port, flags);
    probe(&["--servername", "other.example"])
        .failed()
        .says("not trusted: hostname mismatch");
    probe(&["--servername", "127.0.0.2"])
        .failed()
        .says("not trusted: IP address mismatch");
    let stranger = Lab::default();
    probe(&["--cafile", stranger.site("bob").ca().to_str().unwrap()])
        .failed()
        .says("not trusted");
    probe(&["--cafile", "openssl.cnf"])
        .failed()
        .says("holds no certificate");
    probe(&["--cafile", "missing.pem"])
        .failed()
        .says("cannot read missing.pem");

    let from_windows = format!("\u{feff}{}", alice.read("ca.pem").replace('\n', "\r\n"));
    fs::write(alice.dir.join("windows.pem"), from_windows).unwrap();
    probe(&["--cafile", "windows.pem", "--servername", "localhost."]).succeeded();
}

#[test]
fn each_failure_names_its_cause_in_the_document() {
    let lab = Lab::default();
    let [alice, bob] = sites(&lab);
    let server = bob.s_server(&[]);
    let fails = |port, flags: &[&str], cause: &str| {
        let report = json(&alice, port, flags);
        assert!(
            report["qkd"] == false && report["error"].as_str().unwrap().contains(cause),
            "{report}"
        );
    };
    fails(
        server.port,
        &["--group", "qkd_typo"],
        "`qkdkem groups` lists",
    );
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    fails(
        silent.local_addr().unwrap().port(),
        &["--timeout", "300ms"],
        "timed out",
    );

    lab.site("bob").inject(Fault::DifferentKeys);
    fails(server.port, &[], "the two KMEs gave different keys");
    fs::write(alice.host.settings(), "sae = 1").unwrap();
    fails(server.port, &[], "qkdkem settings are missing or wrong");
}

#[test]
fn prometheus_takes_its_output_on_success_and_failure() {
    let lab = Lab::default();
    let [alice, bob] = sites(&lab);
    let server = bob
        .unlocked()
        .s_server(&["-groups", &format!("{TRIPLE}:X25519")]);
    let labels = format!("{{target=\"127.0.0.1:{}\",group=\"{TRIPLE}\"", server.port);
    for (flags, sample) in [
        (
            &["--compare"][..],
            format!("qkdkem_probe_success{labels}}} 1\n"),
        ),
        (
            &["--strict"],
            format!("qkdkem_probe_refused{labels},downgrade=\"classical\"}} 0\n"),
        ),
        (&["--group", "a\"b\\"], "\\\"b\\\\\"} 0\n".to_owned()),
    ] {
        let output = alice.probe(server.port, &[flags, &["--format", "prometheus"]].concat());
        let mut check = alice.command("promtool");
        Process::spawn_with_input(
            check.args(["check", "metrics"]),
            output.says(&sample).text.as_bytes(),
        )
        .wait()
        .succeeded();
    }
}

#[test]
fn it_refuses_an_only_peer_that_is_not_listed() {
    let lab = Lab::default();
    let [alice, bob] = sites(&lab);
    let server = bob.s_server(&[]);
    alice
        .probe(server.port, &["--only-peer", "carol"])
        .failed()
        .says("carol");
    alice
        .probe(server.port, &["--only-peer", "bob"])
        .succeeded();
    assert_eq!(lab.keys(), (1, 1));
}
