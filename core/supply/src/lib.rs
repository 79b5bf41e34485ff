//! The supply of QKD keys: everything between a TLS handshake and a key manager (KME).
//!
//! A [`Setup`] is what a program loads once, before it forks or drops privileges. It makes an
//! [`Endpoint`] of that, on which each of its processes runs key exchanges. Behind the endpoint is either
//! a key engine in the process, or the host's [`agent`], which runs one engine for everyone. The
//! engine is the crate `qkdkem-engine`. It makes the decisions, and this crate has the effects.

pub mod admission;
pub mod agent;
pub mod audit;
pub mod backend;
mod caller;
mod clocks;
mod config;
mod descriptor;
mod driver;
mod endpoint;
mod error;
mod host;
mod key_pairs;
mod log;
mod metrics;
mod process;
pub mod settings;
mod sink;
mod sync;

pub use endpoint::{ClientExchange, Endpoint, Setup};
pub use error::{Error, Reason};
pub use host::{Host, PlainHost};
pub use process::fork::PerProcess;
pub use qkdkem_engine::{Fate, MAX_SKEW, Origin};
pub use settings::Settings;

fn random<const N: usize>() -> Result<[u8; N], Error> {
    let mut bytes = [0; N];
    qkdkem_hybrid::Random::fill(&mut qkdkem_hybrid::OsRandom, &mut bytes)?;
    Ok(bytes)
}
