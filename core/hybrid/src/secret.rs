//! The shared secret, before and after the QKD key has joined it.

use std::fmt;

use zeroize::Zeroizing;

/// The length of the QKD key that every group takes, in bytes.
pub const QKD_KEY_LEN: usize = 32;

/// The KEMs' secrets. They can be read only once [joined](Self::join) with a QKD key.
pub struct BaseSecret(Zeroizing<Vec<u8>>);

impl BaseSecret {
    /// `len` includes the QKD key, since growing would leave an unwiped copy behind.
    pub(crate) fn new(len: usize) -> Self {
        Self(Zeroizing::new(Vec::with_capacity(len)))
    }

    pub(crate) fn push(&mut self, part: &[u8]) {
        self.0.extend_from_slice(part);
    }

    /// Appends the QKD key, which completes the secret.
    pub fn join(mut self, qkd_key: &[u8; QKD_KEY_LEN]) -> Secret {
        self.push(qkd_key);
        Secret(self.0)
    }
}

/// The shared secret that TLS takes into its key schedule. Wiped on drop.
pub struct Secret(Zeroizing<Vec<u8>>);

impl Secret {
    /// The secret's bytes.
    pub fn expose(&self) -> &[u8] {
        &self.0
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret(..)")
    }
}
