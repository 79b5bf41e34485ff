//! A KME that is up but lets us down once: with keys that are lost or late, or with its status.

use std::time::Duration;

use qkdkem_tests::*;

use crate::drain::flood;

#[test]
fn a_server_learns_that_the_far_kme_has_lost_its_pooled_keys() {
    let lab = Lab::default();
    let pair = Pair::start(&lab, |host| host.kme("max_key_age = \"1h\""));
    // A slow KME makes for a deep pool. Another host's demand fills it, so alice holds no key.
    pair.bob.site.set_request_delay(Duration::from_millis(300));
    let other = lab.host("alice").groups(TRIPLE).without_pool();
    until("the pool is deep", || {
        Paced::start(&other, pair.nginx.port, 100, 100).wait();
        until("the draws have ended", || {
            pair.bob.site.counts().open_calls == 0
        });
        pair.bob_agent.metric("pool_keys", "ready") >= 16
    });
    pair.bob.site.set_request_delay(Duration::ZERO);

    pair.alice.site.forget_keys();
    let (lost, failed) = (
        lab.counts().keys().forgotten,
        (0..30).filter(|_| !pair.fetches()).count(),
    );
    assert!(
        lost >= 16 && failed <= 3,
        "{lost} lost keys failed {failed} of 30 handshakes"
    );
}

#[test]
fn a_client_waits_for_a_late_key_as_long_as_its_timeout_allows() {
    let lab = Lab::new(Spec {
        lateness: Some(Duration::from_millis(600)),
        ..Spec::default()
    });
    let [alice, bob] =
        ["alice", "bob"].map(|name| lab.host(name).groups(TRIPLE).kme("timeout = \"10s\""));
    alice.site.inject(Fault::LateKeys);
    let (openssl, nginx) = (OpenSsl::system(), Nginx::start(&bob, 1));
    openssl.fetch(&alice, nginx.port, &[]).succeeded();
    assert_eq!(lab.keys(), (1, 1));
}

#[test]
fn a_status_that_failed_is_asked_for_again_and_the_pool_may_then_grow() {
    let lab = Lab::default();
    let kme = lab.site("bob");
    kme.inject_times(Fault::NoStatus, 1);
    // Keys take a while, so that demand calls for more than 32, the limit without a status.
    kme.set_request_delay(Duration::from_millis(500));
    let nginx = Nginx::start(&lab.host("bob").groups(TRIPLE), 1);
    let mut served = 0;
    until("the pool holds more than 40 keys", || {
        served += flood(nginx.port, 200) as u64;
        // A pause lets the keys that were ordered pile up.
        until("the draws have ended", || kme.counts().open_calls == 0);
        kme.counts().keys.drawn > served + 40
    });
    assert!(kme.counts().requests.status >= 2);
}
