//! FrodoKEM (unsalted) and BIKE, from liboqs.

use super::{Kem, OtherRevision, research};
use crate::Side;

macro_rules! kem {
    ($name:literal, $id:ident, $sizes:expr) => {
        Kem {
            name: $name,
            algorithm: research!(oqs::kem::Algorithm::$id),
            ..$sizes
        }
    };
}

pub(crate) const FRODO_640_AES: Kem = kem!("FrodoKEM-640-AES", FrodoKem640Aes, FRODO_640);
pub(crate) const FRODO_640_SHAKE: Kem = kem!("FrodoKEM-640-SHAKE", FrodoKem640Shake, FRODO_640);
pub(crate) const FRODO_976_AES: Kem = kem!("FrodoKEM-976-AES", FrodoKem976Aes, FRODO_976);
pub(crate) const FRODO_976_SHAKE: Kem = kem!("FrodoKEM-976-SHAKE", FrodoKem976Shake, FRODO_976);
pub(crate) const FRODO_1344_AES: Kem = kem!("FrodoKEM-1344-AES", FrodoKem1344Aes, FRODO_1344);
pub(crate) const FRODO_1344_SHAKE: Kem = kem!("FrodoKEM-1344-SHAKE", FrodoKem1344Shake, FRODO_1344);
pub(crate) const BIKE_L1: Kem = kem!("BIKE-L1", BikeL1, sizes(1541, 1573, 32, None));
pub(crate) const BIKE_L3: Kem = kem!("BIKE-L3", BikeL3, sizes(3083, 3115, 32, None));
pub(crate) const BIKE_L5: Kem = kem!("BIKE-L5", BikeL5, sizes(5122, 5154, 32, None));

const FRODO_640: Kem = sizes(9616, 9720, 16, salted(9752));
const FRODO_976: Kem = sizes(15632, 15744, 24, salted(15792));
const FRODO_1344: Kem = sizes(21520, 21632, 32, salted(21696));

/// A KEM without its name and its code.
const fn sizes(public: usize, sealed: usize, secret: usize, other: Option<OtherRevision>) -> Kem {
    Kem {
        name: "",
        public_key_len: public,
        ciphertext_len: sealed,
        secret_len: secret,
        other_revision: other,
        algorithm: None,
    }
}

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
