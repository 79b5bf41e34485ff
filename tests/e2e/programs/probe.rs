//! `qkdkem probe --starttls` and `--listen`, against the real programs.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::thread;

use qkdkem_tests::*;
use serde_json::Value;

use super::end::{End, Setup};
use super::{postfix, postgres};

/// The checks that the probe's subject has failed.
#[track_caller]
fn findings(output: &Output) -> Vec<String> {
    let json = &output.text[output.text.find('{').expect(&output.text)..];
    let report: Value = serde_json::from_str(json).expect(json);
    assert!(
        report["qkd"] == true && !json.contains("could not tell"),
        "{json}"
    );
    let checks = report["downgrades"].as_array().unwrap();
    assert!(checks.iter().any(|it| it["name"] == "plaintext"), "{json}");
    let failed = checks.iter().filter(|it| it["refused"] == false);
    let failed = Vec::from_iter(failed.map(|it| it["name"].as_str().unwrap().to_owned()));
    assert_eq!(output.status.success(), failed.is_empty());
    failed
}

#[track_caller]
fn of_server(lab: &Lab, port: u16, protocol: &str) -> Vec<String> {
    let (alice, before) = (Service::new(lab, "alice", &OpenSsl::system()), lab.keys().1);
    let output = alice.probe(port, &["--starttls", protocol, "--strict", "--json"]);
    assert_eq!(lab.keys().1, before + 1, "{}", output.text);
    findings(&output)
}

fn listening(flags: &str) -> (Process, u16) {
    let (mut probe, port) = (qkdkem(), free_port());
    probe.args([
        "probe",
        "--timeout",
        "60s",
        "--listen",
        &format!("127.0.0.1:{port}"),
    ]);
    let probe = Process::spawn(probe.args(flags.split_whitespace()));
    probe.wait_for("Listening on");
    (probe, port)
}

#[test]
fn starttls_checks_postgresql() {
    let lab = Lab::default();
    let older = End::new(&lab, "bob", "postgresql-stunnel", Setup::Qkd)
        .serve()
        .unwrap();
    assert_eq!(of_server(&lab, older.port, "postgres"), [""; 0]);
    if !postgres::have_18() {
        return;
    }
    let lab = Lab::default();
    let mut end = End::new(&lab, "bob", "postgresql", Setup::Qkd);
    assert_eq!(
        of_server(&lab, end.serve().unwrap().port, "postgres"),
        [""; 0]
    );
    end.text = end.text.replace(TRIPLE, &format!("{TRIPLE}:X25519"));
    end.init(&["--allow-other-tls"]);
    let lax = postgres::serve_with(&end, postgres::USUAL_HBA).unwrap();
    assert_eq!(
        of_server(&lab, lax.port, "postgres"),
        ["classical", "plaintext"]
    );
}

#[test]
fn starttls_checks_postfix() {
    if !postfix::can_run() {
        return;
    }
    for (level, expected) in [("=encrypt", &[][..]), ("=may", &["plaintext"])] {
        let lab = Lab::default();
        let mut end = End::new(&lab, "bob", "postfix", Setup::Qkd);
        end.text = end.text.replace("=encrypt", level);
        assert_eq!(of_server(&lab, end.serve().unwrap().port, "smtp"), expected);
    }
}

#[test]
fn starttls_names_what_a_server_does_wrong() {
    let lab = Lab::default();
    let alice = Service::new(&lab, "alice", &OpenSsl::system());
    for (protocol, answer, cause) in [
        ("postgres", "N".to_owned(), "TLS turned off"),
        ("postgres", "220 mail\r\n".to_owned(), "not PostgreSQL's"),
        ("smtp", "220 a\r\n250 b\r\n502 no\r\n".to_owned(), "502 no"),
        ("smtp", "220-a\r\n".repeat(101), "over 100 lines"),
        ("smtp", "2".repeat(1001), "over 1000 bytes"),
    ] {
        let server = TcpListener::bind("127.0.0.1:0").unwrap();
        let port = server.local_addr().unwrap().port();
        thread::spawn(move || {
            let mut stream = server.accept()?.0;
            stream.write_all(answer.as_bytes())?;
            stream.read_to_end(&mut Vec::new())
        });
        alice
            .probe(port, &["--starttls", protocol])
            .failed()
            .says(cause);
    }
}

#[test]
fn listen_says_what_a_client_would_accept() {
    let lab = Lab::default();
    let alice = Service::new(&lab, "alice", &OpenSsl::system()).unlocked();
    let lax = Service::new(&lab, "alice", &OpenSsl::system())
        .unlocked()
        .cnf_line("MinProtocol", "")
        .cnf_line("Protocol", "");
    let mixed = format!("{TRIPLE}:X25519");
    for (client, flags, expected) in [
        (&alice, &[][..], &[][..]),
        // The hello then spans three records.
        (&alice, &["-max_send_frag", "512"], &[]),
        (&alice, &["-groups", &mixed], &["classical"]),
        (&alice, &["-allow_no_dhe_kex"], &["resumption"]),
        (&lax, &[], &["tls1.2"]),
    ] {
        let (probe, port) = listening("--json --retry-wait 1ms");
        client
            .s_client(port, flags)
            .failed()
            .says("handshake failure");
        assert_eq!(findings(&probe.wait()), expected);
    }
    let (probe, port) = listening("--retry-wait 1ms");
    alice.classical().s_client(port, &[]).failed();
    probe.wait().failed().says("offers no QKD group");
    assert_eq!(lab.keys(), (0, 0));
}

#[test]
fn listen_sees_libpq_retry_in_plaintext() {
    let lab = Lab::default();
    for (mode, wait, expected) in [
        ("verify-full", "1s", &[][..]),
        ("prefer", "60s", &["plaintext"]),
    ] {
        let mut psql = End::new(&lab, "alice", "psql", Setup::Qkd);
        psql.text = psql.text.replace("verify-full", mode);
        let (probe, port) = listening(&format!("--json --starttls postgres --retry-wait {wait}"));
        assert!(!psql.send(port));
        assert_eq!(findings(&probe.wait()), expected);
    }
}

#[test]
fn listen_sees_whether_postfix_would_send_in_plaintext() {
    if !postfix::can_run() {
        return;
    }
    let lab = Lab::default();
    for (level, expected) in [("=secure", &[][..]), ("=may", &["plaintext"])] {
        let mut end = End::new(&lab, "alice", "postfix-client", Setup::Qkd);
        end.text = end.text.replace("=secure", level);
        end.text += "  -o smtp_tls_protocols=>=TLSv1.3\n";
        let (probe, port) = listening("--json --starttls smtp");
        let _postfix = postfix::post(&end, port);
        until("it sends again", || {
            run(end.command("postqueue").arg("-c").arg(&end.dir).arg("-f")).succeeded();
            !probe.is_running()
        });
        assert_eq!(findings(&probe.wait()), expected);
    }
}

#[test]
fn listen_names_what_is_no_hello() {
    let endless = [&[22, 3, 1, 0x40, 0, 1, 0xff][..], &[0xff; 0x3ffe]]
        .concat()
        .repeat(9);
    for (bytes, cause) in [
        (&b"GET / HTTP/1.0\r\n\r\n"[..], "spoke plaintext"),
        (&[22, 3, 1, 0, 0], "empty record"),
        (&[22, 3, 1, 0, 4, 2, 0, 0, 0], "is no hello"),
        (&endless, "over 131072 bytes"),
    ] {
        let (probe, port) = listening("");
        let mut stream = TcpStream::connect(("127.0.0.1", port)).unwrap();
        // The probe may stop reading.
        let _ = stream.write_all(bytes);
        probe.wait().failed().says(cause);
    }
    listening("--wait 1ms")
        .0
        .wait()
        .failed()
        .says("no hello came");
}
