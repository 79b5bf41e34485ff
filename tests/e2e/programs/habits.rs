//! What single programs need besides the table.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::Pid;
use qkdkem_tests::*;

use super::end::{End, Setup, start};
use super::tap::Tap;
use super::{SECRET, http, postgres};

#[test]
fn node_reads_its_own_section_of_openssl_cnf() {
    let lab = Lab::default();
    let server = End::new(&lab, "bob", "node", Setup::Classical);
    let mut client = End::new(&lab, "alice", "node-client", Setup::Qkd);
    client.text = client.text.replace("ecdhCurve", "ignored");
    let running = server.serve().unwrap();
    assert!(!client.send(running.port));
    client.write(
        "openssl.cnf",
        &client.read("openssl.cnf").replace("nodejs_conf", "#"),
    );
    assert!(client.send(running.port));
}

#[test]
fn libpq_retries_in_plaintext_unless_either_recipe_forbids_it() {
    if !postgres::have_18() {
        return;
    }
    let lab = Lab::default();
    let server = End::new(&lab, "bob", "postgresql", Setup::Qkd);
    let strict = End::new(&lab, "alice", "psql", Setup::Classical);
    let mut lax = End::new(&lab, "alice", "psql", Setup::Classical);
    lax.text = lax.text.replace("PGSSLMODE=verify-full", "");

    let running = postgres::serve_with(&server, postgres::USUAL_HBA).unwrap();
    let tap = Tap::before(running.port);
    assert!(!strict.send(tap.port) && !tap.saw(SECRET));
    assert!(lax.send(tap.port) && tap.saw(SECRET));
    drop(running);

    let running = server.serve().unwrap();
    let tap = Tap::before(running.port);
    assert!(!lax.send(tap.port) && !tap.saw(SECRET));
}

#[test]
fn the_python_recipe_refuses_a_file_that_allows_more() {
    let lab = Lab::default();
    let server = Service::new(&lab, "bob", &OpenSsl::system())
        .classical()
        .s_server(&[]);
    let client = End::new(&lab, "alice", "python", Setup::Qkd);
    client.init(&["--allow-other-tls"]);
    let (ours, refusal) = (client.read("openssl.cnf"), "set OPENSSL_CONF");
    for cnf in [String::new(), format!("{ours}Groups = {TRIPLE}:X25519\n")] {
        client.write("openssl.cnf", &cnf);
        client
            .fetch("client.py", server.port)
            .failed()
            .says(refusal);
    }
    // Under "prefer", the recipe expects that policy's list.
    let (text, _) = client.init(&["--program", "python", "--policy", "prefer"]);
    run(&mut client.prepare("client.py", &text, server.port, 0)).succeeded();
}

#[test]
fn one_process_uses_qkd_to_one_site_and_ordinary_https_elsewhere() {
    let docs = fs::read_to_string(root().join("docs/programs.md")).unwrap();
    let lines = docs
        .split("```python\n")
        .find(|it| it.starts_with("ordinary ="));
    let lines = lines.unwrap().split("```").next().unwrap();

    let lab = Lab::default();
    let service = |site| Service::new(&lab, site, &OpenSsl::system());
    let (alice, nginx) = (
        service("alice").unlocked(),
        service("bob").serve("nginx.conf"),
    );
    for version in ["-tls1_2", "-tls1_3"] {
        let elsewhere = service("bob").classical().s_server(&[version]);
        let lines = lines.replace("example.org", &format!("localhost:{}", elsewhere.port));
        let mut python = alice.prepare("client.py", &(recipe("client.py") + &lines), nginx.port, 0);
        let output = run(python.env("SSL_CERT_FILE", "ca.pem"));
        output.succeeded().says(ORIGIN_PAGE).says("s_server");
    }
    assert_eq!(lab.keys(), (2, 2));
}

#[test]
fn the_curl_recipe_refuses_a_curl_on_gnutls() {
    let library = format!(
        "/usr/lib/{}-linux-gnu/libcurl-gnutls.so.4",
        std::env::consts::ARCH
    );
    if !have(Path::new(&library).exists(), "Debian's libcurl on GnuTLS") {
        return;
    }
    let lab = Lab::default();
    let server = Service::new(&lab, "bob", &OpenSsl::system())
        .classical()
        .s_server(&[]);
    let client = End::new(&lab, "alice", "curl", Setup::Qkd);
    // Debian has no program for that library. Its curl will do, once it asks for that library's
    // symbol version, which is a name and the name's hash.
    let mut program = fs::read("/usr/bin/curl").unwrap();
    for (old, new) in [
        (&b"CURL_OPENSSL_4"[..], &b"CURL_GNUTLS_3\0"[..]),
        (
            &0x044a_42e4_u32.to_ne_bytes(),
            &0x0b10_3d23_u32.to_ne_bytes(),
        ),
    ] {
        let at = memchr::memmem::find(&program, old).unwrap();
        program[at..][..new.len()].copy_from_slice(new);
    }
    fs::write(client.dir.join("patched"), program).unwrap();
    run(client.command("install").args(["patched", "curl"])).succeeded();
    symlink(&library, client.dir.join("libcurl.so.4")).unwrap();

    let with_gnutls = |script: &str| {
        let mut shell = client.prepare("curl.sh", script, server.port, 0);
        run(shell
            .env("PATH", ".:/usr/bin:/bin")
            .env("LD_LIBRARY_PATH", "."))
    };
    with_gnutls(&client.text)
        .failed()
        .says("does not use OpenSSL");
    with_gnutls(&client.text.replace("exit 1", ""))
        .succeeded()
        .says("s_server");
}

#[test]
fn nginx_keeps_qkd_through_a_binary_upgrade() {
    /// A daemon's process group, which its successor stays in.
    struct Daemon(Pid);
    impl Drop for Daemon {
        fn drop(&mut self) {
            let _ = killpg(self.0, Signal::SIGKILL);
        }
    }

    let lab = Lab::default();
    let [alice, bob] = ["alice", "bob"].map(|site| Service::new(&lab, site, &OpenSsl::system()));
    let port = free_port();
    bob.prepare("nginx.conf", &recipe("nginx.conf"), port, 0);
    // Only a daemon upgrades, and only if it was started by its full path.
    // It gets a session at once, or it could end with this command's group before it has left that.
    let mut nginx = bob.command("setsid");
    run(nginx
        .args(["--wait", "/usr/sbin/nginx", "-p"])
        .arg(&bob.dir)
        .args(["-c", "nginx.conf", "-e", "error.log"]))
    .succeeded();
    let master = || bob.read("nginx.pid").trim().parse().ok().map(Pid::from_raw);
    until("nginx runs", || master().is_some());
    let old = Daemon(master().unwrap());
    // Until then it can miss a signal.
    until("it has a worker", || {
        let children = format!("/proc/{0}/task/{0}/children", old.0);
        !std::fs::read_to_string(children).unwrap().is_empty()
    });

    kill(old.0, Signal::SIGUSR2).unwrap();
    until("the new nginx runs", || {
        assert!(
            !bob.read("error.log").contains("[emerg]"),
            "{}",
            bob.read("error.log")
        );
        master().is_some_and(|it| it != old.0)
    });
    kill(old.0, Signal::SIGQUIT).unwrap();
    until("the old one has ended", || {
        bob.read("nginx.pid.oldbin").is_empty()
    });
    alice.fetch("curl.sh", port).succeeded().says(ORIGIN_PAGE);
    assert_eq!(lab.keys(), (1, 1));
}

#[test]
fn haproxy_carries_a_crowd_on_a_few_keys() {
    let lab = Lab::new(Spec {
        profile: Profile::CerberisXgr,
        ..Spec::default()
    });
    let client = End::new(&lab, "alice", "haproxy-client", Setup::Qkd);
    let (server, port) = (
        End::new(&lab, "bob", "nginx", Setup::Qkd).serve().unwrap(),
        free_port(),
    );
    let _haproxy = start(&mut http::command(&client, server.port, port), port).unwrap();
    let mut curl = http::plain_curl(port);
    curl.args(["--parallel", "--parallel-immediate", "--parallel-max", "50"]);
    let output = run(curl.arg(format!("http://127.0.0.1:{port}/[2-1000]")));
    assert_eq!(output.succeeded().text.matches(ORIGIN_PAGE).count(), 1000);
    // HAProxy may close idle connections, and so need more than 8.
    assert!((1..=32).contains(&lab.keys().0), "{:?}", lab.keys());
}
