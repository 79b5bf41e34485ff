//! The connections to one address of a 004 KME.

use std::sync::Mutex;
use std::time::Instant;

use tokio::time::timeout_at;
use zeroize::Zeroizing;

use super::qubip::Request;
use crate::link::{
    Connection, Dialer, MAX_IDLE_CONNECTIONS, MAX_IDLE_TIME, Outcome, Transport, timed_out,
};
use crate::{Error, LinkInfo, lock};

pub(super) struct Frames {
    dialer: Dialer,
    /// Each with the time of its last use, the newest last.
    idle: Mutex<Vec<(Connection, Instant)>>,
}

impl Transport for Frames {
    type Request = Request;
    type Reply = Zeroizing<Vec<u8>>;

    fn new(dialer: Dialer) -> Self {
        Self {
            dialer,
            idle: Mutex::default(),
        }
    }

    async fn exchange(
        &self,
        request: &Request,
        reuse: bool,
        connect_by: Instant,
        reply_by: Instant,
    ) -> Outcome<Self::Reply> {
        let kept = self.take_kept(reuse);
        let (reused, mut peer_not_after) = (kept.is_some(), None);
        let result = async {
            let connection = match kept {
                Some(connection) => connection,
                None => self.dialer.open(connect_by).await?,
            };
            peer_not_after = connection.info.certificate.as_ref().map(|it| it.not_after);
            self.transfer(connection, request, reply_by).await
        };
        Outcome {
            result: result.await,
            reused,
            peer_not_after,
        }
    }

    fn close_idle(&self) {
        lock(&self.idle).clear();
    }
}

impl Frames {
    /// Opens a connection, keeps it for the next request and describes it.
    pub(super) async fn connect(&self, deadline: Instant) -> Result<LinkInfo, Error> {
        let connection = self.dialer.open(deadline).await?;
        let info = connection.info.clone();
        self.keep(connection);
        Ok(info)
    }

    async fn transfer(
        &self,
        mut connection: Connection,
        request: &Request,
        deadline: Instant,
    ) -> Result<Zeroizing<Vec<u8>>, Error> {
        let target = &self.dialer.target;
        let outcome = timeout_at(deadline.into(), request.exchange(connection.io())).await;
        connection.wipe();
        let payload = outcome
            .map_err(|_| timed_out(target, "answer").spent(true))?
            .map_err(|error| connection.explain(target, &error))??;
        connection.has_answered = true;
        if connection.is_drained() {
            self.keep(connection);
        }
        Ok(payload)
    }

    fn take_kept(&self, reuse: bool) -> Option<Connection> {
        let mut idle = lock(&self.idle);
        idle.retain(|(_, since)| reuse && since.elapsed() < MAX_IDLE_TIME);
        std::iter::from_fn(|| Some(idle.pop()?.0)).find(Connection::is_quiet)
    }

    fn keep(&self, connection: Connection) {
        let mut idle = lock(&self.idle);
        if idle.len() < MAX_IDLE_CONNECTIONS {
            idle.push((connection, Instant::now()));
        }
    }
}
