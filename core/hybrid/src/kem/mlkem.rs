//! ML-KEM (FIPS 203).

use ml_kem::{B32, Decapsulate, DecapsulationKey, EncapsulationKey, KeyExport, Seed, TryKeyInit};
use zeroize::Zeroizing;

use super::{Algorithm, Kem, PrivateKey};
use crate::{BaseSecret, Error, Random, Side};

const INVALID: Error = Error::InvalidShare("an invalid ML-KEM public key");

/// The modulus check of FIPS 203, section 7.2. The crate makes it only while it parses and hashes
/// the whole key, as `encapsulate` has it do.
fn check_modulus(public_key: &[u8]) -> Result<(), Error> {
    const Q: u32 = 3329;
    let (coefficients, _seed) = public_key.split_last_chunk::<32>().ok_or(INVALID)?;
    // Three bytes hold two coefficients.
    let is_reduced = |&[low, middle, high]: &[u8; 3]| {
        let pair = u32::from_le_bytes([low, middle, high, 0]);
        pair & 0xfff < Q && pair >> 12 < Q
    };
    match coefficients.as_chunks().0.iter().all(is_reduced) {
        true => Ok(()),
        false => Err(INVALID),
    }
}

// A macro, since the crate does not export the bound that a generic implementation would need.
macro_rules! ml_kem {
    ($kem:ident, $params:ty, $name:literal, $public_key_len:literal, $ciphertext_len:literal) => {
        pub(crate) const $kem: Kem = Kem {
            name: $name,
            public_key_len: $public_key_len,
            ciphertext_len: $ciphertext_len,
            secret_len: 32,
            other_revision: None,
            algorithm: Some(&std::marker::PhantomData::<$params>),
        };

        impl Algorithm for std::marker::PhantomData<$params> {
            fn generate(
                &self,
                random: &mut dyn Random,
                public_key: &mut Vec<u8>,
            ) -> Result<Box<dyn PrivateKey>, Error> {
                let mut seed = Zeroizing::new(Seed::default());
                random.fill(&mut seed)?;
                let key = DecapsulationKey::<$params>::from_seed(*seed);
                public_key.extend_from_slice(&key.encapsulation_key().to_bytes());
                Ok(Box::new(key))
            }

            fn check(&self, sender: Side, part: &[u8]) -> Result<(), Error> {
                match sender {
                    Side::Client => check_modulus(part),
                    // A wrong ciphertext gives a wrong secret, and no error.
                    Side::Server => Ok(()),
                }
            }

            fn encapsulate(
                &self,
                public_key: &[u8],
                random: &mut dyn Random,
                ciphertext: &mut Vec<u8>,
                secret: &mut BaseSecret,
            ) -> Result<(), Error> {
                let key = EncapsulationKey::<$params>::new_from_slice(public_key);
                let key = key.or(Err(INVALID))?;
                let mut message = Zeroizing::new(B32::default());
                random.fill(&mut message)?;
                let (sealed, shared) = key.encapsulate_deterministic(&message);
                secret.push(&Zeroizing::new(shared));
                ciphertext.extend_from_slice(&sealed);
                Ok(())
            }
        }

        impl PrivateKey for DecapsulationKey<$params> {
            fn decapsulate(&self, ciphertext: &[u8], secret: &mut BaseSecret) -> Result<(), Error> {
                let shared = self
                    .decapsulate_slice(ciphertext)
                    .map_err(|_| Error::InvalidShare("an invalid ML-KEM ciphertext"))?;
                secret.push(&Zeroizing::new(shared));
                Ok(())
            }
        }
    };
}

ml_kem!(ML_KEM_512, ml_kem::MlKem512, "ML-KEM-512", 800, 768);
ml_kem!(ML_KEM_768, ml_kem::MlKem768, "ML-KEM-768", 1184, 1088);
ml_kem!(ML_KEM_1024, ml_kem::MlKem1024, "ML-KEM-1024", 1568, 1568);
