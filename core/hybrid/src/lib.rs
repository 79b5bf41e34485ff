//! TLS groups that join a KEM's secret with a QKD key.
//!
//! Every share has two parts: a *base*, which is the share of an ordinary KEM or hybrid, and a
//! *suffix*, which names the QKD key. This crate does the cryptography of the base
//! ([`Group::generate`], [`Group::encapsulate`], [`KeyPair::decapsulate`]) and encodes the suffix
//! ([`Layout`], [`Trailer`]). It does no I/O, and does not know where QKD keys come from.

#![forbid(unsafe_code)]

mod error;
mod exchange;
pub mod expansion;
mod group;
mod kem;
mod proof;
mod random;
mod reader;
mod secret;
mod side;
mod suffix;
pub mod trailer;

pub use error::Error;
pub use exchange::{KeyPair, Share};
pub use group::{GROUPS, Group, KEY_ONLY, Status};
pub use proof::ShareDigest;
pub use random::{OsRandom, Random};
pub use secret::{BaseSecret, QKD_KEY_LEN, Secret};
pub use side::Side;
pub use suffix::{Layout, PAPER_ID_LEN};
pub use trailer::Trailer;
