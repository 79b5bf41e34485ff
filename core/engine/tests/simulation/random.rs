//! Random sites, traffic and trouble. The world checks the engines after every step.
//!
//! Sites take each number from the whole range that the settings accept, and must serve again within
//! 5 s of their last fault. A later handshake may fail only if it names a key that a KME has lost, or
//! meets a budget below 4 a second. Two things count as faults too: a KME that is slow or limited
//! where a timeout is under 2 s, and a wait that a timeout of over 4 s lets go on.

use std::time::Duration;

use fastrand::Rng;
use qkdkem_engine::{Cause, Flow, Rate};
use qkdkem_hybrid::expansion::Limits;

use crate::kme::{Fault, Kme, Limit};
use crate::settings::{Settings, rate};
use crate::traffic::{paper, triple};
use crate::world::{Site, World};
use crate::{for_seeds, ms, secs};

/// bob is a hub, and the first peer of both others.
const SITES: [(&str, &[&str]); 3] = [
    ("bob", &["alice", "carol"]),
    ("alice", &["bob"]),
    ("carol", &["bob"]),
];
const BOB: usize = 0;
const ALICE: usize = 1;
const CAROL: usize = 2;
/// In milliseconds.
const DAY: f64 = 86_400e3;

#[test]
fn nothing_breaks_and_service_returns() {
    for_seeds(2000, |world| {
        build(world);
        let mut last = secs(0);
        for _ in 0..world.rng.usize(1..10) {
            for begin in [traffic, trouble] {
                let (start, time) = (ms(world.rng.u64(..12_000)), ms(world.rng.u64(..8000)));
                world.after(start, move |world| begin(world, time));
                last = last.max(start + time);
            }
        }
        world.run_for(last);
        end_faults(world);
        world.expect_recovery(&[(ALICE, BOB), (CAROL, BOB), (BOB, ALICE)]);
    });
}

#[test]
fn hours_of_steady_traffic_fail_no_handshake_and_waste_few_keys() {
    for_seeds(2, |world| {
        let ends = world.add_pair(Kme::default(), |_, _| {});
        let results = world.load(ends, triple(), 3.0, secs(3 * 3600));
        assert!(results.failures.is_empty(), "{results:?}");
        assert!(world.sites[ends.0].tally.waited < results.succeeded / 100);
        assert!(world.sites[ends.1].kme.counts.drawn < results.succeeded + 100);
    });
}

/// Ends all faults, and whatever else no engine could make up for.
fn end_faults(world: &mut World) {
    let timeouts = world.sites.iter().map(|site| site.settings.timeout);
    let shortest = timeouts.min().unwrap();
    world.transit = world.transit.min(shortest / 20);
    for Site {
        name,
        kme,
        settings,
        ..
    } in &mut world.sites
    {
        world.network.forget_older(name, kme.lifetime, world.now);
        (kme.fault, kme.lateness, kme.lifetime) = (None, ms(0), Duration::MAX);
        // A KME must be able to answer within the timeout.
        kme.latency = kme.latency.min(shortest / 20);
        if shortest < secs(2) {
            kme.limit = Limit::None;
        }
        if world.is_traced {
            println!("{name} {settings:?} {:?} {:?}", kme.latency, kme.limit);
        }
    }
    while world.is_held_up() {
        world.run_for(secs(1));
    }
    if world.is_traced {
        println!("{:.3?} the faults have ended", world.elapsed());
    }
}

fn build(world: &mut World) {
    let (opens_streams, has_admission) = (world.rng.u8(..5) == 0, world.rng.u8(..5) == 0);
    let keeps_streams = opens_streams && world.rng.u8(..3) > 0;
    world.network.takes_any_stream_id = keeps_streams;
    let expands = world.rng.u8(..3) == 0;
    if world.rng.bool() {
        (world.network.capacity, world.network.keys_per_second) = (100.0, 4.0);
    }
    for (name, peers) in SITES {
        let mut settings = Settings::new(peers);
        (settings.opens_streams, settings.keeps_streams) = (opens_streams, keeps_streams);
        (settings.signs, settings.admits) = (has_admission, has_admission);
        vary(world, &mut settings);
        let rng = &mut world.rng;
        settings.ttl = secs(pick(rng, &[20.0, 3600.0], 6, (1.0, u32::MAX.into())) as u64);
        settings.expansion = (expands && rng.u8(..8) > 0).then(|| any_limits(rng));
        if rng.u8(..3) == 0 {
            settings = settings.with_workers(rng.usize(1..5));
        }
        settings.blocking_workers = (rng.u8(..4) == 0).then(|| rng.usize(2..5));
        let cause = rng
            .choice([Cause::RateLimited, Cause::Unavailable])
            .unwrap();
        let limits = [
            Limit::None,
            Limit::Queue(rng.usize(1..4)),
            Limit::AtOnce(rng.usize(2..8), cause),
            Limit::PerSecond(rng.usize(20..50), cause),
        ];
        let kme = Kme {
            latency: ms(rng.choice([1, 20, 100]).unwrap()),
            batch: rng.choice([1, 10, 128]).unwrap(),
            limit: rng.choice(limits).unwrap(),
            ..Kme::default()
        };
        world.add_site(name, settings, kme);
    }
}

/// One of the `usual` values. One time in `odds` it is any that a settings file accepts: the least,
/// the most, or one of any size between.
fn pick(rng: &mut Rng, usual: &[f64], odds: u32, (least, most): (f64, f64)) -> f64 {
    match (rng.u32(..odds), rng.u8(..10)) {
        (1.., _) => *rng.choice(usual).unwrap(),
        (_, 0) => least,
        (_, 1) => most,
        _ => least * (most / least).powf(rng.f64()),
    }
}

/// The same for a time, in milliseconds.
fn time(rng: &mut Rng, usual: &[f64], odds: u32, range: (f64, f64)) -> Duration {
    ms(pick(rng, usual, odds, range) as u64)
}

fn any_rate(rng: &mut Rng) -> Option<Rate> {
    let per_second = pick(rng, &[], 1, (0.001, 1e6));
    let burst = pick(rng, &[(5.0 * per_second).ceil()], 2, (1.0, 1e6));
    (rng.u8(..16) == 0).then_some(rate(per_second, burst as u32))
}

fn any_limits(rng: &mut Rng) -> Limits {
    let max_age = time(rng, &[2e3, 20e3], 4, (1e3, DAY));
    Limits {
        max_age,
        renew_after: time(rng, &[1.0, 1e3], 4, (1.0, max_age.as_millis() as f64)),
        max_handshakes: pick(rng, &[3.0, 1e3], 4, (1.0, 1e9)) as u32,
    }
}

fn vary(world: &mut World, settings: &mut Settings) {
    let rng = &mut world.rng;
    let has_both_flows = !settings.opens_streams || settings.keeps_streams;
    settings.flow = match has_both_flows && rng.u8(..3) > 0 {
        true => Flow::Server,
        false => Flow::Client,
    };
    let ages = [1.0, 200.0, 2e3, 10e3, 60e3];
    settings.timeout = time(rng, &[2e3, 2e3, 3e3, 4e3], 12, (1.0, DAY / 24.0));
    // As the settings file does.
    if settings.keeps_streams {
        settings.timeout = settings.timeout.max(secs(1));
    }
    settings.max_key_age = time(rng, &ages, 6, (1.0, DAY));
    settings.max_held_age = time(rng, &ages, 6, (1.0, DAY));
    settings.max_keys = pick(rng, &[0.0, 1.0, 5.0, 2048.0], 5, (1.0, 65_536.0)) as usize;
    // A large pool takes long to simulate.
    let min_keys = pick(rng, &[0.0, 0.0, 3.0, 30.0], 100, (1.0, 65_536.0));
    settings.min_keys = settings.max_keys.min(min_keys as usize);
    // The settings file refuses keys that would expire before they are replaced.
    if settings.max_key_age < secs(1) {
        settings.min_keys = 0;
    }
    settings.lookahead = rng.u8(..5) > 0;
    settings.exempts = rng.u8(..12) == 0;
    let usual = [None, Some(rate(4.0, 20)), Some(rate(50.0, 10))];
    settings.budget = any_rate(rng).or(rng.choice(usual).unwrap());
    settings.peer_budget = any_rate(rng);
    settings.lookup_budget = settings.budget.and(any_rate(rng));
}

fn traffic(world: &mut World, time: Duration) {
    let rng = &mut world.rng;
    let ends = rng
        .choice([(ALICE, BOB), (CAROL, BOB), (BOB, ALICE), (BOB, CAROL)])
        .unwrap();
    let group = if rng.u8(..4) == 0 { paper() } else { triple() };
    let (per_second, millis) = rng
        .choice([(1.0, 8000), (10.0, 8000), (60.0, 1000), (2000.0, 25)])
        .unwrap();
    let (client, server) = (SITES[ends.0].0, SITES[ends.1].0);
    let kind = rng.u8(..14);
    world.repeat(per_second, ms(millis).min(time), move |world| match kind {
        0 => world.stranger(ends.1, client, true),
        1 => world.stranger(ends.1, client, false),
        2 => world.false_server(ends.0, server, group),
        3 => world.send_hello(ends.0, group, World::lose),
        4 => world.send_hello(ends.0, group, move |world, sent| world.replay(sent, ends.1)),
        5 => world.send_hello(ends.0, group, move |world, sent| {
            world.lose_reply(sent, ends.1)
        }),
        6 => world.stranger_agrees(ends.1, client),
        _ => world.connect(ends, group),
    });
}

fn trouble(world: &mut World, time: Duration) {
    let site = world.rng.usize(..SITES.len());
    let (name, peer) = (SITES[site].0, SITES[site].1[0]);
    let faults = [
        Fault::Down,
        Fault::Hangs,
        Fault::HangsOnKeys,
        Fault::HangsFor(peer.into()),
        Fault::UnavailableFor(peer.into()),
        Fault::HangsEvery(peer.into(), world.rng.usize(2..6)),
        Fault::BadGateway,
        Fault::Empty,
        Fault::LosesReplies,
        Fault::NoStatus,
        Fault::HoldsJoins,
        Fault::Panics,
    ];
    match world.rng.u8(..10) {
        0 => world.restart(site),
        1 => world.network.forget(name),
        2 => world.sites[site].kme.lateness = ms(world.rng.u64(..1000)),
        3 => world.sites[site].kme.lifetime = ms(world.rng.u64(500..5000)),
        4 | 5 if world.sites[site].settings.is_agent => {
            let mut settings = world.sites[site].settings.clone();
            vary(world, &mut settings);
            settings.address = world.rng.u32(..2);
            world.reload(site, |it| *it = settings);
        }
        6 if site == BOB && world.sites[BOB].settings.is_agent => {
            world.reload(BOB, |it| it.peers.truncate(1));
            world.after(time, |world| {
                world.reload(BOB, |it| it.peers = Settings::new(SITES[BOB].1).peers)
            });
        }
        7 => {
            let fault = world.rng.choice(faults).unwrap();
            world.flap(site, fault, time);
        }
        _ => {
            world.sites[site].kme.fault = world.rng.choice(faults);
            world.after(time, move |world| world.sites[site].kme.fault = None);
        }
    }
}
