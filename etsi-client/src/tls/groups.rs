//! The key exchange groups that we offer a KME.

use aws_lc_rs::agreement::{self, ECDH_P521, PrivateKey, PublicKey, UnparsedPublicKey};
use rustls::crypto::aws_lc_rs::ALL_KX_GROUPS;
use rustls::crypto::{ActiveKeyExchange, SharedSecret, SupportedKxGroup};
use rustls::{Error, NamedGroup, PeerMisbehaved};

/// All that rustls has, of which X25519MLKEM768 is the first, and P-521.
pub(super) fn all() -> Vec<&'static dyn SupportedKxGroup> {
    [ALL_KX_GROUPS, &[&P521]].concat()
}

/// In TLS 1.2, a server may use an ECDSA certificate only if the client offers its curve as a group.
#[derive(Debug)]
struct P521;

impl SupportedKxGroup for P521 {
    fn start(&self) -> Result<Box<dyn ActiveKeyExchange>, Error> {
        let failed = |_| Error::FailedToGetRandomBytes;
        let private = PrivateKey::generate(&ECDH_P521).map_err(failed)?;
        let public = private.compute_public_key().map_err(failed)?;
        Ok(Box::new(P521Exchange { private, public }))
    }

    fn name(&self) -> NamedGroup {
        NamedGroup::secp521r1
    }
}

struct P521Exchange {
    private: PrivateKey,
    public: PublicKey,
}

impl ActiveKeyExchange for P521Exchange {
    fn complete(self: Box<Self>, point: &[u8]) -> Result<SharedSecret, Error> {
        let invalid = Error::from(PeerMisbehaved::InvalidKeyShare);
        // TLS allows only uncompressed points. The library refuses those off the curve.
        if point.first() != Some(&4) {
            return Err(invalid);
        }
        let point = UnparsedPublicKey::new(&ECDH_P521, point);
        agreement::agree(&self.private, point, invalid, |secret| Ok(secret.into()))
    }

    fn pub_key(&self) -> &[u8] {
        self.public.as_ref()
    }

    fn group(&self) -> NamedGroup {
        NamedGroup::secp521r1
    }
}
