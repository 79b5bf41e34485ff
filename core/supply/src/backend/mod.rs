//! One back end for each key API, behind one trait. Handshakes and `qkdkem doctor` both use them.

mod etsi004;
mod etsi014;
mod roles;

use std::pin::Pin;
use std::sync::Arc;
use std::time::{Instant, SystemTime};

use etsi_client::{ErrorKind, KeyBytes};
pub use qkdkem_engine::{Answer, BatchLimits, Cause, Delivery, Failure, KeyId, Request, Stock};

pub use self::etsi004::Etsi004;
pub use self::etsi014::Etsi014;
pub(crate) use self::roles::Roles;
use crate::{Error, Reason};

const ONE_KEY: BatchLimits = BatchLimits {
    draw: 1,
    collect: 1,
};

/// A call under way.
pub type Calling<'a> = Pin<Box<dyn Future<Output = Result<Answer<KeyBytes>, Failure>> + Send + 'a>>;

/// A way to get keys from a KME.
pub trait Backend: Send + Sync {
    /// Makes one call about the link to `peer`. It ends by `deadline`.
    fn call<'a>(&'a self, peer: &'a str, request: &'a Request, deadline: Instant) -> Calling<'a>;

    /// Whether each key comes from a stream that both ends must open first.
    fn opens_streams(&self) -> bool {
        false
    }

    /// How many keys a call may name, as far as is known by now.
    fn batch_limits(&self) -> BatchLimits {
        ONE_KEY
    }

    /// When the KME's own certificate expires, once it has shown one.
    fn certificate_expiry(&self) -> Option<SystemTime>;

    /// Whether the KME has shown signs of a restart since this was last asked.
    fn take_sign_of_restart(&self) -> bool {
        false
    }
}

/// Stands for a KME whose credentials cannot be loaded. Each call fails with the cause.
pub(crate) struct Unusable(pub(crate) Error);

impl Backend for Unusable {
    fn call<'a>(&'a self, _: &'a str, _: &'a Request, _: Instant) -> Calling<'a> {
        Box::pin(async { Err(local(Delivery::NotSent, self.0.clone())) })
    }

    fn certificate_expiry(&self) -> Option<SystemTime> {
        None
    }
}

/// Says how far a failed call got, and what that means.
fn classify(peer: &str, request: &Request, error: etsi_client::Error) -> Failure {
    let cause = match (error.kind(), error.status()) {
        (ErrorKind::Config, _) => Cause::Local,
        (ErrorKind::Unreachable, _) if error.broke_kept_connection() => Cause::StaleConnection,
        (ErrorKind::Unreachable, _) => Cause::Unreachable,
        (ErrorKind::Timeout, None) | (ErrorKind::Server, Some(504)) => Cause::Timeout,
        (ErrorKind::Server, Some(502)) => Cause::BadGateway,
        (ErrorKind::Server, Some(503)) => Cause::Unavailable,
        (_, Some(429)) => Cause::RateLimited,
        (ErrorKind::OutOfKeys, _) => Cause::Empty,
        (ErrorKind::KeyNotFound, _) => Cause::NotFound,
        _ => Cause::Rejected,
    };
    let is_refusal = error.status().is_some() || matches!(cause, Cause::Empty | Cause::NotFound);
    let delivery = match is_refusal {
        _ if error.may_have_spent_keys() => Delivery::PerhapsServed,
        true => Delivery::Answered,
        false if error.was_sent() && *request == Request::Status => Delivery::PerhapsServed,
        false => Delivery::NotSent,
    };
    let error = match Error::from(error) {
        error if error.reason() != Reason::KmeUnknownSae => error,
        error => Error::new(error.reason(), format!("{peer:?}: {}", error.detail())),
    };
    Failure {
        delivery,
        cause,
        error: Arc::new(error),
    }
}

/// A failure on this host.
pub(crate) fn local(delivery: Delivery, error: Error) -> Failure {
    Failure {
        delivery,
        cause: Cause::Local,
        error: Arc::new(error),
    }
}

/// The engine asks only for what a back end can do, unless a reload has changed the API.
fn unsupported() -> Failure {
    let detail = "the KME's API does not have this call; check that both sites use the same `api`";
    local(Delivery::NotSent, Error::new(Reason::Flow, detail))
}
