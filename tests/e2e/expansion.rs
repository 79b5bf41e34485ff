//! One key for many handshakes, through nginx.

use std::collections::BTreeSet;
use std::process::Command;
use std::time::Instant;

use qkdkem_tests::*;
use serde_json::Value;

use crate::drain::flood;

fn papers_link() -> Lab {
    Lab::new(Spec::default().profile(Profile::CerberisXgr))
}

/// Checks that both ends logged the same `count` uses, all different. Returns the number of keys.
#[track_caller]
fn keys_behind(count: usize, alice: &Host, bob: &Host) -> usize {
    until("both audit logs are written", || {
        [alice, bob]
            .iter()
            .all(|it| it.expanded_uses().len() >= count)
    });
    let uses = alice.expanded_uses();
    assert_eq!(uses, bob.expanded_uses());
    assert_eq!(BTreeSet::from_iter(&uses).len(), count);
    alice.used_keys().len()
}

/// Fetches pages, none of which may fail, until `count` more keys have served the client.
#[track_caller]
fn renew(pair: &Pair, count: usize, mut meanwhile: impl FnMut()) {
    let wanted = pair.alice.used_keys().len() + count;
    until("keys are renewed", || {
        meanwhile();
        pair.curl().succeeded();
        pair.alice.used_keys().len() >= wanted
    });
}

fn at(host: &Host, arguments: &str) -> Command {
    let mut command = qkdkem();
    command.args(arguments.split_whitespace());
    command.arg("--config").arg(host.settings());
    command
}

#[track_caller]
fn probe(host: &Host, port: u16, flags: &str) -> Output {
    let arguments = format!("probe 127.0.0.1:{port} --timeout 60s {flags}");
    run(at(host, &arguments).arg("--cafile").arg(host.site.ca()))
}

#[test]
fn two_hundred_at_once_from_a_cold_start_share_one_key() {
    let lab = papers_link();
    let pair = Pair::start(&lab, |host| {
        host.expanding("10m")
            .with("[budget]\nkeys_per_second = 4\nburst = 20")
    });
    assert_eq!(pair.load(1_000_000, 200).wait().finished, 200);
    assert_eq!(keys_behind(200, &pair.alice, &pair.bob), 1);
    assert_eq!(lab.keys(), (1, 1));
}

#[test]
fn steady_traffic_takes_a_key_for_each_interval() {
    let lab = papers_link();
    let (pair, started) = (
        Pair::start(&lab, |host| host.expanding("500ms")),
        Instant::now(),
    );
    let mut count = 0;
    until("three keys have served", || {
        assert_eq!(pair.load(50, 75).wait().finished, 75);
        count += 75;
        keys_behind(count, &pair.alice, &pair.bob) >= 3
    });
    // One is in service, and up to two are ahead.
    let most = 3 + started.elapsed().as_millis() / 500;
    assert!(u128::from(lab.keys().0) <= most, "{:?}", lab.keys());
}

#[test]
fn without_agents_each_worker_has_a_key_of_its_own() {
    let lab = papers_link();
    let [alice, bob] = ["alice", "bob"].map(|it| lab.host(it).groups(TRIPLE).expanding("10m"));
    let nginx = Nginx::start(&bob, 4);
    assert_eq!(
        Paced::start(&alice, nginx.port, 200, 60).wait().finished,
        60
    );
    let keys = keys_behind(60, &alice, &bob) as u64;
    assert!(keys <= 4 && lab.keys() == (keys, keys), "{:?}", lab.keys());
}

#[test]
fn an_outage_is_bridged_until_max_age_and_service_returns_with_the_kmes() {
    let lab = Lab::default();
    let pair = Pair::start(&lab, |host| host.expanding("100ms"));
    renew(&pair, 2, || {});
    lab.sites().iter().for_each(|site| site.inject(Fault::Down));
    until("the outage is noticed", || {
        assert!(pair.fetches());
        pair.bob_agent.metric("kme_errors_total", "") > 0
    });
    assert_eq!(pair.load(100, 20).wait().finished, 20);

    pair.bob.clone().expanding_briefly();
    pair.bob_agent.reload();
    until("handshakes fail for that reason", || {
        let curl = pair.curl();
        let logs = [curl.text, pair.nginx.text()].concat();
        !curl.status.success() && logs.contains("has reached expansion.max_age")
    });

    let drawn = lab.keys().0;
    lab.sites().iter().for_each(|site| site.clear(Fault::Down));
    until("service is back", || pair.fetches() && lab.keys().0 > drawn);
}

#[test]
fn a_flood_under_the_peers_name_stops_neither_service_nor_renewals() {
    let lab = Lab::default();
    let pair = Pair::start(&lab, |host| {
        host.expanding("200ms")
            .with("[budget]\nkeys_per_second = 4\nburst = 8")
    });
    let started = Instant::now();
    renew(&pair, 2, || {});
    until("the budget is spent", || flood(pair.nginx.port, 10) < 10);
    renew(&pair, 4, || _ = flood(pair.nginx.port, 10));
    assert!(lab.keys().0 as f64 <= 9.0 + 4.0 * started.elapsed().as_secs_f64());
}

#[test]
fn each_handshake_has_a_fresh_key_unless_both_ends_agree_and_can_expand() {
    let agrees: fn(Host) -> Host = |host| host.expanding("1s");
    let exempts: fn(Host) -> Host = |host| {
        let host = host.expanding("1s");
        host.edit(|text| text.replace("[[peer]]\n", "[[peer]]\nexpansion = false\n"))
    };
    type Change = fn(Host) -> Host;
    let ends: [[Change; 2]; 6] = [
        [agrees, |host| host],
        [|host| host, agrees],
        [agrees, exempts],
        [exempts, agrees],
        [|host| host.expanding("1s").flow("client"), agrees],
        [|host| host.expanding("1s").groups(PAPER), agrees],
    ];
    for (case, [client, server]) in ends.into_iter().enumerate() {
        let lab = Lab::default();
        let host = |name, groups: &str| lab.host(name).groups(groups).without_pool();
        let alice = client(host("alice", TRIPLE).with_agent(""));
        let bob = server(host("bob", &format!("{TRIPLE}:{PAPER}")));
        let (_agent, server) = (Agent::start(&alice), OpenSsl::system().server(&bob, &[]));
        for _ in 0..2 {
            OpenSsl::system()
                .fetch(&alice, server.port, &[])
                .succeeded();
        }
        assert_eq!(lab.keys(), (2, 2), "case {case}");
        until("both are logged as fresh", || {
            bob.audit().iter().filter(|it| it["key"] == "fresh").count() == 2
        });
    }
}

#[test]
fn unequal_keys_fail_every_handshake_although_an_earlier_key_is_still_young() {
    let lab = Lab::default();
    let pair = Pair::start(&lab, |host| host.expanding("100ms"));
    renew(&pair, 2, || {});
    pair.alice.site.inject(Fault::DifferentKeys);
    until("the first unequal key takes over", || !pair.fetches());
    assert_eq!(pair.load(100, 20).wait().finished, 0);
    assert!(
        pair.alice_agent
            .metric("key_exchanges_total", "key_mismatch")
            > 0
    );
    pair.alice.site.clear(Fault::DifferentKeys);
    until("service is back", || pair.fetches());
}

#[test]
fn status_shows_expansion_and_a_dry_link_is_no_obstacle_while_it_serves() {
    let lab = Lab::new(Spec::default().store(2, 0.0001));
    let pair = Pair::start(&lab, |host| host.expanding("100ms"));
    assert_eq!(flood(pair.nginx.port, 1), 1);
    assert_eq!(pair.load(100, 5).wait().finished, 5);
    assert_eq!(lab.keys(), (2, 1));

    // An agent asks for the stock every 15 s.
    for (host, agent) in [
        (&pair.alice, &pair.alice_agent),
        (&pair.bob, &pair.bob_agent),
    ] {
        until("the agent knows that the link is dry", || {
            agent.metric("kme_max_keys", "") == 2 && agent.metric("kme_stored_keys", "") == 0
        });
        assert_eq!(agent.get("/health").0, 200);
        run(&mut at(host, "status --check")).succeeded();
    }
    let status = run(&mut at(&pair.bob, "status")).text;
    let words = Vec::from_iter(status.split_whitespace()).join(" ");
    assert!(
        words.contains("PEER FRESH EXPANDED SHARED KEYS KEY AGE OVERDUE alice 1 5 1 "),
        "{status}"
    );
    run(&mut at(&pair.bob, "status --json")).says("qkdkem_expanded_key_age_seconds");

    pair.bob.clone().expanding_briefly();
    pair.bob_agent.reload();
    until("the key has ended", || {
        pair.bob_agent.get("/health").0 == 503
    });
    run(&mut at(&pair.bob, "status --check"))
        .failed()
        .says("out of keys");
}

#[test]
fn the_probe_tells_fresh_from_expanded_and_can_insist() {
    let lab = Lab::default();
    let pair = Pair::start(&lab, |host| host.expanding("10m"));
    let (alice, port) = (&pair.alice, pair.nginx.port);
    let json = |output: Output| serde_json::from_str::<Value>(&output.succeeded().text).unwrap();
    let gauge = |output: &Output, name: &str| -> f64 {
        let mut lines = output.text.lines();
        let line = lines.find(|it| it.starts_with(&format!("qkdkem_probe_{name}{{")));
        line.unwrap().rsplit(' ').next().unwrap().parse().unwrap()
    };

    probe(alice, port, "")
        .succeeded()
        .says("expanded: use 1, 0.0 s");
    let second = json(probe(alice, port, "--json"));
    assert!(
        second["key"] == "expanded" && second["key_use"] == 2,
        "{second}"
    );
    assert!(second["key_age_ms"].as_u64() > Some(0), "{second}");
    let page = probe(alice, port, "--format prometheus");
    assert!(gauge(&page, "key_expanded") == 1.0 && gauge(&page, "key_age_seconds") > 0.0);
    probe(alice, port, "--fresh")
        .failed()
        .says("the key was expanded");
    assert_eq!(lab.keys().1, 1);

    let plain = lab.host("alice");
    probe(&plain, port, "--fresh")
        .succeeded()
        .says("key         fresh");
    assert_eq!(json(probe(&plain, port, "--json"))["key"], "fresh");
    assert_eq!(
        gauge(&probe(&plain, port, "--format prometheus"), "key_expanded"),
        0.0
    );
}
