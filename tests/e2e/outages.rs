//! A KME that hangs, is down or is empty. "At once" is shown by the KME not being asked.

use std::time::Instant;

use qkdkem_tests::*;

use crate::drain::flood;

fn fails_at_once_after_three_failures_and_returns(fault: Fault, api: Api) {
    let lab = Lab::new(Spec::default().api(api));
    let bob = lab
        .host("bob")
        .groups(&format!("{TRIPLE}:X25519"))
        .kme("timeout = \"1s\"");
    let (nginx, kme) = (Nginx::start(&bob, 1), lab.site("bob"));
    let id = (api != Api::Etsi014).then_some("00000000-0000-4000-8000-000000000001");

    kme.inject(fault.clone());
    let started = Instant::now();
    for _ in 0..30 {
        assert!(!is_served(nginx.port, "alice", id));
    }
    // OpenSSL's error queue, which nginx prints, has every failure.
    let logged = |text| nginx.text().matches(text).count();
    let down = || logged("service resumes when it answers");
    let refusals = || down() + logged("keep hanging, so no handshake waits");
    until("nginx has logged the refusals", || refusals() >= 27);
    let counts = kme.counts();
    // Calls go on without the refused handshakes, two at a time, until three are overdue. With the
    // one that has timed out, that makes five.
    assert!(
        counts.requests.enc_keys + counts.requests.open_connect <= 5,
        "{counts:?}"
    );
    if api == Api::Etsi014 {
        assert!(
            counts.connections <= 6 + started.elapsed().as_secs(),
            "{counts:?}"
        );
    }
    run(&mut lab.host("alice").groups("X25519").curl(nginx.port)).succeeded();

    until("it counts as down", || {
        assert!(!is_served(nginx.port, "alice", id));
        down() > 0
    });

    // No handshake is needed to find that it is back.
    kme.clear(fault);
    nginx.wait_for("the KME answers again");
    let alice = lab.host("alice").groups(TRIPLE);
    until("service is back", || {
        run(&mut alice.curl(nginx.port)).status.success()
    });
}

#[test]
fn a_kme_that_hangs() {
    fails_at_once_after_three_failures_and_returns(Fault::Hang, Api::Etsi014);
}

#[test]
fn a_004_kme_that_hangs() {
    fails_at_once_after_three_failures_and_returns(Fault::Hang, Api::Etsi004);
}

#[test]
fn a_kme_that_never_starts_tls() {
    fails_at_once_after_three_failures_and_returns(Fault::Silent, Api::Etsi014);
}

#[test]
fn a_kme_that_is_down() {
    fails_at_once_after_three_failures_and_returns(Fault::Down, Api::Etsi014);
}

#[test]
fn a_kme_that_gives_its_status_and_hangs_on_keys() {
    for id in [None, Some("an ID to look up")] {
        let lab = Lab::default();
        let bob = lab
            .host("bob")
            .groups(TRIPLE)
            .kme("timeout = \"1s\"")
            .without_pool()
            .with_agent("");
        let (agent, server) = (Agent::start(&bob), OpenSsl::system().server(&bob, &[]));
        let kme = lab.site("bob");
        kme.inject(Fault::HangsOnKeys);
        let waits = || agent.metric("key_exchanges_waited_total", "");
        until("it has been probed for keys twice", || {
            assert!(!is_served(server.port, "alice", id));
            let requests = kme.counts().requests;
            requests.enc_keys + requests.dec_keys >= 6
        });
        // At most three to trip, and one after its status gave hope. On a busy machine, a wait may
        // end just before its call does, and let the next one in.
        assert!((1..=5).contains(&waits()), "{}", waits());

        kme.clear(Fault::HangsOnKeys);
        until("the probe finds it back", || {
            agent.metric("kme_up", "") == 1
        });
        until("service is back", || flood(server.port, 1) == 1);
    }
}

#[test]
fn pooled_keys_serve_while_the_kme_is_down() {
    let lab = Lab::default();
    let bob = lab
        .host("bob")
        .groups(TRIPLE)
        .kme("max_key_age = \"1h\"")
        .with_agent("");
    let (agent, server) = (Agent::start(&bob), OpenSsl::system().server(&bob, &[]));
    let pooled = || agent.metric("pool_keys", "ready") as usize;
    until("there is a pool", || {
        flood(server.port, 5) == 5 && pooled() >= 2
    });

    lab.site("bob").inject(Fault::Down);
    until("the agent finds the KME down", || {
        agent.metric("kme_up", "") == 0
    });
    let stock = pooled();
    assert!(stock >= 2);
    assert_eq!(
        (flood(server.port, stock), flood(server.port, 5)),
        (stock, 0)
    );
    assert_eq!(agent.metric("key_exchanges_total", "kme_down"), 5);
}

#[test]
fn an_empty_kme_is_not_hammered_and_the_log_is_not_flooded() {
    let lab = Lab::default();
    let started = Instant::now();
    let server = OpenSsl::system().server(&lab.host("bob").groups(TRIPLE), &[]);
    lab.site("bob").inject(Fault::Empty);
    assert_eq!(flood(server.port, 100), 0);

    let (asked, log) = (lab.site("bob").counts().requests.enc_keys, server.text());
    let logged = log
        .lines()
        .filter(|it| it.contains("qkdkem[") && it.contains("out of keys"));
    let millis = started.elapsed().as_millis() as u64;
    assert!(
        (1..=1 + millis / 200).contains(&asked),
        "{asked} requests in {millis} ms"
    );
    assert!(
        (5..=5 * (1 + millis / 10_000)).contains(&(logged.count() as u64)),
        "{log}"
    );

    lab.site("bob").clear(Fault::Empty);
    until("service is back", || flood(server.port, 1) == 1);
}

fn the_other_peer_is_served(fault: Fault) {
    let lab = Lab::new(Spec::default().sites(["hub", "bob", "carol"]));
    let hub = lab
        .host("hub")
        .groups(TRIPLE)
        .kme("timeout = \"2s\"")
        .with_agent_for_nginx();
    let (_agent, server) = (Agent::start(&hub), Nginx::start(&hub, 1));
    let carol = lab.host("carol").groups(TRIPLE);
    hub.site.inject(fault);
    for _ in 0..4 {
        assert!(!is_served(server.port, "bob", None));
    }
    let tally = Paced::start(&carol, server.port, 10, 30).wait();
    assert_eq!((tally.finished, tally.failed), (30, 0));
}

#[test]
fn a_hub_whose_kme_hangs_on_the_first_peers_link_serves_the_other() {
    the_other_peer_is_served(Fault::HangsOnLink("bob".into()));
}

#[test]
fn a_hub_whose_kme_hangs_on_the_first_peers_keys_serves_the_other() {
    the_other_peer_is_served(Fault::HangsOnLinkKeys("bob".into()));
}
