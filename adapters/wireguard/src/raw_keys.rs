//! TLS that is authenticated by the sites' admission keys, as raw public keys (RFC 7250).

use std::sync::Arc;

use anyhow::{Context, Result};
use aws_lc_rs::signature::{ED25519, UnparsedPublicKey};
use qkdkem_rustls::Qkd;
use qkdkem_supply::admission::{PublicKey, SigningKey};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{AlwaysResolvesClientRawPublicKeys, Resumption};
use rustls::crypto::aws_lc_rs::sign::any_eddsa_type;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime, alg_id};
use rustls::server::AlwaysResolvesServerRawPublicKeys;
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::sign::{CertifiedKey, Signer, public_key_to_spki};
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, DistinguishedName, Error, ServerConfig,
    SignatureScheme,
};

/// This site's admission key, and the peer's.
pub(crate) struct Credentials {
    pub(crate) signer: Box<dyn Signer>,
    pub(crate) peer: Arc<PeerKeys>,
    pub(crate) client: Arc<ClientConfig>,
    pub(crate) server: Arc<ServerConfig>,
}

impl Credentials {
    /// Neither configuration resumes a session, so each connection proves both keys.
    pub(crate) fn new(qkd: &Qkd, own: &SigningKey, peer: &[PublicKey]) -> Result<Self> {
        let key = any_eddsa_type(&own.pkcs8().into())?;
        let signer = key.choose_scheme(&[SignatureScheme::ED25519]);
        let own = Arc::new(CertifiedKey::new(vec![spki(&own.public_key()?)], key));
        let peer = Arc::new(PeerKeys(peer.into()));

        let client = qkd.client_builder().dangerous();
        let mut client = client
            .with_custom_certificate_verifier(peer.clone())
            .with_client_cert_resolver(Arc::new(AlwaysResolvesClientRawPublicKeys::new(
                own.clone(),
            )));
        client.resumption = Resumption::disabled();
        let mut server = qkd
            .server_builder()
            .with_client_cert_verifier(peer.clone())
            .with_cert_resolver(Arc::new(AlwaysResolvesServerRawPublicKeys::new(own)));
        server.send_tls13_tickets = 0;
        Ok(Self {
            signer: signer.context("the admission key is not Ed25519")?,
            peer,
            client: client.into(),
            server: server.into(),
        })
    }
}

fn spki(key: &PublicKey) -> CertificateDer<'static> {
    public_key_to_spki(&alg_id::ED25519, key.0).to_vec().into()
}

/// The keys on the peer's card.
#[derive(Debug)]
pub(crate) struct PeerKeys(Vec<PublicKey>);

impl PeerKeys {
    pub(crate) fn have_signed(&self, message: &[u8], signature: &[u8]) -> bool {
        self.0.iter().any(|key| has_signed(key, message, signature))
    }

    fn find(&self, presented: &CertificateDer<'_>) -> Result<&PublicKey, Error> {
        let key = self.0.iter().find(|key| spki(key) == *presented);
        Ok(key.ok_or(CertificateError::UnknownIssuer)?)
    }
}

fn has_signed(key: &PublicKey, message: &[u8], signature: &[u8]) -> bool {
    let key = UnparsedPublicKey::new(&ED25519, key.0);
    key.verify(message, signature).is_ok()
}

/// What rustls's two verifiers have in common.
macro_rules! ed25519_signatures {
    () => {
        fn verify_tls13_signature(
            &self,
            message: &[u8],
            presented: &CertificateDer<'_>,
            signed: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            match has_signed(self.find(presented)?, message, signed.signature()) {
                true => Ok(HandshakeSignatureValid::assertion()),
                false => Err(CertificateError::BadSignature.into()),
            }
        }

        fn verify_tls12_signature(
            &self,
            _: &[u8],
            _: &CertificateDer<'_>,
            _: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            Err(CertificateError::BadSignature.into())
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            vec![SignatureScheme::ED25519]
        }

        fn requires_raw_public_keys(&self) -> bool {
            true
        }
    };
}

impl ServerCertVerifier for PeerKeys {
    fn verify_server_cert(
        &self,
        presented: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        self.find(presented)
            .map(|_| ServerCertVerified::assertion())
    }

    ed25519_signatures!();
}

impl ClientCertVerifier for PeerKeys {
    fn verify_client_cert(
        &self,
        presented: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        self.find(presented)
            .map(|_| ClientCertVerified::assertion())
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    ed25519_signatures!();
}
