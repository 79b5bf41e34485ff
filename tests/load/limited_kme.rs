//! KMEs that take few calls, and how few calls steady demand needs.

use qkdkem_tests::*;

use crate::{alone, distant_lab, scale};

/// How many fail depends on the machine. The engine's simulation holds that to 2%.
fn service_goes_on(limit: Limit, most: u32) {
    let (_alone, lab) = (alone(), distant_lab());
    for site in lab.sites() {
        site.set_limit(limit, Some(most));
    }
    let pair = Pair::start(&lab, |host| host.kme("timeout = \"2s\""));
    let count = 100 * scale(5, 20);
    let Tally {
        finished, failed, ..
    } = pair.load(100, count).wait();
    let (calls, drawn) = (lab.counts().requests(), lab.keys().0);
    println!("{limit} {most}: {finished} of {count} finished, with {calls} calls and {drawn} keys");
    // Such a KME serves most of this load only if calls bring many keys.
    assert!(finished > failed && calls < finished);
    until("a handshake is served after the load", || pair.fetches());
}

#[test]
fn a_kme_that_serves_one_call_at_a_time() {
    service_goes_on(Limit::Calls, 1);
}

#[test]
fn a_kme_that_answers_429_above_ten_calls_a_second() {
    service_goes_on(Limit::CallsPerSecond, 10);
}

#[test]
fn a_proxy_that_passes_one_call_at_a_time() {
    service_goes_on(Limit::ProxyCalls, 1);
}

#[test]
fn a_proxy_that_passes_ten_calls_a_second() {
    service_goes_on(Limit::ProxyCallsPerSecond, 10);
}

#[test]
fn a_kme_that_takes_one_connection() {
    service_goes_on(Limit::Connections, 1);
}

#[test]
fn steady_demand_takes_few_calls_on_few_connections() {
    let (_alone, lab) = (alone(), distant_lab());
    let pair = Pair::start(&lab, |host| host);
    let load = pair.load(120, 120 * scale(6, 20));
    load.reach(120 * 3);
    let (early_calls, early) = (lab.counts().requests(), load.finished());
    let tally = load.wait();
    let calls = (lab.counts().requests() - early_calls) as f64 / (tally.finished - early) as f64;
    let peaks = [&pair.alice, &pair.bob].map(|host| host.site.counts().peak_connections);
    println!("steady demand: {calls:.2} calls a handshake, on at most {peaks:?} connections");
    assert!(tally.failed == 0 && calls < 0.2 && peaks.iter().all(|&peak| peak <= 8));
}
