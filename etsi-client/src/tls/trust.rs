//! What makes a certificate the KME's.

use std::cmp::Reverse;
use std::str::FromStr;
use std::time::SystemTime;

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use rustls::pki_types::CertificateDer;
use webpki::BorrowedCertRevocationList;
use x509_parser::parse_x509_crl;

use super::file::Reader;
use super::{Pin, certificate};
use crate::Error;
use crate::error::quote;

/// How we know the KME: by a CA, by a pinned key, or by both.
///
/// | Given | Chain and dates | Name | Key |
/// |---|---|---|---|
/// | CA | checked | `name`, else the address's host | |
/// | pins | | `name`, if given | one of the pins |
/// | both | checked | `name`, if given | one of the pins |
///
/// A name is matched to subjectAltName, or to the common name if that lists no DNS name or IP
/// address. Either must lie within the CAs' name constraints. A self-signed KME certificate
/// serves as its own CA.
#[derive(Clone, Debug)]
pub struct Trust {
    pub(super) authorities: Vec<CertificateDer<'static>>,
    pub(super) name: Option<String>,
    pub(super) pins: Vec<Pin>,
    /// Revocation lists in DER, one for each issuer and scope.
    pub(super) crls: Vec<Vec<u8>>,
    pub(super) is_classical: bool,
}

impl Trust {
    /// `ca` is the contents of a PEM or DER file with one certificate or more.
    pub fn new(ca: Option<&[u8]>, name: Option<&str>, pins: Vec<Pin>) -> Result<Self, Error> {
        let file = Reader::public("CA file");
        let authorities = match ca {
            Some(ca) => file.read(ca)?.certificates,
            None if pins.is_empty() => {
                let fix = "give its CA certificate (`ca`) or the pin of its public key (`pin`)";
                return Err(Error::config("nothing says how to recognise the KME", fix));
            }
            None => Vec::new(),
        };
        if ca.is_some() && authorities.is_empty() {
            let fix = "name the certificate of the CA that signed the KME's";
            return Err(file.error("holds no certificate", fix));
        }
        let name = name.map(|name| name.trim().to_owned());
        if name
            .as_ref()
            .is_some_and(|name| !(1..=255).contains(&name.len()))
        {
            let cause = "the expected name of the KME is empty or longer than 255 bytes";
            return Err(Error::config(
                cause,
                "give the name in its certificate, or none",
            ));
        }
        Ok(Self {
            authorities,
            name,
            pins,
            crls: Vec::new(),
            is_classical: false,
        })
    }

    /// Offers the KME no post-quantum key exchange, for one that fails on a TLS hello of about
    /// 1,500 bytes. Whoever records that link may then read its keys with a quantum computer.
    pub fn with_classical_key_exchange(mut self) -> Self {
        self.is_classical = true;
        self
    }

    /// Also refuses a KME whose certificate, or that of an intermediate CA, is revoked.
    ///
    /// `crl` is the contents of a DER file with one revocation list, or a PEM file with one or
    /// more. Each CA in the KME's chain needs a list. A list stays in force past its next update.
    pub fn with_crl(mut self, crl: &[u8]) -> Result<Self, Error> {
        let file = Reader::public("CRL file");
        if self.authorities.is_empty() {
            return Err(file.error(
                "has no CA to be checked against",
                "set `ca` as well as `crl`",
            ));
        }
        let crls = file.read(crl)?.crls;
        if crls.is_empty() {
            return Err(file.error("holds no revocation list", "name the CRL of the KME's CA"));
        }
        let mut dated = Vec::new();
        for der in &crls {
            let unusable = |flaw: &dyn std::fmt::Debug| {
                file.error(
                    &format!("holds a list that cannot be used ({flaw:?})"),
                    "get a complete version 2 CRL, which `openssl ca` makes if `crlnumber` is set",
                )
            };
            let list = BorrowedCertRevocationList::from_der(der).map_err(|e| unusable(&e))?;
            let list = webpki::CertRevocationList::from(list);
            let (_, parsed) = parse_x509_crl(der).map_err(|e| unusable(&e))?;
            let scope = [
                list.issuer(),
                list.issuing_distribution_point().unwrap_or_default(),
            ];
            let age = Reverse((parsed.last_update(), parsed.crl_number().cloned()));
            dated.push((scope.concat(), age, der.clone()));
        }
        // webpki consults only the first list that covers a certificate, so keep the newest.
        dated.sort();
        dated.dedup_by(|older, newer| older.0 == newer.0);
        self.crls = dated.into_iter().map(|(_, _, der)| der).collect();
        Ok(self)
    }

    /// When the first of the revocation lists is due to be replaced; `None` without any.
    pub fn crl_next_update(&self) -> Option<SystemTime> {
        let next_update = |der: &Vec<u8>| parse_x509_crl(der).ok()?.1.next_update();
        let first = self.crls.iter().filter_map(next_update).min();
        first.map(certificate::system_time)
    }

    /// When the last of the CA certificates expires; `None` with pins alone.
    pub fn not_after(&self) -> Option<SystemTime> {
        let parsed = self
            .authorities
            .iter()
            .filter_map(|der| certificate::parse(der));
        parsed.map(|ca| certificate::not_after(&ca)).max()
    }
}

impl FromStr for Pin {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        // Base64 may itself begin with a slash, so each prefix is tried in turn.
        ["sha256//", "sha256/", "sha256:", ""]
            .iter()
            .find_map(|prefix| decode_pin(text.trim().strip_prefix(prefix)?))
            .ok_or_else(|| {
                Error::config(
                    format_args!("{} is not a pin for a KME", quote(text)),
                    "write \"sha256//\" and the base64 of the SHA-256 of its public key",
                )
            })
    }
}

fn decode_pin(text: &str) -> Option<Pin> {
    let from_hex = hex::decode(text.replace(':', "")).ok();
    let bytes = from_hex.or_else(|| STANDARD_NO_PAD.decode(text.trim_end_matches('=')).ok())?;
    bytes.try_into().ok().map(Pin)
}
