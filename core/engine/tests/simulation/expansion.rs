//! Expansion on the paper's link. The world checks each key against both ends' limits.

use qkdkem_engine::Error;

use crate::kme::{Fault, Kme, Limit};
use crate::settings::{Settings, limits, rate};
use crate::traffic::triple;
use crate::world::World;
use crate::{for_seeds, ms, secs};

fn add_pair(world: &mut World, edit: impl Fn(&mut Settings)) -> (usize, usize) {
    world.add_papers_link(|it| {
        it.expansion = Some(limits(secs(120)));
        edit(it);
    })
}

#[test]
fn two_hundred_at_once_share_a_few_keys() {
    for_seeds(20, |world| {
        let ends = add_pair(world, |it| it.budget = Some(rate(4.0, 20)));
        world.repeat(400.0, ms(500), move |world| world.connect(ends, triple()));
        let results = world.bursts(ends, 200, secs(5), 1);
        assert!(
            results.succeeded > 300 && results.failures.is_empty(),
            "{results:?}"
        );
        assert!(world.network.made <= 4, "{}", world.network.made);
    });
}

#[test]
fn any_rate_takes_about_one_key_a_second_and_few_wait() {
    for per_second in [50.0, 500.0] {
        for_seeds(2, |world| {
            let ends = add_pair(world, |_| {});
            let results = world.load(ends, triple(), per_second, secs(60));
            assert!(results.failures.is_empty(), "{results:?}");
            assert!(world.sites[ends.0].tally.waited < results.succeeded / 100);
            assert!(
                (55..65).contains(&world.network.made),
                "{}",
                world.network.made
            );
            assert!(world.held(ends.0) + world.held(ends.1) < 16);
        });
    }
}

#[test]
fn rare_handshakes_get_a_key_each_without_waiting() {
    for pause in [20, 500] {
        for_seeds(2, |world| {
            let ends = add_pair(world, |_| {});
            world.bursts(ends, 1, secs(pause), 4);
            let (waited, made) = (world.waited(), world.network.made);
            assert_eq!(world.bursts(ends, 1, secs(pause), 50).succeeded, 50);
            assert_eq!((world.waited(), world.network.made), (waited, made + 50));
        });
    }
}

#[test]
fn one_key_in_twenty_seconds_is_enough() {
    for_seeds(4, |world| {
        let ends = add_pair(world, |_| {});
        (world.network.capacity, world.network.keys_per_second) = (2.0, 0.05);
        let results = world.load(ends, triple(), 20.0, secs(1800));
        assert!(results.failures.is_empty(), "{results:?}");
        assert!(world.network.made > 80);
    });
}

#[test]
fn thirty_two_servers_share_one_link() {
    for_seeds(2, |world| {
        let has_budget = world.rng.bool();
        let ends = add_pair(world, |it| it.budget = has_budget.then_some(rate(4.0, 100)));
        world.sites[ends.1].settings.workers = 32;
        world.restart(ends.1);
        world.load(ends, triple(), 50.0, secs(60));
        let results = world.load(ends, triple(), 20.0, secs(400));
        assert!(results.failures.is_empty(), "{results:?}");
    });
}

#[test]
fn an_outage_is_bridged_until_max_age_and_no_longer() {
    for_seeds(12, |world| {
        let ends = add_pair(world, |_| {});
        world.load(ends, triple(), 20.0, secs(10));
        let down = world.rng.choice([&[0][..], &[1], &[0, 1]]).unwrap();
        let fault = world.rng.choice([Fault::Down, Fault::Hangs]);
        down.iter()
            .for_each(|site| world.sites[*site].kme.fault = fault.clone());
        let results = world.load(ends, triple(), 20.0, secs(108));
        assert!(results.failures.is_empty(), "{results:?}");

        world.load(ends, triple(), 20.0, secs(12));
        let results = world.load(ends, triple(), 20.0, secs(10));
        let is_explained = |it: &Error| matches!(it, Error::ExpansionEnded(_));
        assert!(
            results.succeeded == 0 && results.failures.iter().all(is_explained),
            "{results:?}"
        );

        world
            .sites
            .iter_mut()
            .for_each(|site| site.kme.fault = None);
        world.repeat(20.0, secs(5), move |world| world.connect(ends, triple()));
        world.run_for(secs(5));
        world.sites[ends.0].results = Default::default();
        assert!(
            world
                .load(ends, triple(), 20.0, secs(10))
                .failures
                .is_empty()
        );
    });
}

#[test]
fn a_flood_under_the_peers_name_does_not_stop_renewals() {
    for_seeds(6, |world| {
        let ends = add_pair(world, |it| {
            (it.budget, it.expansion) = (Some(rate(4.0, 20)), Some(limits(secs(10))))
        });
        world.bursts(ends, 1, secs(1), 1);
        world.repeat(5.0, secs(1), move |world| world.connect(ends, triple()));
        world.run_for(secs(1));
        let kind = world.rng.u8(..3);
        world.repeat(200.0, secs(120), move |world| match kind {
            0 => world.stranger(ends.1, "alice", false),
            1 => world.stranger_agrees(ends.1, "alice"),
            _ => world.send_hello(ends.0, triple(), move |world, sent| {
                world.replay_later(sent, ends.1)
            }),
        });
        let results = world.load(ends, triple(), 20.0, secs(120));
        assert!(results.failures.is_empty(), "{results:?}");
        assert!(world.sites[ends.0].tally.oldest_expanded < secs(3));
    });
}

#[test]
fn a_false_server_takes_nothing_away() {
    for_seeds(10, |world| {
        let ends = add_pair(world, |it| it.expansion = Some(limits(secs(10))));
        world.load(ends, triple(), 20.0, secs(3));
        world.repeat(2.0, secs(60), move |world| {
            world.false_server(ends.0, "bob", triple())
        });
        let results = world.load(ends, triple(), 20.0, secs(60));
        assert!(results.failures.is_empty(), "{results:?}");
    });
}

#[test]
fn ends_that_have_not_both_agreed_use_a_key_for_each_handshake() {
    let changes: [fn(&mut Settings); 2] = [|it| it.expansion = None, |it| it.exempts = true];
    for (site, change) in [0, 1]
        .into_iter()
        .flat_map(|site| changes.map(|it| (site, it)))
    {
        for_seeds(2, |world| {
            let ends = add_pair(world, |_| {});
            world.load(ends, triple(), 3.0, secs(10));
            world.reload(site, change);
            let expanded = world.sites[ends.1].tally.expanded;
            let results = world.load(ends, triple(), 3.0, secs(30));
            assert!(results.failures.is_empty(), "{results:?}");
            assert!(expanded > 0 && world.sites[ends.1].tally.expanded == expanded);
        });
    }
}

#[test]
fn the_lower_limits_hold() {
    for_seeds(20, |world| {
        let ends = add_pair(world, |_| {});
        let site = world.rng.usize(..2);
        let mut lower = limits(secs(4));
        (lower.renew_after, lower.max_handshakes) =
            (secs(4), world.rng.choice([10, 1000]).unwrap());
        world.reload(site, |it| it.expansion = Some(lower));
        let results = world.load(ends, triple(), 20.0, secs(60));
        assert!(results.failures.is_empty(), "{results:?}");
    });
}

#[test]
fn unequal_keys_fail_every_handshake_until_the_kmes_agree_again() {
    for_seeds(10, |world| {
        let ends = add_pair(world, |_| {});
        world.load(ends, triple(), 20.0, secs(10));
        world.sites[ends.0].kme.fault = Some(Fault::DifferentKeys);
        world.load(ends, triple(), 20.0, secs(3));
        assert_eq!(world.load(ends, triple(), 20.0, secs(20)).succeeded, 0);
        world.sites[ends.0].kme.fault = None;
        world.expect_service(ends, triple(), secs(5));
    });
}

#[test]
fn a_key_that_the_clients_kme_has_lost_is_given_up() {
    for_seeds(10, |world| {
        let ends = add_pair(world, |it| it.expansion = Some(limits(secs(10))));
        world.sites[ends.0].kme.lifetime = ms(0);
        assert_eq!(world.load(ends, triple(), 5.0, secs(3)).succeeded, 0);
        world.sites[ends.0].kme.lifetime = secs(600);
        assert!(
            world
                .load(ends, triple(), 20.0, secs(10))
                .failures
                .is_empty()
        );
        world.repeat(0.2, secs(60), |world| world.network.forget("alice"));
        assert!(
            world
                .load(ends, triple(), 20.0, secs(60))
                .failures
                .is_empty()
        );
    });
}

#[test]
fn recorded_hellos_prove_nothing() {
    for_seeds(2, |world| {
        let ends = add_pair(world, |it| it.budget = Some(rate(4.0, 20)));
        world.load(ends, triple(), 20.0, secs(3));
        world.repeat(500.0, secs(20), move |world| {
            world.send_hello(ends.0, triple(), move |world, sent| {
                let copy = sent.clone();
                world.after(secs(30), move |world| world.copy(&copy, ends.1));
                world.deliver(sent, ends.1);
            })
        });
        world.run_for(secs(25));
        // A session that no hello has proved is never renewed, so its key serves only briefly.
        world.sites[ends.1].tally.oldest_expanded = secs(0);
        world.run_for(secs(30));
        assert!(world.sites[ends.1].tally.oldest_expanded <= secs(2));
    });
}

#[test]
fn a_false_server_costs_no_handshake_on_a_dry_link() {
    for_seeds(10, |world| {
        let ends = add_pair(world, |_| {});
        (world.network.capacity, world.network.keys_per_second) = (2.0, 0.05);
        world.load(ends, triple(), 20.0, secs(3));
        world.repeat(50.0, secs(200), move |world| {
            world.false_server(ends.0, "bob", triple())
        });
        let results = world.load(ends, triple(), 100.0, secs(200));
        assert!(results.failures.is_empty(), "{results:?}");
    });
}

#[test]
fn a_crowd_of_new_clients_costs_a_key_each_and_leaves_no_queue() {
    for_seeds(2, |world| {
        let agree = |alice: &mut Settings, bob: &mut Settings| {
            (alice.expansion, bob.expansion) = (Some(limits(secs(10))), Some(limits(secs(10))))
        };
        let ends = world.add_pair(Kme::default(), agree);
        world.reload(ends.1, |it| it.max_keys = 0);
        (0..400).for_each(|_| world.stranger_agrees(ends.1, "alice"));
        world.run_for(secs(3));
        assert_eq!(world.network.made, 400);

        (world.sites[ends.1].kme.batch, world.sites[ends.1].kme.limit) = (1, Limit::Queue(1));
        world.repeat(100.0, secs(10), move |world| {
            world.stranger_agrees(ends.1, "alice")
        });
        world.run_for(secs(15));
        let made = world.network.made;
        world.run_for(secs(15));
        assert_eq!(world.network.made, made);
    });
}

#[test]
fn a_handshake_that_waits_while_consent_is_withdrawn_gets_a_fresh_key() {
    for_seeds(2, |world| {
        let ends = add_pair(world, |_| {});
        world.bursts(ends, 3, ms(50), 1);
        world.reload(ends.1, |it| it.expansion = None);
        assert_eq!(world.results(ends.0).succeeded, 3);
        assert_eq!(world.sites[ends.1].tally.expanded, 0);
    });
}
