//! Notes whether a KME asked for our certificate, so that a failure is blamed on the right thing.

use std::cell::Cell;
use std::sync::Arc;

use rustls::SignatureScheme;
use rustls::client::ResolvesClientCert;
use rustls::sign::CertifiedKey;

use crate::Error;

tokio::task_local! {
    /// rustls gives a resolver no handle to its connection, but calls it from the task that connects.
    static OBSERVED: Cell<ClientAuth>;
}

/// What became of our certificate in one handshake.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ClientAuth {
    NotAsked,
    /// The KME accepts no signature algorithm that our key has, so none was sent.
    CannotSign,
    Sent,
}

impl ClientAuth {
    /// Runs a handshake, and says what became of our certificate in it.
    pub(crate) async fn observe<T>(handshake: impl Future<Output = T>) -> (T, Self) {
        let observed = async { (handshake.await, OBSERVED.with(Cell::get)) };
        OBSERVED.scope(Cell::new(Self::NotAsked), observed).await
    }

    /// Adds to a failure that the KME never saw our certificate, if that is so.
    pub(crate) fn annotate(self, error: Error) -> Error {
        let (kind, problem, fix) = (error.kind(), error.problem(), error.fix());
        match self {
            Self::Sent => error,
            Self::NotAsked => error.reworded(
                kind,
                format_args!("{problem}, but it did not ask for our certificate in the handshake"),
                format_args!(
                    "if it asks later, by renegotiation or post-handshake authentication, \
                     have it ask in the handshake instead, or else {fix}"
                ),
            ),
            Self::CannotSign => error.reworded(
                kind,
                format_args!("{problem}, as it accepts no signature algorithm that our key has"),
                "have it accept our kind of key, with SHA-384 for P-384 and SHA-512 for P-521, \
                 or get a certificate for a kind that it accepts",
            ),
        }
    }
}

/// Presents our one certificate.
#[derive(Debug)]
pub(super) struct Resolver(pub(super) Arc<CertifiedKey>);

impl ResolvesClientCert for Resolver {
    fn resolve(&self, _: &[&[u8]], schemes: &[SignatureScheme]) -> Option<Arc<CertifiedKey>> {
        let auth = match self.0.key.choose_scheme(schemes) {
            Some(_) => ClientAuth::Sent,
            None => ClientAuth::CannotSign,
        };
        // Nobody observes a handshake outside `ClientAuth::observe`.
        let _ = OBSERVED.try_with(|observed| observed.set(auth));
        Some(self.0.clone())
    }

    fn has_certs(&self) -> bool {
        true
    }
}
