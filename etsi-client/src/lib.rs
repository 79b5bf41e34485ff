//! Clients for the ETSI GS QKD 014 and 004 key delivery APIs.
//!
//! A *KME* is the key manager of a site's QKD equipment, and an *SAE* is an application as a KME
//! knows it. One SAE *draws* a key and tells its peer the key's ID; the peer *collects* the same
//! key from its own KME.
//!
//! | | The standard's calls, one to one | With fail-over and real devices' habits |
//! |---|---|---|
//! | 014, JSON over HTTPS | [`v014::Client`] | [`v014::Kme`] |
//! | 004, in QUBIP's binary format | [`v004::Client`] | [`v004::Kme`] |
//!
//! ```no_run
//! use std::time::{Duration, Instant};
//!
//! use etsi_client::tls::{Credentials, Identity, Trust};
//! use etsi_client::v014::Kme;
//!
//! # async fn example() -> Result<(), Box<dyn std::error::Error>> {
//! let credentials = Credentials {
//!     identity: Identity::from_bytes(&std::fs::read("alice.p12")?, None, Some("password"))?,
//!     trust: Trust::new(Some(&std::fs::read("ca.pem")?), None, Vec::new())?,
//! };
//! let kme = Kme::new(&["https://kme-a.example".parse()?], &credentials, None)?;
//! let deadline = Instant::now() + Duration::from_secs(2);
//! for key in kme.draw("bob", 4, 256, deadline).await? {
//!     println!("{}: {} bytes", key.id, key.bytes.expose().len());
//! }
//! # Ok(()) }
//! ```
//!
//! # Guarantees
//!
//! - Every call ends by its deadline, and every reply is bounded in size and checked.
//! - A request for new keys is never repeated once it may have been served.
//!   [`Error::may_have_spent_keys`] tells when keys may have been lost.
//! - An error quotes a KME's words without whatever could be a key, in any usual encoding.
//! - There is no global state, system trust store, proxy or redirect. Building a client needs no
//!   runtime and opens no connection.
//! - Calls need a Tokio runtime with I/O and time, and a client's kept connections belong to the
//!   runtime that opened them. The crate starts no thread, though Tokio looks up host names (not
//!   IP addresses) on its blocking pool, where handshakes that need a [`tls::Signer`] run too.
//!
//! # Copies of keys
//!
//! [`KeyBytes`] is wiped on drop, and so are this crate's reply buffers. Over 004, so is the live
//! part of rustls's record buffer. Over 014, reqwest's connections keep their last replies in
//! buffers that we cannot reach, so they are closed within [`v014::MAX_BUFFER_AGE`] while the
//! runtime runs. rustls, hyper and serde_json free their copies unwiped. To clear those too, use a
//! global allocator that wipes what it frees.

mod error;
mod key;
mod link;
mod redact;
pub mod tls;
pub mod v004;
pub mod v014;

pub use error::{Error, ErrorKind};
pub use key::{Key, KeyBytes, KeyId};
pub use link::{LinkInfo, MAX_ADDRESSES};

/// Locks, also after a panic elsewhere. What is kept under our locks is only ever a hint or a spare.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex
        .lock()
        .unwrap_or_else(std::sync::PoisonError::into_inner)
}
