//! A private key that is kept elsewhere, such as in a hardware token.

use std::fmt;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use rustls::crypto::CryptoProvider;
use rustls::pki_types::SignatureVerificationAlgorithm;
use rustls::sign::SigningKey;
use rustls::{OtherError, SignatureAlgorithm, SignatureScheme};
use x509_parser::x509::SubjectPublicKeyInfo;

use crate::Error;

/// Signs with a key that this process does not hold.
///
/// It may block: handshakes that need it run on Tokio's blocking pool. It must return in the end,
/// since a call that has passed its deadline cannot take that thread back.
pub trait Signer: Send + Sync + 'static {
    /// Hashes and signs `message`. An ECDSA signature is in DER.
    fn sign(&self, scheme: Scheme, hash: Hash, message: &[u8]) -> Result<Vec<u8>, SignerError>;
}

/// A way to sign.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scheme {
    /// ECDSA.
    Ecdsa,
    /// RSA-PSS, with MGF1 and a salt as long as the hash.
    RsaPss,
    /// RSA with the padding of PKCS#1 v1.5.
    RsaPkcs1,
}

/// The hash of a signature.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hash {
    /// SHA-256.
    Sha256,
    /// SHA-384.
    Sha384,
    /// SHA-512.
    Sha512,
}

/// Why a [`Signer`] cannot sign. The call fails with [`ErrorKind::Config`](crate::ErrorKind::Config).
#[derive(Clone, Debug)]
pub struct SignerError {
    /// What happened.
    pub problem: String,
    /// What to do about it.
    pub fix: String,
}

/// In the order of preference. Every token has SHA-256.
const SCHEMES: [(SignatureScheme, Scheme, Hash); 9] = {
    use {Hash::*, Scheme::*, SignatureScheme as Tls};
    [
        (Tls::ECDSA_NISTP256_SHA256, Ecdsa, Sha256),
        (Tls::ECDSA_NISTP384_SHA384, Ecdsa, Sha384),
        (Tls::ECDSA_NISTP521_SHA512, Ecdsa, Sha512),
        (Tls::RSA_PSS_SHA256, RsaPss, Sha256),
        (Tls::RSA_PSS_SHA384, RsaPss, Sha384),
        (Tls::RSA_PSS_SHA512, RsaPss, Sha512),
        (Tls::RSA_PKCS1_SHA256, RsaPkcs1, Sha256),
        (Tls::RSA_PKCS1_SHA384, RsaPkcs1, Sha384),
        (Tls::RSA_PKCS1_SHA512, RsaPkcs1, Sha512),
    ]
};

/// A [`Signer`], and how many signatures it owes.
pub(crate) struct Remote {
    /// It is `Sync`, so it already bears a panic in another of its users.
    signer: AssertUnwindSafe<Box<dyn Signer>>,
    owed: AtomicUsize,
}

impl Remote {
    pub(super) fn new(signer: Box<dyn Signer>) -> Arc<Self> {
        let (signer, owed) = (AssertUnwindSafe(signer), AtomicUsize::new(0));
        Arc::new(Self { signer, owed })
    }

    pub(crate) fn is_busy(&self) -> bool {
        self.owed.load(Relaxed) > 0
    }
}

impl fmt::Debug for Remote {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Remote").finish_non_exhaustive()
    }
}

/// The ways in which a certificate's key can sign, as rustls wants them. Never empty.
#[derive(Debug)]
pub(super) struct RemoteKey(Vec<Way>);

#[derive(Clone, Debug)]
struct Way {
    remote: Arc<Remote>,
    public_key: Arc<[u8]>,
    verifier: &'static dyn SignatureVerificationAlgorithm,
    name: SignatureScheme,
    scheme: Scheme,
    hash: Hash,
}

impl RemoteKey {
    /// The certificate says what kind of key it is, so the signer need not be there yet.
    pub(super) fn new(
        remote: &Arc<Remote>,
        public: &SubjectPublicKeyInfo<'_>,
        provider: &CryptoProvider,
    ) -> Result<Self, Error> {
        let way = |(name, scheme, hash)| {
            let mut verifiers = provider.signature_verification_algorithms.mapping.iter();
            let verifier = *verifiers.find(|(it, _)| *it == name)?.1.first()?;
            // A key's algorithm follows two DER headers of at most 4 bytes each.
            let algorithm = verifier.public_key_alg_id();
            let mut starts = public.raw.windows(algorithm.len()).take(9);
            starts.any(|it| it == &*algorithm).then(|| Way {
                remote: remote.clone(),
                public_key: public.subject_public_key.data.as_ref().into(),
                verifier,
                name,
                scheme,
                hash,
            })
        };
        let ways = Vec::from_iter(SCHEMES.into_iter().filter_map(way));
        match ways.is_empty() {
            false => Ok(Self(ways)),
            true => Err(Error::config(
                "the client certificate for the KME is for a kind of key that a token cannot sign with",
                "use RSA of 2048 to 8192 bits, or ECDSA on P-256, P-384 or P-521",
            )),
        }
    }

    /// Makes one signature.
    pub(super) fn check(&self) -> Result<(), Error> {
        self.0[0]
            .sign_and_verify(b"etsi-client checks its key")
            .map(drop)
    }
}

impl Way {
    /// A KME would answer a wrong signature with an alert that blames the certificate.
    fn sign_and_verify(&self, message: &[u8]) -> Result<Vec<u8>, Error> {
        self.remote.owed.fetch_add(1, Relaxed);
        let signed = self.remote.signer.sign(self.scheme, self.hash, message);
        self.remote.owed.fetch_sub(1, Relaxed);
        let signature = signed.map_err(|SignerError { problem, fix }| {
            Error::config(format_args!("cannot sign in to the KME: {problem}"), fix)
        })?;
        match self
            .verifier
            .verify_signature(&self.public_key, message, &signature)
        {
            Ok(()) => Ok(signature),
            Err(_) => Err(Error::config(
                "the token's signature does not match the client certificate for the KME",
                "name the key and the certificate that were made together",
            )),
        }
    }
}

impl SigningKey for RemoteKey {
    fn choose_scheme(&self, offered: &[SignatureScheme]) -> Option<Box<dyn rustls::sign::Signer>> {
        let way = self.0.iter().find(|way| offered.contains(&way.name))?;
        Some(Box::new(way.clone()))
    }

    fn algorithm(&self) -> SignatureAlgorithm {
        match self.0[0].scheme {
            Scheme::Ecdsa => SignatureAlgorithm::ECDSA,
            Scheme::RsaPss | Scheme::RsaPkcs1 => SignatureAlgorithm::RSA,
        }
    }
}

impl rustls::sign::Signer for Way {
    fn sign(&self, message: &[u8]) -> Result<Vec<u8>, rustls::Error> {
        self.sign_and_verify(message)
            .map_err(|error| rustls::Error::Other(OtherError(Arc::new(error))))
    }

    fn scheme(&self) -> SignatureScheme {
        self.name
    }
}
