//! SIGHUP to an agent that always has a KME call under way.

use std::thread::sleep;
use std::time::{Duration, Instant};

use qkdkem_tests::*;

use crate::{CALL, alone, distant_spec, scale};

/// Reloads the server's agent under load, and returns how many keys its first KME then gave in
/// how many seconds.
fn keys_after_reload(change: impl FnOnce(Host) -> Host) -> (u64, f64) {
    // Small batches, and keys taken one at a time as in the paper's groups, make the calls overlap.
    let lab = Lab::new(Spec {
        max_keys_per_request: Some(4),
        ..distant_spec()
    });
    let pair = Pair::start(&lab, |host| host.groups(PAPER));
    // A rate that the machine cannot sustain comes in waves, between which no call is under way.
    let rate = scale(100, 500);
    let load = pair.load(rate, rate * 60);
    load.reach(rate * 2);
    change(pair.bob.clone());
    pair.bob_agent.reload();
    assert_eq!(pair.bob_agent.metric("last_reload_successful", ""), 1);
    // The calls that were sent before the reload still bring their keys.
    sleep(5 * CALL);
    let (started, before) = (Instant::now(), lab.keys().0);
    sleep(Duration::from_secs(scale(2, 5)));
    (lab.keys().0 - before, started.elapsed().as_secs_f64())
}

#[test]
fn a_new_budget_holds_at_once() {
    let _alone = alone();
    // With a large burst, the calls from before the reload would end before the budget mattered.
    let (keys, seconds) =
        keys_after_reload(|bob| bob.with("[budget]\nkeys_per_second = 4\nburst = 2"));
    println!("a new budget of 4 a second: {keys} keys in {seconds:.1} s");
    assert!(keys as f64 <= 2.0 + 4.0 * seconds);
}

#[test]
fn a_new_address_and_new_credentials_hold_at_once() {
    let (_alone, other) = (alone(), Lab::default());
    let new = other.site("bob");
    let (keys, seconds) = keys_after_reload(|bob| {
        // The old address stays as the second choice, so that this counts as the same KME.
        let urls = [new, &bob.site].map(|site| site.url(Api::Etsi014));
        bob.kme(&format!("url = {urls:?}"))
            .kme(&format!("ca = {:?}", new.ca()))
            .kme(&format!("cert = {:?}", new.cert()))
            .kme(&format!("key = {:?}", new.key()))
    });
    println!("a new address: {keys} keys from the old one in {seconds:.1} s");
    assert!(keys == 0 && other.keys().0 > 0);
}
