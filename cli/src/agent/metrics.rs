//! `GET /metrics` and `GET /health`, on a thread of its own so that a scrape never holds up a key.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;
use std::{io, thread};

use http_body_util::Full;
use hyper::body::{Bytes, Incoming};
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use qkdkem_supply::agent::Agent;
use tokio::net::TcpListener;
use tokio::sync::Semaphore;

/// Further connections wait their turn.
const MAX_CONNECTIONS: usize = 16;
const MAX_REQUEST_BYTES: usize = 16 << 10;
const CONNECTION_LIFETIME: Duration = Duration::from_secs(10);

/// Starts serving, and returns the address that was bound.
pub(super) fn serve(agent: Arc<Agent>, address: SocketAddr) -> io::Result<SocketAddr> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let listener = runtime.block_on(TcpListener::bind(address))?;
    let bound = listener.local_addr()?;
    thread::Builder::new().spawn(move || runtime.block_on(accept(listener, agent)))?;
    Ok(bound)
}

async fn accept(listener: TcpListener, agent: Arc<Agent>) {
    let places = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    while let Ok(place) = places.clone().acquire_owned().await {
        let Ok((stream, _)) = listener.accept().await else {
            tokio::time::sleep(Duration::from_millis(50)).await;
            continue;
        };
        let agent = agent.clone();
        let service = service_fn(move |request| {
            std::future::ready(Ok::<_, Infallible>(respond(&agent, &request)))
        });
        let connection = http1::Builder::new()
            .keep_alive(false)
            .max_buf_size(MAX_REQUEST_BYTES)
            .serve_connection(TokioIo::new(stream), service);
        tokio::spawn(async move {
            // A scraper that goes wrong has its own log.
            let _ = tokio::time::timeout(CONNECTION_LIFETIME, connection).await;
            drop(place);
        });
    }
}

fn respond(agent: &Agent, request: &Request<Incoming>) -> Response<Full<Bytes>> {
    let (status, body) = match (request.method(), request.uri().path()) {
        (&Method::GET | &Method::HEAD, "/metrics") => (StatusCode::OK, agent.metrics_text()),
        (&Method::GET | &Method::HEAD, "/health") => health(agent, request.uri().query()),
        _ => (
            StatusCode::NOT_FOUND,
            "The routes are GET /metrics and GET /health.\n".into(),
        ),
    };
    let mut response = Response::new(body.into());
    *response.status_mut() = status;
    let text = HeaderValue::from_static("text/plain; version=0.0.4; charset=utf-8");
    response.headers_mut().insert(CONTENT_TYPE, text);
    response
}

fn health(agent: &Agent, query: Option<&str>) -> (StatusCode, String) {
    let query = Vec::from_iter(form_urlencoded::parse(query.unwrap_or_default().as_bytes()));
    let peer = match &query[..] {
        [] => None,
        [(name, peer)] if name == "peer" => Some(&**peer),
        // A check that is misspelt must not pass because another peer is served.
        _ => {
            return (
                StatusCode::BAD_REQUEST,
                "The only query is ?peer=ID.\n".into(),
            );
        }
    };
    let status = agent.health();
    let (code, verdict) = match status.check(peer) {
        Ok(()) => (StatusCode::OK, "ok".into()),
        Err(obstacle) => (StatusCode::SERVICE_UNAVAILABLE, obstacle),
    };
    let others = peer.map_or_else(|| status.unserved(), |_| String::new());
    (
        code,
        format!("{verdict}\nqkdkem {}\n{others}", status.version),
    )
}
