//! The two halves of an admission key.

use std::fmt;
use std::path::Path;
use std::str::FromStr;

use aws_lc_rs::signature::{Ed25519KeyPair, KeyPair};
use base64::prelude::{BASE64_STANDARD, Engine};
use pem::{EncodeConfig, LineEnding, Pem};
use zeroize::{Zeroize, Zeroizing};

use crate::settings::read_text;
use crate::{Error, Reason};

const PREFIX: &str = "ed25519:";
const PEM_TAG: &str = "PRIVATE KEY";

/// The private key that signs a host's hellos, in PKCS#8.
pub struct SigningKey(Zeroizing<Vec<u8>>);

impl SigningKey {
    /// Makes a new key.
    pub fn generate() -> Result<Self, Error> {
        let document = Ed25519KeyPair::generate().and_then(|pair| pair.to_pkcs8v1());
        let document =
            document.map_err(|_| Error::new(Reason::Internal, "cannot make an Ed25519 key"))?;
        Ok(Self(Zeroizing::new(document.as_ref().to_vec())))
    }

    /// Reads a PEM file. The key itself is checked when it is first used.
    pub fn load(path: &Path) -> Result<Self, Error> {
        let text = read_text(path).map_err(unusable)?;
        // Other blocks are passed over, whatever is in them.
        let block = text
            .find(&format!("-----BEGIN {PEM_TAG}-----"))
            .map(|at| &text[at..]);
        // The parser would take what comes before a blank line for headers, and this key has none.
        let key =
            block.and_then(|it| pem::parse(Zeroizing::new(it.replace(['\n', '\r'], " "))).ok());
        key.map(|key| Self(key.into_contents().into()))
            .ok_or_else(|| {
                unusable(format!(
                    "{} holds no unencrypted PEM private key",
                    path.display()
                ))
            })
    }

    /// The key as a PEM file.
    pub fn to_pem(&self) -> Zeroizing<String> {
        let block = Pem::new(PEM_TAG, self.0.as_slice());
        let unix = EncodeConfig::new().set_line_ending(LineEnding::LF);
        let text = pem::encode_config(&block, unix);
        block.into_contents().zeroize();
        text.into()
    }

    /// The key in PKCS#8.
    pub fn pkcs8(&self) -> &[u8] {
        &self.0
    }

    /// The half that servers list under this host's `[[peer]]`.
    pub fn public_key(&self) -> Result<PublicKey, Error> {
        let bytes = self.pair()?.public_key().as_ref().try_into();
        bytes.map(PublicKey).map_err(unusable)
    }

    pub(crate) fn pair(&self) -> Result<Ed25519KeyPair, Error> {
        let pair = Ed25519KeyPair::from_pkcs8_maybe_unchecked(&self.0);
        pair.map_err(|_| unusable("this is not an Ed25519 key"))
    }
}

fn unusable(cause: impl fmt::Display) -> Error {
    Error::settings(format!(
        "admission.key: {cause}; make one with `qkdkem admission-key`"
    ))
}

/// The public half of an admission key, written `ed25519:` and base64.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PublicKey(pub [u8; 32]);

impl FromStr for PublicKey {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let bytes = BASE64_STANDARD
            .decode(text.strip_prefix(PREFIX).unwrap_or(text))
            .ok();
        let key = bytes.and_then(|bytes| bytes.try_into().ok()).map(Self);
        key.ok_or("this is not an admission key; copy the \"ed25519:...\" that `qkdkem admission-key` prints")
    }
}

impl fmt::Display for PublicKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{PREFIX}{}", BASE64_STANDARD.encode(self.0))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_file_loads_however_it_was_saved() {
        let key = SigningKey::generate().unwrap();
        let (pem, file) = (key.to_pem(), tempfile::NamedTempFile::new().unwrap());
        assert_eq!(pem.lines().map(str::len).collect::<Vec<_>>(), [27, 64, 25]);
        for line_end in ["\n", "\r\n", "\r", "\n\n", "\n  ", " "] {
            let text = format!("\u{feff}A note\n{}", *pem).replace('\n', line_end);
            std::fs::write(&file, text).unwrap();
            let loaded = SigningKey::load(file.path()).unwrap();
            assert_eq!(loaded.public_key().unwrap(), key.public_key().unwrap());
        }
    }

    #[test]
    fn a_key_file_loads_whatever_is_beside_the_key() {
        let key = SigningKey::generate().unwrap();
        let (pem, file) = (key.to_pem(), tempfile::NamedTempFile::new().unwrap());
        for other in [
            "A note with \0 in it\n",
            "-----BEGIN CERTIFICATE-----\nnot base64!\n-----END CERTIFICATE-----\n",
            "-----BEGIN CERTIFICATE-----\nAAAA\n",
            "-----BEGIN EC PRIVATE KEY-----\nProc-Type: 4,ENCRYPTED\nDEK-Info: AES-128-CBC,00\n\n\
             AAAA\n-----END EC PRIVATE KEY-----\n",
        ] {
            std::fs::write(&file, [other, &pem, other].concat()).unwrap();
            let loaded = SigningKey::load(file.path()).unwrap();
            assert_eq!(loaded.public_key().unwrap(), key.public_key().unwrap());
        }
    }
}
