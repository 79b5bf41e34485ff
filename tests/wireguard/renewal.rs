//! Keys are renewed under traffic.

use std::collections::BTreeSet;
use std::time::Instant;

use nix::sys::signal::Signal;
use qkdkem_tests::*;

use crate::gateway::*;

/// It lasts until WireGuard has made a handshake of its own with a later key, which takes 120 s.
#[test]
fn a_hundred_renewals_take_a_fresh_key_each_and_lose_no_ping() {
    if !can_run() {
        return;
    }
    let lab = Lab::default();
    let [alice, bob] = pair(&lab, |it| it.with_agent("").expanding("10m"));
    let _agents = [&alice, &bob].map(|it| Agent::start(&it.host));
    let ends = alice.connect(&bob, "--every 1s");
    let (data, in_clear) = (alice.count_data(&bob), alice.namespace.count_pings("bob"));
    let arrivals = alice
        .namespace
        .count("inside", &["iifname wg0 icmp type echo-request".into()]);
    let first_handshake = bob.show(&alice, "latest-handshakes");
    let mut ping = bob.namespace.command("ping");
    let ping = Process::spawn(ping.args(["-q", "-i0.05", "-c2500", "-W30", &alice.inside()]));

    let mut keys = BTreeSet::new();
    while ping.is_running() {
        let before = renewals(&ends[0]);
        until("there is a new key", || renewals(&ends[0]) > before);
        keys.insert(alice.show(&bob, "preshared-keys"));
    }
    ping.wait()
        .succeeded()
        .says("2500 packets transmitted, 2500 received");
    assert_eq!((data(), arrivals(), in_clear()), (2500, 2500, 0));
    assert_ne!(bob.show(&alice, "latest-handshakes"), first_handshake);
    assert!(keys.len() >= 100, "{}", keys.len());

    // The next renewal is a second away, and the one under way may finish.
    alice.block("tcp flags syn tcp dport 51821");
    ends[1].wait_for("cannot reach");
    let count = renewals(&ends[0]);
    assert_eq!(lab.keys(), (count as u64, count as u64));
    assert_eq!(alice.host.used_keys(), bob.host.used_keys());
    assert_eq!(BTreeSet::from_iter(bob.host.used_keys()).len(), count);
    assert_eq!(bob.host.expanded_uses(), []);
    for end in ends {
        end.signal(Signal::SIGTERM);
        let log = end.wait().succeeded().text.clone();
        assert_eq!(log.matches(RENEWED).count(), count);
        assert!(!keys.iter().any(|key| log.contains(key)));
    }
}

#[test]
fn each_peer_of_a_hub_has_its_own_keys_and_outages() {
    if !can_run() {
        return;
    }
    let lab = three_sites();
    let mut sites = hosts::<3>(&lab, Host::without_pool).map(Gateway::new);
    sites[0].join(&sites[1]);
    sites[0].join(&sites[2]);
    sites.iter_mut().for_each(Gateway::up);
    let [hub, bob, carol] = &sites;
    let [with_bob, with_carol] = [bob, carol].map(|it| hub.connect(it, "--every 1s --max-age 6s"));
    assert_ne!(
        hub.show(bob, "preshared-keys"),
        hub.show(carol, "preshared-keys")
    );

    let (session, data) = (hub.show(bob, "latest-handshakes"), hub.count_data(bob));
    let mut ping = bob.namespace.command("ping");
    let ping = Process::spawn(ping.args(["-q", "-i0.05", "-c300", "-W30", &hub.inside()]));
    carol.host.site.inject(Fault::Hang);
    for end in &with_carol {
        end.wait_for("has reached --max-age");
    }
    assert_closed(hub, carol);
    carol.host.site.clear_all();
    hub.reaches(carol, Instant::now());

    ping.wait()
        .succeeded()
        .says("300 packets transmitted, 300 received");
    assert_eq!((data(), hub.show(bob, "latest-handshakes")), (300, session));
    for (peer, ends) in [(bob, &with_bob), (carol, &with_carol)] {
        until("each key of the link is a renewal", || {
            lab.counts().link("alice", peer.name()).collected == renewals(&ends[0]) as u64
        });
    }
    assert!(renewals(&with_bob[0]) > renewals(&with_carol[0]));
}
