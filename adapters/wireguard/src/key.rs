//! Keys, as WireGuard writes them: 32 bytes in base64.

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use zeroize::Zeroizing;

pub(crate) const KEY_LEN: usize = 32;

/// A secret key, which is wiped when it is dropped.
#[derive(Clone)]
pub struct Key(Zeroizing<String>);

impl Key {
    pub(crate) fn new(bytes: &[u8]) -> Self {
        Self(BASE64_STANDARD.encode(bytes).into())
    }

    /// A key that nobody else has.
    pub fn random() -> Result<Self> {
        let mut bytes = Zeroizing::new(vec![0; KEY_LEN]);
        aws_lc_rs::rand::fill(&mut bytes)
            .ok()
            .context("cannot get random bytes")?;
        Ok(Self::new(&bytes))
    }

    /// The key in base64.
    pub fn expose(&self) -> &str {
        &self.0
    }

    pub(crate) fn line(&self) -> Zeroizing<String> {
        [self.expose(), "\n"].concat().into()
    }
}

/// The 32 bytes that `text` spells, if it does.
pub(crate) fn decode(text: &[u8]) -> Option<Zeroizing<Vec<u8>>> {
    let bytes = Zeroizing::new(BASE64_STANDARD.decode(text.trim_ascii()).ok()?);
    (bytes.len() == KEY_LEN).then_some(bytes)
}

/// A WireGuard public key.
#[derive(Clone, PartialEq, Eq)]
pub struct PublicKey(String);

impl PublicKey {
    /// The public half of a private key in base64.
    pub fn of(private: &str) -> Option<Self> {
        use aws_lc_rs::agreement::{PrivateKey, X25519};
        let private = PrivateKey::from_private_key(&X25519, &decode(private.as_bytes())?).ok()?;
        Some(Self(
            BASE64_STANDARD.encode(private.compute_public_key().ok()?),
        ))
    }

    /// The key in base64.
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl FromStr for PublicKey {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let mistake = "a WireGuard key has 44 characters of base64; copy what `wg show INTERFACE \
                       public-key` prints at the other site";
        let bytes = decode(text.as_bytes()).ok_or(mistake)?;
        Ok(Self(BASE64_STANDARD.encode(&bytes)))
    }
}

impl fmt::Display for PublicKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}
