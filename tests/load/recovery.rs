//! Faults and floods that a host must ride out. How soon it does is printed here, and asserted in
//! the engine's simulation, where nothing stalls.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::{self, sleep};
use std::time::Duration;

use qkdkem_tests::*;

use crate::{CALL, alone, distant_lab, distant_spec, scale};

const BUDGET: &str = "[budget]\nkeys_per_second = 4\nburst = 20";

fn papers_link() -> Lab {
    let spec = Spec::default().profile(Profile::CerberisXgr);
    Lab::new(spec.delays(Duration::ZERO, CALL))
}

/// Does `event` after each `gap` for as long as `work` takes.
fn meanwhile<T>(gap: Duration, event: impl Fn() + Sync, work: impl FnOnce() -> T) -> T {
    let is_done = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| {
            // It also ends if `work` panics.
            let turns = 0..Duration::from_secs(90).div_duration_f64(gap) as u32;
            for _ in turns.take_while(|_| !is_done.load(Relaxed)) {
                scope.spawn(&event);
                sleep(gap);
            }
        });
        let value = work();
        is_done.store(true, Relaxed);
        value
    })
}

#[test]
fn kept_streams_come_back_after_an_unavailable_kme() {
    let (_alone, lab) = (alone(), Lab::new(distant_spec().api(Api::Etsi004)));
    let pair = Pair::start(&lab, |host| {
        let host = host.kme("streams = \"kept\"").kme("timeout = \"2s\"");
        host.flow("server")
    });
    let load = pair.load(4, 40);
    load.reach(8);
    pair.alice.site.inject(Fault::Unavailable);
    sleep(Duration::from_secs(2));
    pair.alice.site.clear_all();
    println!("kept streams, unavailable for 2 s: {:?}", load.wait());
    until("service is back", || pair.fetches());
    assert_eq!(pair.bob_agent.metric("key_exchanges_total", "budget"), 0);
}

#[test]
fn the_client_flow_comes_back_after_a_kme_has_restarted() {
    let (_alone, lab) = (alone(), distant_lab());
    let pair = Pair::start(&lab, |host| host.flow("client").kme("timeout = \"2s\""));
    let load = pair.load(4, 32);
    load.reach(12);
    pair.bob.site.restart();
    let tally = load.wait();
    println!("client flow, a KME restarts: {tally:?}");
    assert!(tally.finished > 12);
    assert_eq!(pair.bob_agent.metric("key_exchanges_total", "budget"), 0);
}

#[test]
fn a_flood_under_a_served_clients_name_is_refused_and_the_log_names_the_cure() {
    let (_alone, lab) = (alone(), papers_link());
    let pair = Pair::start(&lab, |host| host.with(BUDGET));
    until("the client has proved a key", || {
        pair.fetches() && pair.bob_agent.metric("hellos_total", "proved") >= 3
    });
    let (port, proved) = (pair.nginx.port, || {
        pair.bob_agent.metric("hellos_total", "proved")
    });
    let (stranger, before) = (|| _ = is_served(port, "alice", None), proved());
    let load = || pair.load(2, scale(12, 30)).wait();
    let tally = meanwhile(Duration::from_millis(50), stranger, load);
    println!("a served client in a flood: {tally:?}");
    pair.nginx.wait_for("admission keeps them out");
    assert!(proved() > before);
}

#[test]
fn early_renewals_leave_keys_for_new_clients() {
    let (_alone, lab) = (alone(), papers_link());
    let host = |name| {
        lab.host(name)
            .groups(TRIPLE)
            .with("[expansion]\nmax_age = \"10m\"")
    };
    let servers = [(); 2].map(|()| Nginx::start(&host("bob"), 1));
    let count = 3 * scale(8, 60);
    let start = |n: usize| Paced::start(&host("alice"), servers[n % 2].port, 3, count);
    let steady: Vec<_> = (0..10).map(start).collect();
    steady[0].reach(count * 3 / 4);
    for server in servers.iter().cycle().take(6) {
        run(&mut host("alice").curl(server.port)).succeeded();
    }
    assert!(steady.into_iter().all(|it| it.wait().failed == 0));
}
