//! What the end-to-end tests share: a simulated network, and real programs at its sites.
//!
//! The tests use the module and the command that `cargo build --workspace` has left in the target
//! directory. `make test` builds them first.
//!
//! A test makes a `Lab`, which is a simulated network, and a `Host` at each site that it needs. It
//! then runs an `OpenSsl`, `Nginx` or `Agent` there, and checks `Lab::keys`. `tests/e2e/handshake.rs`
//! has examples.
//!
//! Tests must pass on a busy machine. So count keys and requests at the KME instead of timing them,
//! wait with `until` instead of sleeping, and fix no port. Use `Host::without_pool` when the count
//! must be exact beyond the first few handshakes.

mod agent;
pub mod hardware;
mod hello;
mod kem;
mod lab;
mod memory;
mod namespace;
mod nginx;
mod openssl;
mod paced;
mod pair;
mod process;
mod service;
mod version;

use std::env;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::Command;

pub use qkdkem_simulator::{Api, Fault, Limit, Profile, Simulator, Spec};

pub use crate::agent::Agent;
pub use crate::hello::{
    Reply, answer_hello, begin_hello, client_base, invented_id, is_served, send_hello,
};
pub use crate::kem::{Kem, Pending};
pub use crate::lab::{Host, Lab};
pub use crate::memory::{assert_gone, search};
pub use crate::namespace::Namespace;
pub use crate::nginx::Nginx;
pub use crate::openssl::{OpenSsl, Server};
pub use crate::paced::{Paced, Tally};
pub use crate::pair::Pair;
pub use crate::process::{Output, Process, free_port, run, side_by_side, until};
pub use crate::service::{ORIGIN_PAGE, Service, listen, origin, recipe};
pub use crate::version::Version;

/// The main group of the paper whose protocol this project implements: QKD with ML-KEM-768.
pub const PAPER: &str = "qkd_mlkem768";
/// The recommended group, the triple hybrid: QKD with X25519 and ML-KEM-768.
pub const TRIPLE: &str = "qkd_x25519mlkem768";
/// The user ID of `nobody`.
pub const NOBODY: u32 = 65534;

/// The root of the checkout.
pub fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

/// The provider module under test.
pub fn module() -> PathBuf {
    built("libqkdkem.so")
}

/// The `qkdkem` command under test.
pub fn qkdkem() -> Command {
    process::command(built("qkdkem"))
}

/// A file that `cargo build --workspace` has made.
pub fn built(name: &str) -> PathBuf {
    let path = env::current_exe()
        .unwrap()
        .ancestors()
        .nth(2)
        .unwrap()
        .join(name);
    assert!(
        path.exists(),
        "{} is missing; run `make test`, which builds it",
        path.display()
    );
    path
}

/// Where `scripts/setup.sh` installs the programs that are not Debian packages.
pub fn cache() -> PathBuf {
    let var = |name| env::var_os(name).map(PathBuf::from);
    let user = || var("XDG_CACHE_HOME").unwrap_or_else(|| var("HOME").unwrap().join(".cache"));
    var("QKDKEM_CACHE").unwrap_or_else(|| user().join("qkdkem"))
}

/// Returns `holds`, which says whether something that the test needs is there. If it is not, this
/// prints that the test is skipped for want of `what`, or panics if `CI` is set.
#[track_caller]
pub fn have(holds: bool, what: &str) -> bool {
    if !holds {
        assert!(env::var_os("CI").is_none(), "this test needs {what}");
        // Written directly, since the test runner would hide `eprintln!`.
        let test = std::thread::current();
        let test = test.name().unwrap_or("a test");
        let _ = writeln!(io::stderr(), "SKIPPED for want of {what}: {test}");
    }
    holds
}

/// Whether the tests run as root, and so can run programs as other users.
pub fn is_root() -> bool {
    nix::unistd::geteuid().is_root()
}

/// Whether a program can have mounts of its own. In a chroot or a container, even root's may not.
pub fn can_unshare_mounts() -> bool {
    let mut unshare = process::command("unshare");
    run(unshare.args(["--mount", "true"])).status.success()
}
