//! The KEMs that groups are made of. Each family has a file.

pub(crate) mod ecdh;
pub(crate) mod hqc;
pub(crate) mod liboqs;
pub(crate) mod mlkem;
pub(crate) mod x25519;

use crate::{BaseSecret, Error, Random, Side};

/// One KEM at one strength.
pub(crate) struct Kem {
    pub(crate) name: &'static str,
    pub(crate) public_key_len: usize,
    pub(crate) ciphertext_len: usize,
    pub(crate) secret_len: usize,
    pub(crate) other_revision: Option<OtherRevision>,
    /// `None` if this build leaves the code out.
    pub(crate) algorithm: Option<&'static dyn Algorithm>,
}

impl Kem {
    pub(crate) fn share_len(&self, side: Side) -> usize {
        match side {
            Side::Client => self.public_key_len,
            Side::Server => self.ciphertext_len,
        }
    }
}

/// An incompatible revision that others send under the same code point, and how to recognise it.
pub(crate) struct OtherRevision {
    pub(crate) side: Side,
    pub(crate) len: usize,
    pub(crate) theirs: &'static str,
    pub(crate) ours: &'static str,
}

/// A KEM's operations. Inputs have the lengths that its [`Kem`] states; outputs are appended.
pub(crate) trait Algorithm: Sync {
    fn generate(
        &self,
        random: &mut dyn Random,
        public_key: &mut Vec<u8>,
    ) -> Result<Box<dyn PrivateKey>, Error>;

    /// Refuses the public keys that `encapsulate` refuses, and the ciphertexts that `decapsulate` does.
    fn check(&self, _sender: Side, _part: &[u8]) -> Result<(), Error> {
        Ok(())
    }

    fn encapsulate(
        &self,
        public_key: &[u8],
        random: &mut dyn Random,
        ciphertext: &mut Vec<u8>,
        secret: &mut BaseSecret,
    ) -> Result<(), Error>;
}

/// A decapsulation key, which wipes itself on drop.
pub(crate) trait PrivateKey: Send + Sync {
    fn decapsulate(&self, ciphertext: &[u8], secret: &mut BaseSecret) -> Result<(), Error>;
}

/// The algorithm if the feature `research` is on. If not, the expression is never compiled.
macro_rules! research {
    ($algorithm:expr) => {{
        #[cfg(feature = "research")]
        let algorithm: Option<&'static dyn $crate::kem::Algorithm> = Some(&$algorithm);
        #[cfg(not(feature = "research"))]
        let algorithm = None;
        algorithm
    }};
}
use research;
