//! A KME, one of its links, or our own back end fails for a while.

use qkdkem_engine::{Cause, Error};

use crate::kme::{Fault, Kme};
use crate::settings::Settings;
use crate::traffic::{paper, triple};
use crate::{for_seeds, ms, secs};

#[test]
fn one_links_trouble_fails_no_other_peers_handshake() {
    for fault in [
        Fault::HangsFor("alice".into()),
        Fault::UnavailableFor("alice".into()),
    ] {
        for_seeds(60, |world| {
            let kme = Kme {
                batch: world.rng.choice([1, 128]).unwrap(),
                ..Kme::default()
            };
            let mut hub = Settings::new(&["alice", "carol"]);
            hub.max_keys = world.rng.choice([0, 2048]).unwrap();
            if world.rng.bool() {
                hub = hub.with_workers(4);
            }
            let bob = world.add_site("bob", hub, kme.clone());
            let [alice, carol] = ["alice", "carol"]
                .map(|it| world.add_site(it, Settings::new(&["bob"]), kme.clone()));
            world.sites[bob].kme.fault = Some(fault.clone());
            (0..4).for_each(|_| world.connect((alice, bob), triple()));
            let flood = world.rng.choice([0.1, 50.0]).unwrap();
            world.repeat(flood, secs(20), move |world| {
                world.connect((alice, bob), triple())
            });
            let per_second = world.rng.choice([0.3, 10.0]).unwrap();
            let results = world.load((carol, bob), triple(), per_second, secs(20));
            assert!(results.failures.is_empty(), "{fault:?} {results:?}");

            assert_eq!(world.results(alice).succeeded, 0);
            world.sites[bob].kme.fault = None;
            world.expect_service((alice, bob), triple(), secs(2));
        });
    }
}

#[test]
fn an_outage_of_the_collecting_kme_wastes_few_keys() {
    for fault in [
        Fault::BadGateway,
        Fault::Down,
        Fault::UnavailableFor("bob".into()),
    ] {
        for group in [triple(), paper()] {
            for_seeds(10, |world| {
                let ends = world.add_pair(Kme::default(), |_, _| {});
                world.repeat(40.0, secs(20), move |world| world.connect(ends, group));
                let unused = |world: &crate::world::World| {
                    world.sites[ends.1].kme.counts.drawn - world.sites[ends.0].kme.counts.collected
                };
                world.run_for(secs(5));
                let before = unused(world);
                world.sites[ends.0].kme.fault = Some(fault.clone());
                world.run_for(secs(4));
                let wasted = unused(world).saturating_sub(before);
                // A 503 is first taken for a sign of overload.
                let most = if matches!(fault, Fault::UnavailableFor(_)) {
                    60
                } else {
                    40
                };
                assert!(wasted < most, "{fault:?} {}: {wasted}", group.name);
                world.sites[ends.0].kme.fault = None;
                world.run_for(ms(1700));
                world.sites[ends.0].results = Default::default();
                world.run_for(secs(10));
                assert!(world.results(ends.0).failures.is_empty());
            });
        }
    }
}

#[test]
fn handshakes_fail_at_once_after_three_timeouts_in_all_workers() {
    for (fault, waits) in [(Fault::Hangs, 3), (Fault::HangsOnKeys, 4)] {
        for_seeds(20, |world| {
            let workers = if fault == Fault::Hangs { 4 } else { 1 };
            let ends = world.add_pair(Kme::default(), |_, it| {
                *it = it.clone().with_workers(workers)
            });
            world.sites[ends.1].kme.fault = Some(fault.clone());
            for _ in 0..20 {
                world.connect(ends, paper());
                world.run_for(ms(2100));
            }
            assert_eq!(
                (
                    world.results(ends.0).succeeded,
                    world.sites[ends.1].tally.waited
                ),
                (0, waits)
            );
            world.sites[ends.1].kme.fault = None;
            world.expect_service(ends, paper(), secs(4));
        });
    }
}

#[test]
fn pooled_keys_serve_in_an_outage_and_the_rest_are_dropped_after_it() {
    for_seeds(20, |world| {
        let ends = world.add_pair(Kme::default(), |_, _| {});
        world.load(ends, paper(), 50.0, secs(3));
        world.sites[ends.1].kme.fault = Some(Fault::Down);
        world.run_for(secs(5));
        world.connect(ends, paper());
        assert_eq!(world.results(ends.0).succeeded, 1);

        let pooled = world.held(ends.1);
        world.network.forget("alice");
        world.sites[ends.1].kme.fault = None;
        world.run_for(secs(2));
        assert!(pooled > 0 && world.sites[ends.1].tally.lost == pooled);
        world.expect_service(ends, paper(), secs(0));
    });
}

#[test]
fn a_panic_in_the_back_end_is_reported_at_once_and_leaves_nothing_behind() {
    for_seeds(20, |world| {
        let ends = world.add_pair(Kme::default(), |_, _| {});
        world.load(ends, paper(), 50.0, secs(2));
        world.sites[ends.1].kme.fault = Some(Fault::Panics);
        world.sites[ends.1].tally = Default::default();
        let results = world.load(ends, paper(), 50.0, secs(5));
        let is_the_cause = |it: &Error| matches!(it, Error::Kme(it) if it.cause == Cause::Local);
        assert!(results.failures.len() > 100 && results.failures.iter().all(is_the_cause));
        let tally = &world.sites[ends.1].tally;
        assert!(tally.outages == 0 && tally.time_waited < ms(5) * results.failures.len() as u32);
        world.sites[ends.1].kme.fault = None;
        world.expect_service(ends, paper(), secs(0));
    });
}

#[test]
fn a_worker_does_not_stay_down_when_the_one_that_saw_the_outage_has_ended() {
    for_seeds(2, |world| {
        let hub = Settings::new(&["alice", "carol"]).with_workers(2);
        let bob = world.add_site("bob", hub, Kme::default());
        let alice = world.add_site("alice", Settings::new(&["bob"]), Kme::default());
        let workers = world.sites[bob].processes.clone();
        world.sites[bob].kme.fault = Some(Fault::HangsFor("alice".into()));
        for (worker, count) in [(workers[0], 1), (workers[1], 3)] {
            world.sites[bob].processes = vec![worker];
            world.bursts((alice, bob), 1, secs(3), count);
        }
        world.sites[bob].processes.clone_from(&workers);
        world.kill(bob, workers[1]);
        world.sites[bob].kme.fault = None;
        world.expect_recovery(&[(alice, bob)]);
    });
}
