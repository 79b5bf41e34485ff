//! Public-key pins.

use std::fmt;

use aws_lc_rs::digest::{SHA256, digest};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;

/// The SHA-256 hash of a certificate's SubjectPublicKeyInfo.
///
/// It is written as for curl, `sha256//BASE64`. Bare base64, and hex with or without colons, are
/// read too.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Pin(pub(super) [u8; 32]);

impl Pin {
    pub(crate) fn of(spki: &[u8]) -> Self {
        let mut hash = [0; 32];
        hash.copy_from_slice(digest(&SHA256, spki).as_ref());
        Self(hash)
    }
}

impl fmt::Display for Pin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "sha256//{}", STANDARD.encode(self.0))
    }
}

impl fmt::Debug for Pin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Pin({self})")
    }
}
