//! Applies a [`Trust`] to the certificate that a KME presents.
//!
//! webpki checks the chain, revocation and subjectAltName. Devices need two things that it refuses,
//! and each is checked here in one place:
//!
//! - [`Verifier::is_trusted_directly`]: a certificate that is itself in `ca`, or that `openssl`
//!   made with its defaults and a trusted CA signed.
//! - [`Verifier::check_name`]: a name that is only text in the certificate, as a common name is.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls13_signature_with_raw_key};
use rustls::pki_types::{
    CertificateDer, ServerName, SignatureVerificationAlgorithm, SubjectPublicKeyInfoDer, UnixTime,
};
use rustls::{CertificateError, DigitallySignedStruct, OtherError, SignatureScheme};
use webpki::{
    BorrowedCertRevocationList, CertRevocationList, EndEntityCert, KeyUsage,
    RevocationOptionsBuilder, anchor_from_trusted_cert,
};
use x509_parser::prelude::{ParsedExtension, X509Certificate};

use super::certificate::{self, is_v1, may_issue, may_name, names_issuer};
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
    /// `flaw` completes the sentence "the KME's certificate ...".
    fn refuse(&self, flaw: &str, fix: &str) -> Error {
        Error::new(
            ErrorKind::Untrusted,
            format_args!("the KME's certificate {flaw}"),
            fix,
        )
        .with_certificate(self.info.clone())
    }

    /// Puts webpki's `reason` into words.
    fn refuse_chain(&self, reason: &webpki::Error) -> Error {
        use webpki::Error as Why;

        let issuer = quote(&self.info.issuer);
        let set_ca = "set `ca` to its issuer's certificate";
        let reissue = "have it reissued";
        let untrusted = format!("is not signed by a trusted CA (its issuer is {issuer})");
        let (flaw, fix): (&str, _) = match reason {
            // A pin would switch revocation off, so these do not suggest one.
            Why::CertRevoked => {
                let fix = "do not use this KME until its operator has a new certificate";
                return self.refuse("is revoked, or that of its CA is", fix);
            }
            Why::UnknownRevocationStatus | Why::InvalidCrlSignatureForPublicKey => {
                let flaw = format!("from {issuer} has a CA that signed no list in `crl`");
                return self.refuse(&flaw, "put the CRL of each CA in its chain into that file");
            }
            Why::UnknownIssuer => (&untrusted, set_ca),
            _ if is_homemade(&self.parsed) => (
                &format!(
                    "{untrusted} in the way that an X.509 v1 or CA certificate must be: directly, and without name constraints"
                ),
                set_ca,
            ),
            Why::InvalidSignatureForPublicKey => (
                &format!(
                    "does not verify: it was signed by another CA that is also named {issuer}, or by a key of under 2048 bits"
                ),
                set_ca,
            ),
            Why::RequiredEkuNotFoundContext(_) => (
                "does not verify: its extended key usage lacks serverAuth",
                "have it reissued for a server",
            ),
            Why::UnsupportedSignatureAlgorithmContext(_)
            | Why::UnsupportedSignatureAlgorithmForPublicKeyContext(_) => (
                "does not verify: it is signed with an unsupported algorithm, such as SHA-1",
                "have it reissued with SHA-256, by RSA PKCS#1, ECDSA on a NIST curve or Ed25519",
            ),
            Why::NameConstraintViolation => {
                ("bears a name outside its CA's name constraints", reissue)
            }
            Why::CertExpired { .. } | Why::CertNotValidYet { .. } => (
                "comes with an intermediate CA certificate that is expired or not yet valid",
                "have the KME send a current one",
            ),
            _ => (
                &format!(
                    "from {issuer} does not verify: {}",
                    quote(&reason.to_string())
                ),
                set_ca,
            ),
        };
        self.refuse(flaw, &format!("{fix} or, {}", self.pin_instead()))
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

    /// Returns the CA certificates on the path to it.
    fn check_chain(
        &self,
        leaf: &Leaf<'_>,
        rest: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<Vec<CertificateDer<'static>>, Error> {
        if self.trust.authorities.is_empty() {
            return Ok(Vec::new());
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
        match self.build_path(leaf, rest, now) {
            Ok(path) => Ok(path),
            Err(reason) if !self.is_trusted_directly(leaf) => Err(leaf.refuse_chain(&reason)),
            Err(_) if self.trust.crls.is_empty() => Ok(Vec::new()),
            Err(reason @ webpki::Error::CertRevoked) => Err(leaf.refuse_chain(&reason)),
            Err(_) => Err(leaf.refuse(
                "cannot be checked against `crl`, which takes an X.509 v3 certificate that is no CA, with its issuer in `ca` and that issuer's CRL",
                "have it reissued, complete those files, or remove `crl`",
            )),
        }
    }

    fn build_path(
        &self,
        leaf: &Leaf<'_>,
        rest: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<Vec<CertificateDer<'static>>, webpki::Error> {
        let (roots, anchors): (Vec<_>, Vec<_>) = self
            .issuers()
            .filter_map(|(der, _)| Some((der, anchor_from_trusted_cert(der).ok()?)))
            .unzip();
        let crls = self.trust.crls.iter();
        let crls: Vec<CertRevocationList<'_>> = crls
            .map(|der| BorrowedCertRevocationList::from_der(der).map(Into::into))
            .collect::<Result<_, _>>()?;
        let crls: Vec<_> = crls.iter().collect();
        // By default, each certificate below the root needs a list. Without lists there is no check.
        let revocation = RevocationOptionsBuilder::new(&crls).ok();

        let end = EndEntityCert::try_from(leaf.der)?;
        let path = end.verify_for_usage(
            self.algorithms.all,
            &anchors,
            rest,
            now,
            KeyUsage::server_auth(),
            revocation.map(RevocationOptionsBuilder::build),
            None,
        )?;
        let root = roots
            .iter()
            .zip(&anchors)
            .find(|(_, it)| *it == path.anchor());
        let intermediates = path
            .intermediate_certificates()
            .map(|it| it.der().into_owned());
        Ok(intermediates
            .chain(root.map(|(&der, _)| der.clone()))
            .collect())
    }

    /// The trusted certificates that may sign others.
    fn issuers(&self) -> impl Iterator<Item = (&CertificateDer<'static>, X509Certificate<'_>)> {
        let all = self.trust.authorities.iter();
        all.filter_map(|der| Some((der, certificate::parse(der).filter(may_issue)?)))
    }

    /// Whether it is fit for a server, and either is in `ca` itself or is homemade and signed by a
    /// trusted CA that has no name constraints.
    fn is_trusted_directly(&self, leaf: &Leaf<'_>) -> bool {
        let is_listed = self.trust.authorities.contains(leaf.der);
        let leaf = &leaf.parsed;
        let is_fit = leaf
            .extensions()
            .iter()
            .all(|it| match it.parsed_extension() {
                ParsedExtension::ExtendedKeyUsage(usage) => usage.server_auth,
                ParsedExtension::BasicConstraints(_)
                | ParsedExtension::KeyUsage(_)
                | ParsedExtension::SubjectAlternativeName(_) => true,
                ParsedExtension::ParseError { .. } => false,
                _ => is_listed || !it.critical,
            });
        let signed_by = |ca: X509Certificate<'_>| {
            let (message, signature) = (leaf.tbs_certificate.as_ref(), &leaf.signature_value.data);
            names_issuer(leaf, &ca)
                && matches!(ca.name_constraints(), Ok(None))
                && is_signed(ca.public_key().raw, self.algorithms.all, message, signature)
        };
        is_fit && (is_listed || (is_homemade(leaf) && self.issuers().any(|(_, ca)| signed_by(ca))))
    }

    fn check_name(
        &self,
        leaf: &Leaf<'_>,
        host: &ServerName<'_>,
        path: &[CertificateDer<'_>],
    ) -> Result<(), Error> {
        let host = host.to_str();
        let expected = match &self.trust.name {
            Some(name) => name.as_str(),
            None if self.trust.pins.is_empty() => &host,
            // The pin already identifies the KME, so the host's name is not checked.
            None => return Ok(()),
        };
        if let (Ok(end), Ok(name)) = (EndEntityCert::try_from(leaf.der), expected.try_into())
            && end.verify_is_valid_for_subject_name(&name).is_ok()
        {
            return Ok(());
        }

        let texts = match leaf.info.alt_names.as_slice() {
            _ if leaf.parsed.subject_alternative_name().is_err() => &[],
            [] => leaf.info.common_name.as_slice(),
            // A wildcard, or an IP address listed as a DNS name, counts only if `name` spells it.
            names if self.trust.name.is_some() => names,
            _ => &[],
        };
        let allows = |der: &CertificateDer<'_>| {
            certificate::parse(der).is_some_and(|ca| may_name(&ca, expected))
        };
        let matches = texts.iter().any(|text| text.eq_ignore_ascii_case(expected));
        Err(match (matches, leaf.info.name().map(quote)) {
            (true, _) if path.iter().all(allows) => return Ok(()),
            (true, _) => leaf.refuse(
                &format!(
                    "is for {}, which its CA's name constraints do not allow",
                    quote(expected)
                ),
                "have it reissued with a subjectAltName that they allow",
            ),
            (false, Some(name)) if name == quote(expected) => leaf.refuse(
                &format!("lists {name} as the wrong kind of subjectAltName"),
                &format!("if that is the right KME, set name = {name}"),
            ),
            (false, Some(name)) => leaf.refuse(
                &format!("is for {name}, not {}", quote(expected)),
                &format!("if that is the right KME, set name = {name}"),
            ),
            (false, None) => leaf.refuse("bears no name", &leaf.pin_instead()),
        })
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
            .and_then(|path| self.check_name(&leaf, host, &path))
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
    is_v1(certificate) || certificate.is_ca()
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
