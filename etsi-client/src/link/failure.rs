//! Says what a failed connection means.

use std::error::Error as StdError;
use std::fmt::Display;
use std::io;

use rustls::{AlertDescription as Alert, CertificateError};

use super::Target;
use crate::error::quote;
use crate::tls::ClientAuth;
use crate::{Error, ErrorKind};

const OFFER: &str = "have it offer TLS 1.2 or 1.3 with ECDHE on X25519, P-256, P-384 or P-521, \
                     AES-GCM or ChaCha20, and an RSA, ECDSA or Ed25519 certificate";

/// How far a connection had come when it failed.
#[derive(Clone, Copy)]
pub(crate) enum Stage {
    /// TCP or the TLS handshake.
    Connecting(ClientAuth),
    /// Its first request. In TLS 1.3, a refusal of our certificate comes only now.
    FirstRequest(ClientAuth),
    /// A later request.
    Reused,
}

pub(crate) fn timed_out(target: &Target, step: &str) -> Error {
    Error::new(
        ErrorKind::Timeout,
        format_args!("the KME at {target} did not {step} in time"),
        "check the KME and the network to it, or allow a longer timeout",
    )
}

pub(super) fn unreachable(target: &Target, cause: impl Display, fix: &str) -> Error {
    let cause = format_args!("cannot reach the KME at {target}: {cause}");
    Error::new(ErrorKind::Unreachable, cause, fix)
}

/// The first error of type `E` among `error` and its causes.
pub(crate) fn find<'a, E: StdError + 'static>(
    error: &'a (dyn StdError + 'static),
) -> Option<&'a E> {
    causes(error).find_map(|cause| cause.downcast_ref())
}

fn causes<'a>(
    error: &'a (dyn StdError + 'static),
) -> impl Iterator<Item = &'a (dyn StdError + 'static)> {
    // The `source` of an I/O error skips the error that it wraps.
    std::iter::successors(Some(error), |&error| {
        match error.downcast_ref::<io::Error>() {
            Some(error) => error.get_ref().map(|inner| inner as _),
            None => error.source(),
        }
    })
}

/// Puts a failure of TCP or TLS into words, and says whether a request may have been served.
pub(crate) fn explain(target: &Target, error: &(dyn StdError + 'static), stage: Stage) -> Error {
    let error = match (find::<Error>(error), find::<rustls::Error>(error)) {
        (Some(ours), _) => ours.clone(),
        (None, Some(tls)) => explain_tls(target, tls, stage),
        (None, None) => explain_io(target, error, stage),
    };
    let is_refusal = error.kind() == ErrorKind::Refused;
    match stage {
        Stage::Connecting(auth @ ClientAuth::CannotSign) => auth.annotate(error),
        Stage::Connecting(_) => error,
        Stage::FirstRequest(auth) if target.tls => auth.annotate(error).spent(!is_refusal),
        Stage::FirstRequest(_) | Stage::Reused => error.spent(true),
    }
}

fn explain_io(target: &Target, error: &(dyn StdError + 'static), stage: Stage) -> Error {
    use io::ErrorKind::{BrokenPipe, ConnectionAborted, ConnectionReset, UnexpectedEof};

    let root = causes(error).last().unwrap_or(error);
    let innermost = causes(error).filter_map(|e| e.downcast_ref::<io::Error>());
    let kind = innermost.last().map_or(UnexpectedEof, io::Error::kind);
    let was_closed = matches!(
        kind,
        BrokenPipe | ConnectionAborted | ConnectionReset | UnexpectedEof
    );
    let our_certificate =
        "check that it is running and accepts our client certificate, and read its log";
    let (when, fix) = match stage {
        Stage::Connecting(_) if !was_closed => {
            let fix = "check the address and port, and that the KME is running";
            return unreachable(target, root, fix);
        }
        Stage::Connecting(ClientAuth::NotAsked) => (
            "in the TLS handshake, before it asked for our certificate",
            &*format!("check that it is running and serves this host name, and {OFFER}"),
        ),
        Stage::Connecting(_) => ("in the TLS handshake", our_certificate),
        Stage::FirstRequest(_) if !target.tls => (
            "without a full reply",
            "check that it is running and does not expect TLS, and read its log",
        ),
        Stage::FirstRequest(ClientAuth::Sent) => ("without a full reply", our_certificate),
        Stage::FirstRequest(_) | Stage::Reused => (
            "without a full reply",
            "check that it is running, and read its log",
        ),
    };
    let cause = format_args!("the KME at {target} closed the connection {when} ({kind})");
    Error::new(ErrorKind::Unreachable, cause, fix)
}

fn explain_tls(target: &Target, error: &rustls::Error, stage: Stage) -> Error {
    use ErrorKind::{Refused, Unreachable, Untrusted};
    use rustls::Error::{AlertReceived, InvalidCertificate, InvalidMessage, PeerIncompatible};
    use rustls::PeerIncompatible::ServerDoesNotSupportTls12Or13;

    // Our verifier and our signer have put their failures into words.
    if let InvalidCertificate(CertificateError::Other(other)) | rustls::Error::Other(other) = error
        && let Some(refusal) = other.0.downcast_ref::<Error>()
    {
        return refusal.clone();
    }
    let (kind, what, fix) = match (error, stage) {
        (InvalidCertificate(_), _) => (
            Untrusted,
            "has a certificate that cannot be used",
            "have it reissued, with RSA of 2048 bits or more, ECDSA or Ed25519",
        ),
        (AlertReceived(Alert::UnrecognisedName), _) => (
            Unreachable,
            "does not serve the host in its address",
            "put the host name that it expects in `url`, since an IP address sends no name (SNI)",
        ),
        (
            AlertReceived(Alert::ProtocolVersion) | PeerIncompatible(ServerDoesNotSupportTls12Or13),
            _,
        ) => (
            Unreachable,
            "offers neither TLS 1.2 nor TLS 1.3",
            "turn one of them on there",
        ),
        (AlertReceived(_), Stage::Connecting(ClientAuth::NotAsked)) => (
            Unreachable,
            "shares no cipher suite, curve or signature algorithm with us",
            OFFER,
        ),
        (
            AlertReceived(
                Alert::BadCertificate
                | Alert::UnsupportedCertificate
                | Alert::CertificateRevoked
                | Alert::CertificateExpired
                | Alert::CertificateUnknown
                | Alert::CertificateRequired
                | Alert::UnknownCA
                | Alert::AccessDenied
                | Alert::DecryptError,
            ),
            _,
        ) => (
            Refused,
            "refused our client certificate",
            "use a current certificate from a CA that it trusts, and have this SAE registered there",
        ),
        (AlertReceived(Alert::IllegalParameter), Stage::Connecting(ClientAuth::Sent)) => (
            Refused,
            "refused our client certificate",
            "add the curve of our key to its key exchange groups, as TLS 1.2 requires",
        ),
        (AlertReceived(Alert::HandshakeFailure), _) => (
            Refused,
            "refused the TLS handshake",
            "check that it accepts our client certificate, and read its log",
        ),
        (InvalidMessage(_), _) => (
            Unreachable,
            "does not speak TLS",
            "check the port, and that TLS is turned on at the KME",
        ),
        _ => (Unreachable, "broke off TLS", OFFER),
    };
    Error::new(
        kind,
        format_args!("the KME at {target} {what} ({})", quote(&error.to_string())),
        fix,
    )
}
