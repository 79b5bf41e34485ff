//! Keys and their IDs.

use std::fmt;
use std::sync::Arc;

use zeroize::Zeroizing;

use crate::Error;

/// Secret key material: not `Clone`, redacted in `Debug`, wiped on drop.
///
/// The bytes lie on the heap, so moving the value leaves no copy behind.
pub struct KeyBytes(Zeroizing<Box<[u8]>>);

impl KeyBytes {
    /// Copies `bytes`. Wiping the original is up to the caller.
    pub fn copy_from(bytes: &[u8]) -> Self {
        Self(Zeroizing::new(bytes.into()))
    }

    /// The secret itself.
    pub fn expose(&self) -> &[u8] {
        &self.0
    }

    /// Refuses an all-zero key, as a KME may send from a store that was never filled.
    pub(crate) fn check_not_blank(&self) -> Result<(), Error> {
        match self.0.iter().fold(0, |bits, byte| bits | byte) {
            0 => Err(Error::new(
                crate::ErrorKind::BadReply,
                "the KME sent a key that is empty or all zero",
                "check that its QKD link is up and has filled its store",
            )
            .spent(true)),
            _ => Ok(()),
        }
    }
}

impl fmt::Debug for KeyBytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "KeyBytes(<{} bytes redacted>)", self.0.len())
    }
}

/// A key's public name: opaque text, as the KME spelled it. It displays escaped.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct KeyId(Arc<str>);

impl KeyId {
    /// The longest ID, in bytes.
    pub const MAX_LEN: usize = 255;

    /// Accepts any text of 1 to [`Self::MAX_LEN`] bytes.
    pub fn new(text: &str) -> Result<Self, Error> {
        match text.len() {
            1..=Self::MAX_LEN => Ok(Self(text.into())),
            len => Err(Error::config(
                format_args!("a KME key ID has 1 to {} bytes, not {len}", Self::MAX_LEN),
                "pass the ID as the KME spelled it",
            )),
        }
    }

    /// The text, unescaped.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// UUIDs are the same in either letter case, and a KME may answer in the other.
    pub(crate) fn names_same_key(&self, other: &Self) -> bool {
        self.0.eq_ignore_ascii_case(&other.0)
    }
}

impl fmt::Display for KeyId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.escape_debug().fmt(f)
    }
}

/// A key with its ID.
#[derive(Debug)]
pub struct Key {
    /// What the peer needs in order to collect the same key.
    pub id: KeyId,
    /// The secret.
    pub bytes: KeyBytes,
}
