//! ETSI GS QKD 004 V2.1.1: streams of key material.
//!
//! The standard defines three calls and no wire format. This module speaks the binary format of
//! QUBIP's server (`github.com/QUBIP/etsi-qkd-004`), with mutual TLS or without.
//!
//! [`Client`] makes the calls and returns each status as it comes. [`Kme`] turns statuses into
//! errors, negotiates the QoS, fails over, and leaves no stream open by accident.

mod address;
mod client;
mod kme;
mod qubip;
mod transport;
mod types;

pub use address::Address;
pub use client::Client;
pub use kme::Kme;
pub use qubip::MAX_FRAME_LEN;
pub use types::{Chunk, GetKeyReply, OpenReply, Qos, Status, StreamId};

/// The frame parsers, for fuzzing. No stable interface.
#[doc(hidden)]
pub mod parse {
    pub use super::qubip::{close_reply, get_key_reply, header, open_reply};
}
