//! One address of a KME: its health, and when a kept connection may be used.

use std::pin::pin;
use std::sync::Mutex;
use std::time::{Duration, Instant, SystemTime};

use tokio::time::timeout_at;

use super::transport::{Request, Transport};
use crate::{Error, ErrorKind, lock};

/// How long we remember that a KME closes its connections without notice.
pub(crate) const WARY_TIME: Duration = Duration::from_secs(600);
/// How often an address that failed is tried again.
const RETRY_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Default)]
enum Health {
    #[default]
    Unknown,
    Up,
    Down {
        retry_at: Instant,
    },
}

#[derive(Default)]
struct State {
    health: Health,
    /// Whether the last answer came on a kept connection.
    reuse_works: bool,
    /// When a connection last broke on its second request, unless one has answered twice since.
    dropped_second: Option<Instant>,
    /// When the certificate on the newest connection expires.
    peer_not_after: Option<SystemTime>,
}

pub(super) struct Endpoint<T> {
    pub(super) transport: T,
    state: Mutex<State>,
}

impl<T: Transport> Endpoint<T> {
    pub(super) fn new(transport: T) -> Self {
        Self {
            transport,
            state: Mutex::default(),
        }
    }

    pub(super) fn is_up(&self) -> bool {
        matches!(lock(&self.state).health, Health::Up)
    }

    pub(super) fn is_down(&self) -> bool {
        matches!(lock(&self.state).health, Health::Down { .. })
    }

    pub(super) fn peer_not_after(&self) -> Option<SystemTime> {
        lock(&self.state).peer_not_after
    }

    /// Whether the address is down and due another try. If so, the caller must make it, and nobody
    /// else is asked to for `limit`.
    pub(super) fn claim_retry(&self, limit: Duration) -> bool {
        let now = Instant::now();
        match &mut lock(&self.state).health {
            Health::Down { retry_at } if *retry_at <= now => {
                *retry_at = now + limit;
                true
            }
            _ => false,
        }
    }

    pub(super) async fn send(
        &self,
        request: &T::Request,
        connect_by: Instant,
        reply_by: Instant,
    ) -> Result<T::Reply, Error> {
        // Some servers close after each reply without saying so. A request that cannot be repeated
        // then gets a new connection, so that no key is lost.
        let dropped_second = lock(&self.state).dropped_second;
        let is_wary = dropped_second.is_some_and(|at| at.elapsed() < WARY_TIME);
        let reuse = request.is_repeatable() || !is_wary;
        match self.exchange(request, reuse, connect_by, reply_by).await {
            Err(error) if error.broke_kept_connection() && request.is_repeatable() => {
                self.exchange(request, false, connect_by, reply_by).await
            }
            result => result,
        }
    }

    async fn exchange(
        &self,
        request: &T::Request,
        reuse: bool,
        connect_by: Instant,
        reply_by: Instant,
    ) -> Result<T::Reply, Error> {
        let give_up = reply_by + request.grace();
        let mut exchange = pin!(self.transport.exchange(request, reuse, connect_by, give_up));
        let outcome = match timeout_at(reply_by.into(), &mut exchange).await {
            Ok(outcome) => outcome,
            Err(_) => {
                self.mark_down();
                exchange.await
            }
        };
        if outcome.result.is_err() {
            self.mark_down();
        }
        let mut state = lock(&self.state);
        state.peer_not_after = outcome.peer_not_after.or(state.peer_not_after);
        match outcome.result {
            Ok(reply) => {
                state.health = Health::Up;
                state.reuse_works = outcome.reused;
                state.dropped_second.take_if(|_| outcome.reused);
                Ok(reply)
            }
            // The KME closed it just as we wrote.
            Err(error) if outcome.reused && error.kind() == ErrorKind::Unreachable => {
                if !state.reuse_works {
                    state.dropped_second = Some(Instant::now());
                }
                Err(error.on_kept_connection())
            }
            Err(error) => Err(error),
        }
    }

    fn mark_down(&self) {
        lock(&self.state).health = Health::Down {
            retry_at: Instant::now() + RETRY_INTERVAL,
        };
        // Whatever broke one connection has probably broken the others.
        self.transport.close_idle();
    }
}
