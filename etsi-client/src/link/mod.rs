//! Carries a request to a KME that may have several addresses. Both APIs build on this.

mod connection;
mod endpoint;
mod target;

use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fmt, io};

pub(crate) use connection::Io;
pub use connection::LinkInfo;
use endpoint::Endpoint;
pub(crate) use target::Target;

use crate::tls::Credentials;
use crate::{Error, ErrorKind};

/// The most addresses that one KME may have.
pub const MAX_ADDRESSES: usize = 16;

/// How long a failed address gets to answer a background probe.
const PROBE_TIME: Duration = Duration::from_secs(3);

/// One request and its reply, in some wire format.
pub(crate) trait Request: Send + Sync + Sized + 'static {
    type Reply: Send;

    /// Writes the request and reads the reply. The flag says whether `io` can carry another.
    fn exchange(
        &self,
        io: &mut dyn Io,
        target: &Target,
    ) -> impl Future<Output = Result<(Self::Reply, bool), Failure>> + Send;

    /// Whether serving it twice does no harm.
    fn is_repeatable(&self) -> bool;

    /// A repeatable request, any reply to which shows that the KME is alive.
    fn probe(&self) -> Self;

    /// How long after the deadline a reply is still worth having.
    fn grace(&self) -> Duration {
        Duration::ZERO
    }
}

/// Why an exchange gave no reply. Either way the address counts as failed.
pub(crate) enum Failure {
    Io(io::Error),
    Reply(Error),
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::Io(error)
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Reply(error)
    }
}

/// The addresses of one KME, in order of preference. Never empty.
#[derive(Clone)]
pub(crate) struct Link(Arc<[Arc<Endpoint>]>);

impl Link {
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
            Arc::new(Endpoint::new(target, tls))
        };
        Ok(Self(targets.into_iter().map(endpoint).collect()))
    }

    /// Connects to the first address.
    pub(crate) async fn inspect(&self, deadline: Instant) -> Result<LinkInfo, Error> {
        self.0[0].inspect(deadline).await
    }

    /// Whether any address has shown a sign of a restart since this was last asked.
    pub(crate) fn take_sign_of_restart(&self) -> bool {
        let signs = self.0.iter().filter(|e| e.take_sign_of_restart());
        signs.count() > 0
    }

    /// Tries the addresses in turn, those that failed lately last.
    pub(crate) async fn call<R: Request>(
        &self,
        request: &R,
        deadline: Instant,
    ) -> Result<R::Reply, Error> {
        let (mut order, down): (Vec<_>, Vec<_>) = self.0.iter().partition(|e| !e.is_down());
        if !order.is_empty() {
            down.iter()
                .for_each(|endpoint| probe_in_background(endpoint, request));
        }
        let live = order.len();
        order.extend(down);

        let mut failure: Option<Error> = None;
        for (at, endpoint) in order.iter().enumerate() {
            // A request sent now would only lose its keys.
            if Instant::now() >= deadline {
                break;
            }
            // No time is kept back from a live address for the sake of one that is down.
            let left = if at < live { live } else { order.len() } - at;
            let error = match attempt(endpoint, request, deadline, left).await {
                Ok(reply) => return Ok(reply),
                Err(error) if error.may_have_spent_keys() && !request.is_repeatable() => {
                    return Err(error);
                }
                Err(error) => error,
            };
            // An address that answered at all has more to say than one that is down.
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

impl fmt::Debug for Link {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Link({} addresses)", self.0.len())
    }
}

/// Tries the first of `left` addresses, keeping time back for the others.
async fn attempt<R: Request>(
    endpoint: &Endpoint,
    request: &R,
    deadline: Instant,
    left: usize,
) -> Result<R::Reply, Error> {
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

fn probe_in_background<R: Request>(endpoint: &Arc<Endpoint>, request: &R) {
    if endpoint.claim_retry(PROBE_TIME) {
        let (endpoint, probe) = (endpoint.clone(), request.probe());
        let deadline = Instant::now() + PROBE_TIME;
        // The endpoint records the outcome itself.
        tokio::spawn(async move { endpoint.send(&probe, deadline, deadline).await.is_ok() });
    }
}

/// The end of the first of `parts` equal shares of the time until `deadline`.
fn share(deadline: Instant, parts: usize) -> Instant {
    let now = Instant::now();
    now + deadline.saturating_duration_since(now) / parts.try_into().unwrap_or(u32::MAX)
}
