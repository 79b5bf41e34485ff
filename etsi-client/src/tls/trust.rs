//! What makes a certificate the KME's.

use std::time::SystemTime;

use rustls::pki_types::CertificateDer;

use super::file::Reader;
use super::{Pin, certificate};
use crate::Error;

/// How we know the KME: by a CA, by a pinned key, or by both.
///
/// | Given | Chain and dates | Name | Key |
/// |---|---|---|---|
/// | CA | checked | `name`, else the address's host | |
/// | pins | | `name`, if given | one of the pins |
/// | both | checked | `name`, if given | one of the pins |
///
/// A name is matched to subjectAltName, or to the common name if that lists no DNS name or IP
/// address. A self-signed KME certificate serves as its own CA.
#[derive(Clone, Debug)]
pub struct Trust {
    pub(super) authorities: Vec<CertificateDer<'static>>,
    pub(super) name: Option<String>,
    pub(super) pins: Vec<Pin>,
}

impl Trust {
    /// `ca` is the contents of a PEM or DER file with one certificate or more.
    pub fn new(ca: Option<&[u8]>, name: Option<&str>, pins: Vec<Pin>) -> Result<Self, Error> {
        let file = Reader {
            role: "CA file",
            password: None,
            keys: false,
        };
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
        })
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
