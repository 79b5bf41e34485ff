//! Our certificate and key.

use std::fmt;
use std::sync::Arc;
use std::time::SystemTime;

use rustls::crypto::CryptoProvider;
use rustls::pki_types::CertificateDer;
use rustls::sign::{CertifiedKey, SigningKey};
use x509_parser::prelude::X509Certificate;

use super::CertificateInfo;
use super::certificate::{self, names_issuer};
use super::file::{Reader, SecretKey};
use super::signer::{Remote, RemoteKey, Signer};
use crate::Error;

/// The most certificates that a client certificate file may hold.
const MAX_CERTIFICATES: usize = 64;

/// The certificate and private key by which a KME knows this SAE.
#[derive(Clone)]
pub struct Identity {
    certificates: Vec<CertificateDer<'static>>,
    /// Which of them looks like our own. It is checked against the key only in `certified_key`.
    leaf: usize,
    key: Key,
    not_after: SystemTime,
}

enum Key {
    Held(SecretKey),
    Remote(Arc<Remote>),
}

impl Clone for Key {
    fn clone(&self) -> Self {
        match self {
            Self::Held(key) => Self::Held(key.clone_key().into()),
            Self::Remote(remote) => Self::Remote(remote.clone()),
        }
    }
}

impl Identity {
    /// Reads the contents of a certificate file and, unless that holds the key too, a key file.
    ///
    /// Each may be PEM, DER or PKCS#12, of at most [`MAX_FILE_LEN`](super::MAX_FILE_LEN) bytes.
    /// A chain may be in any order. The key may be PKCS#8, PKCS#1 or SEC1, plain or encrypted.
    /// Only the first line of `password` counts, so it can be a file's contents.
    ///
    /// This only parses and decrypts: see [`Credentials::check`](super::Credentials::check).
    pub fn from_bytes(
        cert: &[u8],
        key: Option<&[u8]>,
        password: Option<&str>,
    ) -> Result<Self, Error> {
        let password = password.map(|text| {
            let mut lines = text.trim_start_matches('\u{feff}').lines();
            lines.next().unwrap_or("")
        });
        let reader = |role| Reader {
            role,
            password,
            keys: true,
        };
        let cert_file = reader("client certificate file");
        let key_file = reader("private key file");

        let found = cert_file.read(cert)?;
        let (leaf, not_after) = own_certificate(&found.certificates, &cert_file)?;
        let (keys, file, fix) = match key {
            Some(key) => (
                key_file.read(key)?.keys,
                key_file,
                "name the file with this SAE's key",
            ),
            None => (found.keys, cert_file, "name the key file as well"),
        };
        let key = keys.into_iter().next();
        let key = key.ok_or_else(|| file.error("holds no private key", fix))?;
        Ok(Self {
            certificates: found.certificates,
            leaf,
            key: Key::Held(key),
            not_after,
        })
    }

    /// Reads the contents of a certificate file, in PEM or DER, whose RSA or ECDSA key `signer` has.
    /// The signer is not asked anything yet.
    pub fn with_signer(cert: &[u8], signer: Box<dyn Signer>) -> Result<Self, Error> {
        let file = Reader::public("client certificate file");
        let certificates = file.read(cert)?.certificates;
        let (leaf, not_after) = own_certificate(&certificates, &file)?;
        Ok(Self {
            certificates,
            leaf,
            key: Key::Remote(Remote::new(signer)),
            not_after,
        })
    }

    /// When our certificate expires.
    pub fn not_after(&self) -> SystemTime {
        self.not_after
    }

    /// The facts of our certificate.
    pub fn certificate(&self) -> Option<CertificateInfo> {
        CertificateInfo::from_der(&self.certificates[self.leaf])
    }

    pub(crate) fn remote(&self) -> Option<&Arc<Remote>> {
        match &self.key {
            Key::Held(_) => None,
            Key::Remote(remote) => Some(remote),
        }
    }

    pub(super) fn check_signer(&self, provider: &CryptoProvider) -> Result<(), Error> {
        let leaf = &parse_all(&self.certificates)[self.leaf];
        self.remote().map_or(Ok(()), |remote| {
            RemoteKey::new(remote, leaf.public_key(), provider)?.check()
        })
    }

    /// Built by hand, because rustls's own check of key against certificate refuses X.509 v1.
    pub(super) fn certified_key(&self, provider: &CryptoProvider) -> Result<CertifiedKey, Error> {
        let parsed = parse_all(&self.certificates);
        let (key, leaf): (Arc<dyn SigningKey>, _) = match &self.key {
            Key::Held(key) => self.load(key, &parsed, provider)?,
            Key::Remote(remote) => {
                let key = RemoteKey::new(remote, parsed[self.leaf].public_key(), provider)?;
                (Arc::new(key), self.leaf)
            }
        };

        let mut order = vec![leaf];
        let mut last = leaf;
        while let Some(issuer) = (0..parsed.len())
            .find(|at| !order.contains(at) && names_issuer(&parsed[last], &parsed[*at]))
        {
            order.push(issuer);
            last = issuer;
        }
        let chain = order
            .iter()
            .map(|&at| self.certificates[at].clone())
            .collect();
        Ok(CertifiedKey::new(chain, key))
    }

    /// Loads a key, and finds its certificate.
    fn load(
        &self,
        key: &SecretKey,
        parsed: &[X509Certificate<'_>],
        provider: &CryptoProvider,
    ) -> Result<(Arc<dyn SigningKey>, usize), Error> {
        let key = provider
            .key_provider
            .load_private_key(key.clone_key())
            .map_err(|_| {
                Error::config(
                    "the private key for the KME is damaged or of an unsupported kind",
                    "use RSA of 2048 to 8192 bits, ECDSA on P-256, P-384 or P-521, or Ed25519",
                )
            })?;
        let public = key.public_key();
        let is_ours = |&at: &usize| public.as_deref() == Some(parsed[at].public_key().raw);
        let leaf = [self.leaf]
            .into_iter()
            .chain(0..parsed.len())
            .find(is_ours)
            .ok_or_else(|| {
                Error::config(
                    "the private key for the KME does not belong to the client certificate",
                    "name the key and the certificate that were made together",
                )
            })?;
        Ok((key, leaf))
    }
}

impl fmt::Debug for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Identity")
            .field("not_after", &self.not_after)
            .finish_non_exhaustive()
    }
}

/// Which of a file's certificates looks like our own, and when it expires.
fn own_certificate(
    certificates: &[CertificateDer<'_>],
    file: &Reader<'_>,
) -> Result<(usize, SystemTime), Error> {
    if certificates.len() > MAX_CERTIFICATES {
        let flaw = format!("holds more than {MAX_CERTIFICATES} certificates");
        return Err(file.error(&flaw, "keep only this SAE's certificate and its issuers"));
    }
    let parsed = parse_all(certificates);
    let Some(leaf) = likely_leaf(&parsed) else {
        let fix = "check that the certificate and the key are not swapped";
        return Err(file.error("holds no certificate", fix));
    };
    Ok((leaf, certificate::not_after(&parsed[leaf])))
}

/// Every certificate was parsed once when it was read, so the positions stay the same.
fn parse_all<'a>(certificates: &'a [CertificateDer<'_>]) -> Vec<X509Certificate<'a>> {
    certificates
        .iter()
        .filter_map(|der| certificate::parse(der))
        .collect()
}

/// The first certificate that issued none of the others, preferring one that is not a CA.
fn likely_leaf(all: &[X509Certificate<'_>]) -> Option<usize> {
    (0..all.len()).min_by_key(|&at| {
        let issued = |other: usize| other != at && names_issuer(&all[other], &all[at]);
        ((0..all.len()).any(issued), all[at].is_ca())
    })
}
