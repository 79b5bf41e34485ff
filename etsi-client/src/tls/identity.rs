//! Our certificate and key.

use std::fmt;
use std::time::SystemTime;

use rustls::crypto::CryptoProvider;
use rustls::pki_types::CertificateDer;
use rustls::sign::CertifiedKey;
use x509_parser::prelude::X509Certificate;

use super::CertificateInfo;
use super::certificate::{self, names_issuer};
use super::file::{Reader, SecretKey};
use crate::Error;

/// The most certificates that a client certificate file may hold.
const MAX_CERTIFICATES: usize = 64;

/// The certificate and private key by which a KME knows this SAE.
pub struct Identity {
    certificates: Vec<CertificateDer<'static>>,
    /// Which of them looks like our own. It is checked against the key only in `certified_key`.
    leaf: usize,
    key: SecretKey,
    not_after: SystemTime,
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
        let (cert_file, key_file) = (
            reader("client certificate file"),
            reader("private key file"),
        );

        let mut found = cert_file.read(cert)?;
        if found.certificates.len() > MAX_CERTIFICATES {
            let flaw = format!("holds more than {MAX_CERTIFICATES} certificates");
            return Err(cert_file.error(&flaw, "keep only this SAE's certificate and its issuers"));
        }
        let parsed = parse_all(&found.certificates);
        let Some(leaf) = likely_leaf(&parsed) else {
            let fix = "check that the certificate and the key are not swapped";
            return Err(cert_file.error("holds no certificate", fix));
        };
        let not_after = certificate::not_after(&parsed[leaf]);

        let key = match key {
            Some(key) => key_file.read(key)?.keys.into_iter().next().ok_or_else(|| {
                key_file.error("holds no private key", "name the file with this SAE's key")
            })?,
            None => found.keys.drain(..).next().ok_or_else(|| {
                cert_file.error("holds no private key", "name the key file as well")
            })?,
        };
        Ok(Self {
            certificates: found.certificates,
            leaf,
            key,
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

    /// Built by hand, because rustls's own check of key against certificate refuses X.509 v1.
    pub(super) fn certified_key(&self, provider: &CryptoProvider) -> Result<CertifiedKey, Error> {
        let key = provider
            .key_provider
            .load_private_key(self.key.clone_key())
            .map_err(|_| {
                Error::config(
                    "the private key for the KME is damaged or of an unsupported kind",
                    "use RSA of 2048 to 8192 bits, ECDSA on P-256, P-384 or P-521, or Ed25519",
                )
            })?;
        let parsed = parse_all(&self.certificates);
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
}

impl fmt::Debug for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Identity")
            .field("not_after", &self.not_after)
            .finish_non_exhaustive()
    }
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
