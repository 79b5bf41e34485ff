//! What fail-over asks of each API.

use std::time::{Duration, Instant, SystemTime};

use super::connection::Dialer;
use crate::Error;

/// One API's connections to one address.
pub(crate) trait Transport: Send + Sync + 'static {
    type Request: Request;
    type Reply: Send;

    /// Opens no connection, and needs no runtime.
    fn new(dialer: Dialer) -> Self;

    /// Sends `request` once, on a kept connection if there is one and `reuse` allows it.
    fn exchange(
        &self,
        request: &Self::Request,
        reuse: bool,
        connect_by: Instant,
        reply_by: Instant,
    ) -> impl Future<Output = Outcome<Self::Reply>> + Send;

    fn close_idle(&self);
}

/// How an exchange went.
pub(crate) struct Outcome<R> {
    /// An error means that the address has failed. A KME's refusal is a reply.
    pub(crate) result: Result<R, Error>,
    /// Whether it went on a kept connection.
    pub(crate) reused: bool,
    /// When the KME's certificate expires, if the exchange showed that.
    pub(crate) peer_not_after: Option<SystemTime>,
}

/// What fail-over needs to know of a request.
pub(crate) trait Request: Send + Sync + Sized + 'static {
    /// Whether serving it twice does no harm.
    fn is_repeatable(&self) -> bool;

    /// A repeatable request, any reply to which shows that the KME is alive.
    fn probe(&self) -> Self;

    /// How long after the deadline a reply is still worth having.
    fn grace(&self) -> Duration {
        Duration::ZERO
    }
}
