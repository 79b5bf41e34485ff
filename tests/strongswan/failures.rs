//! Without a key that both ends have, there is no tunnel, and the daemon's log says why.

use qkdkem_tests::*;

use crate::gateway::{Gateway, Plan, Sa, pair};
use crate::release::{Release, releases};

fn gateways(lab: &Lab, release: &'static Release) -> (Gateway, Gateway) {
    pair(
        Plan::new(lab, "alice", release),
        Plan::new(lab, "bob", release),
    )
}

#[test]
fn when_the_keys_differ() {
    for release in releases() {
        let lab = Lab::default();
        let (alice, bob) = gateways(&lab, release);
        lab.site("alice").inject(Fault::DifferentKeys);
        alice.fail_to_connect(&bob);
        alice.logs("the two KMEs gave different keys");
        assert_eq!(lab.keys(), (1, 1));
    }
}

#[test]
fn when_a_kme_is_down() {
    for release in releases() {
        for down in ["alice", "bob"] {
            let lab = Lab::default();
            let (alice, bob) = gateways(&lab, release);
            lab.site(down).inject(Fault::Down);
            alice.fail_to_connect(&bob);
            if down == "alice" { &alice } else { &bob }.logs("KME is unreachable");
            assert_eq!(lab.keys().1, 0);
        }
    }
}

#[test]
fn when_the_peer_lacks_the_method() {
    for release in releases() {
        let lab = Lab::default();
        let mut classical = Plan::new(&lab, "bob", release)
            .without_additional_exchange()
            .method("x25519");
        classical.plugin = "/missing.so".into();
        let (alice, bob) = pair(Plan::new(&lab, "alice", release), classical);
        alice.fail_to_connect(&bob);
        alice.daemon.wait_for("received NO_PROPOSAL_CHOSEN");
        bob.fail_to_connect(&alice);
        alice.daemon.wait_for("received proposals unacceptable");
        assert_eq!(lab.keys(), (0, 0));
    }
}

#[test]
fn a_child_is_not_rekeyed_without_a_key() {
    for release in releases() {
        let lab = Lab::default();
        let with_method = format!("= aes256gcm16-{TRIPLE}");
        let lax = Plan::new(&lab, "bob", release).replace(&with_method, "= aes256gcm16");
        let (alice, bob) = pair(Plan::new(&lab, "alice", release), lax);
        alice.connect(&bob);
        let before = alice.only(Sa::Child);
        bob.ask_for_rekey(&alice, Sa::Child);
        bob.daemon.wait_for("received NO_PROPOSAL_CHOSEN");
        assert_eq!(alice.only(Sa::Child), before);
        assert_eq!(lab.keys(), (1, 1));
    }
}

#[test]
fn when_the_settings_are_wrong() {
    for release in releases() {
        let lab = Lab::default();
        let mut plan = Plan::new(&lab, "alice", release);
        plan.options = "plugins { qkdkem { config = /missing.toml } }";
        let (alice, bob) = pair(plan, Plan::new(&lab, "bob", release));
        alice.fail_to_connect(&bob);
        alice.logs("qkdkem settings are missing or wrong");
        assert_eq!(lab.keys(), (0, 0));
    }
}
