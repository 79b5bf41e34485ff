//! X25519 as a KEM: the ciphertext is the server's public key.

use x25519_dalek::{PublicKey, StaticSecret};
use zeroize::Zeroizing;

use super::{Algorithm, Kem, PrivateKey};
use crate::{BaseSecret, Error, Random};

const LEN: usize = 32;

pub(crate) const X25519: Kem = Kem {
    name: "X25519",
    public_key_len: LEN,
    ciphertext_len: LEN,
    secret_len: LEN,
    other_revision: None,
    algorithm: Some(&Curve25519),
};

struct Curve25519;

impl Algorithm for Curve25519 {
    fn generate(
        &self,
        random: &mut dyn Random,
        public_key: &mut Vec<u8>,
    ) -> Result<Box<dyn PrivateKey>, Error> {
        let mut scalar = Zeroizing::new([0; LEN]);
        random.fill(&mut *scalar)?;
        // It serves one exchange, but only this type can be made from our own random bytes.
        let key = Box::new(StaticSecret::from(*scalar));
        public_key.extend_from_slice(PublicKey::from(&*key).as_bytes());
        Ok(key)
    }

    fn encapsulate(
        &self,
        public_key: &[u8],
        random: &mut dyn Random,
        ciphertext: &mut Vec<u8>,
        secret: &mut BaseSecret,
    ) -> Result<(), Error> {
        self.generate(random, ciphertext)?
            .decapsulate(public_key, secret)
    }
}

impl PrivateKey for StaticSecret {
    fn decapsulate(&self, point: &[u8], secret: &mut BaseSecret) -> Result<(), Error> {
        const INVALID: Error = Error::InvalidShare("a low-order X25519 point");
        let point = <[u8; LEN]>::try_from(point).or(Err(INVALID))?;
        let shared = self.diffie_hellman(&point.into());
        if !shared.was_contributory() {
            return Err(INVALID);
        }
        secret.push(shared.as_bytes());
        Ok(())
    }
}
