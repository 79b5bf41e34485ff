//! Rare handshakes and small bursts on the paper's link, with a key for each handshake.

use std::time::Duration;

use crate::kme::{Fault, Kme, Limit};
use crate::settings::{limits, rate};
use crate::traffic::triple;
use crate::world::World;
use crate::{for_seeds, ms, secs};

const DAY: Duration = secs(24 * 3600);

/// Runs bursts for a day, with or without admission. Only the first `warm_up` of them may wait.
/// Returns the keys that each handshake cost.
fn day(world: &mut World, admits: bool, size: usize, pause: u64, warm_up: usize) -> f64 {
    let budget = world.rng.bool().then_some(rate(4.0, 20));
    let ends =
        world.add_papers_link(|it| (it.budget, it.signs, it.admits) = (budget, admits, admits));
    // An agent reads the stock when it starts.
    world.run_for(secs(1));
    let count = (DAY.as_secs() / pause) as usize;
    assert_eq!(
        world.bursts(ends, size, secs(pause), warm_up).succeeded,
        size * warm_up
    );
    let waited = world.waited();
    let results = world.bursts(ends, size, secs(pause), count - warm_up);
    assert!(results.failures.is_empty(), "{results:?}");
    assert_eq!(world.waited(), waited, "{size} every {pause} s");
    world.network.made as f64 / (size * count) as f64
}

#[test]
fn from_the_fifth_on_no_rare_handshake_waits() {
    for pause in [5, 20, 600] {
        for_seeds(2, |world| assert!(day(world, false, 1, pause, 4) < 1.05));
    }
}

#[test]
fn from_the_fourth_on_no_small_burst_waits() {
    for pause in [20, 70, 600] {
        for_seeds(4, |world| assert!(day(world, false, 6, pause, 3) < 1.1));
    }
}

#[test]
fn between_admitted_agents_only_the_first_handshake_or_burst_waits() {
    for (size, pause, cost) in [(1, 5, 1.05), (1, 600, 1.05), (6, 25, 1.1), (6, 600, 1.1)] {
        for_seeds(2, |world| assert!(day(world, true, size, pause, 1) < cost));
    }
}

#[test]
fn only_the_first_burst_waits_although_workers_take_its_hellos_one_by_one() {
    for_seeds(200, |world| {
        let ends = world.add_papers_link(|it| (it.signs, it.admits) = (true, true));
        world.run_for(secs(1));
        for _ in 0..6 {
            // A hello lies in the socket of a worker that is waiting for another's key.
            let delay = ms(100 * world.rng.u64(..5) + world.rng.u64(..20));
            world.send_hello(ends.0, triple(), move |world, sent| {
                world.after(delay, move |world| world.deliver(sent, ends.1))
            });
        }
        world.run_for(secs(25));
        let waited = world.waited();
        assert_eq!(world.bursts(ends, 6, secs(25), 4).succeeded, 30);
        assert_eq!(world.waited(), waited);
    });
}

#[test]
fn between_admitted_agents_only_the_first_burst_waits_for_an_expanded_key() {
    for_seeds(10, |world| {
        let ends = world.add_papers_link(|it| {
            (it.signs, it.admits, it.expansion) = (true, true, Some(limits(secs(120))));
        });
        world.run_for(secs(1));
        world.bursts(ends, 6, secs(70), 1);
        let waited = world.waited();
        assert_eq!(world.bursts(ends, 6, secs(70), 20).succeeded, 120);
        assert_eq!(world.waited(), waited);
        assert!(world.network.made <= 21 + 2, "{}", world.network.made);
    });
}

#[test]
fn a_signed_handshake_draws_one_key_unless_both_ends_are_agents() {
    for (site, expansion) in [(0, None), (1, None), (0, Some(limits(secs(120))))] {
        for_seeds(2, |world| {
            let ends = world.add_papers_link(|it| {
                (it.signs, it.admits, it.expansion) = (true, true, expansion);
            });
            world.sites[site].settings.is_agent = false;
            world.restart(site);
            world.run_for(secs(1));
            assert_eq!(world.bursts(ends, 1, secs(600), 1).succeeded, 1);
            assert_eq!(world.network.made, 1);
        });
    }
}

#[test]
fn admitted_handshakes_that_are_too_rare_for_holding_keys_waste_only_the_first_two() {
    for_seeds(2, |world| {
        let ends = world.add_papers_link(|it| (it.signs, it.admits) = (true, true));
        world.run_for(secs(1));
        assert_eq!(world.bursts(ends, 1, secs(2 * 3600), 12).succeeded, 12);
        assert!(world.network.made <= 12 + 2, "{}", world.network.made);
    });
}

#[test]
fn keys_to_announce_yield_to_a_first_burst_that_needs_the_whole_budget() {
    for_seeds(20, |world| {
        let budget = Some(rate(4.0, 20));
        let ends =
            world.add_papers_link(|it| (it.budget, it.signs, it.admits) = (budget, true, true));
        world.run_for(secs(1));
        assert_eq!(world.bursts(ends, 20, secs(10), 1).succeeded, 20);
    });
}

#[test]
fn a_key_to_announce_serves_the_handshake_whose_own_draw_has_failed() {
    for_seeds(5, |world| {
        let ends = world.add_papers_link(|it| (it.signs, it.admits) = (true, true));
        world.sites[ends.1].kme.limit = Limit::Queue(1);
        world.run_for(secs(1));
        world.after(ms(160), move |it| {
            it.sites[ends.1].kme.fault = Some(Fault::Empty)
        });
        assert_eq!(world.bursts(ends, 1, secs(3), 1).succeeded, 1);
    });
}

#[test]
fn a_kme_that_forgets_keys_within_a_pause_fails_no_handshake() {
    for_seeds(4, |world| {
        let ends = world.add_papers_link(|_| {});
        world.sites[ends.0].kme.lifetime = secs(200);
        let results = world.bursts(ends, 1, secs(600), 144);
        assert!(results.failures.is_empty(), "{results:?}");
        assert!(world.network.made < 170, "{}", world.network.made);
        assert!(world.sites[ends.0].tally.waited < 40);
    });
}

#[test]
fn clients_that_never_come_back_cost_no_extra_key() {
    for_seeds(2, |world| {
        let ends = world.add_papers_link(|_| {});
        for _ in 0..50 {
            assert_eq!(world.bursts(ends, 1, secs(70), 1).succeeded, 1);
            world.restart(ends.0);
        }
        assert_eq!(world.network.made, 50);
    });
}

#[test]
fn the_keys_of_a_client_that_has_gone_make_way() {
    for_seeds(4, |world| {
        let ends = world.add_papers_link(|_| {});
        for _ in 0..4 {
            world.restart(ends.0);
            world.bursts(ends, 6, secs(70), 4);
            let waited = world.waited();
            assert_eq!(world.bursts(ends, 6, secs(70), 4).succeeded, 24);
            assert_eq!(world.waited(), waited);
        }
    });
}

#[test]
fn min_keys_are_ready_whatever_the_demand() {
    for_seeds(2, |world| {
        let ends = world.add_pair(Kme::default(), |_, bob| bob.min_keys = 30);
        world.run_for(secs(630));
        assert_eq!((world.held(ends.1), world.network.made), (30, 330));
        assert_eq!(world.bursts(ends, 30, secs(5), 1).succeeded, 30);
        assert_eq!(world.sites[ends.1].tally.waited, 0);
        assert!(world.held(ends.1) >= 30);
    });
}

#[test]
fn bursts_that_are_spread_out_stop_waiting_too() {
    for_seeds(100, |world| {
        let max_key_age = secs(world.rng.choice([2, 60]).unwrap());
        let ends = world.add_papers_link(|it| it.max_key_age = max_key_age);
        let (spread, pause) = (
            world.rng.choice([50, 100, 300]).unwrap(),
            world.rng.choice([4500, 20_000]).unwrap(),
        );
        let mut waited = Vec::new();
        for _ in 0..20 {
            for _ in 0..6 {
                let delay = ms(world.rng.u64(..spread));
                world.after(delay, move |world| world.connect(ends, triple()));
            }
            world.run_for(ms(pause + spread));
            waited.push(world.waited());
        }
        assert!(
            waited[2] == waited[19] && world.network.made < 120 + 25,
            "{max_key_age:?} {spread} {pause} {} {waited:?}",
            world.network.made
        );
    });
}
