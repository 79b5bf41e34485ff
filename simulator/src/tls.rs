//! A KME's side of mutual TLS: who is calling?

use std::sync::Arc;

use anyhow::Result;
use aws_lc_rs::signature::{ECDSA_P256_SHA256_ASN1, UnparsedPublicKey};
use rustls::{
    CertificateError, DigitallySignedStruct, DistinguishedName, RootCertStore, ServerConfig,
    SignatureScheme, SupportedProtocolVersion,
    client::danger::HandshakeSignatureValid,
    crypto::{self, WebPkiSupportedAlgorithms},
    pki_types::{CertificateDer, PrivatePkcs8KeyDer, UnixTime},
    server::{
        WebPkiClientVerifier,
        danger::{ClientCertVerified, ClientCertVerifier},
    },
};
use tokio_rustls::TlsAcceptor;
use x509_parser::prelude::{FromDer, X509Certificate, X509Version};

use crate::{
    Profile,
    pki::{Authority, Identity},
};

/// Who is at the other end of a connection.
#[derive(Clone, Copy, Eq, PartialEq)]
pub(crate) enum Caller {
    /// The SAE of this KME.
    Local,
    /// Someone else with a certificate from our CA.
    Foreign,
    /// Someone whose certificate is not trusted.
    Untrusted,
}

/// One KME's TLS settings.
pub(crate) struct Tls {
    pub(crate) acceptor: TlsAcceptor,
    pub(crate) tls12_acceptor: TlsAcceptor,
    clients: Arc<Clients>,
}

impl Tls {
    pub(crate) fn new(ca: &Authority, kme: &Identity, profile: Profile) -> Result<Self> {
        let provider = Arc::new(crypto::aws_lc_rs::default_provider());
        let mut roots = RootCertStore::empty();
        roots.add(ca.certificate().der().clone())?;
        let clients = Arc::new(Clients {
            webpki: WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone())
                .build()?,
            ca_key: ca.key().public_key_raw().to_vec(),
            algorithms: provider.signature_verification_algorithms,
            refuses_after_handshake: profile == Profile::Qukaydee,
        });
        let acceptor = |versions: &[&'static SupportedProtocolVersion]| {
            let key = PrivatePkcs8KeyDer::from(kme.key.serialize_der());
            let config = ServerConfig::builder_with_provider(provider.clone())
                .with_protocol_versions(versions)?
                .with_client_cert_verifier(clients.clone())
                .with_single_cert(vec![kme.certificate.der().clone()], key.into())?;
            anyhow::Ok(TlsAcceptor::from(Arc::new(config)))
        };
        Ok(Self {
            acceptor: acceptor(rustls::ALL_VERSIONS)?,
            tls12_acceptor: acceptor(&[&rustls::version::TLS12])?,
            clients,
        })
    }

    /// The SAE ID in a client's certificate, if the certificate is trusted.
    pub(crate) fn caller(&self, chain: &[CertificateDer<'_>]) -> Option<String> {
        let (leaf, intermediates) = chain.split_first()?;
        if self.clients.refuses_after_handshake {
            self.clients
                .check(leaf, intermediates, UnixTime::now())
                .ok()?;
        }
        let leaf = parse(leaf).ok()?;
        let name = leaf.subject().iter_common_name().next()?;
        Some(name.as_str().ok()?.to_owned())
    }
}

/// Verifies client certificates. Unlike webpki alone, and like real KMEs, it takes X.509 v1.
#[derive(Debug)]
struct Clients {
    webpki: Arc<dyn ClientCertVerifier>,
    ca_key: Vec<u8>,
    algorithms: WebPkiSupportedAlgorithms,
    refuses_after_handshake: bool,
}

impl Clients {
    fn check(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<ClientCertVerified, rustls::Error> {
        let parsed = parse(leaf)?;
        if parsed.version() != X509Version::V1 {
            return self.webpki.verify_client_cert(leaf, intermediates, now);
        }
        UnparsedPublicKey::new(&ECDSA_P256_SHA256_ASN1, &self.ca_key)
            .verify(
                parsed.tbs_certificate.as_ref(),
                &parsed.signature_value.data,
            )
            .map_err(|_| CertificateError::UnknownIssuer)?;
        match parsed.validity().is_valid() {
            true => Ok(ClientCertVerified::assertion()),
            false => Err(CertificateError::Expired.into()),
        }
    }
}

impl ClientCertVerifier for Clients {
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        self.webpki.root_hint_subjects()
    }

    fn verify_client_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<ClientCertVerified, rustls::Error> {
        match self.refuses_after_handshake {
            // `Tls::caller` makes the check instead.
            true => Ok(ClientCertVerified::assertion()),
            false => self.check(leaf, intermediates, now),
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        let leaf = parse(leaf)?;
        let key = &leaf.public_key().subject_public_key.data;
        let schemes = self.algorithms.mapping.iter();
        schemes
            .filter(|(scheme, _)| *scheme == signed.scheme)
            .flat_map(|(_, algorithms)| *algorithms)
            .any(|it| {
                it.verify_signature(key, message, signed.signature())
                    .is_ok()
            })
            .then(HandshakeSignatureValid::assertion)
            .ok_or_else(|| CertificateError::BadSignature.into())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        let leaf = parse(leaf)?;
        let key = leaf.public_key().raw.into();
        crypto::verify_tls13_signature_with_raw_key(message, &key, signed, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.webpki.supported_verify_schemes()
    }
}

fn parse<'a>(der: &'a CertificateDer<'_>) -> Result<X509Certificate<'a>, CertificateError> {
    let parsed = X509Certificate::from_der(der).map_err(|_| CertificateError::BadEncoding)?;
    Ok(parsed.1)
}
