//! This checkout against the release, whose module and command `scripts/compat.sh` builds.
//!
//! After a release, name its commit in `released-commit`, add its new keys to the `*.toml` here, and
//! update the number of metrics in `interface.rs`.

mod handshakes;
mod interface;
mod settings;
mod terms;

use qkdkem_tests::*;

/// The release and the checkout, in both orders. There are none if the release is not built.
#[track_caller]
fn both_ways() -> Vec<[Version; 2]> {
    let new = Version::current();
    Version::released().map_or(Vec::new(), |old| {
        vec![[old.clone(), new.clone()], [new, old]]
    })
}
