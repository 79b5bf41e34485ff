//! Keys that are drawn and serve no handshake.

use qkdkem_tests::*;

use crate::{alone, distant_lab, scale};

#[test]
fn a_proxy_that_answers_502_for_the_clients_kme_is_an_outage() {
    let (_alone, lab) = (alone(), distant_lab());
    let pair = Pair::start(&lab, |host| host.kme("timeout = \"2s\""));
    let before = scale(2, 5);
    let load = pair.load(40, 40 * (before + 4 + scale(1, 5)));
    load.reach(40 * before);
    pair.alice.site.inject(Fault::BadGateway);
    load.reach(40 * (before + 2));
    let drawn = lab.keys().0;
    load.reach(40 * (before + 4));
    assert!(
        lab.keys().0 - drawn < 10,
        "keys are still drawn in the outage"
    );
    pair.alice.site.clear(Fault::BadGateway);
    let tally = load.wait();
    until("service is back", || pair.fetches());
    until("the calls have ended", || {
        lab.sites().iter().all(|site| site.counts().open_calls == 0)
    });

    let usable = pair.bob_agent.metric("pool_keys", "ready")
        + pair.alice_agent.metric("pool_keys", "collected_ahead");
    let wasted = lab.keys().0.saturating_sub(tally.finished + 1 + usable);
    println!(
        "502 for 4 s: {wasted} keys drawn for nothing, {} handshakes failed",
        tally.failed
    );
    assert!(pair.alice.site.counts().calls_turned_away > 0);
    // How many are wasted depends on where a stall falls. The engine's simulation has that figure.
}

#[test]
fn more_workers_than_a_hello_has_offers_waste_few_keys() {
    let (_alone, lab) = (alone(), distant_lab());
    let [alice, bob] = ["alice", "bob"].map(|name| lab.host(name).groups(TRIPLE));
    let nginx = Nginx::start(&bob, 16);
    let load = Paced::start(&alice, nginx.port, 100, 100 * scale(9, 30));
    // The keys that first fill sixteen pools are not waste.
    load.reach(400);
    let (early_keys, early) = (lab.keys().0, load.finished());
    let tally = load.wait();
    let keys = (lab.keys().0 - early_keys) as f64 / (tally.finished - early) as f64;
    println!(
        "16 workers: {keys:.2} keys a handshake, {} failed",
        tally.failed
    );
    assert!(tally.failed == 0 && keys < 1.15);
}
