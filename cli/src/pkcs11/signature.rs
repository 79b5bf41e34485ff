//! One signature, in the form that TLS wants.

use aws_lc_rs::digest::{SHA256, SHA384, SHA512, digest};
use cryptoki::error::{Error, Result};
use cryptoki::mechanism::rsa::{PkcsMgfType as Mgf, PkcsPssParams};
use cryptoki::mechanism::{Mechanism, MechanismType as Type};
use cryptoki::object::ObjectHandle;
use cryptoki::session::Session;
use etsi_client::tls::{Hash, Scheme};
use openssl::bn::BigNum;
use openssl::ecdsa::EcdsaSig;
use openssl::error::ErrorStack;

pub(super) fn make(
    session: &Session,
    key: ObjectHandle,
    scheme: Scheme,
    hash: Hash,
    message: &[u8],
) -> Result<Vec<u8>> {
    use Mechanism::{Sha256RsaPkcs, Sha384RsaPkcs, Sha512RsaPkcs};
    let (algorithm, hash_alg, mgf, pkcs1) = match hash {
        Hash::Sha256 => (&SHA256, Type::SHA256, Mgf::MGF1_SHA256, Sha256RsaPkcs),
        Hash::Sha384 => (&SHA384, Type::SHA384, Mgf::MGF1_SHA384, Sha384RsaPkcs),
        Hash::Sha512 => (&SHA512, Type::SHA512, Mgf::MGF1_SHA512, Sha512RsaPkcs),
    };
    let digest = digest(algorithm, message);
    match scheme {
        Scheme::RsaPkcs1 => session.sign(&pkcs1, key, message),
        Scheme::RsaPss => {
            let s_len = algorithm.output_len.try_into()?;
            let pss = Mechanism::RsaPkcsPss(PkcsPssParams {
                hash_alg,
                mgf,
                s_len,
            });
            session.sign(&pss, key, digest.as_ref())
        }
        Scheme::Ecdsa => {
            let pair = session.sign(&Mechanism::Ecdsa, key, digest.as_ref())?;
            to_der(&pair).map_err(|_| Error::InvalidValue)
        }
    }
}

/// A token gives an ECDSA signature as two numbers of equal length.
fn to_der(pair: &[u8]) -> std::result::Result<Vec<u8>, ErrorStack> {
    let (r, s) = pair.split_at(pair.len() / 2);
    EcdsaSig::from_private_components(BigNum::from_slice(r)?, BigNum::from_slice(s)?)?.to_der()
}
