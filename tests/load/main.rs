//! Paced traffic through real programs. The tests run one at a time and print their figures.
//!
//! `LOAD_FULL=1` makes them longer, as `make soak` does.

mod kept_streams;
mod limited_kme;
mod many_peers;
mod recovery;
mod reload;
mod strangers;
mod waste;

use std::env;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use qkdkem_tests::{Lab, Spec};

/// How long each KME call takes, as on the paper's link.
const CALL: Duration = Duration::from_millis(100);

/// Keeps the other tests waiting, since each needs the machine to itself.
fn alone() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A duration or a count, for a short run and for a full one.
fn scale(short: u64, full: u64) -> u64 {
    match env::var("LOAD_FULL").as_deref() {
        Ok("1") => full,
        _ => short,
    }
}

fn distant_lab() -> Lab {
    Lab::new(distant_spec())
}

fn distant_spec() -> Spec {
    Spec::default().delays(Duration::ZERO, CALL)
}
