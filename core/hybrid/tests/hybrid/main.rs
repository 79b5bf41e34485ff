//! The groups, from outside the crate.

mod mlkem;
mod shares;
mod trailers;
mod vectors;

use qkdkem_hybrid::Group;

const QKD_KEY: [u8; 32] = [0x5a; 32];

fn group(name: &str) -> &'static Group {
    Group::named(name).unwrap()
}

/// The same cases on every run.
fn seeded() -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        cases: 2000,
        rng_seed: proptest::test_runner::RngSeed::Fixed(2025),
        failure_persistence: None,
        ..Default::default()
    }
}
