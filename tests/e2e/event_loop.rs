//! Inside an OpenSSL async job, a handshake that waits for the KME lets others run.

use std::fs;
use std::net::TcpStream;

use nix::sys::signal::Signal;
use qkdkem_tests::*;

const CLIENTS: u64 = 6;

/// HAProxy with one thread, and its port.
fn haproxy(host: &Host) -> (Process, u16) {
    let (port, pem, cfg) = (free_port(), host.file("pem"), host.file("cfg"));
    let identity =
        [host.site.server_cert(), host.site.server_key()].map(|path| fs::read(path).unwrap());
    fs::write(&pem, identity.concat()).unwrap();
    let text = format!(
        "global\n nbthread 1\n maxconn 50\n ssl-mode-async\n\
         frontend qkd\n mode http\n timeout client 90s\n\
         bind 127.0.0.1:{port} ssl crt {} ssl-min-ver TLSv1.3 curves {TRIPLE}:X25519\n http-request return status 200\n",
        pem.display()
    );
    fs::write(&cfg, text).unwrap();
    let process = Process::spawn(host.command("haproxy").args(["-db", "-f"]).arg(cfg));
    until("HAProxy listens", || {
        TcpStream::connect(("127.0.0.1", port)).is_ok()
    });
    (process, port)
}

/// How many of its open connections have paused. Each has an epoll set that is in HAProxy's own.
pub(crate) fn paused_jobs(process: &Process) -> usize {
    let mut sets = process.descriptors();
    sets.retain(|_, target| target == "anon_inode:[eventpoll]");
    let info = |fd| fs::read_to_string(format!("/proc/{}/fdinfo/{fd}", process.id()));
    let contents: String = sets.keys().flat_map(info).collect();
    let members = contents
        .lines()
        .filter_map(|it| it.strip_prefix("tfd:")?.split_whitespace().next());
    members.filter(|fd| sets.contains_key(*fd)).count()
}

#[test]
fn one_thread_has_many_handshakes_waiting_at_once() {
    for with_agent in [false, true] {
        let lab = Lab::default();
        let (alice, bob) = (
            lab.host("alice").groups(TRIPLE),
            lab.host("bob").without_pool(),
        );
        let bob = if with_agent { bob.with_agent("") } else { bob };
        let _agent = with_agent.then(|| Agent::start(&bob));
        let (haproxy, port) = haproxy(&bob);

        bob.site.inject(Fault::Hang);
        let clients: Vec<_> = (0..CLIENTS)
            .map(|_| Process::spawn(&mut alice.curl(port)))
            .collect();
        // A thread that blocked would get no further than the first.
        until("all handshakes wait", || {
            paused_jobs(&haproxy) as u64 == CLIENTS
        });
        run(&mut lab.host("alice").groups("X25519").curl(port)).succeeded();
        bob.site.clear(Fault::Hang);
        for client in clients {
            client.wait().succeeded();
        }
        assert_eq!(lab.keys(), (CLIENTS, CLIENTS));
    }
}

#[test]
fn a_paused_handshake_ends_at_its_deadline_even_if_the_agent_hangs() {
    let lab = Lab::default();
    let (alice, bob) = (
        lab.host("alice").groups(TRIPLE),
        lab.host("bob").with_agent(""),
    );
    let agent = Agent::start(&bob);
    let (haproxy, port) = haproxy(&bob.kme("timeout = \"1s\""));
    agent.signal(Signal::SIGSTOP);
    // The jobs share one timer, which has to pass from each to the next.
    for client in [(); 4].map(|()| Process::spawn(&mut alice.curl(port))) {
        client.wait().failed();
    }
    haproxy.wait_for("no reply within kme.timeout");
    run(&mut alice.curl(port)).failed();
    haproxy.wait_for("it has hung, and has not answered since");
    agent.signal(Signal::SIGCONT);
    until("service is back", || {
        run(&mut alice.curl(port)).status.success()
    });
}

#[test]
fn a_client_that_leaves_while_paused_does_no_harm() {
    let lab = Lab::default();
    let (alice, bob) = (
        lab.host("alice").groups(TRIPLE),
        lab.host("bob").without_pool(),
    );
    let (_haproxy, port) = haproxy(&bob);
    bob.site.inject(Fault::Hang);
    let client = Process::spawn(&mut alice.curl(port));
    until("the handshake waits", || {
        bob.site.counts().requests.enc_keys == 1
    });
    drop(client);
    bob.site.clear(Fault::Hang);
    run(&mut alice.curl(port)).succeeded();
    assert_eq!(lab.keys(), (2, 1));
}
