//! FrodoKEM (unsalted) and BIKE, from liboqs.

use super::{Kem, OtherRevision, research};
use crate::Side;

macro_rules! kem {
    ($name:literal, $id:ident, $public:literal, $ciphertext:literal, $secret:literal, $other:expr) => {
        Kem {
            name: $name,
            public_key_len: $public,
            ciphertext_len: $ciphertext,
            secret_len: $secret,
            other_revision: $other,
            algorithm: research!(oqs::kem::Algorithm::$id),
        }
    };
}

pub(crate) const FRODO_640_AES: Kem = kem!(
    "FrodoKEM-640-AES",
    FrodoKem640Aes,
    9616,
    9720,
    16,
    salted(9752)
);
pub(crate) const FRODO_640_SHAKE: Kem = kem!(
    "FrodoKEM-640-SHAKE",
    FrodoKem640Shake,
    9616,
    9720,
    16,
    salted(9752)
);
pub(crate) const FRODO_976_AES: Kem = kem!(
    "FrodoKEM-976-AES",
    FrodoKem976Aes,
    15632,
    15744,
    24,
    salted(15792)
);
pub(crate) const FRODO_976_SHAKE: Kem = kem!(
    "FrodoKEM-976-SHAKE",
    FrodoKem976Shake,
    15632,
    15744,
    24,
    salted(15792)
);
pub(crate) const FRODO_1344_AES: Kem = kem!(
    "FrodoKEM-1344-AES",
    FrodoKem1344Aes,
    21520,
    21632,
    32,
    salted(21696)
);
pub(crate) const FRODO_1344_SHAKE: Kem = kem!(
    "FrodoKEM-1344-SHAKE",
    FrodoKem1344Shake,
    21520,
    21632,
    32,
    salted(21696)
);
pub(crate) const BIKE_L1: Kem = kem!("BIKE-L1", BikeL1, 1541, 1573, 32, None);
pub(crate) const BIKE_L3: Kem = kem!("BIKE-L3", BikeL3, 3083, 3115, 32, None);
pub(crate) const BIKE_L5: Kem = kem!("BIKE-L5", BikeL5, 5122, 5154, 32, None);

const fn salted(ciphertext_len: usize) -> Option<OtherRevision> {
    Some(OtherRevision {
        side: Side::Server,
        len: ciphertext_len,
        theirs: "salted FrodoKEM (liboqs 0.16 and later)",
        ours: "unsalted FrodoKEM",
    })
}

#[cfg(feature = "research")]
mod built {
    use zeroize::Zeroizing;

    use crate::kem::{Algorithm, PrivateKey};
    use crate::{BaseSecret, Error, Random};

    const FAILED: Error = Error::Crypto("liboqs");

    fn open(algorithm: oqs::kem::Algorithm) -> Result<oqs::kem::Kem, Error> {
        oqs::init();
        oqs::kem::Kem::new(algorithm).or(Err(FAILED))
    }

    // liboqs asks the kernel for randomness itself. Its bindings wipe nothing, so each secret is
    // moved into `Zeroizing` as it arrives.
    impl Algorithm for oqs::kem::Algorithm {
        fn generate(
            &self,
            _: &mut dyn Random,
            public_key: &mut Vec<u8>,
        ) -> Result<Box<dyn PrivateKey>, Error> {
            let (public, private) = open(*self)?.keypair().or(Err(FAILED))?;
            public_key.extend_from_slice(public.as_ref());
            Ok(Box::new(Private(*self, Zeroizing::new(private.into_vec()))))
        }

        fn encapsulate(
            &self,
            public_key: &[u8],
            _: &mut dyn Random,
            ciphertext: &mut Vec<u8>,
            secret: &mut BaseSecret,
        ) -> Result<(), Error> {
            let kem = open(*self)?;
            let public_key = kem.public_key_from_bytes(public_key).ok_or(FAILED)?;
            let (sealed, shared) = kem.encapsulate(public_key).or(Err(FAILED))?;
            secret.push(&Zeroizing::new(shared.into_vec()));
            ciphertext.extend_from_slice(sealed.as_ref());
            Ok(())
        }
    }

    struct Private(oqs::kem::Algorithm, Zeroizing<Vec<u8>>);

    impl PrivateKey for Private {
        fn decapsulate(&self, ciphertext: &[u8], secret: &mut BaseSecret) -> Result<(), Error> {
            let kem = open(self.0)?;
            let key = kem.secret_key_from_bytes(&self.1).ok_or(FAILED)?;
            let ciphertext = kem.ciphertext_from_bytes(ciphertext).ok_or(FAILED)?;
            let shared = kem.decapsulate(key, ciphertext).or(Err(FAILED))?;
            secret.push(&Zeroizing::new(shared.into_vec()));
            Ok(())
        }
    }
}
