//! Finds the certificates, keys and revocation lists in a file, whatever its format.

use cbc::cipher::block_padding::Pkcs7;
use cbc::cipher::{BlockModeDecrypt, KeyIvInit};
use md5::{Digest, Md5};
use p12_keystore::Pkcs12Archive;
use pem::Pem;
use pkcs8::EncryptedPrivateKeyInfoRef;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use x509_parser::prelude::{FromDer, X509Certificate, parse_x509_crl};
use zeroize::Zeroizing;

use crate::Error;

/// The largest certificate, key, CA or CRL file, in bytes.
pub const MAX_FILE_LEN: usize = 1 << 20;

const COPY_AGAIN: &str = "check that it is the right file. PEM needs its BEGIN and END lines, and \
    ASCII or UTF-8 with ordinary spaces and line ends";
const REENCRYPT: &str = "convert it with `openssl pkcs8 -topk8 -v2 aes-256-cbc -in OLD -out NEW`";

pub(super) type SecretKey = Zeroizing<PrivateKeyDer<'static>>;

/// What a file holds.
#[derive(Default)]
pub(super) struct Contents {
    pub(super) certificates: Vec<CertificateDer<'static>>,
    pub(super) keys: Vec<SecretKey>,
    /// Revocation lists, in DER.
    pub(super) crls: Vec<Vec<u8>>,
}

/// How to read one file.
pub(super) struct Reader<'a> {
    /// Names the file in messages.
    pub(super) role: &'static str,
    pub(super) password: Option<&'a str>,
    /// Whether to look at the keys in a PEM file.
    pub(super) keys: bool,
}

impl Reader<'_> {
    /// For a file of which only the certificates and revocation lists are wanted.
    pub(super) fn public(role: &'static str) -> Self {
        Self {
            role,
            password: None,
            keys: false,
        }
    }

    pub(super) fn read(&self, bytes: &[u8]) -> Result<Contents, Error> {
        if bytes.len() > MAX_FILE_LEN {
            return Err(self.error("is larger than 1 MiB", "check that it is the right file"));
        }
        let blocks = pem::parse_many(bytes).map_err(|_| self.damaged())?;
        match blocks.is_empty() {
            true => self.binary(bytes),
            false => self.pem(blocks),
        }
    }

    fn pem(&self, blocks: Vec<Pem>) -> Result<Contents, Error> {
        let is_alone = blocks.len() == 1;
        let mut found = Contents::default();
        for block in blocks {
            match block.tag() {
                "CERTIFICATE" | "X509 CERTIFICATE" | "TRUSTED CERTIFICATE" => {
                    let (certificate, _) =
                        split_certificate(block.contents()).ok_or_else(|| self.damaged())?;
                    found.certificates.push(certificate);
                }
                "X509 CRL" => found.crls.push(block.into_contents()),
                "PKCS7" => {
                    let fix = "convert it with `openssl pkcs7 -print_certs -in OLD -out NEW`";
                    return Err(self.error("is a PKCS#7 bundle", fix));
                }
                "CERTIFICATE REQUEST" if is_alone => {
                    let fix = "have the KME's CA sign it, and use the certificate that comes back";
                    return Err(self.error("is a certificate request", fix));
                }
                tag if self.keys && tag.ends_with("PRIVATE KEY") => {
                    found.keys.push(self.pem_key(block)?);
                }
                _ => {}
            }
        }
        Ok(found)
    }

    fn pem_key(&self, block: Pem) -> Result<SecretKey, Error> {
        let cipher = block.headers().get("DEK-Info").map(str::to_owned);
        let mut der = Zeroizing::new(block.into_contents());
        if let Some(cipher) = cipher {
            return self.decrypt_traditional(&cipher, &mut der);
        }
        self.der_key(&der)?.ok_or_else(|| {
            let fix = "supply it as PKCS#8, PKCS#1 or SEC1, as `openssl pkey` writes it";
            self.error("holds a private key in an unknown encoding", fix)
        })
    }

    fn binary(&self, bytes: &[u8]) -> Result<Contents, Error> {
        let mut found = Contents::default();
        if parse_x509_crl(bytes).is_ok() {
            found.crls.push(bytes.to_vec());
            return Ok(found);
        }
        let mut rest = bytes;
        while let Some((certificate, after)) = split_certificate(rest) {
            found.certificates.push(certificate);
            rest = after;
        }
        if is_pkcs12(bytes) {
            return self.pkcs12(bytes);
        }
        found.keys.extend(self.der_key(rest)?);
        if found.certificates.is_empty() && found.keys.is_empty() {
            let flaw = if bytes.is_empty() {
                "is empty"
            } else {
                "is not PEM, DER or PKCS#12"
            };
            return Err(self.error(flaw, COPY_AGAIN));
        }
        Ok(found)
    }

    fn pkcs12(&self, bytes: &[u8]) -> Result<Contents, Error> {
        use p12_keystore::error::Error::MacError;

        let archive = match Pkcs12Archive::from_pkcs12(bytes, self.password.unwrap_or("")) {
            Ok(archive) => archive,
            Err(_) if !self.keys => {
                let fix = "extract the CA with `openssl pkcs12 -cacerts -nokeys -in OLD -out NEW`";
                return Err(self.error("is a PKCS#12 archive", fix));
            }
            Err(MacError(_)) => return Err(self.locked()),
            Err(e) => {
                let flaw = format!("is a PKCS#12 archive that cannot be read ({e})");
                let fix =
                    "check the password, or convert it with `openssl pkcs12 -in OLD -out NEW`";
                return Err(self.error(&flaw, fix));
            }
        };
        let certificates = archive
            .certs
            .iter()
            .map(|bag| bag.cert.as_der().to_vec().into());
        Ok(Contents {
            certificates: certificates.collect(),
            keys: archive
                .keys
                .iter()
                .filter_map(|bag| plain_key(bag.key.as_der()))
                .collect(),
            crls: Vec::new(),
        })
    }

    fn der_key(&self, der: &[u8]) -> Result<Option<SecretKey>, Error> {
        match EncryptedPrivateKeyInfoRef::try_from(der) {
            Ok(encrypted) if encrypted.encryption_algorithm.pbes2().is_some() => {
                let password = self.password.ok_or_else(|| self.locked())?;
                let plain = encrypted.decrypt(password).map_err(|_| self.locked())?;
                plain_key(plain.as_bytes())
                    .ok_or_else(|| self.locked())
                    .map(Some)
            }
            _ if is_encrypted_pkcs8(der) => Err(self.error(
                "holds a key encrypted with an unsupported scheme",
                REENCRYPT,
            )),
            _ => Ok(plain_key(der)),
        }
    }

    /// OpenSSL's own PEM encryption, which a `DEK-Info: CIPHER,IV` header announces.
    fn decrypt_traditional(&self, header: &str, data: &mut [u8]) -> Result<SecretKey, Error> {
        fn decrypt<'a, C: KeyIvInit + BlockModeDecrypt>(
            key: &[u8],
            iv: &[u8],
            data: &'a mut [u8],
        ) -> Option<&'a [u8]> {
            let cipher = C::new_from_slices(key.get(..C::key_size())?, iv).ok()?;
            cipher.decrypt_padded::<Pkcs7>(data).ok()
        }

        let unsupported = || {
            self.error(
                "holds a key encrypted with an unsupported cipher",
                REENCRYPT,
            )
        };
        let (cipher, iv) = header.split_once(',').ok_or_else(unsupported)?;
        let decrypt = match cipher.trim() {
            "AES-128-CBC" => decrypt::<cbc::Decryptor<aes::Aes128>>,
            "AES-192-CBC" => decrypt::<cbc::Decryptor<aes::Aes192>>,
            "AES-256-CBC" => decrypt::<cbc::Decryptor<aes::Aes256>>,
            "DES-EDE3-CBC" => decrypt::<cbc::Decryptor<des::TdesEde3>>,
            _ => return Err(unsupported()),
        };
        let iv = hex::decode(iv.trim()).map_err(|_| unsupported())?;
        let salt = iv.get(..8).ok_or_else(unsupported)?;
        let password = self.password.ok_or_else(|| self.locked())?;

        // EVP_BytesToKey with MD5 and one round.
        let mut key = Zeroizing::new(Vec::with_capacity(32));
        while key.len() < 32 {
            let block = Md5::new()
                .chain_update(&*key)
                .chain_update(password)
                .chain_update(salt);
            key.extend_from_slice(&block.finalize());
        }
        decrypt(&key, &iv, data)
            .and_then(plain_key)
            .ok_or_else(|| self.locked())
    }

    fn damaged(&self) -> Error {
        self.error("is damaged PEM", COPY_AGAIN)
    }

    fn locked(&self) -> Error {
        match self.password {
            None => self.error(
                "is encrypted",
                "put its password in a file, and name that as `password_file`",
            ),
            Some(_) => self.error("does not open with this password", "correct the password"),
        }
    }

    pub(super) fn error(&self, flaw: &str, fix: &str) -> Error {
        Error::config(format_args!("the {} for the KME {flaw}", self.role), fix)
    }
}

fn split_certificate(der: &[u8]) -> Option<(CertificateDer<'static>, &[u8])> {
    let (rest, _) = X509Certificate::from_der(der).ok()?;
    Some((der[..der.len() - rest.len()].to_vec().into(), rest))
}

fn plain_key(der: &[u8]) -> Option<SecretKey> {
    let key = PrivateKeyDer::try_from(der).ok()?;
    Some(Zeroizing::new(key.clone_key()))
}

/// What follows the header of an ASN.1 SEQUENCE.
fn sequence_body(der: &[u8]) -> Option<&[u8]> {
    match der {
        [0x30, length @ 0x80..=0xff, rest @ ..] => rest.get(usize::from(length & 0x7f)..),
        [0x30, _, rest @ ..] => Some(rest),
        _ => None,
    }
}

/// An archive opens with its version, 3.
fn is_pkcs12(der: &[u8]) -> bool {
    sequence_body(der).is_some_and(|body| body.starts_with(&[2, 1, 3]))
}

/// An encrypted key opens with an algorithm from PKCS#5 or PKCS#12, 1.2.840.113549.1.{5,12}.
fn is_encrypted_pkcs8(der: &[u8]) -> bool {
    let algorithm = sequence_body(der).and_then(sequence_body);
    matches!(
        algorithm,
        Some([6, _, 0x2a, 0x86, 0x48, 0x86, 0xf7, 0x0d, 1, 5 | 12, ..])
    )
}
