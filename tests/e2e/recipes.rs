//! The files in `cli/recipes/`, run as they are but for their ports.

use std::fs;

use qkdkem_supply::Reason;
use qkdkem_tests::*;

pub(crate) const PROGRAMS: [(&str, &str); 29] = [
    ("s_server", "s_server.sh"),
    ("s_client", "s_client.sh"),
    ("nginx", "nginx.conf"),
    ("nginx-client", "nginx-client.conf"),
    ("curl", "curl.sh"),
    ("haproxy", "haproxy.cfg"),
    ("python", "client.py"),
    ("haproxy-client", "haproxy-client.cfg"),
    ("apache", "apache.conf"),
    ("node", "server.mjs"),
    ("node-client", "client.mjs"),
    ("stunnel", "stunnel.conf"),
    ("stunnel-client", "stunnel-client.conf"),
    ("ssh", "ssh_config"),
    ("sshd", "sshd-stunnel.conf"),
    ("postgresql", "postgresql.conf"),
    ("pg_hba", "pg_hba.conf"),
    ("postgresql-stunnel", "postgresql-stunnel.conf"),
    ("psql", "psql.sh"),
    ("openvpn", "openvpn.conf"),
    ("openvpn-client", "openvpn-client.conf"),
    ("postfix", "postfix.cf"),
    ("postfix-client", "postfix-client.cf"),
    ("redis", "redis.conf"),
    ("redis-cli", "redis-cli.sh"),
    ("mosquitto", "mosquitto.conf"),
    ("mosquitto_pub", "mosquitto_pub.sh"),
    ("rsyslog", "rsyslog.conf"),
    ("rsyslog-client", "rsyslog-client.conf"),
];

/// Debian's nginx and curl, and conda-forge's.
pub(crate) fn builds() -> impl Iterator<Item = OpenSsl> {
    [Some(OpenSsl::system()), OpenSsl::version("3.5")]
        .into_iter()
        .flatten()
}

fn page(name: &str) -> String {
    fs::read_to_string(root().join("docs").join(name)).unwrap()
}

#[test]
fn the_docs_and_init_show_the_very_files() {
    let lab = Lab::default();
    let service = Service::new(&lab, "alice", &OpenSsl::system());
    let files = fs::read_dir(root().join("cli/recipes")).unwrap();
    assert_eq!(
        files
            .filter(|it| it.as_ref().unwrap().path().is_file())
            .count(),
        // strongSwan's and WireGuard's have tests of their own.
        PROGRAMS.len() + 2
    );
    for (program, name) in PROGRAMS {
        let text = recipe(name);
        let link = format!("(../cli/recipes/{name})");
        let (printed, _) = service.init(&["--program", program]);
        let cnf = format!("{}/openssl.cnf", service.dir.display());
        let text = text.replace("/etc/qkdkem", service.dir.to_str().unwrap());
        assert!(
            printed.ends_with(text.trim_start_matches("#!/bin/sh\n")),
            "{printed}"
        );
        assert!(program == "pg_hba" || printed.contains(&cnf), "{printed}");
        assert!(
            page("programs.md").contains(&format!("[`{program}`]{link}")),
            "{program}"
        );
    }
}

#[test]
fn s_server_and_s_client() {
    for openssl in OpenSsl::all() {
        let lab = Lab::default();
        let server = Service::new(&lab, "bob", &openssl).serve("s_server.sh");
        let alice = Service::new(&lab, "alice", &openssl);
        alice
            .fetch("s_client.sh", server.port)
            .succeeded()
            .says("200 ok");
        assert_eq!(lab.keys(), (1, 1));
    }
}

#[test]
fn nginx_serves_curl_and_python_and_logs_the_group() {
    for openssl in builds() {
        let lab = Lab::default();
        let [alice, bob] = ["alice", "bob"].map(|site| Service::new(&lab, site, &openssl));
        let nginx = bob.serve("nginx.conf");
        for client in ["curl.sh", "client.py"] {
            alice
                .fetch(client, nginx.port)
                .succeeded()
                .says(ORIGIN_PAGE);
        }
        assert_eq!(lab.keys(), (2, 2));

        let logged = format!("\" 200 group={TRIPLE} connection=");
        until("both requests are logged", || {
            bob.read("access.log").matches(&logged).count() == 2
        });
        let log = bob.read("access.log");
        let time = log
            .split(&logged)
            .nth(1)
            .unwrap()
            .split(' ')
            .next()
            .unwrap();
        assert!(time.parse::<f64>().unwrap() > 0.0, "{log}");
        alice.probe(nginx.port, &["--strict"]).succeeded();
    }
}

#[test]
fn nginx_carries_plain_http_to_the_other_site_and_to_no_classical_server() {
    for openssl in builds() {
        let lab = Lab::default();
        let [alice, bob] = ["alice", "bob"].map(|site| Service::new(&lab, site, &openssl));
        let ordinary = Service::new(&lab, "bob", &openssl).classical();
        let through = |server: Server| {
            let (name, port) = ("nginx-client.conf", free_port());
            let _proxy = listen(
                &mut alice.prepare(name, &recipe(name), server.port, port),
                port,
            );
            let url = format!("http://127.0.0.1:{port}/");
            run(ordinary.command("curl").args(["-q", "-sS", &url, &url]))
        };
        assert_eq!(through(bob.serve("nginx.conf")).text, ORIGIN_PAGE.repeat(2));
        through(ordinary.s_server(&[])).says("502 Bad Gateway");
        assert_eq!(
            lab.keys(),
            (1, 1),
            "the second request reuses the connection"
        );
    }
}

#[test]
fn haproxy_in_async_mode() {
    let lab = Lab::default();
    let [alice, bob] = ["alice", "bob"].map(|site| Service::new(&lab, site, &OpenSsl::system()));
    let haproxy = bob.serve("haproxy.cfg");
    alice
        .fetch("curl.sh", haproxy.port)
        .succeeded()
        .says(ORIGIN_PAGE);
    assert_eq!(lab.keys(), (1, 1));
    haproxy.wait_for("200 handshake=");
    alice.probe(haproxy.port, &["--strict"]).succeeded();
}

#[test]
fn prefer_serves_both_kinds_of_client_and_logs_which() {
    for openssl in builds() {
        let lab = Lab::default();
        let [alice, bob] = ["alice", "bob"].map(|site| Service::new(&lab, site, &openssl));
        let (version, classical) = match openssl.name {
            "system" => ("3.0", vec!["X25519"]),
            version => (version, vec!["X25519", "X25519MLKEM768"]),
        };
        let (conf, _) = bob.init(&["--policy", "prefer", "--openssl-version", version]);
        let nginx = bob.serve_text("nginx.conf", &conf);
        let is_logged = |group: &str| {
            bob.read("access.log")
                .contains(&format!("200 group={group} "))
        };

        let ordinary = Service::new(&lab, "alice", &openssl).classical();
        for group in classical {
            ordinary
                .s_client(nginx.port, &["-groups", group])
                .says(ORIGIN_PAGE);
            until(group, || is_logged(group));
        }
        // As a client, it reaches a classical server and spends nothing on it.
        let (script, _) = alice.init(&[
            "--policy",
            "prefer",
            "--openssl-version",
            version,
            "--program",
            "curl",
        ]);
        run(&mut alice.prepare("curl.sh", &script, ordinary.s_server(&[]).port, 0)).succeeded();
        assert_eq!(lab.keys(), (0, 0));

        run(&mut alice.prepare("curl.sh", &script, nginx.port, 0)).succeeded();
        until("QKD is logged", || is_logged(TRIPLE));
        assert_eq!(lab.keys(), (1, 1));
    }
}

#[test]
fn troubleshooting_has_every_reason() {
    let page = page("troubleshooting.md");
    for reason in Reason::ALL {
        let (cause, _fix) = reason.text().split_once(" (").unwrap();
        assert!(page.contains(&format!("- `{cause}`")), "{reason:?}");
    }
}

/// Checks that a text quoted in the page's section on `cause` is among what a program printed.
#[track_caller]
fn is_listed(cause: &str, printed: &str) {
    let page = page("troubleshooting.md");
    let section = page
        .split("\n## ")
        .find(|it| it.starts_with(cause))
        .unwrap();
    let rows = section
        .lines()
        .filter_map(|row| match row.split_at_checked(2)? {
            ("| ", cells) => cells.split(" | ").next(),
            ("- ", item) => item.split(". ").next(),
            _ => None,
        });
    let mut quoted = rows.flat_map(|texts| texts.split('`').skip(1).step_by(2));
    assert!(
        quoted.any(|text| printed.contains(text)),
        "{cause:?} quotes nothing of:\n{printed}"
    );
}

#[test]
fn troubleshooting_has_what_clients_really_print() {
    for openssl in builds() {
        let lab = Lab::default();
        let service = |site| Service::new(&lab, site, &openssl);
        let (alice, ordinary) = (service("alice"), service("bob").classical());
        let unloaded = service("alice").cnf_line("module", "module = /missing.so");
        let [unset, unset_server] =
            ["alice", "bob"].map(|it| service(it).cnf_line("config =", "config = /missing"));
        let (tls13, tls12) = (ordinary.s_server(&[]), ordinary.s_server(&["-tls1_2"]));
        let keyless = unset_server.s_server(&[]);
        for (cause, client, port) in [
            ("The provider is not loaded", &unloaded, tls13.port),
            ("The provider is not loaded", &ordinary, tls13.port),
            ("The ends have no group in common", &alice, tls13.port),
            ("The ends have no group in common", &alice, tls12.port),
            ("The cause is in a log", &alice, keyless.port),
            ("The cause is in a log", &unset, tls13.port),
        ] {
            for name in ["s_client.sh", "curl.sh", "client.py"] {
                let output = client.fetch(name, port);
                // All but Python show our reason themselves.
                let shows_reason = client.dir == unset.dir && name != "client.py";
                is_listed(
                    if shows_reason {
                        "qkdkem's reasons"
                    } else {
                        cause
                    },
                    &output.failed().text,
                );
            }
        }
        is_listed("The ends have no group in common", &tls13.text());
        is_listed("The ends have no group in common", &tls12.text());
    }
}

#[test]
fn troubleshooting_has_what_servers_print_without_the_provider() {
    for openssl in builds() {
        let lab = Lab::default();
        let service = || Service::new(&lab, "bob", &openssl);
        for bob in [
            service().cnf_line("module", "module = /missing.so"),
            service().classical(),
        ] {
            for name in ["s_server.sh", "nginx.conf", "haproxy.cfg"] {
                let output = run(&mut bob.prepare(name, &recipe(name), free_port(), 0));
                is_listed("The provider is not loaded", &output.failed().text);
            }
        }
    }
}
