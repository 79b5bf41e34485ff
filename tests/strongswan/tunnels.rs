//! Tunnels that come up, on one key for each exchange.

use qkdkem_tests::*;

use crate::gateway::{Plan, Sa, pair};
use crate::release::{V5, V6, can_run, releases};

#[test]
fn each_exchange_takes_one_key_also_over_rekeys() {
    for release in releases() {
        for flow in ["server", "client"] {
            let lab = Lab::default();
            let plan = |site| Plan::on(lab.host(site).without_pool().flow(flow), release);
            let (alice, bob) = pair(plan("alice"), plan("bob"));
            alice.apply_guards();
            alice.connect(&bob);
            assert_eq!(lab.keys(), (1, 1));
            alice.rekey(&bob, Sa::Child);
            assert_eq!(lab.keys(), (2, 2));
            alice.rekey(&bob, Sa::Ike);
            assert_eq!(lab.keys(), (3, 3));
            bob.rekey(&alice, Sa::Child);
            assert_eq!(lab.keys(), (4, 4));
            bob.rekey(&alice, Sa::Ike);
            assert_eq!(lab.keys(), (5, 5));

            let mut ids = lab.key_ids();
            ids.sort();
            for end in [alice, bob] {
                until("the audit log names every key", || {
                    end.plan.host.used_keys() == ids
                });
            }
        }
    }
}

#[test]
fn every_other_method_carries_a_ping() {
    // Bob uses the authors' keywords, where they have one.
    let methods = [
        ("qkd_p256mlkem768", "qkd_p256mlkem768", "server"),
        ("qkd_p384mlkem1024", "qkd_p384mlkem1024", "server"),
        ("qkd_mlkem512", "qkd_mlkem1", "server"),
        ("qkd_mlkem768", "qkd_mlkem3", "client"),
        ("qkd_mlkem1024", "qkd_mlkem5", "server"),
        ("qkd", "qkd", "server"),
        ("qkd", "qkd", "client"),
    ];
    for release in releases() {
        for (ours, theirs, flow) in methods {
            let lab = Lab::default();
            let (alice, bob) = pair(
                Plan::on(lab.host("alice").without_pool().flow(flow), release).method(ours),
                Plan::new(&lab, "bob", release).method(theirs),
            );
            alice.connect(&bob);
            assert_eq!(lab.keys(), (1, 1), "{ours}");
            bob.daemon
                .wait_for(&format!("qkdkem: {ours}: derived a secret"));
        }
    }
}

#[test]
fn the_releases_talk_to_each_other() {
    if !can_run() {
        return;
    }
    let lab = Lab::default();
    let only_method = Plan::new(&lab, "bob", &V6).without_additional_exchange();
    let (alice, bob) = pair(Plan::new(&lab, "alice", &V5), only_method);
    alice.connect(&bob);
    bob.rekey(&alice, Sa::Child);
    assert_eq!(lab.keys(), (2, 2));
}

#[test]
fn a_hub_serves_two_sites() {
    for release in releases() {
        let lab = Lab::new(Spec::default().sites(["alice", "bob", "carol"]));
        let [alice, hub, carol] =
            ["alice", "bob", "carol"].map(|it| Plan::new(&lab, it, release).start());
        let keys = || ["alice", "carol"].map(|it| lab.counts().link("bob", it).collected);
        alice.join(&hub);
        carol.join(&hub);
        alice.connect(&hub);
        assert_eq!(keys(), [1, 0]);
        // Carol is not the hub's first peer, so only her reply can tell it where to collect.
        hub.connect(&carol);
        assert_eq!(keys(), [1, 1]);
        hub.ping(&alice).succeeded();
        assert_eq!(lab.keys(), (2, 2));
    }
}

#[test]
fn only_the_named_peers_share_a_key() {
    for release in releases() {
        let lab = Lab::new(Spec::default().sites(["alice", "bob", "carol", "dave"]));
        let mut plans = ["alice", "bob", "carol"].map(|it| Plan::new(&lab, it, release));
        plans[1].flags = &["--only-peer=dave", "--only-peer=carol"];
        let [alice, hub, carol] = plans.map(Plan::start);
        alice.join(&hub);
        carol.join(&hub);
        alice.fail_to_connect(&hub);
        hub.logs("the peer is not the one that is meant");
        hub.fail_to_connect(&alice);
        assert_eq!(lab.keys(), (0, 0));
        carol.connect(&hub);
        assert_eq!(lab.keys(), (1, 1));
    }
}
