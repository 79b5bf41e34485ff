//! A responder that serves only signed hellos.

use std::thread;
use std::time::Duration;

use qkdkem_tests::*;

use crate::gateway::{Plan, pair};
use crate::release::{V5, V6, can_run, releases};

/// Alice with an admission key, and bob, who demands it.
fn hosts(lab: &Lab) -> [Host; 2] {
    let [alice, bob] = ["alice", "bob"].map(|it| lab.host(it).without_pool());
    let key = alice.file("pem");
    let made = run(qkdkem().arg("admission-key").arg(&key));
    let public = made.succeeded().text.lines().next().unwrap();
    let peer = format!("[[peer]]\nadmission = [{public:?}]\n");
    [
        alice.with(&format!("[admission]\nkey = {key:?}")),
        bob.edit(|it| it.replace("[[peer]]\n", &peer)),
    ]
}

#[test]
fn only_an_admitted_peer_gets_a_key() {
    for release in releases() {
        let lab = Lab::default();
        let [signer, guard] = hosts(&lab).map(|it| Plan::on(it, release));
        let (alice, bob) = pair(signer, guard);
        alice.connect(&bob);
        assert_eq!(lab.keys(), (1, 1));

        let [_, guard] = hosts(&lab);
        let (alice, bob) = pair(Plan::new(&lab, "alice", release), Plan::on(guard, release));
        alice.fail_to_connect(&bob);
        bob.logs("the peer was not admitted");
        assert_eq!(lab.keys(), (1, 1));
    }
}

/// In the client flow each hello draws a key, so the count tells how many alice has made.
#[test]
fn a_responder_that_comes_up_40_s_late_admits_a_retransmission() {
    if !can_run() {
        return;
    }
    // With two tries strongSwan begins again every 24 s, and would use the same hello for ever.
    // No case sends anything between 36 and 47 s.
    let cases = [(&V5, "", 1), (&V6, "", 1), (&V5, "retransmit_tries = 2", 3)];
    side_by_side(cases, |(release, options, hellos)| {
        let lab = Lab::default();
        let plan =
            |host: Host| Plan::on(host.flow("client"), release).without_additional_exchange();
        let [mut signer, guard] = hosts(&lab).map(plan);
        signer.options = options;
        let signer = signer.replace("version = 2", "version = 2\nkeyingtries = 0");
        let (alice, bob) = pair(signer, guard);
        bob.namespace
            .run("nft 'table ip deaf { chain ike { type filter hook input priority 0; udp dport 500 drop; }; }'");
        thread::scope(|scope| {
            scope.spawn(|| alice.connect(&bob));
            alice.daemon.wait_for("sending packet");
            // This wait is the input, since a signature's age is measured on the real clock.
            thread::sleep(Duration::from_secs(40));
            assert_eq!(lab.keys().1, 0);
            bob.namespace.run("nft delete table ip deaf");
        });
        assert_eq!(lab.keys(), (hellos, 1));
    });
}
