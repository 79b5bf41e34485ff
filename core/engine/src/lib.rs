//! Every decision between a TLS handshake and a QKD key manager (KME), and no effect.
//!
//! An [`Engine`] is a value. Its driver tells it what has happened and what time it is, then
//! [polls](Engine::poll) it for what to do and asks [when to wake it](Engine::wake_at). It reads no
//! clock, opens no file or socket, starts no thread, and holds keys only as opaque [`Key`]s. The
//! same inputs therefore give the same outputs, and a test can run hours of traffic in a second.
//!
//! This crate is a part of `qkdkem-supply`, which is its driver.

#![forbid(unsafe_code)]

mod admission;
mod breaker;
mod budget;
mod bursts;
mod call;
mod config;
mod context;
mod demand;
mod device;
mod engine;
mod error;
mod expansion;
mod handshake;
mod hello;
mod kme;
mod ledger;
mod link;
mod lookahead;
mod loss;
mod peer;
mod record;
mod replay;
mod shared;
mod site;
mod step;
mod terms;
mod time;
mod waits;

pub use crate::admission::MAX_SKEW;
pub use crate::breaker::Health;
pub use crate::call::*;
pub use crate::config::{Config, KeyApi, KmeConfig, PeerConfig, Rate};
pub use crate::engine::{Done, Engine, Output};
pub use crate::error::Error;
pub(crate) use crate::error::Result;
pub use crate::expansion::Service;
pub use crate::hello::{Flow, HandshakeId, Hello, Standing};
pub use crate::ledger::{Handle, Key};
pub use crate::link::locate;
pub use crate::record::{Exchange, Expanded, Fate, KeyUse, Origin, Record};
pub use crate::replay::Words;
pub use crate::shared::Shared;
pub use crate::site::PeerState;
pub use crate::terms::Terms;
pub use crate::time::{Jump, Time};

/// The name of a peer or a KME, as the settings have it.
pub type Name = std::sync::Arc<str>;

/// A key's or a stream's ID. It may be a stranger's text, so escape it before showing it.
pub type KeyId = std::sync::Arc<str>;
