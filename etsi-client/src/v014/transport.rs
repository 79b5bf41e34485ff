//! The connections to one address of a 014 KME, which reqwest opens and keeps.
//!
//! reqwest says little about them, so a layer around its connector gives each new connection the
//! call's deadline and reports back. A call that opened none was sent on a kept one.

use std::cell::Cell;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use reqwest::dns::{Addrs, Name, Resolve, Resolving};
use reqwest::{Client, redirect, retry};
use tokio::task::yield_now;
use tokio::time::{sleep_until, timeout_at};
use tower::BoxError;
use tower::util::MapFutureLayer;

use super::http::{self, Reply, Request};
use super::refusal::Call;
use crate::link::{
    self, Dialer, MAX_IDLE_CONNECTIONS, MAX_IDLE_TIME, Outcome, Stage, Target, Transport,
    WARY_TIME, timed_out,
};
use crate::tls::ClientAuth;
use crate::{Error, ErrorKind, lock};

/// How long connections are kept after one of them was asked for keys.
///
/// A connection's TLS and HTTP buffers hold its last replies, and only closing it frees them. A
/// call that is under way by then delays the closing until it ends.
pub const MAX_BUFFER_AGE: Duration = Duration::from_secs(8);

/// Few servers close a connection for having been idle for less than this.
const SHORT_IDLE_TIME: Duration = Duration::from_secs(4);

/// The most header lines in a reply.
const MAX_HEADERS: usize = 1000;

tokio::task_local! {
    static CONNECT_BY: Instant;
    /// Set if the call opened a connection, or tried to.
    static OPENED: Cell<Option<ClientAuth>>;
}

pub(super) struct Https {
    pub(super) dialer: Dialer,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    /// Each call that is under way holds another reference.
    pool: Option<Arc<Pool>>,
    /// What became of our certificate on the newest connection.
    auth: Option<ClientAuth>,
    restart: RestartWatch,
}

/// A set of kept connections, which close when it is dropped.
struct Pool {
    client: Client,
    /// When it is to be dropped, once it has been asked for keys.
    close_at: OnceLock<Instant>,
    /// When the last call left a connection idle, unless another call may have taken that since.
    idle_since: Mutex<Option<Instant>>,
}

/// Looks for a restart so quick that no call fails. Its only trace is that kept connections close.
#[derive(Default)]
struct RestartWatch {
    /// When the KME last closed a connection that had just been in use.
    hung_up: Option<Instant>,
    /// Whether that was unusual, and nothing has been answered since.
    is_away: bool,
    /// Whether it has answered again after that.
    may_have_restarted: bool,
}

impl Transport for Https {
    type Request = Request;
    type Reply = Reply;

    fn new(dialer: Dialer) -> Self {
        Self {
            dialer,
            state: Arc::default(),
        }
    }

    async fn exchange(
        &self,
        request: &Request,
        reuse: bool,
        connect_by: Instant,
        reply_by: Instant,
    ) -> Outcome<Reply> {
        // A runtime that has been idle must first learn which connections the KME has closed.
        yield_now().await;
        let pool = match self.pool(reuse) {
            Ok(pool) => pool,
            Err(error) => {
                return Outcome {
                    result: Err(error),
                    reused: false,
                    peer_not_after: None,
                };
            }
        };
        if request.call != Call::Status {
            self.schedule_closing(&pool);
        }
        let idle_since = lock(&pool.idle_since).take();
        let expects_kept = idle_since.is_some_and(|at| at.elapsed() < SHORT_IDLE_TIME);

        let target = &self.dialer.target;
        let call = async {
            let response = timeout_at(reply_by.into(), request.send(&pool.client, target)).await;
            (response, OPENED.with(Cell::get))
        };
        let call = CONNECT_BY.scope(connect_by, OPENED.scope(Cell::new(None), call));
        let (response, opened) = call.await;
        let response = match response {
            Ok(response) => response.map_err(|error| explain(target, &*error, opened)),
            Err(_) => Err(timed_out(target, "answer").spent(true)),
        };

        let mut state = lock(&self.state);
        state.auth = opened.or(state.auth);
        state
            .restart
            .observe(expects_kept && opened.is_some(), response.is_ok());
        let is_alone = Arc::strong_count(&pool) == 2;
        if is_alone && response.as_ref().is_ok_and(|response| response.keeps_alive) {
            *lock(&pool.idle_since) = Some(Instant::now());
        }
        let auth = state.auth.unwrap_or(ClientAuth::Sent);
        drop(state);

        Outcome {
            reused: opened.is_none(),
            peer_not_after: opened.and_then(|_| response.as_ref().ok()?.peer_not_after()),
            result: response
                .and_then(http::Response::into_reply)
                .map(|reply| match reply {
                    Err(error) if error.kind() == ErrorKind::Refused => Err(auth.annotate(error)),
                    reply => reply,
                }),
        }
    }

    fn close_idle(&self) {
        lock(&self.state).pool = None;
    }
}

impl Https {
    pub(super) fn take_sign_of_restart(&self) -> bool {
        std::mem::take(&mut lock(&self.state).restart.may_have_restarted)
    }

    /// The present pool if it may be used, or else an empty one in its place.
    fn pool(&self, reuse: bool) -> Result<Arc<Pool>, Error> {
        let mut state = lock(&self.state);
        if let Some(pool) = state.pool.as_ref().filter(|pool| reuse && !pool.is_due()) {
            return Ok(pool.clone());
        }
        let pool = Pool {
            client: client(&self.dialer)?,
            close_at: OnceLock::new(),
            idle_since: Mutex::default(),
        };
        Ok(state.pool.insert(Arc::new(pool)).clone())
    }

    fn schedule_closing(&self, pool: &Pool) {
        let close_at = Instant::now() + MAX_BUFFER_AGE;
        if pool.close_at.set(close_at).is_ok() {
            let state = Arc::downgrade(&self.state);
            tokio::spawn(async move {
                sleep_until(close_at.into()).await;
                if let Some(state) = state.upgrade() {
                    lock(&state).pool.take_if(|pool| pool.is_due());
                }
            });
        }
    }
}

impl Pool {
    fn is_due(&self) -> bool {
        self.close_at.get().is_some_and(|&at| at <= Instant::now())
    }
}

impl RestartWatch {
    fn observe(&mut self, hung_up: bool, answered: bool) {
        if hung_up {
            let before = self.hung_up.replace(Instant::now());
            self.is_away |= before.is_none_or(|at| at.elapsed() >= WARY_TIME);
        }
        if answered {
            self.may_have_restarted |= std::mem::take(&mut self.is_away);
        }
    }
}

fn client(dialer: &Dialer) -> Result<Client, Error> {
    let failed = |cause: &dyn std::fmt::Display| {
        Error::config(format!("no HTTPS for the KME: {cause}"), "report a bug")
    };
    let tls = dialer.tls.as_deref().ok_or_else(|| failed(&"no TLS"))?;
    let dialer = dialer.clone();
    Client::builder()
        .tls_backend_preconfigured(tls.clone())
        .tls_info(true)
        .no_proxy()
        .redirect(redirect::Policy::none())
        // hyper still moves a request to another connection if it has not begun to write it.
        .retry(retry::never())
        .http1_title_case_headers()
        // Embedded web servers write heads that the standard has retired, and that curl accepts.
        .http1_allow_obsolete_multiline_headers_in_responses(true)
        .http1_allow_spaces_after_header_name_in_responses(true)
        .http1_ignore_invalid_headers_in_responses(true)
        .http1_max_headers(MAX_HEADERS)
        .user_agent(concat!("etsi-client/", env!("CARGO_PKG_VERSION")))
        .pool_max_idle_per_host(MAX_IDLE_CONNECTIONS)
        .pool_idle_timeout(MAX_IDLE_TIME)
        .dns_resolver(Resolver(dialer.target.clone()))
        .connector_layer(MapFutureLayer::new(move |connecting| {
            connect(connecting, dialer.clone())
        }))
        .build()
        .map_err(|error| failed(&error))
}

/// Limits one of reqwest's attempts to connect to the call's deadline, and records it in `OPENED`.
async fn connect<C: Send + 'static>(
    connecting: impl Future<Output = Result<C, BoxError>> + Send + 'static,
    dialer: Dialer,
) -> Result<C, BoxError> {
    // The first poll always runs in the call's own task, where `CONNECT_BY` is set.
    let deadline = CONNECT_BY.get();
    let connecting = CONNECT_BY.scope(deadline, connecting);
    let step = "accept a connection and finish the TLS handshake";
    let (connection, auth) = dialer.handshake(connecting, step, deadline).await;
    let connection = connection.unwrap_or_else(|late| Err(late.into()));
    if connection.is_ok() {
        // Yield, so that hyper reads an alert that refuses our certificate before its write fails.
        yield_now().await;
    }
    // If the call got a kept connection meanwhile, this runs on in a task of its own.
    let _ = OPENED.try_with(|opened| opened.set(Some(auth)));
    connection
}

/// Chooses among the IP addresses of a host. reqwest alone would wait for one that is silent.
struct Resolver(Target);

impl Resolve for Resolver {
    fn resolve(&self, _: Name) -> Resolving {
        let target = self.0.clone();
        Box::pin(async move {
            let deadline = CONNECT_BY.get();
            let mut remotes = link::resolve(&target, deadline).await?;
            // reqwest races one address of each family itself, so we choose only if there are more.
            let ipv4 = remotes.iter().filter(|remote| remote.is_ipv4()).count();
            if ipv4 > 1 || remotes.len() - ipv4 > 1 {
                remotes = vec![link::connect(&target, &remotes, deadline).await?.1];
            }
            Ok(Box::new(remotes.into_iter()) as Addrs)
        })
    }
}

fn explain(
    target: &Target,
    error: &(dyn std::error::Error + 'static),
    opened: Option<ClientAuth>,
) -> Error {
    if let Some(error) = link::find::<hyper::Error>(error).filter(|error| error.is_parse()) {
        return Error::bad_reply(format_args!("is not HTTP/1.1 ({error})"));
    }
    let stage = match (link::find::<reqwest::Error>(error), opened) {
        (Some(error), _) if error.is_builder() => {
            let cause = format_args!("no request can be made to the KME at {target}");
            return Error::config(cause, "check its address");
        }
        (Some(error), Some(auth)) if error.is_connect() => Stage::Connecting(auth),
        (Some(_), Some(auth)) => Stage::FirstRequest(auth),
        _ => Stage::Reused,
    };
    link::explain(target, error, stage)
}
