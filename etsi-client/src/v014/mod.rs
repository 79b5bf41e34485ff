//! ETSI GS QKD 014 V1.1.1: keys by ID, as JSON over HTTPS.
//!
//! [`Client`] makes the standard's three calls exactly as told. [`Kme`] finds out what a device
//! really accepts, and is what most programs want.

mod address;
mod client;
mod habits;
mod http;
mod kme;
mod refusal;
mod reply;
mod transport;
mod types;

pub use address::Address;
pub use client::Client;
pub use habits::{MAX_BATCH, MAX_MIN_KEY_SIZE};
pub use http::MAX_REPLY_LEN;
pub use kme::Kme;
pub use transport::MAX_BUFFER_AGE;
pub use types::{
    DeliveredKey, Extension, KeyContainer, KeyIds, KeyRequest, Method, Status, WantedKey,
};

/// The reply parsers, for fuzzing. No stable interface.
#[doc(hidden)]
pub mod parse {
    pub use super::refusal::{Call, refusal};
    pub use super::reply::{key_container, status};
}
