//! Limits and lasting faults, through curl.

use std::net::TcpStream;

use qkdkem_tests::*;

use super::etsi014::{collect, curl, draw, get, reply};

/// Starts a call to alice's KME, and waits until the KME has `open` calls.
#[track_caller]
fn call(lab: &Lab, path: &str, open: u64) -> Process {
    let kme = lab.site("alice");
    let process = Process::spawn(&mut curl(lab, kme, Some(kme), path));
    until("the call arrives", || kme.counts().open_calls == open);
    process
}

#[test]
fn a_queue_serves_in_turn_and_also_callers_that_have_gone() {
    let lab = Lab::default();
    let kme = lab.site("alice");
    kme.set_limit(Limit::Calls, Some(1));
    kme.inject_times(Fault::Hang, 1);
    let [first, gone, last] = [1, 2, 3].map(|open| call(&lab, "bob/enc_keys", open));
    drop(gone);
    until("the KME sees it go", || kme.counts().open_connections == 2);
    assert_eq!(lab.keys(), (0, 0));

    kme.clear(Fault::Hang);
    let [first, last] = [first, last].map(Process::wait);
    let (ids, traffic) = (lab.key_ids(), kme.counts());
    first.says(&ids[0]);
    last.says(&ids[2]);
    assert_eq!(
        (
            traffic.peak_calls,
            traffic.peak_connections,
            traffic.calls_turned_away
        ),
        (3, 3, 0)
    );
}

#[test]
fn calls_above_a_rate_are_turned_away_until_a_second_has_passed() {
    for (limit, answer) in [
        (
            Limit::CallsPerSecond,
            "{\"message\":\"too many requests\"}\n429",
        ),
        (Limit::ProxyCallsPerSecond, "</html>\n503"),
    ] {
        let lab = Lab::default();
        let kme = lab.site("alice");
        kme.set_limit(limit, Some(2));
        let started = std::time::Instant::now();
        let twenty = format!("bob/enc_keys?number={{{}}}", ["1"; 20].join(","));
        run(&mut curl(&lab, kme, Some(kme), &twenty)).says(answer);
        let drawn = lab.keys().0;
        assert!((2..=2 + 2 * started.elapsed().as_secs()).contains(&drawn));
        assert_eq!(drawn + kme.counts().calls_turned_away, 20);
        until("it serves again", || {
            get(&lab, "alice", "bob/status").0 == 200
        });
    }
}

#[test]
fn a_proxy_answers_for_a_kme_that_is_busy_or_gone() {
    let lab = Lab::default();
    let kme = lab.site("alice");
    let turned_away = |expected| {
        let (status, page) = get(&lab, "alice", "bob/enc_keys");
        assert_eq!((status, &page.as_str().unwrap()[..6]), (expected, "<html>"));
    };
    kme.set_limit(Limit::ProxyCalls, Some(1));
    kme.inject(Fault::Hang);
    let held = call(&lab, "bob/status", 1);
    turned_away(503);
    kme.clear(Fault::Hang);
    held.wait().says("\n200");

    kme.inject(Fault::BadGateway);
    turned_away(502);
    kme.clear(Fault::BadGateway);
    draw(&lab);
    assert_eq!((lab.keys().0, kme.counts().calls_turned_away), (1, 2));
}

#[test]
fn connections_beyond_the_limit_are_closed() {
    let lab = Lab::default();
    let kme = lab.site("alice");
    kme.set_limit(Limit::Connections, Some(1));
    let idle = TcpStream::connect(kme.address(Api::Etsi014)).unwrap();
    let mut status = curl(&lab, kme, Some(kme), "bob/status");
    run(&mut status).failed();
    drop(idle);
    until("there is room", || kme.counts().open_connections == 0);
    assert_eq!(reply(&mut status).0, 200);
    let traffic = kme.counts();
    assert_eq!(
        (traffic.peak_connections, traffic.connections_turned_away),
        (1, 1)
    );
}

#[test]
fn one_link_can_hang_while_the_others_serve() {
    for (fault, hung, served) in [
        (
            Fault::HangsOnLink("bob".into()),
            "bob/status",
            "carol/enc_keys",
        ),
        (
            Fault::HangsOnLinkKeys("bob".into()),
            "bob/enc_keys",
            "bob/status",
        ),
    ] {
        let lab = Lab::new(Spec::default().sites(["alice", "bob", "carol"]));
        lab.site("alice").inject(fault);
        let held = call(&lab, hung, 1);
        assert_eq!(get(&lab, "alice", served).0, 200);
        assert_eq!(lab.site("alice").counts().open_calls, 1);
        lab.site("alice").clear_all();
        held.wait().says("\n200");
    }
}

#[test]
fn a_kme_forgets_only_the_keys_that_wait_there() {
    let lab = Lab::default();
    let (kme, key) = (lab.site("bob"), draw(&lab));
    get(&lab, "bob", "alice/enc_keys");
    until("curl has gone", || kme.counts().open_connections == 0);
    let _idle = TcpStream::connect(kme.address(Api::Etsi014)).unwrap();
    kme.forget_keys();
    assert_eq!(collect(&lab, "bob", &[&key]).0, 400);
    let keys = lab.counts().keys();
    assert_eq!(
        (keys.forgotten, keys.waiting, kme.counts().peak_connections),
        (1, 1, 2)
    );
}

#[test]
fn any_peer_can_be_served() {
    let lab = Lab::default();
    assert_eq!(get(&lab, "alice", "zoe/status").0, 400);
    lab.site("alice").inject(Fault::AnyPeer);
    assert_eq!(get(&lab, "alice", "zoe/status").1["slave_SAE_ID"], "zoe");
    assert_eq!(get(&lab, "alice", "zoe/enc_keys").0, 200);
    assert_eq!(get(&lab, "alice", "zoe/dec_keys?key_ID=other").0, 400);
    assert_eq!(lab.counts().link("alice", "alice").drawn, 1);
}
