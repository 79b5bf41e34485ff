//! nginx's workers without an agent: each has a pool of its own, and they share what they learn.

use std::collections::HashSet;

use qkdkem_tests::*;

#[test]
fn no_key_serves_twice_across_workers_and_reloads() {
    let lab = Lab::default();
    let [alice, bob] = ["alice", "bob"].map(|name| lab.host(name).groups(TRIPLE));
    let nginx = Nginx::start(&bob, 2);
    for _ in 0..3 {
        let pooled = || bob.site.counts().keys.drawn as usize - bob.audit().len();
        until("the workers have pools", || {
            run(&mut alice.curl(nginx.port)).succeeded();
            pooled() >= 4
        });
        nginx.reload();
    }
    nginx.stop();
    let keys = bob.used_keys();
    assert_eq!(keys.iter().collect::<HashSet<_>>().len(), keys.len());
    assert_eq!(alice.used_keys(), keys);
    assert!(
        bob.audit()
            .iter()
            .filter(|line| line["result"] == "lost")
            .count()
            >= 3
    );
}

#[test]
fn three_timeouts_in_all_tell_every_worker_that_the_kme_hangs() {
    let lab = Lab::default();
    let (alice, bob) = (lab.host("alice"), lab.host("bob").kme("timeout = \"1s\""));
    let nginx = Nginx::start(&bob, 4);
    bob.site.inject(Fault::Hang);
    for _ in 0..12 {
        run(&mut alice.curl(nginx.port)).failed();
    }
    // Once one call has timed out, a worker leaves the next after half the timeout. So a fourth
    // may begin before the third has timed out.
    let calls = bob.site.counts().requests.enc_keys;
    assert!(calls <= 4, "{calls}");
    bob.site.clear(Fault::Hang);
    until("service is back", || {
        (0..8).all(|_| run(&mut alice.curl(nginx.port)).status.success())
    });
}
