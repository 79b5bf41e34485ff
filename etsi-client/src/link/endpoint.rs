//! One address of a KME: its kept connections and its health.

use std::pin::pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use rustls::ClientConfig;
use tokio::time::{timeout, timeout_at};

use super::connection::{Connection, timed_out};
use super::{Failure, LinkInfo, Request, Target};
use crate::{Error, ErrorKind};

const MAX_IDLE_CONNECTIONS: usize = 64;
/// Firewalls drop idle connections without a word, rarely in under a minute.
const MAX_IDLE_TIME: Duration = Duration::from_secs(50);
/// How long a KME is remembered to close its connections without notice.
const WARY_TIME: Duration = Duration::from_secs(600);
/// Few servers close a connection for having been idle for less than this.
const SHORT_IDLE_TIME: Duration = Duration::from_secs(4);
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
    idle: Vec<Connection>,
    health: Health,
    /// When a connection last broke on its second request, unless one has answered twice since.
    dropped_second: Option<Instant>,
    /// When the KME last closed a connection that had just been in use.
    hung_up: Option<Instant>,
    /// Whether that was unusual, and nothing has been answered since.
    is_away: bool,
    /// Whether it has answered again after that.
    may_have_restarted: bool,
}

impl State {
    /// A quick restart refuses no call. Its only trace is that the kept connections are closed.
    fn look_for_restart(&mut self) {
        let closed = self
            .idle
            .pop_if(|newest| newest.idle_since.elapsed() < SHORT_IDLE_TIME && !newest.is_quiet());
        if closed.is_some() {
            self.idle.retain(Connection::is_quiet);
            let before = self.hung_up.replace(Instant::now());
            let is_habit = before.is_some_and(|at| at.elapsed() < WARY_TIME);
            self.is_away |= !is_habit;
        }
    }
}

pub(super) struct Endpoint {
    target: Target,
    tls: Option<Arc<ClientConfig>>,
    state: Mutex<State>,
}

impl Endpoint {
    pub(super) fn new(target: Target, tls: Option<Arc<ClientConfig>>) -> Self {
        Self {
            target,
            tls,
            state: Mutex::default(),
        }
    }

    pub(super) fn is_up(&self) -> bool {
        matches!(self.state().health, Health::Up)
    }

    pub(super) fn is_down(&self) -> bool {
        matches!(self.state().health, Health::Down { .. })
    }

    /// Whether it is down and due another try, which is then the caller's to make within `limit`.
    pub(super) fn claim_retry(&self, limit: Duration) -> bool {
        let now = Instant::now();
        match &mut self.state().health {
            Health::Down { retry_at } if *retry_at <= now => {
                *retry_at = now + limit;
                true
            }
            _ => false,
        }
    }

    pub(super) fn take_sign_of_restart(&self) -> bool {
        std::mem::take(&mut self.state().may_have_restarted)
    }

    /// Opens a connection, keeps it for the next request and describes it.
    pub(super) async fn inspect(&self, deadline: Instant) -> Result<LinkInfo, Error> {
        let connection = Connection::open(&self.target, self.tls.as_ref(), deadline).await?;
        let info = connection.info();
        self.keep(connection);
        Ok(info)
    }

    pub(super) async fn send<R: Request>(
        &self,
        request: &R,
        connect_by: Instant,
        reply_by: Instant,
    ) -> Result<R::Reply, Error> {
        if let Some(kept) = self.take_kept(request.is_repeatable()) {
            let served = kept.served;
            match self.exchange(kept, request, reply_by).await {
                // The KME closed it just as we wrote.
                Err(error) if error.kind() == ErrorKind::Unreachable => {
                    if served == 1 {
                        self.state().dropped_second = Some(Instant::now());
                    }
                    if !request.is_repeatable() {
                        return Err(error.on_kept_connection());
                    }
                }
                outcome => return outcome,
            }
        }
        let opened = Connection::open(&self.target, self.tls.as_ref(), connect_by).await;
        self.exchange(opened.inspect_err(|_| self.mark_down())?, request, reply_by)
            .await
    }

    async fn exchange<R: Request>(
        &self,
        mut connection: Connection,
        request: &R,
        deadline: Instant,
    ) -> Result<R::Reply, Error> {
        let outcome = {
            let mut exchange = pin!(request.exchange(connection.io(), &self.target));
            match timeout_at(deadline.into(), &mut exchange).await {
                Err(_) if !request.grace().is_zero() => {
                    self.mark_down();
                    timeout(request.grace(), exchange).await
                }
                outcome => outcome,
            }
        };
        connection.wipe();
        let error = match outcome {
            Ok(Ok((reply, reusable))) => {
                connection.served += 1;
                {
                    let mut state = self.state();
                    state.health = Health::Up;
                    state.may_have_restarted |= std::mem::take(&mut state.is_away);
                    if connection.served > 1 {
                        state.dropped_second = None;
                    }
                }
                if reusable && connection.is_drained() {
                    self.keep(connection);
                }
                return Ok(reply);
            }
            Ok(Err(Failure::Io(error))) => connection.explain(&self.target, &error),
            Ok(Err(Failure::Reply(error))) => error,
            Err(_) => timed_out(&self.target, "answer").spent(true),
        };
        self.mark_down();
        Err(error)
    }

    fn take_kept(&self, repeatable: bool) -> Option<Connection> {
        let mut state = self.state();
        state.look_for_restart();
        // Some servers close after each reply without saying so. Do not stake a key on those.
        if !repeatable
            && state
                .dropped_second
                .is_some_and(|at| at.elapsed() < WARY_TIME)
        {
            state.idle.clear();
        }
        state
            .idle
            .retain(|kept| kept.idle_since.elapsed() < MAX_IDLE_TIME);
        std::iter::from_fn(|| state.idle.pop()).find(Connection::is_quiet)
    }

    fn keep(&self, mut connection: Connection) {
        connection.idle_since = Instant::now();
        let mut state = self.state();
        if state.idle.len() < MAX_IDLE_CONNECTIONS {
            state.idle.push(connection);
        }
    }

    fn mark_down(&self) {
        let mut state = self.state();
        state.health = Health::Down {
            retry_at: Instant::now() + RETRY_INTERVAL,
        };
        // Whatever broke one connection has probably broken the others.
        state.idle.clear();
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
