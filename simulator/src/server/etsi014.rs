//! ETSI GS QKD 014: a KME's HTTP server.

use std::{
    future::poll_fn,
    io,
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
    task::Poll,
};

use http_body_util::{BodyExt, Limited};
use hyper::{
    Request,
    body::{Bytes, Incoming},
    header::{AUTHORIZATION, HeaderValue, LOCATION, SERVER},
    http::request::Parts,
    server::conn::http1,
    service::service_fn,
};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};

use super::folding::{Folding, TO_FOLD};
use crate::{
    Fault,
    etsi014::{
        reply::{Refusal, Reply, reply},
        request::{Route, Target},
        routes,
    },
    fault::OVERSIZED_BYTES,
    ledger::SiteIndex,
    network::{InUse, Network, State},
    tls::Caller,
};

const MAX_REQUEST_BYTES: usize = 1 << 20;
const RUBBISH: &[u8] = b"{\"keys\":[{\xff\x00\x1b[2J%s%n";

/// Serves one connection until either end closes it.
pub(super) async fn serve(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    network: &Arc<Network>,
    site: SiteIndex,
    caller: Caller,
) -> io::Result<()> {
    let connection = Arc::new(Connection {
        network: network.clone(),
        site,
        caller,
        requests: AtomicU64::new(0),
        closing: AtomicBool::new(false),
    });
    let service = service_fn(|request| connection.clone().handle(request));
    let stream = TokioIo::new(Folding(stream));
    let mut served = pin!(http1::Builder::new().serve_connection(stream, service));
    poll_fn(|context| match served.as_mut().poll(context) {
        // Close silently once hyper has written the reply and waits again. hyper's own ways to
        // close would announce it in a header.
        Poll::Pending if connection.closing.load(Ordering::Relaxed) => Poll::Ready(Ok(())),
        progress => progress.map_err(io::Error::other),
    })
    .await
}

struct Connection {
    network: Arc<Network>,
    site: SiteIndex,
    caller: Caller,
    requests: AtomicU64,
    closing: AtomicBool,
}

impl Connection {
    /// An error closes the connection without a reply.
    async fn handle(self: Arc<Self>, request: Request<Incoming>) -> io::Result<Reply> {
        let kept = self.requests.fetch_add(1, Ordering::Relaxed) > 0;
        if kept && self.strikes(Fault::DropsKeptConnections) {
            return Err(io::ErrorKind::ConnectionAborted.into());
        }
        let (head, body) = request.into_parts();
        let target = Target::parse(head.uri.path(), &self.network.spec.url_prefix);
        self.count(target.as_ref().map(|target| target.route));
        let body = Limited::new(body, MAX_REQUEST_BYTES).collect().await;
        let body = body.ok().map(|body| body.to_bytes());
        let accepted = self.network.state().ledger.kmes[self.site].accept_http();
        if let Err(by) = accepted {
            return Ok(Refusal::TurnedAway(by).into_reply(self.network.spec.profile));
        }
        let call = InUse::call(&self.network, self.site);
        self.hang(target.as_ref()).await;

        let queues = self.network.queues(self.site);
        let work = async move {
            let _call = call;
            self.network.hold_request(self.site).await;
            self.answer(&head, target, body)
        };
        match queues {
            // A task of its own is not cancelled when the caller closes the connection.
            true => tokio::spawn(work).await?,
            false => work.await,
        }
    }

    /// Holds a request that the KME hangs on. It takes no place in the queue meanwhile.
    async fn hang(&self, target: Option<&Target>) {
        let for_keys = target.is_none_or(|target| target.route != Route::Status);
        if for_keys && self.strikes(Fault::HangsOnKeys) {
            std::future::pending::<()>().await;
        }
        let Some(Target { peer, .. }) = target else {
            return;
        };
        self.network
            .hold_during(self.site, Fault::HangsOnLink(peer.clone()))
            .await;
        if for_keys {
            self.network
                .hold_during(self.site, Fault::HangsOnLinkKeys(peer.clone()))
                .await;
        }
    }

    /// Does the work of a request. It has no `body` if that was too large.
    fn answer(
        &self,
        head: &Parts,
        target: Option<Target>,
        body: Option<Bytes>,
    ) -> io::Result<Reply> {
        let route = target.as_ref().map(|target| target.route);
        let mut reply = self.faulty_reply(head).unwrap_or_else(|| {
            let answer = self.admit(head).and_then(|()| {
                let body =
                    body.ok_or_else(|| Refusal::bad_request("a request may be at most 1 MiB"));
                let target = target.ok_or(Refusal::NoSuchRoute)?;
                let State { ledger, keys, .. } = &mut *self.network.state();
                routes::answer(ledger, keys, self.site, &target, head, &body?)
            });
            match answer {
                Ok(json) => reply(200, "application/json", json),
                Err(refusal) => refusal.into_reply(self.network.spec.profile),
            }
        });
        // A status never loses its reply, so that `--times` counts only calls that cost a key.
        if route != Some(Route::Status) && self.strikes(Fault::LostReply) {
            return Err(io::ErrorKind::ConnectionAborted.into());
        }
        if self.strikes(Fault::FoldsHeaders) {
            let server = HeaderValue::from_static(TO_FOLD);
            reply.headers_mut().insert(SERVER, server);
        }
        self.closing
            .store(self.strikes(Fault::ClosesConnections), Ordering::Relaxed);
        Ok(reply)
    }

    fn count(&self, route: Option<Route>) {
        let requests = &mut self.network.state().ledger.kmes[self.site].counts.requests;
        *match route {
            Some(Route::Status) => &mut requests.status,
            Some(Route::EncKeys) => &mut requests.enc_keys,
            Some(Route::DecKeys) => &mut requests.dec_keys,
            None => &mut requests.other,
        } += 1;
    }

    fn faulty_reply(&self, head: &Parts) -> Option<Reply> {
        if self.strikes(Fault::Rubbish) {
            Some(reply(200, "application/json", RUBBISH))
        } else if self.strikes(Fault::Oversized) {
            Some(reply(200, "application/json", vec![b' '; OVERSIZED_BYTES]))
        } else if self.strikes(Fault::Redirect) {
            let mut moved = reply(307, "text/plain", "moved");
            let location = format!("/moved{}", head.uri.path());
            moved.headers_mut().insert(LOCATION, location.parse().ok()?);
            Some(moved)
        } else {
            None
        }
    }

    fn admit(&self, head: &Parts) -> Result<(), Refusal> {
        if self.caller == Caller::Untrusted || self.strikes(Fault::RefusesClients) {
            return Err(Refusal::Certificate);
        }
        let bearer = head
            .headers
            .get(AUTHORIZATION)
            .and_then(|value| value.to_str().ok());
        let bearer = bearer.and_then(|value| value.strip_prefix("Bearer "));
        let token = self.network.spec.token.as_deref();
        if self.caller == Caller::Foreign || (token.is_some() && bearer != token) {
            return Err(Refusal::Unauthorized);
        }
        match self.strikes(Fault::Unavailable) {
            true => Err(Refusal::Unavailable),
            false => Ok(()),
        }
    }

    fn strikes(&self, fault: Fault) -> bool {
        self.network.strikes(self.site, fault)
    }
}
