//! The supply of QKD keys: everything between a TLS handshake and a key manager (KME).
//!
//! A [`Setup`] is what a program loads once, before it forks or drops privileges. Each process
//! then makes an [`Endpoint`] of it and runs key exchanges on that. Behind the endpoint is either
//! a key store in the process, or the host's [`agent`], which runs the same store for everyone.

#![forbid(unsafe_code)]

pub mod admission;
pub mod agent;
mod budget;
mod endpoint;
mod error;
mod host;
mod log;
mod metrics;
mod recent;
pub mod settings;
mod site;
mod store;
mod streak;
mod suffix;
mod sync;

pub use endpoint::{ClientExchange, Endpoint, Setup};
pub use error::{Error, Reason};
pub use host::{Host, PlainHost, Words};
pub use settings::Settings;

/// How a key came from the KME.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    /// As a new key.
    Drawn,
    /// By the ID that the peer named.
    Collected,
}

/// A clock that, unlike `Instant`, fits in a word of shared memory.
fn monotonic_micros() -> u64 {
    let now = nix::time::ClockId::CLOCK_MONOTONIC.now();
    now.map_or(0, |now| std::time::Duration::from(now).as_micros() as u64)
}

fn random<const N: usize>() -> Result<[u8; N], Error> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).map_err(|error| error::os_error("get random bytes", error))?;
    Ok(bytes)
}
