//! What a KME can take, and what the settings allow.

use qkdkem_engine::{Cause, Error, Flow};

use crate::kme::{Fault, Kme, Limit};
use crate::settings::{Settings, rate};
use crate::traffic::{paper, triple};
use crate::{for_seeds, ms, secs};

#[test]
fn a_limited_kme_serves_100_handshakes_a_second() {
    for limit in [
        Limit::Queue(1),
        Limit::PerSecond(10, Cause::RateLimited),
        Limit::PerSecond(10, Cause::Unavailable),
        Limit::PerSecond(3, Cause::RateLimited),
        Limit::AtOnce(1, Cause::RateLimited),
        Limit::AtOnce(1, Cause::Unavailable),
        Limit::AtOnce(1, Cause::Unreachable),
    ] {
        for (group, flow) in [
            (triple(), Flow::Server),
            (paper(), Flow::Server),
            (triple(), Flow::Client),
        ] {
            for_seeds(5, |world| {
                let ends = world.add_pair(
                    Kme {
                        limit,
                        ..Kme::default()
                    },
                    |it, _| it.flow = flow,
                );
                let results = world.load(ends, group, 100.0, secs(20));
                let counts = [ends.0, ends.1].map(|site| world.sites[site].kme.counts);
                let case = format!("{limit:?}, {}, {flow:?}: {counts:?}", group.name);
                assert!(
                    results.failures.len() * 49 <= results.succeeded,
                    "{case} {:?}",
                    results.failures.first()
                );
                assert!(counts.iter().all(|it| it.turned_away < 60), "{case}");
            });
        }
    }
}

#[test]
fn a_kme_with_one_key_a_call_gets_as_many_calls_as_it_can_take() {
    for (limit, per_second, most_at_once) in [
        (Limit::None, 100.0, 32),
        (Limit::Queue(1), 6.0, 6),
        (Limit::Queue(8), 60.0, 32),
        (Limit::AtOnce(8, Cause::Unavailable), 50.0, 8),
        (Limit::PerSecond(60, Cause::RateLimited), 35.0, 32),
    ] {
        for_seeds(10, |world| {
            let ends = world.add_pair(
                Kme {
                    limit,
                    batch: 1,
                    ..Kme::default()
                },
                |_, _| {},
            );
            let results = world.load(ends, triple(), per_second, secs(30));
            let counts = [ends.0, ends.1].map(|site| world.sites[site].kme.counts);
            assert!(
                results.failures.len() * 49 <= results.succeeded,
                "{limit:?}: {counts:?} {results:?}"
            );
            assert!(
                counts.iter().all(|it| it.most_at_once <= most_at_once),
                "{limit:?}: {counts:?}"
            );
        });
    }
}

#[test]
fn an_overloaded_kme_spends_few_keys_on_calls_that_time_out() {
    for_seeds(10, |world| {
        let weak = Kme {
            limit: Limit::Queue(1),
            batch: 1,
            ..Kme::default()
        };
        let ends = world.add_pair(weak, |_, _| {});
        let results = world.load(ends, paper(), 100.0, secs(20));
        let drawn = world.sites[ends.1].kme.counts.drawn;
        assert!(
            results.succeeded > 170 && drawn < results.succeeded + 40,
            "{} of {drawn}",
            results.succeeded
        );
    });
}

#[test]
fn steady_demand_is_served_by_few_calls() {
    for (group, flow) in [
        (triple(), Flow::Server),
        (paper(), Flow::Server),
        (triple(), Flow::Client),
    ] {
        for_seeds(10, |world| {
            let ends = world.add_pair(Kme::default(), |it, _| it.flow = flow);
            let results = world.load(ends, group, 120.0, secs(20));
            let [client, server] = [ends.0, ends.1].map(|site| world.sites[site].kme.counts);
            assert!(results.failures.is_empty());
            assert!(
                (client.calls + server.calls) * 5 < results.succeeded,
                "{client:?} {server:?}"
            );
            assert!(client.most_at_once <= 3 && server.most_at_once <= 3);
            assert!(
                client.drawn + server.drawn < results.succeeded * 107 / 100,
                "{client:?} {server:?}"
            );
        });
    }
}

#[test]
fn a_slow_kme_is_not_kept_waiting_for_a_batch() {
    for_seeds(10, |world| {
        let ends = world.add_pair(
            Kme {
                latency: ms(1100),
                ..Kme::default()
            },
            |_, _| {},
        );
        world.load(ends, paper(), 1.0, secs(5));
        let results = world.load(ends, paper(), 10.0, secs(20));
        assert!(results.failures.is_empty(), "{results:?}");
    });
}

#[test]
fn a_new_budget_holds_at_once() {
    for_seeds(10, |world| {
        let ends = world.add_pair(Kme::default(), |_, _| {});
        world.repeat(500.0, secs(10), move |world| world.connect(ends, triple()));
        world.run_for(secs(5));
        world.reload(ends.1, |it| it.budget = Some(rate(4.0, 20)));
        world.run_for(ms(120));
        let before = world.sites[ends.1].kme.counts.drawn;
        world.run_for(secs(5));
        assert!(world.sites[ends.1].kme.counts.drawn - before <= 20 + 21);
    });
}

#[test]
fn a_new_address_holds_at_once() {
    for_seeds(20, |world| {
        let ends = world.add_pair(Kme::default(), |_, _| {});
        world.sites[ends.1].kme.fault = world.rng.choice([Fault::Hangs, Fault::Down]);
        world.repeat(20.0, secs(10), move |world| world.connect(ends, triple()));
        let outage = ms(world.rng.u64(500..5000));
        world.run_for(outage);
        world.sites[ends.1].kme.fault = None;
        world.reload(ends.1, |it| it.address = 1);
        world.run_for(ms(250));
        world.sites[ends.0].results = Default::default();
        world.run_for(secs(10));
        let results = world.results(ends.0);
        assert!(results.failures.is_empty(), "{results:?}");
    });
}

#[test]
fn a_handshake_that_the_budget_refuses_has_not_waited() {
    for_seeds(10, |world| {
        let ends = world.add_pair(Kme::default(), |_, it| {
            (it.budget, it.max_keys) = (Some(rate(0.001, 5)), 0)
        });
        let results = world.load(ends, paper(), 200.0, secs(1));
        assert!(
            results
                .failures
                .iter()
                .all(|it| matches!(it, Error::KeyBudget(_)))
        );
        assert_eq!(
            (results.succeeded, world.sites[ends.1].tally.waited),
            (5, 5)
        );
    });
}

#[test]
fn many_peers_cause_few_status_calls() {
    for is_refused in [false, true] {
        for_seeds(1, |world| {
            let names: Vec<_> = (0..10_000).map(|n| format!("site-{n}")).collect();
            let mut settings = Settings::new(&names.iter().map(String::as_str).collect::<Vec<_>>());
            settings.admits = is_refused;
            let hub = world.add_site(
                "hub",
                settings,
                Kme {
                    latency: ms(1),
                    ..Kme::default()
                },
            );
            for name in &names {
                world.stranger(hub, name, false);
                world.run_for(ms(2));
            }
            assert_eq!(
                world.sites[hub].kme.counts.drawn,
                if is_refused { 0 } else { 10_000 }
            );
            let before = world.sites[hub].kme.counts.statuses;
            world.run_for(secs(30));
            let statuses = world.sites[hub].kme.counts.statuses - before;
            assert_eq!(statuses, if is_refused { 2 * 32 } else { 2 * 64 });
        });
    }
}

#[test]
fn a_status_that_failed_is_asked_for_again() {
    for_seeds(10, |world| {
        let ends = world.add_pair(Kme::default(), |_, it| *it = it.clone().with_workers(1));
        world.sites[ends.1].kme.fault = Some(Fault::NoStatus);
        world.repeat(500.0, secs(10), move |world| world.connect(ends, paper()));
        world.run_for(secs(2));
        assert!(world.held(ends.1) <= 32);
        world.sites[ends.1].kme.fault = None;
        // An idle link asks for the status anyway, so this looks while the traffic goes on.
        let held = (0..700).map(|_| {
            world.run_for(ms(10));
            world.held(ends.1)
        });
        assert!(held.max().unwrap() > 32);
    });
}

#[test]
fn a_pool_holds_at_most_a_fifth_of_the_store() {
    for_seeds(10, |world| {
        world.network.capacity = 100.0;
        let ends = world.add_pair(Kme::default(), |_, _| {});
        world.repeat(200.0, secs(5), move |world| world.connect(ends, triple()));
        let held = (0..600).map(|_| {
            world.run_for(ms(10));
            world.held(ends.1)
        });
        assert!((10..=20).contains(&held.max().unwrap()));
    });
}

#[test]
fn an_empty_kme_is_left_alone() {
    for opens_streams in [false, true] {
        for_seeds(5, |world| {
            let ends = world.add_pair(
                Kme {
                    latency: ms(1),
                    ..Kme::default()
                },
                |client, server| {
                    (client.flow, client.opens_streams, server.opens_streams) =
                        (Flow::Client, opens_streams, opens_streams);
                },
            );
            world.sites[ends.0].kme.fault = Some(Fault::Empty);
            assert_eq!(world.load(ends, paper(), 100.0, secs(10)).succeeded, 0);
            assert!(world.sites[ends.0].kme.counts.calls < 60);
            world.sites[ends.0].kme.fault = None;
            world.expect_service(ends, paper(), secs(0));
            assert!(world.network.open_ends() == 0);
        });
    }
}
