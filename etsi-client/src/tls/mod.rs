//! Mutual TLS with a KME: who we are, and how we know the KME.
//!
//! Verification cannot be turned off. A KME whose certificate fails the usual checks is known by
//! an expected name or by a [`Pin`].

mod certificate;
mod client_auth;
mod file;
mod groups;
mod identity;
mod pin;
mod signer;
mod trust;
mod verify;

use std::sync::Arc;

use rustls::client::Resumption;
use rustls::crypto::CryptoProvider;

pub use certificate::CertificateInfo;
pub(crate) use client_auth::ClientAuth;
pub use file::MAX_FILE_LEN;
pub use identity::Identity;
pub use pin::Pin;
pub(crate) use signer::Remote;
pub use signer::{Hash, Scheme, Signer, SignerError};
pub use trust::Trust;

use crate::Error;

/// Both halves of mutual TLS. Plain data: it holds no lock, so it can be used after a fork.
#[derive(Debug)]
pub struct Credentials {
    /// Who we are.
    pub identity: Identity,
    /// How we know the KME.
    pub trust: Trust,
}

impl Credentials {
    /// Checks what parsing leaves open: that the key is usable and belongs to the certificate.
    /// Building a client does the same, except that only this waits for a [`Signer`] to sign.
    pub fn check(&self) -> Result<(), Error> {
        self.identity
            .check_signer(self.client_config()?.crypto_provider())
    }

    pub(crate) fn client_config(&self) -> Result<Arc<rustls::ClientConfig>, Error> {
        let provider = Arc::new(CryptoProvider {
            kx_groups: match self.trust.is_classical {
                true => groups::classical(),
                false => groups::all(),
            },
            ..rustls::crypto::aws_lc_rs::default_provider()
        });
        let ours = client_auth::Resolver(self.identity.certified_key(&provider)?.into());
        let verifier = verify::Verifier {
            trust: self.trust.clone(),
            algorithms: provider.signature_verification_algorithms,
        };
        let mut config = rustls::ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .map_err(|e| Error::config(format!("no TLS for the KME link: {e}"), "report a bug"))?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(verifier))
            .with_client_cert_resolver(Arc::new(ours));
        // Connections are kept instead. OpenSSL servers that verify clients but set no session
        // ID context abort a resumed handshake.
        config.resumption = Resumption::disabled();
        Ok(Arc::new(config))
    }
}
