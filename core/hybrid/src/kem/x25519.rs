//! X25519 as a KEM: the ciphertext is the server's public key.

use x25519_dalek::{PublicKey, StaticSecret};
use zeroize::Zeroizing;

use super::{Algorithm, Kem, PrivateKey};
use crate::{BaseSecret, Error, Random, Side};

const LEN: usize = 32;
const INVALID: Error = Error::InvalidShare("a low-order X25519 point");

/// The points whose order divides 8, in little-endian halves: 0, 1, the two of order 8, and -1.
const LOW_ORDER: [[u128; 2]; 5] = [
    [0, 0],
    [1, 0],
    [
        0x6ac49ff1fae35616aeb8413b7c7aebe0,
        0x00b8495f16056286fdb1329ceb8d09da,
    ],
    [
        0x5bef839c55b1d0b1248c50a3bc959c5f,
        0x57119fd0dd4e22d8868e1c58c45c4404,
    ],
    [u128::MAX - 19, u128::MAX >> 1],
];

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

    fn check(&self, _: Side, point: &[u8]) -> Result<(), Error> {
        // Public keys compare as field elements, so other encodings of these points match too.
        let point = parse(point)?;
        let is_same =
            |halves: &[u128; 2]| parse(halves.map(u128::to_le_bytes).as_flattened()) == Ok(point);
        match LOW_ORDER.iter().any(is_same) {
            true => Err(INVALID),
            false => Ok(()),
        }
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
        let shared = self.diffie_hellman(&parse(point)?);
        if !shared.was_contributory() {
            return Err(INVALID);
        }
        secret.push(shared.as_bytes());
        Ok(())
    }
}

fn parse(point: &[u8]) -> Result<PublicKey, Error> {
    Ok(<[u8; LEN]>::try_from(point).or(Err(INVALID))?.into())
}
