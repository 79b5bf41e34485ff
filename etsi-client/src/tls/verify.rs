//! Applies a [`Trust`] to the certificate that a KME presents.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls13_signature_with_raw_key};
use rustls::pki_types::{
    CertificateDer, ServerName, SignatureVerificationAlgorithm, SubjectPublicKeyInfoDer, UnixTime,
};
use rustls::server::ParsedCertificate;
use rustls::{CertificateError, DigitallySignedStruct, OtherError, RootCertStore, SignatureScheme};
use x509_parser::prelude::X509Certificate;

use super::certificate::{self, names_issuer};
use super::{CertificateInfo, Trust};
use crate::error::quote;
use crate::{Error, ErrorKind};

#[derive(Debug)]
pub(super) struct Verifier {
    pub(super) trust: Trust,
    pub(super) algorithms: WebPkiSupportedAlgorithms,
}

/// The certificate under examination.
struct Leaf<'a> {
    der: &'a CertificateDer<'a>,
    parsed: X509Certificate<'a>,
    info: CertificateInfo,
}

impl Leaf<'_> {
    /// `flaw` continues "the KME's certificate".
    fn refuse(&self, flaw: &str, fix: &str) -> Error {
        Error::new(
            ErrorKind::Untrusted,
            format_args!("the KME's certificate {flaw}"),
            fix,
        )
        .with_certificate(self.info.clone())
    }

    /// Puts webpki's `reason` into words.
    fn refuse_chain(&self, reason: &rustls::Error) -> Error {
        use CertificateError::{
            BadSignature, InvalidPurposeContext, UnknownIssuer,
            UnsupportedSignatureAlgorithmContext,
        };
        use rustls::Error::InvalidCertificate;

        let issuer = quote(&self.info.issuer);
        let set_ca = "set `ca` to its issuer's certificate";
        let untrusted = format!("is not signed by a trusted CA (its issuer is {issuer})");
        let (flaw, fix) = match reason {
            InvalidCertificate(UnknownIssuer) => (untrusted, set_ca),
            _ if is_homemade(&self.parsed) => (untrusted, set_ca),
            InvalidCertificate(BadSignature) => (
                format!("does not verify: it was signed by another CA that is also named {issuer}"),
                set_ca,
            ),
            InvalidCertificate(InvalidPurposeContext { .. }) => (
                "does not verify: its extended key usage lacks serverAuth".into(),
                "have it reissued for a server",
            ),
            InvalidCertificate(UnsupportedSignatureAlgorithmContext { .. }) => (
                "does not verify: it is signed with an unsupported algorithm, such as SHA-1".into(),
                "have it reissued with SHA-256",
            ),
            _ => (
                format!(
                    "from {issuer} does not verify: {}",
                    quote(&reason.to_string())
                ),
                set_ca,
            ),
        };
        self.refuse(&flaw, &format!("{fix} or, {}", self.pin_instead()))
    }

    fn pin_instead(&self) -> String {
        format!(
            "once its operator confirms the key, replace `ca` with pin = \"{}\"",
            self.info.pin
        )
    }
}

impl Verifier {
    fn check_pin(&self, leaf: &Leaf<'_>) -> Result<(), Error> {
        if self.trust.pins.is_empty() || self.trust.pins.contains(&leaf.info.pin) {
            return Ok(());
        }
        let fix = format!(
            "if its operator confirms a new key, set pin = \"{}\"",
            leaf.info.pin
        );
        Err(leaf.refuse("has a public key that matches no pin", &fix))
    }

    fn check_chain(
        &self,
        leaf: &Leaf<'_>,
        rest: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<(), Error> {
        let authorities = &self.trust.authorities;
        if authorities.is_empty() {
            return Ok(());
        }
        let time = SystemTime::UNIX_EPOCH + Duration::from_secs(now.as_secs());
        let dates = leaf.parsed.validity();
        if time > leaf.info.not_after {
            let fix = "have it renewed, or correct this machine's clock";
            return Err(leaf.refuse(&format!("expired on {}", dates.not_after), fix));
        }
        if time < leaf.info.not_before {
            let fix = "correct this machine's clock or the KME's";
            return Err(leaf.refuse(&format!("is not valid before {}", dates.not_before), fix));
        }
        if authorities.contains(leaf.der) || self.is_homemade_but_signed(leaf) {
            return Ok(());
        }

        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(authorities.iter().cloned());
        let verified = ParsedCertificate::try_from(leaf.der).and_then(|parsed| {
            verify_server_cert_signed_by_trust_anchor(
                &parsed,
                &roots,
                rest,
                now,
                self.algorithms.all,
            )
        });
        verified.map_err(|reason| leaf.refuse_chain(&reason))
    }

    /// webpki refuses what `openssl` makes by default, so such a certificate is checked here,
    /// and only when a trusted CA that is free of name constraints signed it directly.
    fn is_homemade_but_signed(&self, leaf: &Leaf<'_>) -> bool {
        let leaf = &leaf.parsed;
        let for_servers = leaf
            .extended_key_usage()
            .is_ok_and(|usage| usage.is_none_or(|usage| usage.value.server_auth));
        let understood = leaf
            .extensions()
            .iter()
            .all(|extension| !(extension.critical && extension.parsed_extension().unsupported()));
        let signed_by = |ca: X509Certificate<'_>| {
            let (message, signature) = (leaf.tbs_certificate.as_ref(), &leaf.signature_value.data);
            names_issuer(leaf, &ca)
                && matches!(ca.name_constraints(), Ok(None))
                && is_signed(ca.public_key().raw, self.algorithms.all, message, signature)
        };
        let mut authorities = self
            .trust
            .authorities
            .iter()
            .filter_map(|der| certificate::parse(der));
        is_homemade(leaf) && for_servers && understood && authorities.any(signed_by)
    }

    fn check_name(&self, leaf: &Leaf<'_>, host: &ServerName<'_>) -> Result<(), Error> {
        let host = host.to_str();
        let expected = match &self.trust.name {
            Some(name) => name.as_str(),
            None if self.trust.pins.is_empty() => &host,
            // A pin says more than a name could.
            None => return Ok(()),
        };
        let is_expected = |name: &String| name.eq_ignore_ascii_case(expected);
        let matches = match leaf.info.alt_names.as_slice() {
            [] => leaf.info.common_name.as_ref().is_some_and(is_expected),
            names => {
                let parsed = ParsedCertificate::try_from(leaf.der).ok();
                let both = parsed.zip(ServerName::try_from(expected).ok());
                names.iter().any(is_expected)
                    || both.is_some_and(|(parsed, name)| verify_server_name(&parsed, &name).is_ok())
            }
        };
        match (matches, leaf.info.name().map(quote)) {
            (true, _) => Ok(()),
            (false, Some(name)) => Err(leaf.refuse(
                &format!("is for {name}, not {}", quote(expected)),
                &format!("if that is the right KME, set name = {name}"),
            )),
            (false, None) => Err(leaf.refuse("bears no name", &leaf.pin_instead())),
        }
    }
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        der: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        host: &ServerName<'_>,
        _ocsp_response: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        let parsed = certificate::parse(der).ok_or(CertificateError::BadEncoding)?;
        let leaf = Leaf {
            der,
            info: CertificateInfo::of(&parsed),
            parsed,
        };
        self.check_pin(&leaf)
            .and_then(|()| self.check_chain(&leaf, intermediates, now))
            .and_then(|()| self.check_name(&leaf, host))
            .map(|()| ServerCertVerified::assertion())
            .map_err(|refusal| CertificateError::Other(OtherError(Arc::new(refusal))).into())
    }

    // Both handshake signatures are checked against the bare key, so that X.509 v1 works.
    fn verify_tls12_signature(
        &self,
        message: &[u8],
        der: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        let parsed = certificate::parse(der).ok_or(CertificateError::BadEncoding)?;
        let valid = self.algorithms.mapping.iter().any(|(scheme, algorithms)| {
            *scheme == signed.scheme
                && is_signed(
                    parsed.public_key().raw,
                    algorithms,
                    message,
                    signed.signature(),
                )
        });
        match valid {
            true => Ok(HandshakeSignatureValid::assertion()),
            false => Err(CertificateError::BadSignature.into()),
        }
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        der: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        let parsed = certificate::parse(der).ok_or(CertificateError::BadEncoding)?;
        let spki = SubjectPublicKeyInfoDer::from(parsed.public_key().raw);
        verify_tls13_signature_with_raw_key(message, &spki, signed, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

/// X.509 v1, from `openssl x509 -req`, or marked as a CA, from `openssl req -x509`.
fn is_homemade(certificate: &X509Certificate<'_>) -> bool {
    certificate.version().0 == 0 || certificate.is_ca()
}

fn is_signed(
    spki: &[u8],
    algorithms: &[&dyn SignatureVerificationAlgorithm],
    message: &[u8],
    signature: &[u8],
) -> bool {
    let spki = SubjectPublicKeyInfoDer::from(spki);
    webpki::RawPublicKeyEntity::try_from(&spki).is_ok_and(|key| {
        algorithms
            .iter()
            .any(|&algorithm| key.verify_signature(algorithm, message, signature).is_ok())
    })
}
