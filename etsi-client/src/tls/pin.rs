//! Public-key pins.

use std::fmt;
use std::str::FromStr;

use aws_lc_rs::digest::{SHA256, digest};
use base64::Engine;
use base64::engine::general_purpose::{STANDARD, STANDARD_NO_PAD};

use crate::Error;
use crate::error::quote;

/// The SHA-256 hash of a certificate's SubjectPublicKeyInfo.
///
/// It is written as for curl, `sha256//BASE64`. Bare base64, and hex with or without colons, are
/// read too.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Pin([u8; 32]);

impl Pin {
    pub(crate) fn of(spki: &[u8]) -> Self {
        let mut hash = [0; 32];
        hash.copy_from_slice(digest(&SHA256, spki).as_ref());
        Self(hash)
    }

    fn decode(text: &str) -> Option<Self> {
        let from_hex = hex::decode(text.replace(':', "")).ok();
        let bytes = from_hex.or_else(|| STANDARD_NO_PAD.decode(text.trim_end_matches('=')).ok())?;
        bytes.try_into().ok().map(Self)
    }
}

impl FromStr for Pin {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        // Base64 may itself begin with a slash, so each prefix is tried in turn.
        ["sha256//", "sha256/", "sha256:", ""]
            .iter()
            .find_map(|prefix| Self::decode(text.trim().strip_prefix(prefix)?))
            .ok_or_else(|| {
                Error::config(
                    format_args!("{} is not a pin for a KME", quote(text)),
                    "write \"sha256//\" and the base64 of the SHA-256 of its public key",
                )
            })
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
