//! The ways in which OpenSSL and its hosts drop QKD without a word. Each test shows that the
//! downgrade is real, and then that the policy *require* refuses it or that `probe` catches it. They
//! run without the lock, as under `--allow-other-tls`; `lock.rs` has its tests.

use qkdkem_tests::*;
use serde_json::Value;

use crate::recipes::builds;

const PAGE: &str = "200 ok";

/// The two lines that most guides give: a provider, and a list of groups.
fn naive(service: Service, groups: &str) -> Service {
    ["config_diagnostics", "MinProtocol", "Protocol", "0.Groups"]
        .iter()
        .fold(service, |service, start| service.cnf_line(start, ""))
        .cnf_line("1.Groups", &format!("Groups = {groups}"))
}

fn without_module(service: Service) -> Service {
    service.cnf_line("module", "module = /missing.so")
}

/// The checks of `probe --strict` that a server fails, though it does QKD.
#[track_caller]
fn caught(client: &Service, port: u16) -> Vec<String> {
    let output = client.probe(port, &["--strict", "--json"]);
    let report: Value = serde_json::from_str(&output.text).expect(&output.text);
    assert_eq!(report["qkd"], true, "{report}");
    assert!(!output.text.contains("could not tell"), "{report}");
    let failed = report["downgrades"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|it| it["refused"] == false);
    let failed = Vec::from_iter(failed.map(|it| it["name"].as_str().unwrap().to_owned()));
    assert_eq!(output.status.success(), failed.is_empty());
    failed
}

#[test]
fn tls_1_2_needs_no_group() {
    for openssl in OpenSsl::all() {
        let lab = Lab::default();
        let service = |site| Service::new(&lab, site, &openssl).unlocked();
        let (alice, ordinary) = (service("alice"), service("bob").classical());
        let (lax, old) = (
            naive(service("bob"), TRIPLE).s_server(&[]),
            ordinary.s_server(&["-tls1_2"]),
        );
        ordinary.s_client(lax.port, &["-tls1_2"]).says(PAGE);
        naive(service("alice"), TRIPLE)
            .s_client(old.port, &[])
            .says(PAGE);
        assert_eq!(lab.keys(), (0, 0));
        assert_eq!(caught(&alice, lax.port), ["tls1.2"]);

        let strict = service("bob").s_server(&[]);
        ordinary
            .s_client(strict.port, &["-tls1_2"])
            .failed()
            .says("alert protocol version");
        alice
            .s_client(old.port, &[])
            .failed()
            .says("alert protocol version");
        assert_eq!(caught(&alice, strict.port), [""; 0]);
    }
}

#[test]
fn programs_lower_the_minimum_version() {
    for openssl in builds() {
        let lab = Lab::default();
        let service = |site| Service::new(&lab, site, &openssl).unlocked();
        let (alice, bob) = (service("alice"), service("bob"));
        let conf =
            recipe("nginx.conf").replace("ssl_protocols TLSv1.3", "ssl_protocols TLSv1.2 TLSv1.3");
        assert_eq!(
            caught(&alice, bob.serve_text("nginx.conf", &conf).port),
            ["tls1.2"]
        );

        let old = service("bob").classical().s_server(&["-tls1_2"]);
        let minimum_only = service("alice").cnf_line("Protocol", "");
        for (name, strict, lax) in [
            ("curl.sh", "--tlsv1.3", "--tlsv1.2"),
            (
                "client.py",
                "TLSv1_3",
                "TLSv1_2; context.set_ciphers('DEFAULT')",
            ),
        ] {
            let text = recipe(name).replace(strict, lax);
            run(&mut minimum_only.prepare(name, &text, old.port, 0)).succeeded();
            run(&mut alice.prepare(name, &text, old.port, 0))
                .failed()
                .says("protocol version");
        }
    }
}

#[test]
fn the_provider_does_not_load() {
    for openssl in OpenSsl::all() {
        let lab = Lab::default();
        let service = |site| Service::new(&lab, site, &openssl).unlocked();
        let (alice, ordinary) = (service("alice"), service("bob").classical());
        // With a question mark, newer versions drop the name as quietly as 3.0 drops the line.
        let lax = without_module(naive(service("bob"), &format!("?{TRIPLE}:X25519"))).s_server(&[]);
        ordinary.s_client(lax.port, &[]).says(PAGE);
        alice
            .probe(lax.port, &[])
            .failed()
            .says("the server does not accept");

        // The peer offers everything, also the group that `openssl.cnf` falls back on.
        let everything = ["-groups", "X25519:P-256:brainpoolP256r1"];
        let broken = without_module(service("bob"));
        for version in ["-tls1_2", "-tls1_3"] {
            let flags = [&everything[..], &[version]].concat();
            broken
                .s_client(ordinary.s_server(&flags).port, &[])
                .failed();

            let usual = "s_server -www -accept 127.0.0.1:0 -cert server.pem -key server.key";
            let server = Process::spawn(broken.command("openssl").args(usual.split(' ')));
            until("it listens or gives up", || {
                !server.is_running() || server.text().contains("ACCEPT")
            });
            if server.is_running() {
                let port = server.wait_for("ACCEPT 127.0.0.1:").parse().unwrap();
                ordinary.s_client(port, &flags).failed().says("alert");
            } else {
                server.wait().failed().says("cmd=Groups");
            }
        }
        assert_eq!(lab.keys(), (0, 0));
    }
}

#[test]
fn nginx_ignores_the_groups_of_a_virtual_host() {
    for openssl in builds() {
        let lab = Lab::default();
        let [alice, bob] =
            ["alice", "bob"].map(|site| Service::new(&lab, site, &openssl).unlocked());
        let default = "server { listen 127.0.0.1:8443 ssl default_server; ssl_ecdh_curve X25519; ssl_protocols TLSv1.3; \
                       ssl_certificate server.pem; ssl_certificate_key server.key; access_log off; }";
        let conf = recipe("nginx.conf")
            .replace("ssl default_server;", "ssl; server_name qkd.localhost;")
            .replace("server {", &format!("{default}\nserver {{"));
        let nginx = bob.serve_text("nginx.conf", &conf);
        let ordinary = Service::new(&lab, "alice", &openssl).classical();
        let name = format!("qkd.localhost:{}", nginx.port);
        let mut curl = ordinary.command("curl");
        curl.args([
            "-q",
            "--cacert",
            "ca.pem",
            "--resolve",
            &format!("{name}:127.0.0.1"),
        ]);
        run(curl.arg(format!("https://{name}/"))).says(ORIGIN_PAGE);
        alice
            .probe(nginx.port, &["--servername", "qkd.localhost"])
            .failed()
            .says("the server does not accept");
        assert_eq!(lab.keys(), (0, 0));
    }
}

#[test]
fn a_ticket_resumes_without_a_key() {
    for openssl in OpenSsl::all() {
        let lab = Lab::default();
        let service = |site| Service::new(&lab, site, &openssl).unlocked();
        let (alice, bob, ordinary) = (
            service("alice"),
            service("bob"),
            service("alice").classical(),
        );
        let ticket = alice.dir.join("ticket.pem").display().to_string();
        let resumes = |server: &Server| {
            alice
                .s_client(server.port, &["-sess_out", &ticket])
                .says(PAGE);
            let keys = lab.keys();
            let output =
                ordinary.s_client(server.port, &["-sess_in", &ticket, "-allow_no_dhe_kex"]);
            assert_eq!(lab.keys(), keys);
            output.status.success() && output.text.contains("Reused, TLSv1.3")
        };
        let mixed = format!("{TRIPLE}:X25519");
        for (flags, failed) in [
            (&["-groups", &mixed][..], &["classical", "resumption"][..]),
            (&["-allow_no_dhe_kex"], &["resumption"]),
            (&[], &[]),
        ] {
            let server = bob.s_server(flags);
            assert_eq!(resumes(&server), !failed.is_empty(), "{flags:?}");
            assert_eq!(caught(&alice, server.port), failed);
        }
    }
}

#[test]
fn early_data_gets_no_fresh_key() {
    let lab = Lab::default();
    let [alice, bob] = ["alice", "bob"].map(|site| Service::new(&lab, site, &OpenSsl::system()));
    let conf = recipe("nginx.conf").replace("ssl_protocols", "ssl_early_data on; ssl_protocols");
    assert_eq!(
        caught(&alice, bob.serve_text("nginx.conf", &conf).port),
        ["early_data"]
    );
}

#[test]
fn a_server_takes_the_clients_first_share() {
    for openssl in OpenSsl::all() {
        let lab = Lab::default();
        let [alice, bob] =
            ["alice", "bob"].map(|site| Service::new(&lab, site, &openssl).unlocked());
        let keys_used = |server: &Server| {
            let before = lab.keys().0;
            alice
                .s_client(server.port, &["-groups", &format!("X25519:{TRIPLE}")])
                .says(PAGE);
            lab.keys().0 - before
        };
        let mixed = bob.s_server(&["-serverpref", "-groups", &format!("{TRIPLE}:X25519")]);
        assert_eq!(keys_used(&mixed), 0);
        assert_eq!(caught(&alice, mixed.port), ["classical", "resumption"]);
        assert_eq!(keys_used(&bob.s_server(&[])), 1);

        // *Prefer* picks QKD, or has said that it cannot promise to.
        let version = run(bob.command("openssl").arg("version")).text;
        let version = version.split(' ').nth(1).unwrap();
        let (_, notes) = bob.init(&["--policy", "prefer", "--openssl-version", version]);
        assert_eq!(
            keys_used(&bob.s_server(&[])) == 0,
            notes.contains("cannot promise"),
            "{version}"
        );
    }
}

#[test]
fn a_post_quantum_group_without_qkd_is_caught_from_any_openssl() {
    let Some(openssl) = OpenSsl::version("3.5") else {
        return;
    };
    let lab = Lab::default();
    let [alice, bob] = ["alice", "bob"].map(|site| Service::new(&lab, site, &openssl).unlocked());
    let server = bob.s_server(&["-groups", &format!("{TRIPLE}:X25519MLKEM768")]);
    alice
        .probe(server.port, &["--strict"])
        .failed()
        .says("it accepts X25519MLKEM768");
}

#[test]
fn a_code_point_clash_does_not_turn_our_group_into_x25519() {
    let lab = Lab::default();
    let service = |site| Service::new(&lab, site, &OpenSsl::system());
    let (bob, site) = (service("bob").cnf_line("config =", ""), lab.site("bob"));
    let mut command = bob.prepare("s_server.sh", &recipe("s_server.sh"), 0, 0);
    command
        .envs([
            ("QKD_MASTER_SAE", "bob"),
            ("QKD_SLAVE_SAE", "alice"),
            ("QKDKEM_CODEPOINT_X25519MLKEM768", "0x001d"),
        ])
        .env("QKD_MASTER_KME_HOSTNAME", site.url(Api::Etsi014))
        .envs(
            [
                ("CERT", site.cert()),
                ("KEY", site.key()),
                ("CA_CERT", site.ca()),
            ]
            .map(|(name, path)| (format!("QKD_MASTER_{name}_PATH"), path)),
        );
    let server = Server::start(&mut command);
    service("alice")
        .classical()
        .s_client(server.port, &[])
        .failed()
        .says("handshake failure");
    service("alice").probe(server.port, &[]).failed();
    server.wait_for("a standard group has that code point");
}
