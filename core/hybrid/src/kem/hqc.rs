//! HQC, as specified in 2025.

use super::{Kem, OtherRevision, research};
use crate::Side;

macro_rules! hqc {
    ($name:literal, $params:ident, $public:literal, $ciphertext:literal, $message:literal) => {
        Kem {
            name: $name,
            public_key_len: $public,
            ciphertext_len: $ciphertext,
            secret_len: 32,
            other_revision: Some(OtherRevision {
                side: Side::Client,
                // Its public keys start with a seed of 40 bytes, not 32.
                len: $public + 8,
                theirs: "HQC of 2023 (liboqs before 0.16)",
                ours: "HQC of 2025",
            }),
            algorithm: research!(built::Hqc::<hqc_kem::$params> {
                message_len: $message,
                params: std::marker::PhantomData,
            }),
        }
    };
}

pub(crate) const HQC_128: Kem = hqc!("HQC-128", Hqc128Params, 2241, 4433, 16);
pub(crate) const HQC_192: Kem = hqc!("HQC-192", Hqc192Params, 4514, 8978, 24);
pub(crate) const HQC_256: Kem = hqc!("HQC-256", Hqc256Params, 7237, 14421, 32);

#[cfg(feature = "research")]
mod built {
    use std::marker::PhantomData;

    use hqc_kem::{Ciphertext, DecapsulationKey, EncapsulationKey, HqcKem, HqcParams};
    use zeroize::Zeroizing;

    use crate::kem::{Algorithm, PrivateKey};
    use crate::{BaseSecret, Error, Random};

    pub(super) struct Hqc<P> {
        pub(super) message_len: usize,
        pub(super) params: PhantomData<fn() -> P>,
    }

    impl<P: HqcParams> Algorithm for Hqc<P>
    where
        DecapsulationKey<P>: Send + Sync + 'static,
    {
        fn generate(
            &self,
            random: &mut dyn Random,
            public_key: &mut Vec<u8>,
        ) -> Result<Box<dyn PrivateKey>, Error> {
            let mut seed = Zeroizing::new([0; 32]);
            random.fill(&mut *seed)?;
            let (public, private) = HqcKem::<P>::generate_key_deterministic(&seed);
            public_key.extend_from_slice(public.as_ref());
            Ok(Box::new(private))
        }

        fn encapsulate(
            &self,
            public_key: &[u8],
            random: &mut dyn Random,
            ciphertext: &mut Vec<u8>,
            secret: &mut BaseSecret,
        ) -> Result<(), Error> {
            let key = EncapsulationKey::<P>::try_from(public_key)
                .map_err(|_| Error::InvalidShare("an invalid HQC public key"))?;
            let (mut message, mut salt) = (Zeroizing::new(vec![0; self.message_len]), [0; 16]);
            random.fill(&mut message)?;
            random.fill(&mut salt)?;
            let (sealed, shared) = key
                .encapsulate_deterministic(&message, &salt)
                .map_err(|_| Error::Crypto("HQC encapsulation"))?;
            ciphertext.extend_from_slice(sealed.as_ref());
            secret.push(shared.as_ref());
            Ok(())
        }
    }

    impl<P: HqcParams> PrivateKey for DecapsulationKey<P>
    where
        Self: Send + Sync,
    {
        fn decapsulate(&self, ciphertext: &[u8], secret: &mut BaseSecret) -> Result<(), Error> {
            let ciphertext = Ciphertext::try_from(ciphertext)
                .map_err(|_| Error::InvalidShare("an invalid HQC ciphertext"))?;
            secret.push(Self::decapsulate(self, &ciphertext).as_ref());
            Ok(())
        }
    }
}
