//! Lookahead's hard cases. Each may cost a KME call, and none a handshake.

use qkdkem_hybrid::Trailer;

use crate::kme::{Fault, Kme};
use crate::traffic::triple;
use crate::world::World;
use crate::{for_seeds, ms, secs};

fn warm(world: &mut World) -> (usize, usize) {
    let ends = world.add_pair(Kme::default(), |_, _| {});
    world.load(ends, triple(), 10.0, secs(5));
    world
        .sites
        .iter_mut()
        .for_each(|site| site.tally = Default::default());
    ends
}

#[test]
fn once_warm_almost_no_handshake_waits() {
    for per_second in [1.0, 10.0, 120.0, 500.0] {
        for_seeds(if per_second == 10.0 { 50 } else { 3 }, |world| {
            let ends = world.add_pair(Kme::default(), |_, _| {});
            world.repeat(per_second, secs(40), move |world| {
                world.connect(ends, triple())
            });
            world.run_for(secs(20));
            let before = [ends.0, ends.1].map(|site| world.sites[site].tally.waited);
            world.run_for(secs(20));
            let waited = [ends.0, ends.1].map(|site| world.sites[site].tally.waited - before[site]);
            assert!(
                waited.iter().all(|it| *it as f64 <= per_second * 0.2),
                "{per_second}: {waited:?}"
            );
        });
    }
}

/// An even pace has no peaks, which would otherwise add to the stock's margin.
#[test]
fn at_an_even_pace_no_handshake_waits() {
    for gap in (2..=55).chain([70, 100]) {
        for_seeds(2, |world| {
            let ends = world.add_pair(Kme::default(), |_, _| {});
            let mut waited_in_10_s = || {
                let before = world.waited();
                for _ in 0..10_000 / gap {
                    world.connect(ends, triple());
                    world.run_for(ms(gap));
                }
                world.waited() - before
            };
            waited_in_10_s();
            assert_eq!(waited_in_10_s(), 0, "with {gap} ms between handshakes");
        });
    }
}

#[test]
fn heavy_demand_that_resumes_after_seconds_does_not_wait() {
    for_seeds(3, |world| {
        let ends = world.add_pair(Kme::default(), |_, _| {});
        world.load(ends, triple(), 1400.0, secs(5));
        let before = world.waited();
        for _ in 0..5 {
            world.run_for(secs(4));
            world.repeat(1400.0, secs(1), move |world| world.connect(ends, triple()));
            world.run_for(secs(1));
        }
        assert_eq!(world.waited() - before, 0);
    });
}

#[test]
fn a_held_key_serves_while_both_kmes_hang() {
    for_seeds(10, |world| {
        let ends = warm(world);
        world
            .sites
            .iter_mut()
            .for_each(|site| site.kme.fault = Some(Fault::Hangs));
        world.connect(ends, triple());
        world.run_for(ms(2));
        assert_eq!(world.sites[ends.0].results.succeeded, 1);
    });
}

#[test]
fn a_few_handshakes_draw_one_key_each_and_nothing_ahead() {
    for_seeds(10, |world| {
        let ends = world.add_pair(Kme::default(), |_, _| {});
        for made in 1..=3 {
            world.connect(ends, triple());
            world.run_for(secs(1));
            assert_eq!(world.sites[ends.1].kme.counts.drawn, made);
        }
    });
}

#[test]
fn many_workers_without_an_agent_waste_few_keys() {
    for workers in [9, 16, 40] {
        for_seeds(20, |world| {
            let latency = ms(world.rng.choice([1, 100]).unwrap());
            let ends = world.add_pair(
                Kme {
                    latency,
                    ..Kme::default()
                },
                |_, it| *it = it.clone().with_workers(workers),
            );
            let (per_second, time) = world
                .rng
                .choice([(5.0, 100), (20.0, 15), (100.0, 10)])
                .unwrap();
            let results = world.load(ends, triple(), per_second, secs(time));
            let drawn = world.sites[ends.1].kme.counts.drawn;
            assert!(results.failures.is_empty());
            assert!(
                drawn * 100 < results.succeeded * 112,
                "{workers}: {drawn} for {}",
                results.succeeded
            );
        });
    }
}

#[test]
fn a_few_processes_at_each_end_all_get_warm_and_lose_no_key() {
    for_seeds(10, |world| {
        let ends = world.add_pair(Kme::default(), |client, server| {
            (*client, *server) = (
                client.clone().with_workers(2),
                server.clone().with_workers(4),
            );
        });
        let results = world.load(ends, triple(), 40.0, secs(50));
        for site in &world.sites {
            assert!(
                site.tally.waited < results.succeeded / 10 && site.tally.lost == 0,
                "{:?}",
                site.tally
            );
        }
    });
}

#[test]
fn an_abandoned_hello_gives_its_key_back() {
    for_seeds(10, |world| {
        let (alice, _) = warm(world);
        let held = world.held(alice);
        (0..50).for_each(|_| world.send_hello(alice, triple(), World::lose));
        world.run_for(secs(1));
        assert!(held > 0 && world.held(alice) == held);
    });
}

#[test]
fn an_offer_that_the_server_no_longer_has_is_answered_with_a_new_key() {
    for_seeds(10, |world| {
        let ends = warm(world);
        match world.rng.bool() {
            true => world.restart(ends.1),
            false => world.reload(ends.1, |it| {
                (it.max_key_age, it.max_held_age) = (secs(1), secs(1))
            }),
        }
        world.connect(ends, triple());
        assert_eq!(world.results(ends.0).succeeded, 1);
        assert_eq!(world.sites[ends.0].tally.waited, 1);
        world.expect_service(ends, triple(), secs(0));
    });
}

#[test]
fn a_stranger_who_copies_an_offer_gets_another_key_and_one_announcement() {
    for_seeds(10, |world| {
        let (alice, bob) = warm(world);
        world.send_hello(alice, triple(), move |world, sent| {
            let mut copy = Trailer::decode(&sent.suffix).unwrap();
            copy.offers[0].want = 100;
            let offered = copy.offers[0].key_id.to_owned();
            world.stranger_sends(bob, &copy, move |_, reply| {
                let reply = reply.unwrap();
                let reply = Trailer::decode(&reply).unwrap();
                assert!(reply.key_id != Some(&offered) && reply.announced.len() == 1);
            });
            world.deliver(sent, bob);
        });
        assert_eq!(
            (
                world.results(alice).succeeded,
                world.sites[alice].tally.waited
            ),
            (1, 0)
        );
    });
}
