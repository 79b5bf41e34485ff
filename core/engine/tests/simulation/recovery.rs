//! Service comes back soon after a fault, and a sick link holds up no other.

use std::time::Duration;

use qkdkem_engine::{Cause, Error, Flow, Health};

use crate::kme::{Fault, Kme, Limit};
use crate::settings::{Settings, limits, rate};
use crate::traffic::{paper, triple};
use crate::world::World;
use crate::{for_seeds, ms, secs};

fn add_kept_streams(world: &mut World, flow: Flow, workers: usize) -> (usize, usize) {
    world.network.takes_any_stream_id = true;
    world.add_pair(Kme::default(), |alice, bob| {
        for it in [&mut *alice, &mut *bob] {
            (it.opens_streams, it.keeps_streams, it.flow) = (true, true, flow);
        }
        (bob.workers, bob.is_agent) = (workers, workers == 1);
    })
}

/// Goes on at 4 a second, and says how many fail. None may that begins `within` from now or later.
#[track_caller]
fn failures_until_back(world: &mut World, ends: (usize, usize), within: Duration) -> usize {
    let back = world.now + within;
    world.steady(ends, ms(250), secs(30));
    let results = world.results(ends.0);
    assert!(results.last_failed < back, "{results:?}");
    results.failures.len()
}

#[test]
fn a_half_hung_link_holds_up_no_other_handshake() {
    for_seeds(60, |world| {
        let mut hub = Settings::new(&["alice", "carol"]);
        hub.blocking_workers = Some(2);
        let kme = Kme {
            batch: world.rng.choice([1, 128]).unwrap(),
            ..Kme::default()
        };
        let bob = world.add_site("bob", hub, kme.clone());
        let mut sick = Settings::new(&["bob"]);
        sick.flow = world.rng.choice([Flow::Server, Flow::Client]).unwrap();
        let alice = world.add_site("alice", sick, kme.clone());
        let carol = world.add_site("carol", Settings::new(&["bob"]), kme);
        let fault = Fault::HangsEvery("alice".into(), world.rng.choice([2, 2, 3, 5, 10]).unwrap());
        match world.rng.u8(..3) {
            0 => world.flap(bob, Fault::HangsEvery("alice".into(), 1), secs(40)),
            _ => world.sites[bob].kme.fault = Some(fault),
        }
        let per_second = world.rng.choice([1.0, 4.0, 8.0]).unwrap();
        world.repeat(per_second, secs(40), move |it| {
            it.connect((alice, bob), triple())
        });
        world.repeat(8.0, secs(40), move |it| it.classical(bob));
        world.steady((carol, bob), ms(250), secs(40));

        let results = world.results(carol);
        assert!(results.failures.is_empty(), "{results:?}");
        let mut delays = world.sites[bob].classical_delays.clone();
        delays.sort();
        let (median, longest) = (delays[delays.len() / 2], delays[delays.len() - 1]);
        assert!(
            median < ms(100) && longest < secs(3),
            "{median:?} {longest:?}"
        );
    });
}

#[test]
fn kept_streams_are_back_within_3_s_of_an_unavailable_kme() {
    for flow in [Flow::Server, Flow::Client] {
        for_seeds(20, |world| {
            let ends = add_kept_streams(world, flow, 1);
            world.sites[ends.1].settings.blocking_workers = world.rng.bool().then_some(4);
            world.steady(ends, ms(250), secs(10));
            world.sites[ends.0].kme.fault = Some(Fault::UnavailableFor("bob".into()));
            world.steady(ends, ms(250), secs(2));
            world.sites[ends.0].kme.fault = None;
            failures_until_back(world, ends, secs(3));
        });
    }
}

#[test]
fn a_restart_of_one_kme_fails_few_handshakes_in_the_client_flow() {
    for_seeds(40, |world| {
        let ends =
            world.add_papers_link(|it| (it.flow, it.budget) = (Flow::Client, Some(rate(4.0, 20))));
        world.steady(ends, ms(250), secs(10));
        let site = world.rng.usize(..2);
        let (name, outage) = (world.sites[site].name.clone(), ms(world.rng.u64(..500)));
        world.sites[site].kme.fault = Some(Fault::Down);
        world.network.forget(&name);
        world.after(outage, move |world| world.sites[site].kme.fault = None);
        assert!(failures_until_back(world, ends, outage + secs(3)) <= 10);
    });
}

#[test]
fn a_client_that_has_proved_a_key_is_served_through_a_flood_under_its_name() {
    for gap in [333, 500, 1000] {
        for_seeds(20, |world| {
            let ends = world.add_papers_link(|it| it.budget = Some(rate(4.0, 20)));
            world.steady(ends, ms(gap), secs(10));
            world.repeat(20.0, ms(gap * 60), move |it| {
                it.stranger(ends.1, "alice", false)
            });
            world.steady(ends, ms(gap), ms(gap * 60));
            let results = world.results(ends.0);
            assert!(results.failures.is_empty(), "{gap} {results:?}");
        });
    }
}

#[test]
fn early_renewals_leave_keys_for_new_clients() {
    for_seeds(6, |world| {
        (world.network.capacity, world.network.keys_per_second) = (100.0, 4.0);
        let mut add = |name, peer| {
            let mut settings = Settings::new(&[peer]);
            (settings.expansion, settings.budget) = (Some(limits(secs(600))), Some(rate(4.0, 20)));
            let kme = Kme {
                batch: 1,
                ..Kme::default()
            };
            world.add_site(name, settings, kme)
        };
        // Hosts of one site have its name and draw on its store, but know nothing of each other.
        let servers = [add("bob", "alice"), add("bob", "alice")];
        let clients: Vec<_> = (0..11).map(|_| add("alice", "bob")).collect();
        for (place, &client) in clients[1..].iter().enumerate() {
            let ends = (client, servers[place % 2]);
            world.repeat(4.0, secs(100), move |it| it.connect(ends, triple()));
        }
        world.run_for(secs(60));
        for server in servers.repeat(10) {
            world.restart(clients[0]);
            let results = world.bursts((clients[0], server), 1, secs(1), 1);
            assert_eq!(results.succeeded, 1, "{results:?}");
        }
        world.run_for(secs(20));
        assert!(world.sites.iter().all(|it| it.results.failures.is_empty()));
    });
}

#[test]
fn every_kme_is_watched_and_one_never_reached_is_unknown() {
    for_seeds(1, |world| {
        let names: Vec<_> = (0..40).map(|n| format!("site-{n}")).collect();
        let mut hub = Settings::new(&names.iter().map(String::as_str).collect::<Vec<_>>());
        hub.has_kme_for_last_peer = true;
        let kme = Kme {
            fault: Some(Fault::HangsFor("site-39".into())),
            ..Kme::default()
        };
        let hub = world.add_site("hub", hub, kme);
        world.run_for(secs(1));
        assert!(matches!(
            world.health(hub)[..],
            [Health::Up, Health::Unknown]
        ));
        world.run_for(secs(9));
        assert!(matches!(
            world.health(hub)[..],
            [Health::Up, Health::Down(_)]
        ));
        world.sites[hub].kme.fault = None;
        world.run_for(secs(3));
        assert!(matches!(world.health(hub)[..], [Health::Up, Health::Up]));
    });
}

#[test]
fn a_kme_that_this_host_could_not_call_is_asked_again_soon() {
    for_seeds(1, |world| {
        let kme = Kme {
            fault: Some(Fault::Panics),
            ..Kme::default()
        };
        let bob = world.add_site("bob", Settings::new(&["alice"]), kme);
        world.run_for(secs(3));
        world.sites[bob].kme.fault = None;
        world.run_for(secs(2));
        assert!(matches!(world.health(bob)[..], [Health::Up]));
    });
}

#[test]
fn a_key_drawn_before_a_peer_has_moved_serves_no_handshake() {
    let moves: [fn(&mut Settings); 2] = [|it| it.address += 1, |it| it.alias = "2"];
    for change in moves {
        for_seeds(2, |world| {
            let ends = world.add_pair(Kme::default(), |_, bob| bob.max_keys = 0);
            world.bursts(ends, 1, ms(50), 1);
            world.reload(ends.1, change);
            world.connect(ends, triple());
            let results = world.results(ends.0);
            assert!(matches!(results.failures[..], [Error::Reconfigured(_)]));
            assert_eq!((results.succeeded, world.used.last_key), (1, 2));
        });
    }
}

#[test]
fn a_key_that_a_hello_held_while_its_peer_moved_serves_no_handshake() {
    for flow in [Flow::Server, Flow::Client] {
        for_seeds(2, |world| {
            let ends = world.add_pair(Kme::default(), |it, _| it.flow = flow);
            world.load(ends, triple(), 10.0, secs(5));
            world.steady(ends, ms(100), secs(1));
            world.results(ends.0);
            world.send_hello(ends.0, triple(), move |world, sent| {
                world.reload(ends.0, |it| it.alias = "2");
                world.deliver(sent, ends.1);
            });
            assert_eq!(world.results(ends.0).succeeded, 0, "{flow:?}");
            world.expect_recovery(&[ends]);
        });
    }
}

#[test]
fn keys_that_are_kept_for_proved_clients_are_not_replaced_while_nobody_calls() {
    for_seeds(3, |world| {
        let ends = world.add_pair(Kme::default(), |_, bob| bob.budget = Some(rate(0.05, 20)));
        world.steady(ends, secs(1), secs(12));
        world.repeat(4.0, secs(10), move |it| it.stranger(ends.1, "alice", false));
        world.run_for(secs(60));
        let drawn = world.sites[ends.1].kme.counts.drawn;
        world.run_for(secs(600));
        assert_eq!(world.sites[ends.1].kme.counts.drawn, drawn);
    });
}

#[test]
fn a_renewal_that_yields_to_a_low_store_does_not_count_as_overdue() {
    for_seeds(2, |world| {
        let ends = world.add_papers_link(|it| it.expansion = Some(limits(secs(60))));
        world.network.keys_per_second = 0.1;
        for _ in 0..200 {
            world.steady(ends, ms(250), secs(1));
            let peer = world.engine(ends.1).peers().next().unwrap();
            // This is where the alert rule fires.
            assert!(peer.expansion.overdue <= 0.25, "{:?}", peer.expansion);
        }
    });
}

/// A server with several workers needs the spare stream of most hellos, and its client opens that late.
#[test]
fn unknown_ids_in_the_past_do_not_stop_a_server_waiting_for_a_late_stream() {
    for_seeds(20, |world| {
        let ends = add_kept_streams(world, Flow::Server, 4);
        world.repeat(10.0, secs(8), move |it| it.stranger(ends.1, "alice", true));
        world.run_for(secs(8));
        world.expect_recovery(&[ends]);
    });
}

/// After a loss the pool keeps keys only briefly, so `min_keys` are replaced all the time.
#[test]
fn a_pool_that_is_always_replaced_does_not_empty_the_store() {
    for_seeds(5, |world| {
        let ends = world.add_papers_link(|it| it.flow = Flow::Client);
        world.reload(ends.1, |it| (it.min_keys, it.max_key_age) = (16, secs(1)));
        world.run_for(secs(60));
        world.expect_recovery(&[ends]);
    });
}

#[test]
fn refusals_from_long_ago_do_not_make_a_brief_one_an_outage() {
    for_seeds(5, |world| {
        let ends = world.add_pair(Kme::default(), |it, _| *it = it.clone().with_workers(1));
        let unavailable = Some(Fault::UnavailableFor("bob".into()));
        world.sites[ends.0].kme.fault = unavailable.clone();
        assert_eq!(world.bursts(ends, 1, secs(3), 1).succeeded, 0);
        world.sites[ends.0].kme.fault = None;
        world.run_for(secs(60));

        world.sites[ends.0].kme.fault = unavailable;
        world.after(ms(250), move |it| it.sites[ends.0].kme.fault = None);
        assert_eq!(world.bursts(ends, 1, secs(3), 1).succeeded, 1);
    });
}

/// Workers that all call once a second turn each other away, however slowly each of them calls.
#[test]
fn a_call_now_and_then_that_is_turned_away_does_not_slow_the_others() {
    for_seeds(5, |world| {
        let ends = world.add_pair(Kme::default(), |it, _| *it = it.clone().with_workers(1));
        for _ in 0..30 {
            world.sites[ends.0].kme.limit = Limit::AtOnce(0, Cause::RateLimited);
            world.connect(ends, paper());
            world.run_for(ms(115));
            world.sites[ends.0].kme.limit = Limit::None;
            world.run_for(secs(1));
        }
        world.sites[ends.0].kme.batch = 1;
        world.sites[ends.0].results = Default::default();
        assert_eq!(world.bursts(ends, 12, secs(3), 1).succeeded, 12);
    });
}

/// The client has a backlog of streams to close, which takes this KME many seconds.
#[test]
fn streams_that_wait_to_be_closed_do_not_keep_handshakes_waiting() {
    for_seeds(10, |world| {
        let ends = world.add_pair(Kme::default(), |a, b| {
            for it in [a, b] {
                (it.flow, it.opens_streams, it.signs, it.admits) = (Flow::Client, true, true, true);
            }
        });
        // Its hellos each hold a stream until they are all given up at once.
        for _ in 0..300 {
            world.send_hello(ends.0, triple(), |world, sent| {
                world.after(secs(40) - world.elapsed(), |world| world.lose(sent))
            });
            world.run_for(ms(110));
        }
        world.sites[ends.0].kme.limit = Limit::Queue(1);
        world.run_for(secs(40) - world.elapsed());
        world.expect_recovery(&[ends]);
    });
}

#[test]
fn a_pool_yields_to_a_low_store_again_once_the_status_is_back() {
    for_seeds(5, |world| {
        (world.network.capacity, world.network.keys_per_second) = (100.0, 4.0);
        let mut hub = Settings::new(&["alice", "carol"]).with_workers(1);
        (hub.min_keys, hub.max_key_age) = (30, secs(2));
        let bob = world.add_site("bob", hub, Kme::default());
        let mut client = Settings::new(&["bob"]);
        (client.flow, client.max_keys) = (Flow::Client, 0);
        let carol = world.add_site("carol", client, Kme::default());
        world.run_for(secs(3));
        world.sites[bob].kme.fault = Some(Fault::NoStatus);
        world.run_for(secs(60));
        world.sites[bob].kme.fault = None;
        world.run_for(secs(5));
        let results = world.load((carol, bob), triple(), 2.0, secs(60));
        assert!(results.failures.is_empty(), "{results:?}");
    });
}

#[test]
fn the_least_budget_for_unknown_ids_lets_a_server_wait_for_a_spare_stream() {
    for_seeds(10, |world| {
        let ends = add_kept_streams(world, Flow::Server, 4);
        world.sites.iter_mut().for_each(|it| it.kme.latency = ms(1));
        world.sites[ends.1].settings.lookup_budget = Some(rate(0.001, 1));
        world.restart(ends.1);
        assert_eq!(world.bursts(ends, 1, secs(1), 20).succeeded, 20);
    });
}

#[test]
fn streams_that_live_for_less_than_a_timeout_fail_no_handshake() {
    for_seeds(20, |world| {
        let ends = add_kept_streams(world, Flow::Server, 1);
        world.reload(ends.0, |it| it.ttl = secs(2));
        world.reload(ends.1, |it| it.max_keys = 0);
        world.sites[ends.1].kme.latency = ms(250);
        let results = world.load(ends, triple(), 3.0, secs(600));
        assert!(results.failures.is_empty(), "{results:?}");
    });
}

#[test]
fn a_link_whose_budget_cannot_pay_for_a_probe_does_not_stay_down() {
    for_seeds(2, |world| {
        let ends = world.add_pair(Kme::default(), |_, bob| bob.budget = Some(rate(0.001, 4)));
        world.sites[ends.1].kme.fault = Some(Fault::HangsOnKeys);
        world.bursts(ends, 1, secs(4), 6);
        world.sites[ends.1].kme.fault = None;
        world.run_for(secs(5));
        assert!(matches!(world.health(ends.1)[..], [Health::Up]));
    });
}

#[test]
fn a_kme_that_was_slow_is_still_asked_again_for_a_late_key() {
    for_seeds(5, |world| {
        let ends = world.add_pair(Kme::default(), |a, b| {
            (a.flow, b.flow, b.lookahead) = (Flow::Client, Flow::Client, false);
        });
        world.sites[ends.1].kme.latency = ms(1400);
        assert_eq!(world.bursts(ends, 1, secs(3), 3).succeeded, 3);
        world.sites.iter_mut().for_each(|it| it.kme.latency = ms(1));
        world.sites[ends.0].settings.max_keys = 0;
        world.restart(ends.0);
        world.sites[ends.1].kme.lateness = ms(100);
        let results = world.bursts(ends, 1, secs(3), 1);
        assert!(results.failures.is_empty(), "{results:?}");
    });
}
