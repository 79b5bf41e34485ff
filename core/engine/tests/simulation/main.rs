//! The engine's main test: several engines and model KMEs on a made-up clock.
//!
//! A seed decides everything, and a failure prints it. `SIMULATION_SEED` runs that one alone and
//! prints its calls, and `SIMULATION_SCALE` multiplies the number of seeds.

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
mod recovery;
mod settings;
mod strangers;
mod streams;
mod traffic;
mod world;

use std::io::{self, Write};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Mutex, mpsc};
use std::time::Duration;
use std::{env, process, thread};

use crate::world::World;

/// A scenario stops after this many of its seeds have failed.
const MAX_FAILED: usize = 10;
/// The longest scenarios take seconds.
const HUNG: Duration = secs(300);

/// Runs a scenario with `count` seeds, each in a new world. Scaled up, it uses all cores.
#[track_caller]
fn for_seeds(count: u64, scenario: impl Fn(&mut World) + Sync) {
    let number = |name| env::var(name).ok().map(|it| it.parse::<u64>().unwrap());
    let scale = number("SIMULATION_SCALE");
    let seeds = number("SIMULATION_SEED").map_or(0..count * scale.unwrap_or(1), |it| it..it + 1);
    let (seeds, failed) = (Mutex::new(seeds), Mutex::new(Vec::new()));
    let next = || seeds.lock().unwrap().next();
    let work = || {
        while let Some(seed) = next().filter(|_| failed.lock().unwrap().len() < MAX_FAILED) {
            let (_watched, mut world) = (watch(seed), World::new(seed));
            let run = AssertUnwindSafe(|| {
                scenario(&mut world);
                world.wind_down();
            });
            if catch_unwind(run).is_err() {
                let note = format!("SIMULATION_SEED={seed} fails at {:?}", world.elapsed());
                eprintln!("{note}");
                failed.lock().unwrap().push(note);
            }
        }
    };
    let threads = scale.map_or(1, |_| thread::available_parallelism().unwrap().get());
    thread::scope(|scope| (0..threads).for_each(|_| _ = scope.spawn(work)));
    let failed = failed.into_inner().unwrap();
    assert!(failed.is_empty(), "{}", failed.join("\n"));
}

/// Ends the run if this seed has not dropped the result in time. Nothing else can stop an engine that
/// loops while its clock stands still.
fn watch(seed: u64) -> mpsc::Sender<()> {
    let (watched, ended) = mpsc::channel();
    #[expect(clippy::disallowed_methods, reason = "it runs beside the engine")]
    thread::spawn(move || {
        if ended.recv_timeout(HUNG) == Err(mpsc::RecvTimeoutError::Timeout) {
            // What `eprintln` prints is held back until a test ends.
            let _ = writeln!(io::stderr(), "SIMULATION_SEED={seed} does not end");
            process::exit(1);
        }
    });
    watched
}

const fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

const fn secs(count: u64) -> Duration {
    Duration::from_secs(count)
}
