//! The lock, on every version of OpenSSL. `programs/` runs each recipe under it.

use std::fs;

use qkdkem_tests::*;
use serde_json::Value;

const PAGE: &str = "200 ok";

/// Leaves the lock as the file's only guard, as a program does that sets its own versions.
fn lock_alone(service: Service) -> Service {
    service.cnf_line("ssl_conf", "")
}

fn append(service: &Service, lines: &str) {
    let cnf = service.read("openssl.cnf") + lines;
    fs::write(service.dir.join("openssl.cnf"), cnf).unwrap();
}

/// The doctor's verdict on one check, and its words.
fn verdict(service: &Service, check: &str) -> String {
    let mut doctor = service.command(qkdkem().get_program().to_str().unwrap());
    doctor.args(["doctor", "--json", "--config"]);
    let output = doctor.arg(service.host.settings()).output().unwrap();
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    let mut checks = report["checks"].as_array().unwrap().iter();
    let found = checks
        .find(|it| it["check"] == check)
        .unwrap_or_else(|| panic!("{report}"));
    format!(
        "{}: {}",
        found["verdict"].as_str().unwrap(),
        found["message"]
    )
}

#[test]
fn no_other_key_exchange_works_in_either_role() {
    for openssl in OpenSsl::all() {
        let lab = Lab::default();
        let service = |site| Service::new(&lab, site, &openssl);
        let (locked, ordinary) = (lock_alone(service("bob")), service("alice").classical());
        let unlocked = lock_alone(service("bob").unlocked());
        let mut ways = vec![
            "-groups X25519",
            "-groups P-256",
            "-groups ffdhe2048",
            "-groups X25519 -propquery provider=default",
            "-tls1_2 -cipher AES128-GCM-SHA256",
            "-tls1_2 -cipher AES128-GCM-SHA256 -propquery provider=default",
            "-tls1_2 -cipher ECDHE-RSA-AES128-GCM-SHA256",
        ];
        if openssl.name != "system" {
            // Some systems' builds lack these.
            ways.extend([
                "-groups X25519MLKEM768",
                "-tls1_2 -cipher DHE-RSA-AES128-GCM-SHA256",
            ]);
        }
        for way in ways {
            let flags = Vec::from_iter(way.split(' '));
            let elsewhere = ordinary.s_server(&flags);
            for (end, connects) in [(&unlocked, true), (&locked, false)] {
                let as_client = end.s_client(elsewhere.port, &flags);
                let as_server = ordinary.s_client(end.s_server(&flags).port, &flags);
                for output in [as_client, as_server] {
                    assert_eq!(
                        output.text.contains(PAGE),
                        connects,
                        "{} {way}: {}",
                        openssl.name,
                        output.text
                    );
                }
            }
        }
        assert_eq!(lab.keys(), (0, 0));
    }
}

#[test]
fn a_list_with_other_groups_first_still_gives_qkd_and_passes_the_probe() {
    for openssl in OpenSsl::all() {
        let lab = Lab::default();
        let [alice, bob] =
            ["alice", "bob"].map(|site| lock_alone(Service::new(&lab, site, &openssl)));
        append(&bob, "[provider_section]\nlegacy = null_section\n");
        let flags = ["-groups", &format!("X25519:P-256:{TRIPLE}")];
        let server = bob.s_server(&flags);
        alice.s_client(server.port, &flags).says(PAGE);
        assert_eq!(lab.keys(), (1, 1));
        // The server answers a TLS 1.2 hello, but cannot finish that handshake.
        alice.probe(server.port, &["--strict"]).succeeded();
        server.wait_for("this process is locked to QKD: TLS 1.2 and older");
        assert!(server.text().contains("--allow-other-tls"));
    }
}

#[test]
fn without_the_module_there_is_no_tls() {
    for openssl in OpenSsl::all() {
        let lab = Lab::default();
        let server = Service::new(&lab, "bob", &openssl)
            .classical()
            .s_server(&[]);
        let alice =
            Service::new(&lab, "alice", &openssl).cnf_line("module", "module = /missing.so");
        let alice = lock_alone(alice);
        for way in [
            "",
            " -provider default",
            " -provider default -propquery provider=default",
        ] {
            let flags = format!("-groups X25519{way}");
            let output = alice.s_client(server.port, &Vec::from_iter(flags.split(' ')));
            output.failed().says("library has no ciphers");
        }
    }
}

#[test]
fn socat_fails_since_it_sets_its_own_group() {
    let lab = Lab::default();
    let service = |site| Service::new(&lab, site, &OpenSsl::system());
    let server = service("bob").classical().s_server(&[]);
    let fetch = |client: Service| {
        let mut socat = client.command("socat");
        socat.args([
            "-t60",
            "-",
            &format!("OPENSSL:127.0.0.1:{},cafile=ca.pem", server.port),
        ]);
        Process::spawn_with_input(&mut socat, b"GET / HTTP/1.0\r\n\r\n").wait()
    };
    fetch(service("alice").unlocked()).says(PAGE);
    fetch(service("alice")).failed().says("no suitable groups");
    fetch(service("alice").cnf_line("module", "module = /missing.so")).failed();

    let ordinary = service("alice").classical();
    for (bob, serves) in [(service("bob").unlocked(), true), (service("bob"), false)] {
        let (mut socat, port) = (bob.command("socat"), free_port());
        socat.arg(format!(
            "OPENSSL-LISTEN:{port},bind=127.0.0.1,fork,cert=site.pem,verify=0"
        ));
        let _socat = listen(socat.arg("SYSTEM:read line; echo 200 ok"), port);
        assert_eq!(ordinary.s_client(port, &[]).text.contains(PAGE), serves);
    }
}

#[test]
fn another_providers_group_is_closed_or_named() {
    for openssl in OpenSsl::all() {
        let lab = Lab::default();
        let with_provider = |service: Service, name| {
            let mut cc = Service::new(&lab, "bob", &OpenSsl::system())
                .classical()
                .command("cc");
            let module = service.dir.join("other.so");
            cc.args(["-Wall", "-Werror", "-shared", "-fPIC", "-o"])
                .arg(&module);
            run(cc.arg(root().join("tests/c/other_provider.c"))).succeeded();
            let section = format!("[other]\nmodule = {}\nactivate = 1\n", module.display());
            let line = format!("{name} = other\nbase = base\n[base]\nactivate = 1\n");
            append(&service, &format!("{section}[provider_section]\n{line}"));
            service
        };
        let service = |site| Service::new(&lab, site, &openssl);
        let flags = ["-groups", &format!("{TRIPLE}:novel")];
        let open = with_provider(service("bob").unlocked(), "other").s_server(&flags);
        let closed = with_provider(service("bob"), "other").s_server(&flags);
        let alice = service("alice");
        alice
            .probe(open.port, &["--strict"])
            .failed()
            .says("it accepts the group 0x6399");
        alice.probe(closed.port, &["--strict"]).succeeded();

        let found = verdict(&with_provider(service("bob"), "0"), "openssl.cnf");
        assert!(
            found.starts_with("failed") && found.contains("leaves open novel"),
            "{found}"
        );
    }
}

#[test]
fn the_doctor_says_whether_a_file_locks() {
    for openssl in OpenSsl::all() {
        let lab = Lab::default();
        let service = || Service::new(&lab, "bob", &openssl);
        // In this flow, a client's hello alone would draw a key.
        let resuming = service();
        resuming.host.clone().flow("client");
        append(&resuming, "Options = AllowNoDHEKEX\n");
        for (service, check, begins, words) in [
            (service(), "lock", "ok", "--allow-other-tls"),
            (service(), "openssl.cnf", "ok", "nothing without QKD"),
            (service().unlocked(), "lock", "warning", "does not lock"),
            (
                resuming,
                "openssl.cnf",
                "failed",
                "resume without a new key",
            ),
        ] {
            let found = verdict(&service, check);
            assert!(
                found.starts_with(begins) && found.contains(words),
                "{}: {found}",
                openssl.name
            );
        }
        assert_eq!(lab.keys(), (0, 0));
    }
}
