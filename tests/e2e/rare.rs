//! Rare handshakes and small bursts, with a key for each handshake.

use std::thread;
use std::time::Duration;

use qkdkem_tests::*;

/// A burst is over after 2 s, and the server draws for the next one within another second.
const PAUSE: Duration = Duration::from_millis(3400);

fn waited(pair: &Pair) -> u64 {
    [&pair.alice_agent, &pair.bob_agent]
        .map(|agent| agent.metric("key_exchanges_waited_total", ""))
        .iter()
        .sum()
}

fn bursts_stop_waiting(size: u64) {
    let lab = Lab::new(Spec::default().profile(Profile::CerberisXgr));
    // Only a key that both ends hold lasts through a pause.
    let pair = Pair::start(&lab, |host| {
        host.kme("max_key_age = \"2s\"")
            .with("[pool]\nmax_held_age = \"1h\"")
    });
    let mut handshakes = 0;
    until("nobody in a burst waits", || {
        if handshakes > 0 {
            thread::sleep(PAUSE);
        }
        let before = waited(&pair);
        assert_eq!(pair.load(1_000_000, size).wait().finished, size);
        handshakes += size;
        waited(&pair) == before
    });
    until("each handshake has had a key of its own", || {
        let mut used = pair.alice.used_keys();
        used.dedup();
        used.len() as u64 == handshakes && used == pair.bob.used_keys()
    });
    // The rest are held for the next bursts.
    assert!(
        lab.keys().0 <= handshakes + 4 * size + 4,
        "{:?}",
        lab.keys()
    );
}

#[test]
fn rare_handshakes_and_small_bursts_stop_waiting() {
    // Side by side, since they mostly sleep.
    thread::scope(|scope| {
        for size in [1, 6] {
            scope.spawn(move || bursts_stop_waiting(size));
        }
    });
}

#[test]
fn min_keys_are_drawn_before_any_handshake() {
    let lab = Lab::default();
    let pair = Pair::start(&lab, |host| match host.site.sae_id() {
        "bob" => host
            .with("[pool]\nmin_keys = 12")
            .kme("max_key_age = \"1h\""),
        _ => host,
    });
    let ready = || pair.bob_agent.metric("pool_keys", "\"ready\"");
    until("the reserve is there", || ready() == 12);
    assert_eq!(lab.keys(), (12, 0));

    assert_eq!(pair.load(1_000_000, 4).wait().finished, 4);
    assert_eq!(pair.bob_agent.metric("key_exchanges_waited_total", ""), 0);
    until("it is refilled", || ready() >= 12 && lab.keys().0 >= 16);
}
