//! The agent: one key engine for a whole host, behind a Unix socket.

mod client;
#[doc(hidden)]
pub mod protocol;
mod server;
mod status;

use nix::unistd::{Uid, User, geteuid};

pub(crate) use self::client::{Address, Client, Connection};
pub use self::server::Agent;
pub use self::status::{KmeStatus, Sample, Status, status};

/// Root and this process's own user could read the credentials anyway.
fn always_trusted(uid: Uid) -> bool {
    uid.is_root() || uid == geteuid()
}

/// Finds a user by name or number.
fn user_id(user: &str) -> Option<Uid> {
    user.parse()
        .ok()
        .map(Uid::from_raw)
        .or_else(|| Some(User::from_name(user).ok()??.uid))
}
