//! What we read from a certificate.

use std::net::IpAddr;
use std::time::{Duration, SystemTime};

use x509_parser::prelude::{ASN1Time, FromDer, GeneralName, GeneralSubtree, X509Certificate};

use super::Pin;

/// A certificate's facts, for diagnosis. The text is the certificate's own: escape it for display.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CertificateInfo {
    /// The subject's distinguished name.
    pub subject: String,
    /// The issuer's distinguished name.
    pub issuer: String,
    /// The subject's common name.
    pub common_name: Option<String>,
    /// The DNS names and IP addresses in subjectAltName.
    pub alt_names: Vec<String>,
    /// The start of its validity.
    pub not_before: SystemTime,
    /// The end of its validity.
    pub not_after: SystemTime,
    /// The pin of its public key.
    pub pin: Pin,
}

impl CertificateInfo {
    pub(crate) fn from_der(der: &[u8]) -> Option<Self> {
        parse(der).as_ref().map(Self::of)
    }

    pub(super) fn of(certificate: &X509Certificate<'_>) -> Self {
        let common_name = certificate.subject().iter_common_name().last();
        Self {
            subject: certificate.subject().to_string(),
            issuer: certificate.issuer().to_string(),
            common_name: common_name.and_then(|cn| cn.as_str().ok().map(str::to_owned)),
            alt_names: alt_names(certificate),
            not_before: system_time(certificate.validity().not_before),
            not_after: not_after(certificate),
            pin: Pin::of(certificate.public_key().raw),
        }
    }

    /// A name that the certificate would pass for, if given as the expected one.
    pub fn name(&self) -> Option<&str> {
        let name = self.alt_names.first().or(self.common_name.as_ref());
        name.map(String::as_str)
    }
}

/// Unlike webpki, this parser reads X.509 v1.
pub(super) fn parse(der: &[u8]) -> Option<X509Certificate<'_>> {
    X509Certificate::from_der(der).ok().map(|(_, found)| found)
}

pub(super) fn not_after(certificate: &X509Certificate<'_>) -> SystemTime {
    system_time(certificate.validity().not_after)
}

/// Whether `child` names `issuer` as its issuer. No signature is checked.
pub(super) fn names_issuer(child: &X509Certificate<'_>, issuer: &X509Certificate<'_>) -> bool {
    child.issuer().as_raw() == issuer.subject().as_raw()
}

/// Whether it may sign certificates. webpki does not ask that of a trust anchor.
pub(super) fn may_issue(certificate: &X509Certificate<'_>) -> bool {
    match (certificate.basic_constraints(), certificate.key_usage()) {
        (Err(_), _) | (_, Err(_)) => false,
        (_, Ok(Some(usage))) if !usage.value.key_cert_sign() => false,
        (Ok(Some(constraints)), _) => constraints.value.ca,
        (Ok(None), Ok(Some(_))) => true,
        (Ok(None), Ok(None)) => is_v1(certificate) && names_issuer(certificate, certificate),
    }
}

pub(super) fn is_v1(certificate: &X509Certificate<'_>) -> bool {
    certificate.version().0 == 0
}

/// Whether a CA's name constraints allow `name`, which webpki has not checked against them.
///
/// It is read as a DNS name, so no CA with constraints on names can vouch for an IP address here.
pub(super) fn may_name(ca: &X509Certificate<'_>, name: &str) -> bool {
    let constraints = match ca.name_constraints() {
        Ok(Some(constraints)) => constraints.value,
        absent_or_damaged => return absent_or_damaged.is_ok(),
    };
    let name = name.trim_end_matches('.').to_ascii_lowercase();
    let covers = |subtree: &GeneralSubtree<'_>| match subtree.base {
        GeneralName::DNSName(base) => {
            let base = base.to_ascii_lowercase();
            let is_whole = |labels: &str| {
                base.is_empty()
                    || base.starts_with('.')
                    || labels.is_empty()
                    || labels.ends_with('.')
            };
            Some(name.strip_suffix(&base).is_some_and(is_whole))
        }
        GeneralName::IPAddress(_) => Some(false),
        _ => None,
    };
    let [permitted, excluded] = [
        &constraints.permitted_subtrees,
        &constraints.excluded_subtrees,
    ]
    .map(|subtrees| {
        subtrees
            .iter()
            .flatten()
            .filter_map(covers)
            .collect::<Vec<_>>()
    });
    (permitted.is_empty() || permitted.contains(&true))
        && !excluded.contains(&true)
        && (excluded.is_empty() || name.parse::<IpAddr>().is_err())
}

pub(super) fn system_time(time: ASN1Time) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_secs(time.timestamp().try_into().unwrap_or(0))
}

fn alt_names(certificate: &X509Certificate<'_>) -> Vec<String> {
    let Ok(Some(extension)) = certificate.subject_alternative_name() else {
        return Vec::new();
    };
    let text = |name: &GeneralName<'_>| match *name {
        GeneralName::DNSName(name) => Some(name.to_owned()),
        GeneralName::IPAddress(octets) => <[u8; 4]>::try_from(octets)
            .map(IpAddr::from)
            .or_else(|_| <[u8; 16]>::try_from(octets).map(IpAddr::from))
            .ok()
            .map(|ip| ip.to_string()),
        _ => None,
    };
    extension
        .value
        .general_names
        .iter()
        .filter_map(text)
        .collect()
}
