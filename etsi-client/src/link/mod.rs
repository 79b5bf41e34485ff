//! Carries a request to a KME that may have several addresses. Both APIs build on this.

mod connection;
mod endpoint;
mod failure;
mod target;
mod transport;

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

pub use connection::LinkInfo;
use connection::share;
pub(crate) use connection::{Connection, Dialer, Io, connect, resolve};
use endpoint::Endpoint;
pub(crate) use endpoint::WARY_TIME;
pub(crate) use failure::{Stage, explain, find, timed_out};
pub(crate) use target::Target;
pub(crate) use transport::{Outcome, Request, Transport};

use crate::tls::Credentials;
use crate::{Error, ErrorKind};

/// The most addresses that one KME may have.
pub const MAX_ADDRESSES: usize = 16;

/// How long a failed address gets to answer a background probe.
const PROBE_TIME: Duration = Duration::from_secs(3);

/// The most connections that are kept to one address.
pub(crate) const MAX_IDLE_CONNECTIONS: usize = 64;
/// Firewalls drop idle connections without a word, rarely in under a minute.
pub(crate) const MAX_IDLE_TIME: Duration = Duration::from_secs(50);

/// The addresses of one KME, in order of preference. Never empty.
pub(crate) struct Link<T>(Arc<[Arc<Endpoint<T>>]>);

impl<T: Transport> Link<T> {
    pub(crate) fn new(
        targets: Vec<Target>,
        credentials: Option<&Credentials>,
    ) -> Result<Self, Error> {
        if !(1..=MAX_ADDRESSES).contains(&targets.len()) {
            let cause = format!("the KME has {} addresses", targets.len());
            return Err(Error::config(
                cause,
                format_args!("give 1 to {MAX_ADDRESSES}"),
            ));
        }
        let tls = match (targets.iter().find(|target| target.tls), credentials) {
            (None, _) => None,
            (Some(_), Some(credentials)) => Some(credentials.client_config()?),
            (Some(target), None) => {
                let cause = format!("the KME at {target} needs mutual TLS");
                return Err(Error::config(
                    cause,
                    "give a client certificate, its key, and a CA or a pin",
                ));
            }
        };
        let endpoint = |target: Target| {
            let tls = tls.clone().filter(|_| target.tls);
            let remote = credentials.and_then(|it| it.identity.remote().cloned());
            Arc::new(Endpoint::new(T::new(Dialer {
                target,
                tls,
                remote,
            })))
        };
        Ok(Self(targets.into_iter().map(endpoint).collect()))
    }

    /// The transport of the preferred address.
    pub(crate) fn first(&self) -> &T {
        &self.0[0].transport
    }

    pub(crate) fn transports(&self) -> impl Iterator<Item = &T> {
        self.0.iter().map(|endpoint| &endpoint.transport)
    }

    /// The first expiry among the certificates that the addresses last presented.
    pub(crate) fn peer_not_after(&self) -> Option<SystemTime> {
        self.0.iter().filter_map(|e| e.peer_not_after()).min()
    }

    /// Tries the addresses in turn, those that failed lately last.
    pub(crate) async fn call(
        &self,
        request: &T::Request,
        deadline: Instant,
    ) -> Result<T::Reply, Error> {
        let (mut order, down): (Vec<_>, Vec<_>) = self.0.iter().partition(|e| !e.is_down());
        if !order.is_empty() {
            down.iter()
                .for_each(|endpoint| probe_in_background(endpoint, request));
        }
        let live = order.len();
        order.extend(down);

        let mut failure: Option<Error> = None;
        for (at, endpoint) in order.iter().enumerate() {
            // The reply to a request sent now would come too late, and its keys would be lost.
            if Instant::now() >= deadline {
                break;
            }
            // The live addresses share all the time. Those that are down get only what remains.
            let left = if at < live { live } else { order.len() } - at;
            let error = match attempt(endpoint, request, deadline, left).await {
                Ok(reply) => return Ok(reply),
                Err(error) if error.may_have_spent_keys() && !request.is_repeatable() => {
                    return Err(error);
                }
                Err(error) => error,
            };
            // Report the error of an address that answered, in preference to one that is down.
            let spent = error.may_have_spent_keys()
                || failure.as_ref().is_some_and(Error::may_have_spent_keys);
            let telling = failure
                .filter(|e| !matches!(e.kind(), ErrorKind::Unreachable | ErrorKind::Timeout));
            failure = Some(telling.unwrap_or(error).spent(spent));
        }
        Err(failure.unwrap_or_else(|| {
            Error::new(
                ErrorKind::Timeout,
                "timed out before the KME could be asked",
                "allow a longer timeout",
            )
        }))
    }
}

impl<T> Clone for Link<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T> fmt::Debug for Link<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Link({} addresses)", self.0.len())
    }
}

/// Tries the first of `left` addresses, keeping time back for the others.
async fn attempt<T: Transport>(
    endpoint: &Endpoint<T>,
    request: &T::Request,
    deadline: Instant,
    left: usize,
) -> Result<T::Reply, Error> {
    let limit = share(deadline, left);
    if request.is_repeatable() {
        return endpoint.send(request, limit, limit).await;
    }
    // Once sent, this request cannot move to another address. So while there is a choice, an
    // address must first show that it does not hang.
    if left > 1 && !endpoint.is_up() {
        let probed = endpoint.send(&request.probe(), limit, limit).await;
        probed.map_err(|error| error.spent(false))?;
    }
    endpoint
        .send(request, share(deadline, left), deadline)
        .await
}

fn probe_in_background<T: Transport>(endpoint: &Arc<Endpoint<T>>, request: &T::Request) {
    if endpoint.claim_retry(PROBE_TIME) {
        let (endpoint, probe) = (endpoint.clone(), request.probe());
        let deadline = Instant::now() + PROBE_TIME;
        // The endpoint records the outcome itself.
        tokio::spawn(async move { endpoint.send(&probe, deadline, deadline).await.is_ok() });
    }
}
