//! The engine's main test: several engines and model KMEs on a made-up clock.
//!
//! A seed decides everything, and a failure prints it. `SIMULATION_SEED` runs that one alone, and
//! `SIMULATION_SCALE` multiplies the number of seeds.

mod checks;
mod expansion;
mod jumps;
mod kme;
mod limits;
mod lookahead;
mod losses;
mod only_peers;
mod outages;
mod random;
mod rare;
mod settings;
mod strangers;
mod streams;
mod traffic;
mod world;

use std::env;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use crate::world::World;

/// Runs a scenario with `count` seeds, each in a new world.
#[track_caller]
fn for_seeds(count: u64, scenario: impl Fn(&mut World)) {
    let number = |name| env::var(name).ok().map(|it| it.parse::<u64>().unwrap());
    let seeds = match number("SIMULATION_SEED") {
        Some(seed) => seed..seed + 1,
        None => 0..count * number("SIMULATION_SCALE").unwrap_or(1),
    };
    for seed in seeds {
        let mut world = World::new(seed);
        let run = AssertUnwindSafe(|| {
            scenario(&mut world);
            world.wind_down();
        });
        if catch_unwind(run).is_err() {
            panic!(
                "failed at {:?}; repeat it with SIMULATION_SEED={seed}",
                world.elapsed()
            );
        }
    }
}

const fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

const fn secs(count: u64) -> Duration {
    Duration::from_secs(count)
}
