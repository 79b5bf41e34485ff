//! What hellos and replies from someone without a KME can cost.

use qkdkem_engine::Flow;
use qkdkem_engine::Standing::{Anonymous, Proved, Signed};
use qkdkem_hybrid::Trailer;
use qkdkem_hybrid::expansion::Agreement;
use qkdkem_hybrid::trailer::Position;

use crate::kme::{Fault, Kme, Limit};
use crate::settings::{Settings, limits, rate};
use crate::traffic::{paper, triple};
use crate::world::World;
use crate::{for_seeds, ms, secs};

#[test]
fn invented_ids_under_many_names_hold_up_the_workers_for_a_bounded_time() {
    for (latency, names) in [(1, 20), (100, 20), (100, 2000)] {
        for_seeds(5, |world| {
            let kme = Kme {
                latency: ms(latency),
                ..Kme::default()
            };
            let others: Vec<_> = (0..names).map(|n| format!("site-{n}")).collect();
            let peers: Vec<_> = others.iter().map(String::as_str).chain(["alice"]).collect();
            let bob = world.add_site("bob", Settings::new(&peers).with_workers(4), kme.clone());
            let settings = Settings {
                flow: Flow::Client,
                ..Settings::new(&["bob"])
            };
            let alice = world.add_site("alice", settings, kme);
            // Against that many names, only a peer that has shown a key before is safe.
            if names > 20 {
                world.expect_service((alice, bob), triple(), secs(0));
            }
            world.sites[bob].tally = Default::default();

            world.repeat(14.0, secs(150), move |world| {
                let name = format!("site-{}", world.rng.usize(..names));
                world.stranger(bob, &name, true);
            });
            world.run_for(secs(120));
            let waited = world.sites[bob].tally.time_waited;
            // Together they had 480 s.
            assert!(waited < secs(24), "{latency} {names}: {waited:?}");
            world.expect_service((alice, bob), triple(), secs(0));
        });
    }
}

#[test]
fn invented_ids_cost_no_more_calls_than_the_budget_allows() {
    for opens_streams in [false, true] {
        for_seeds(10, |world| {
            let (_, bob) = world.add_pair(
                Kme {
                    latency: ms(1),
                    ..Kme::default()
                },
                |_, it| {
                    *it = it.clone().with_workers(4);
                    (it.budget, it.opens_streams) = (Some(rate(1.0, 8)), opens_streams);
                },
            );
            world.repeat(10.0, secs(60), move |world| {
                world.stranger(bob, "alice", true)
            });
            world.run_for(secs(60));
            assert!((40..=8 + 60 + 4).contains(&world.sites[bob].kme.counts.calls));
        });
    }
}

#[test]
fn an_invented_id_does_not_fail_the_others_in_its_batch() {
    for_seeds(20, |world| {
        let (alice, bob) = world.add_pair(Kme::default(), |it, _| it.flow = Flow::Client);
        world.after(secs(3), move |world| world.stranger(bob, "alice", true));
        let results = world.load((alice, bob), triple(), 100.0, secs(6));
        assert!(results.failures.is_empty(), "{results:?}");
    });
}

#[test]
fn a_join_that_the_kme_holds_is_no_outage() {
    for_seeds(20, |world| {
        let mut hub = Settings::new(&["alice", "carol"]);
        hub.opens_streams = true;
        let settings = Settings {
            flow: Flow::Client,
            opens_streams: true,
            ..Settings::new(&["bob"])
        };
        let bob = world.add_site(
            "bob",
            hub,
            Kme {
                fault: Some(Fault::HoldsJoins),
                ..Kme::default()
            },
        );
        let carol = world.add_site("carol", settings, Kme::default());
        world.repeat(4.0, secs(30), move |world| {
            world.stranger(bob, "alice", true)
        });
        let results = world.load((carol, bob), triple(), 0.5, secs(30));
        assert!(results.failures.is_empty(), "{results:?}");
        assert_eq!(world.sites[bob].tally.outages, 0);
        assert!(world.sites[bob].kme.counts.calls < 150);
    });
}

#[test]
fn held_joins_under_a_peers_name_do_not_stall_our_own_hellos_to_it() {
    for_seeds(10, |world| {
        let (client, server) = world.add_pair(Kme::default(), |a, b| {
            for it in [a, b] {
                (it.flow, it.opens_streams) = (Flow::Client, true);
            }
        });
        world.sites[client].kme.fault = Some(Fault::HoldsJoins);
        let name = world.sites[server].name.clone();
        world.repeat(4.0, secs(30), move |world| {
            world.stranger(client, &name, true)
        });
        // The first six take all places at the KME, until their name has become suspect.
        let back = world.now + secs(5);
        let results = world.load((client, server), triple(), 0.5, secs(30));
        assert!(results.last_failed < back, "{results:?}");
    });
}

#[test]
fn a_false_server_costs_the_real_one_nothing() {
    for group in [triple(), paper()] {
        for_seeds(30, |world| {
            let ends = world.add_pair(Kme::default(), |it, _| it.budget = Some(rate(4.0, 20)));
            world.load(ends, group, 3.0, secs(20));
            let held = world.held(ends.0);
            for _ in 0..10 {
                world.false_server(ends.0, "bob", group);
                let pause = ms(world.rng.u64(..300));
                world.run_for(pause);
            }
            world.run_for(secs(2));
            assert!(world.held(ends.0) == held && (held > 0 || group == paper()));
            let results = world.load(ends, group, 3.0, secs(10));
            assert!(results.failures.is_empty(), "{results:?}");
            assert_eq!(
                [ends.0, ends.1].map(|site| world.sites[site].tally.lost),
                [0, 0]
            );
        });
    }
}

#[test]
fn a_record_says_what_the_other_end_has_shown() {
    let check = |group, edit: fn(&mut Settings), at_client, at_server| {
        for_seeds(3, |world| {
            let (alice, bob) = world.add_pair(Kme::default(), |alice, bob| {
                edit(alice);
                edit(bob);
            });
            let shown = |world: &World| [alice, bob].map(|it| world.sites[it].tally.last_hello);
            for _ in 0..30 {
                world.connect((alice, bob), group);
                world.run_for(ms(500));
            }
            assert_eq!(shown(world), [Some(at_client), Some(at_server)]);

            world.stranger(bob, "alice", false);
            world.false_server(alice, "bob", group);
            world.run_for(secs(5));
            assert_eq!(shown(world), [Some(Anonymous); 2]);
        });
    };
    check(triple(), |_| {}, Proved, Proved);
    check(
        triple(),
        |it| it.expansion = Some(limits(secs(60))),
        Proved,
        Proved,
    );
    check(
        triple(),
        |it| (it.signs, it.admits) = (true, true),
        Proved,
        Signed,
    );
    check(triple(), |it| it.lookahead = false, Proved, Anonymous);
    check(triple(), |it| it.flow = Flow::Client, Proved, Anonymous);
    check(paper(), |_| {}, Anonymous, Anonymous);
}

#[test]
fn a_report_of_a_missing_key_costs_one_key_of_a_kept_stream() {
    for_seeds(5, |world| {
        world.network.takes_any_stream_id = true;
        let ends = world.add_pair(Kme::default(), |a, b| {
            for it in [a, b] {
                (it.opens_streams, it.keeps_streams, it.min_keys) = (true, true, 4);
                it.expansion = Some(limits(secs(120)));
            }
        });
        world.bursts(ends, 1, secs(2), 3);
        let (last, made) = (world.last_reply.clone(), world.network.made);
        let stream = world.network.busiest_stream().unwrap().into_bytes();
        let hello = Trailer {
            sender: "alice",
            missing: Trailer::decode(&last).unwrap().key_id.into_iter().collect(),
            streams: Some(vec![Position { stream, index: 3 }]),
            agreement: Some(Agreement {
                name: [1; 8],
                number: 1,
                limits: limits(secs(120)),
                exempt: Vec::new(),
            }),
            ..Trailer::default()
        };
        world.stranger_sends(ends.1, &hello, |_, reply| _ = reply.unwrap());
        world.run_for(secs(3));
        assert_eq!(world.network.made, made + 1);
    });
}

#[test]
fn new_sessions_whose_hellos_have_timed_out_draw_no_key() {
    for_seeds(5, |world| {
        let kme = Kme {
            batch: 1,
            limit: Limit::Queue(1),
            ..Kme::default()
        };
        let (_, bob) = world.add_pair(kme, |_, it| it.expansion = Some(limits(secs(120))));
        (0..200).for_each(|_| world.stranger_agrees(bob, "alice"));
        world.run_for(secs(30));
        // It serves 20 within their timeout, and at most 32 calls are under way by then.
        assert!(world.network.made <= 20 + 32, "{}", world.network.made);
    });
}
