//! Keys that reach the far KME late, or that it loses.

use qkdkem_engine::Flow;
use qkdkem_hybrid::Trailer;

use crate::kme::Kme;
use crate::traffic::{paper, triple};
use crate::world::World;
use crate::{for_seeds, ms, secs};

/// Makes one handshake after another, and says how many failed.
fn one_by_one(world: &mut World, ends: (usize, usize), count: usize) -> usize {
    for _ in 0..count {
        let ended = |world: &World| {
            let results = &world.sites[ends.0].results;
            results.succeeded + results.failures.len()
        };
        let before = ended(world);
        world.connect(ends, triple());
        (0..500)
            .take_while(|_| {
                world.run_for(ms(10));
                ended(world) == before
            })
            .count();
    }
    std::mem::take(&mut world.sites[ends.0].results)
        .failures
        .len()
}

#[test]
fn the_drawing_end_learns_of_a_lost_pool_from_the_first_failure() {
    for (flow, lookahead) in [
        (Flow::Server, true),
        (Flow::Server, false),
        (Flow::Client, true),
    ] {
        for_seeds(20, |world| {
            let ends = world.add_pair(Kme::default(), |it, _| {
                (it.flow, it.lookahead) = (flow, lookahead)
            });
            let (drawer, collector) = if flow == Flow::Server {
                (ends.1, "alice")
            } else {
                (ends.0, "bob")
            };
            world.load(ends, triple(), 200.0, secs(3));
            assert!(world.held(drawer) > 20);
            world.network.forget(collector);
            let failed = one_by_one(world, ends, 200);
            assert!(failed <= 1, "{flow:?}: {failed}");
        });
    }
}

#[test]
fn a_server_that_keeps_keys_only_briefly_still_tells_a_client_of_its_lost_pool() {
    for_seeds(5, |world| {
        let ends = world.add_pair(Kme::default(), |client, server| {
            (client.flow, client.min_keys, server.max_key_age) = (Flow::Client, 5, ms(10));
        });
        world.run_for(secs(5));
        world.network.forget("bob");
        assert_eq!(world.bursts(ends, 1, secs(1), 10).failures.len(), 1);
    });
}

#[test]
fn a_lost_pool_fails_few_handshakes_under_load() {
    for_seeds(20, |world| {
        let ends = world.add_pair(Kme::default(), |_, _| {});
        world.after(secs(5), |world| world.network.forget("alice"));
        let results = world.load(ends, triple(), 40.0, secs(15));
        assert!(results.failures.len() <= 3, "{}", results.failures.len());
    });
}

#[test]
fn a_kme_that_keeps_keys_for_less_time_than_we_do_stops_failing_handshakes() {
    for flow in [Flow::Server, Flow::Client] {
        for_seeds(20, |world| {
            let kme = Kme {
                lifetime: secs(4),
                ..Kme::default()
            };
            let ends = world.add_pair(kme, |it, _| (it.flow, it.lookahead) = (flow, false));
            let failures = (0..30).map(|_| {
                world.run_for(secs(6));
                one_by_one(world, ends, 20)
            });
            let failures: Vec<_> = failures.collect();
            assert!(
                (1..=2).contains(&failures.iter().sum::<usize>()),
                "{flow:?}: {failures:?}"
            );
        });
    }
}

#[test]
fn a_stranger_cannot_have_a_pool_dropped() {
    for_seeds(20, |world| {
        let (alice, bob) = world.add_pair(Kme::default(), |_, _| {});
        // It gets a real key's ID, reports that as missing, and guesses at the proof.
        world.repeat(5.0, secs(10), move |world| {
            let hello = Trailer {
                sender: "alice",
                ..Trailer::default()
            };
            world.stranger_sends(bob, &hello.clone(), move |world, reply| {
                let reply = reply.unwrap();
                let mut report = hello.clone();
                report
                    .missing
                    .extend(Trailer::decode(&reply).unwrap().key_id);
                report.loss_proofs.push([world.rng.u8(..); 16]);
                world.stranger_sends(bob, &report, |_, _| {});
            });
        });
        assert!(
            world
                .load((alice, bob), triple(), 20.0, secs(10))
                .failures
                .is_empty()
        );
        assert_eq!(world.sites[bob].tally.lost, 0);
    });
}

#[test]
fn a_client_uses_its_timeout_for_a_late_key() {
    for (lateness, timeout, per_second) in [(600, 10, 0.5), (600, 2, 20.0), (7000, 10, 2.0)] {
        for group in [paper(), triple()] {
            for_seeds(10, |world| {
                let kme = Kme {
                    lateness: ms(lateness),
                    ..Kme::default()
                };
                let ends = world.add_pair(kme, |it, _| it.timeout = secs(timeout));

                let results = world.load(ends, group, per_second, secs(20));
                assert!(
                    results.failures.is_empty(),
                    "{lateness} {timeout} {}: {results:?}",
                    group.name
                );
                assert_eq!(world.sites[ends.1].tally.lost, 0, "{lateness} {timeout}");
            });
        }
    }
}

#[test]
fn a_server_waits_briefly_for_a_late_key_and_does_not_take_it_for_abuse() {
    for_seeds(10, |world| {
        let kme = Kme {
            latency: ms(5),
            lateness: ms(200),
            ..Kme::default()
        };
        let ends = world.add_pair(kme, |it, _| (it.flow, it.max_keys) = (Flow::Client, 0));
        assert!(
            world
                .load(ends, triple(), 30.0, secs(60))
                .failures
                .is_empty()
        );
        world.sites[ends.1].kme.lateness = ms(400);
        assert_eq!(one_by_one(world, ends, 1), 1);
    });
}
