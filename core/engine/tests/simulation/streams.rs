//! Kept ETSI 004 streams.

use qkdkem_engine::{Error, Flow};

use crate::kme::{Fault, Kme};
use crate::settings::{Settings, limits};
use crate::traffic::{paper, triple};
use crate::world::World;
use crate::{for_seeds, ms, secs};

const FLOWS: [Flow; 2] = [Flow::Server, Flow::Client];

fn add_pair(world: &mut World, flow: Flow, edit: impl Fn(&mut Settings)) -> (usize, usize) {
    let kme = Kme {
        blocks_first_caller: world.rng.bool(),
        ..Kme::default()
    };
    world.network.takes_any_stream_id = true;
    world.add_pair(kme, |alice, bob| {
        for settings in [alice, bob] {
            (
                settings.opens_streams,
                settings.keeps_streams,
                settings.flow,
            ) = (true, true, flow);
            edit(settings);
        }
    })
}

#[test]
fn warm_handshakes_do_not_wait_and_waste_few_keys() {
    for_seeds(20, |world| {
        let ends = add_pair(world, Flow::Server, |_| {});
        let warm_up = world.bursts(ends, 1, ms(500), 19);
        let waited = world.waited();
        let results = world.bursts(ends, 1, ms(500), 181);
        assert_eq!(warm_up.succeeded + results.succeeded, 200, "{results:?}");
        assert!(world.waited() - waited < 9);
        assert!(world.network.made <= 220, "{}", world.network.made);
        assert_eq!(world.network.open_ends(), 2);
    });
}

#[test]
fn thirty_handshakes_leave_at_most_six_keys_over() {
    for flow in FLOWS {
        for_seeds(10, |world| {
            let ends = add_pair(world, flow, |_| {});
            world.sites.iter_mut().for_each(|it| it.kme.latency = ms(1));
            world.steady(ends, ms(500), secs(15));
            assert_eq!(world.results(ends.0).succeeded, 30);
            assert!(world.network.made <= 36, "{}", world.network.made);
        });
    }
}

#[test]
fn in_the_client_flow_a_handshake_costs_one_call_at_each_end() {
    for_seeds(20, |world| {
        let ends = add_pair(world, Flow::Client, |_| {});
        assert_eq!(world.bursts(ends, 1, ms(500), 200).succeeded, 200);
        assert!(world.sites[ends.0].tally.waited < 10);
        for site in &world.sites {
            assert!(site.kme.counts.calls - site.kme.counts.statuses < 210);
        }
    });
}

#[test]
fn no_handshake_fails_over_restarts_and_the_end_of_streams() {
    for flow in FLOWS {
        for_seeds(20, |world| {
            let ends = add_pair(world, flow, |it| it.ttl = secs(60));
            for restarts in [ends.0, ends.1, ends.0] {
                let results = world.load(ends, triple(), 2.0, secs(100));
                assert!(results.failures.is_empty(), "{results:?}");
                world.restart(restarts);
                world.run_for(secs(1));
            }
            world.restart(ends.1);
            world.run_for(secs(3));
            assert_eq!(world.network.open_ends(), 0, "a stream outlives both ends");
        });
    }
}

#[test]
fn workers_without_an_agent_and_the_papers_groups_are_served() {
    for flow in FLOWS {
        for_seeds(20, |world| {
            let ends = add_pair(world, flow, |it| *it = it.clone().with_workers(3));
            for group in [triple(), paper()] {
                let results = world.load(ends, group, 1.0, secs(60));
                assert!(results.failures.is_empty(), "{results:?}");
            }
        });
    }
}

#[test]
fn those_who_guess_an_index_spend_few_keys() {
    for flow in FLOWS {
        for_seeds(20, |world| {
            let ends = add_pair(world, flow, |_| {});
            world.bursts(ends, 1, ms(500), 20);
            for _ in 0..10 {
                let index = world.rng.u32(..100);
                world.guess_index(ends, index);
                world.run_for(secs(4));
                let results = world.bursts(ends, 1, secs(2), 3);
                assert!(results.failures.is_empty(), "{results:?}");
            }
            assert!(world.network.made < 60 + 10 * 24);
            world.expect_service(ends, triple(), secs(0));
        });
    }
}

#[test]
fn expansion_goes_on_from_one_stream_to_the_next() {
    for_seeds(10, |world| {
        let ends = add_pair(world, Flow::Server, |it| {
            (it.ttl, it.expansion) = (secs(60), Some(limits(secs(10))));
        });
        world.bursts(ends, 1, secs(1), 3);
        let waited = world.waited();
        let results = world.load(ends, triple(), 50.0, secs(200));
        assert!(results.failures.is_empty(), "{results:?}");
        assert!(world.waited() - waited < 50 && (150..220).contains(&world.network.made));
    });
}

#[test]
fn an_end_without_the_setting_is_told() {
    for_seeds(1, |world| {
        let ends = add_pair(world, Flow::Client, |_| {});
        world
            .sites
            .iter_mut()
            .for_each(|site| site.kme.blocks_first_caller = false);
        world.reload(ends.1, |it| it.keeps_streams = false);
        let results = world.bursts(ends, 1, secs(1), 1);
        assert!(matches!(results.failures[..], [Error::StreamsNotKept(_)]));
        assert_eq!(world.bursts((ends.1, ends.0), 1, secs(1), 3).succeeded, 3);
        assert_eq!(world.sites[ends.1].tally.told_of_kept_streams, 1);
    });
}

#[test]
fn no_expanded_key_is_named_that_a_lost_reply_left_in_a_stream_which_has_ended() {
    for_seeds(5, |world| {
        let ends = add_pair(world, Flow::Server, |it| {
            let mut limits = limits(secs(120));
            limits.max_handshakes = 2;
            (it.ttl, it.expansion) = (secs(20), Some(limits));
        });
        // The client then never has the next key ready.
        world.reload(ends.0, |it| it.max_held_age = ms(1));
        // The first opens a stream, and two more use up the first expanded key.
        assert_eq!(world.bursts(ends, 1, secs(1), 3).succeeded, 3);
        world.send_hello(ends.0, triple(), move |it, sent| {
            it.lose_reply(sent, ends.1)
        });
        world.run_for(secs(20));
        assert_eq!(world.bursts(ends, 1, secs(3), 1).succeeded, 1);
    });
}

#[test]
fn a_failed_draw_to_replace_a_doubted_expanded_key_is_not_repeated_for_ever() {
    for_seeds(20, |world| {
        let ends = add_pair(world, Flow::Server, |it| {
            let mut limits = limits(secs(120));
            limits.max_handshakes = 8;
            it.expansion = Some(limits);
        });
        // The client never has the next key ready, and the server has none to spare.
        world.reload(ends.0, |it| it.max_held_age = ms(1));
        world.reload(ends.1, |it| it.max_keys = 0);
        world.flap(ends.1, Fault::Panics, secs(20));
        world.load(ends, triple(), 40.0, secs(21));
        world.expect_recovery(&[ends]);
    });
}
