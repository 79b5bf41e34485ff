//! Hellos with invented key IDs, under so many names that no one name's budget is spent.

use std::thread::{self, sleep};
use std::time::Duration;

use qkdkem_tests::*;

use crate::many_peers::{name, with_peers};
use crate::{alone, distant_lab, scale};

const WORKERS: usize = 4;

/// Sends 14 hellos a second, each on time, and waits for their refusals.
fn send_invented_ids(port: u16, first: u64, seconds: u64) {
    thread::scope(|scope| {
        for n in first..first + 14 * seconds {
            scope.spawn(move || assert!(!is_served(port, &name(n % 20), Some(&invented_id(n)))));
            sleep(Duration::from_secs(1) / 14);
        }
    });
}

#[test]
fn invented_ids_take_little_of_the_workers_time() {
    let (_alone, lab) = (alone(), distant_lab());
    let bob = with_peers(&lab, 20)
        .groups(&format!("{TRIPLE}:X25519"))
        .kme("timeout = \"2s\"");
    let (nginx, classical) = (
        Nginx::start(&bob, WORKERS),
        lab.host("alice").groups("X25519"),
    );
    let quiet = Paced::start(&classical, nginx.port, 40, 20).wait();

    // Any allowance for a burst is used up first.
    let seconds = scale(3, 10);
    send_invented_ids(nginx.port, 1, seconds);
    let refused = || nginx.text().matches("is not waited for").count() as u64;
    let before = refused();
    let load = Paced::start(&classical, nginx.port, 20, 20 * seconds);
    send_invented_ids(nginx.port, 1000, seconds);
    let busy = load.wait();
    println!(
        "invented IDs: a classical handshake took {:.1?}, {:.1} times as long",
        busy.mean,
        busy.mean.div_duration_f64(quiet.mean)
    );
    // A worker waits for at most one a second.
    until("nginx has logged the refusals", || {
        refused() - before >= 12 * seconds
    });
    assert!(bob.site.counts().failed_lookups > 0 && busy.failed == 0);
}
