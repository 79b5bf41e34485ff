//! The agent: one key engine for a whole host, behind a Unix socket.

mod client;
mod credentials;
mod idle;
pub mod protocol;
mod reload;
mod server;
mod status;
mod tunnel;

use nix::unistd::{Uid, User, geteuid};

pub(crate) use self::client::{Address, Client, Connection};
pub use self::client::{ReloadError, reload};
pub use self::server::Agent;
pub use self::status::{KmeStatus, Sample, Status, status};
pub use self::tunnel::TunnelReport;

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

/// Finds a user in `/etc/passwd` alone. Other sources of names may open connections or use OpenSSL,
/// which must not happen while the provider is being loaded.
fn local_user_id(user: &str) -> Option<Uid> {
    let users = std::fs::read_to_string("/etc/passwd").ok()?;
    let mut entries = users.lines().map(|line| line.split(':'));
    let id = entries.find_map(|mut fields| (fields.next()? == user).then(|| fields.nth(1))?)?;
    id.parse().ok().map(Uid::from_raw)
}
