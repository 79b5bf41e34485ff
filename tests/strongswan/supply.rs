//! The agent, budgets, admission and logs work as they do for TLS.

use std::fs;

use base64::prelude::{BASE64_STANDARD, Engine};
use qkdkem_tests::*;

use crate::gateway::{Plan, Sa, pair};
use crate::release::releases;

#[test]
fn the_agent_supplies_the_keys_and_counts_them() {
    for release in releases() {
        for method in [TRIPLE, "qkd"] {
            let lab = Lab::default();
            let hosts = ["alice", "bob"].map(|it| lab.host(it).without_pool().with_agent(""));
            let agents = hosts.each_ref().map(Agent::start);
            let [alice, bob] = hosts.map(|host| Plan::on(host, release).method(method));
            let (alice, bob) = pair(alice, bob);
            alice.connect(&bob);
            alice.rekey(&bob, Sa::Child);
            assert_eq!(lab.keys(), (2, 2));
            for agent in &agents {
                let label = format!("group=\"{method}\"");
                until("both are counted", || {
                    agent.metric("key_exchanges_total", &label) == 2
                });
            }
            until("the audit log names the daemon", || {
                bob.plan
                    .host
                    .audit()
                    .iter()
                    .any(|line| line["program"] == "charon")
            });
        }
    }
}

#[test]
fn keys_come_over_etsi_004() {
    for release in releases() {
        let lab = Lab::new(Spec::default().api(Api::Etsi004));
        let (alice, bob) = pair(
            Plan::new(&lab, "alice", release),
            Plan::new(&lab, "bob", release),
        );
        alice.connect(&bob);
        assert_eq!(lab.keys(), (1, 1));
    }
}

#[test]
fn a_budget_limits_the_exchanges() {
    for release in releases() {
        let lab = Lab::default();
        let budget = "[budget]\nkeys_per_second = 0.001\nburst = 1";
        let limited = Plan::on(lab.host("bob").without_pool().with(budget), release);
        let (alice, bob) = pair(Plan::new(&lab, "alice", release), limited);
        alice.connect(&bob);
        alice.ask_for_rekey(&bob, Sa::Child);
        bob.logs("KME key budget is spent");
        assert_eq!(lab.keys(), (1, 1));
    }
}

/// Whether `text` has the start of `key` in base64 or in hex, which may be spaced as in a dump.
fn shows(text: &str, key: &[u8]) -> bool {
    let squeezed = text.replace([' ', ':'], "").to_lowercase();
    squeezed.contains(&hex::encode(&key[..8])) || text.contains(&BASE64_STANDARD.encode(&key[..9]))
}

#[test]
fn no_key_reaches_a_log_at_the_default_level() {
    for release in releases() {
        let lab = Lab::default();
        // At level 4 strongSwan dumps its secrets. That shows that the search would find a key, and
        // that the KME's bytes are in the secret.
        let mut verbose = Plan::new(&lab, "bob", release);
        verbose.options = "filelog { stderr { ike = 4\nchd = 4 } }";
        let (alice, bob) = pair(Plan::new(&lab, "alice", release), verbose);
        alice.connect(&bob);
        bob.rekey(&alice, Sa::Child);
        until("both keys are audited", || {
            alice.plan.host.used_keys().len() == 2
        });
        let audit = fs::read_to_string(alice.plan.host.file("jsonl")).unwrap();
        for id in lab.key_ids() {
            let key = lab.key(&id).unwrap();
            assert!(shows(&bob.daemon.text(), &key));
            assert!(!shows(&alice.daemon.text(), &key) && !shows(&audit, &key));
        }
    }
}
