//! One HTTP/1.1 exchange on a borrowed connection.
//!
//! hyper gets the connection for one request at a time and is polled in place. So no task
//! outlives a call, it is known whether a request was sent, and hyper's buffer can be wiped.

use std::error::Error as _;
use std::io;
use std::pin::pin;

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::body::Body;
use hyper::client::conn::http1;
use hyper::header::{self, HeaderMap, HeaderValue};
use hyper::{StatusCode, Version};
use hyper_util::rt::TokioIo;
use zeroize::{Zeroize, Zeroizing};

use super::address::ROUTES;
use super::refusal::{Call, refusal};
use crate::Error;
use crate::link::{self, Failure, Io, Target};

/// The largest reply body, in bytes.
pub const MAX_REPLY_LEN: usize = 1 << 20;
/// The largest reply header, in bytes.
const MAX_HEAD_LEN: usize = 64 << 10;

pub(super) struct Request {
    pub(super) call: Call,
    /// Percent-encoded.
    pub(super) peer: String,
    /// Empty, or with its question mark.
    pub(super) query: String,
    /// JSON, which makes it a POST.
    pub(super) body: Option<Bytes>,
    pub(super) authorization: Option<HeaderValue>,
}

/// The body of a successful reply, or the KME's refusal.
pub(super) type Reply = Result<Zeroizing<Vec<u8>>, Error>;

impl link::Request for Request {
    type Reply = Reply;

    async fn exchange(&self, io: &mut dyn Io, target: &Target) -> Result<(Reply, bool), Failure> {
        // Declared first, so that it is dropped after hyper has let go of its buffer.
        let mut chunks = Chunks::default();
        let (head, open) = self.transfer(io, target, &mut chunks).await?;
        let body = Zeroizing::new(chunks.0.concat());

        let closing = head
            .headers
            .get_all(header::CONNECTION)
            .iter()
            .any(|value| {
                value
                    .to_str()
                    .is_ok_and(|value| value.to_ascii_lowercase().contains("close"))
            });
        let reusable =
            open && !closing && head.version == Version::HTTP_11 && is_framed(&head.headers);
        if head.status.is_success() {
            return Ok((Ok(body), reusable));
        }
        let challenged = head.status == StatusCode::UNAUTHORIZED
            && head.headers.contains_key(header::WWW_AUTHENTICATE);
        let error = refusal(self.call, head.status.as_u16(), challenged, &body);
        match head.status {
            // A proxy has lost its KME: another address may do better.
            StatusCode::BAD_GATEWAY | StatusCode::GATEWAY_TIMEOUT => Err(error.into()),
            _ => Ok((Err(error), reusable)),
        }
    }

    fn is_repeatable(&self) -> bool {
        // A second dec_keys gets either the same key or "not found".
        self.call != Call::Draw
    }

    fn probe(&self) -> Self {
        Self {
            call: Call::Status,
            peer: self.peer.clone(),
            query: String::new(),
            body: None,
            authorization: self.authorization.clone(),
        }
    }
}

impl Request {
    /// Returns the reply's head, and whether hyper still considers the connection open.
    async fn transfer(
        &self,
        io: &mut dyn Io,
        target: &Target,
        chunks: &mut Chunks,
    ) -> Result<(hyper::http::response::Parts, bool), Failure> {
        let request = self.build(target)?;
        let (mut sender, connection) = http1::Builder::new()
            .title_case_headers(true)
            .max_buf_size(MAX_HEAD_LEN)
            .handshake(TokioIo::new(io))
            .await?;
        let mut reply = pin!(async {
            let (head, mut body) = sender.send_request(request).await?.into_parts();
            let mut len = 0;
            loop {
                if len as u64 + body.size_hint().lower().min(u32::MAX.into()) > MAX_REPLY_LEN as u64
                {
                    return Err(Failure::Reply(Error::bad_reply("is larger than 1 MiB")));
                }
                let frame = match body.frame().await.transpose().map_err(Failure::from) {
                    Ok(Some(frame)) => frame,
                    Ok(None) => return Ok(head),
                    // Python's servers, for one, hang up without TLS's close_notify. A body that
                    // was cut short is still noticed, since it is then not JSON.
                    Err(Failure::Io(_)) if len > 0 && !is_framed(&head.headers) => return Ok(head),
                    Err(failure) => return Err(failure),
                };
                if let Ok(data) = frame.into_data() {
                    // Each chunk keeps its part of hyper's buffer alive, so tiny ones count for more.
                    len += data.len().max(16);
                    chunks.0.push(data);
                }
            }
        });
        let ended = tokio::select! {
            biased;
            head = &mut reply => return Ok((head?, true)),
            ended = connection => ended,
        };
        // What hyper read before the connection ended is still to be had.
        match (reply.await, ended) {
            (Ok(head), _) => Ok((head, false)),
            (Err(Failure::Io(_)), Err(cause)) => Err(cause.into()),
            (Err(failure), _) => Err(failure),
        }
    }

    fn build(&self, target: &Target) -> Result<hyper::Request<Full<Bytes>>, Error> {
        let host = target.to_string();
        let mut request = hyper::Request::builder()
            .uri(format!(
                "{}{ROUTES}/{}/{}{}",
                target.path,
                self.peer,
                self.call.route(),
                self.query
            ))
            .header(header::HOST, host.strip_suffix(":443").unwrap_or(&host))
            .header(header::ACCEPT, "application/json")
            .header(
                header::USER_AGENT,
                concat!("etsi-client/", env!("CARGO_PKG_VERSION")),
            );
        if let Some(authorization) = &self.authorization {
            request = request.header(header::AUTHORIZATION, authorization);
        }
        if self.body.is_some() {
            request = request
                .method(hyper::Method::POST)
                .header(header::CONTENT_TYPE, "application/json");
        }
        request
            .body(Full::new(self.body.clone().unwrap_or_default()))
            .map_err(|e| {
                Error::config(
                    format_args!("no request can be made to the KME: {e}"),
                    "check its address",
                )
            })
    }
}

/// Whether a reply says where its body ends, other than by the end of the connection.
fn is_framed(headers: &HeaderMap) -> bool {
    headers.contains_key(header::CONTENT_LENGTH) || headers.contains_key(header::TRANSFER_ENCODING)
}

impl From<hyper::Error> for Failure {
    fn from(error: hyper::Error) -> Self {
        if error.is_parse() {
            return Error::bad_reply(format_args!("is not HTTP/1.1 ({error})")).into();
        }
        let cause = error
            .source()
            .and_then(|cause| cause.downcast_ref::<io::Error>());
        Self::Io(
            cause
                .map_or(io::ErrorKind::UnexpectedEof, io::Error::kind)
                .into(),
        )
    }
}

/// A body as hyper hands it over: views into its read buffers, which are wiped on drop.
#[derive(Default)]
struct Chunks(Vec<Bytes>);

impl Drop for Chunks {
    fn drop(&mut self) {
        // Only the last view of a buffer can be made mutable. It then claims the whole of it.
        for mut buffer in self
            .0
            .drain(..)
            .filter_map(|chunk| chunk.try_into_mut().ok())
        {
            buffer.clear();
            let _ = buffer.try_reclaim(buffer.capacity() + 1);
            buffer.spare_capacity_mut().zeroize();
        }
    }
}
