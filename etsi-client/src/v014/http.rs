//! One HTTP request and its reply.

use std::time::SystemTime;

use bytes::Bytes;
use percent_encoding::percent_decode_str;
use reqwest::header::{self, HeaderValue};
use reqwest::tls::TlsInfo;
use reqwest::{Client, StatusCode, Version};
use tower::BoxError;
use zeroize::{Zeroize, Zeroizing};

use super::address::ROUTES;
use super::refusal::{Call, refusal_of};
use crate::Error;
use crate::link::{self, Target};
use crate::tls::CertificateInfo;

/// The largest reply body, in bytes.
pub const MAX_REPLY_LEN: usize = 1 << 20;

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

/// A whole reply, with the little that its head tells us.
pub(super) struct Response {
    reply: Reply,
    /// Whether the KME means to keep the connection open.
    pub(super) keeps_alive: bool,
    tls: Option<TlsInfo>,
}

impl link::Request for Request {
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
    pub(super) async fn send(
        &self,
        client: &Client,
        target: &Target,
    ) -> Result<Response, BoxError> {
        let (prefix, route) = (&target.path, self.call.route());
        let url = format!(
            "https://{target}{prefix}{ROUTES}/{}/{route}{}",
            self.peer, self.query
        );
        let mut request = match &self.body {
            Some(json) => client
                .post(url)
                .header(header::CONTENT_TYPE, "application/json")
                .body(json.clone()),
            None => client.get(url),
        };
        if let Some(authorization) = &self.authorization {
            request = request.header(header::AUTHORIZATION, authorization);
        }
        let request = request.header(header::ACCEPT, "application/json");
        Response::read(self, request.send().await?).await
    }

    /// The names and IDs that it sends, as text.
    fn asked(&self) -> String {
        let url = format!("{} {}", self.peer, self.query);
        let body = String::from_utf8_lossy(self.body.as_deref().unwrap_or_default());
        format!("{} {body}", percent_decode_str(&url).decode_utf8_lossy())
    }
}

impl Response {
    async fn read(request: &Request, mut response: reqwest::Response) -> Result<Self, BoxError> {
        let (status, headers) = (response.status(), response.headers());
        let challenged =
            status == StatusCode::UNAUTHORIZED && headers.contains_key(header::WWW_AUTHENTICATE);
        let is_framed = headers.contains_key(header::CONTENT_LENGTH)
            || headers.contains_key(header::TRANSFER_ENCODING);
        let closing = headers.get_all(header::CONNECTION).iter().any(|value| {
            let value = value.to_str().unwrap_or_default();
            value.to_ascii_lowercase().contains("close")
        });
        let keeps_alive = is_framed && !closing && response.version() == Version::HTTP_11;
        let tls = response.extensions_mut().remove();

        let body = read_body(response, is_framed).await?;
        let reply = match status.is_success() {
            true => Ok(body),
            false => Err(refusal_of(
                request.call,
                &request.asked(),
                status.as_u16(),
                challenged,
                &body,
            )),
        };
        Ok(Self {
            reply,
            keeps_alive,
            tls,
        })
    }

    /// When the certificate of the KME that sent it expires.
    pub(super) fn peer_not_after(&self) -> Option<SystemTime> {
        Some(CertificateInfo::from_der(self.tls.as_ref()?.peer_certificate()?)?.not_after)
    }

    /// Fails if a proxy has lost its KME, since another address may do better.
    pub(super) fn into_reply(self) -> Result<Reply, Error> {
        match self.reply {
            Err(error) if matches!(error.status(), Some(502 | 504)) => Err(error),
            reply => Ok(reply),
        }
    }
}

/// `is_framed` is whether the reply says where its body ends, other than by hanging up.
async fn read_body(
    response: reqwest::Response,
    is_framed: bool,
) -> Result<Zeroizing<Vec<u8>>, BoxError> {
    // In this order the chunks are dropped last, after the headers that share their buffer.
    let (mut chunks, mut response) = (Chunks::default(), response);
    let mut len = 0_u64;
    while len.saturating_add(response.content_length().unwrap_or(0)) <= MAX_REPLY_LEN as u64 {
        match response.chunk().await {
            Ok(Some(chunk)) => {
                // Each chunk keeps a part of hyper's buffer alive, so it counts as at least 16
                // bytes.
                len += chunk.len().max(16) as u64;
                chunks.0.push(chunk);
            }
            Err(error) if is_framed || len == 0 => return Err(error.into()),
            // Python's servers, for one, hang up without TLS's close_notify. A body that was cut
            // short is still noticed, since it is then not JSON.
            Ok(None) | Err(_) => return Ok(Zeroizing::new(chunks.0.concat())),
        }
    }
    Err(Error::bad_reply("is larger than 1 MiB").into())
}

/// A body as hyper hands it over: views into its read buffers, which are wiped on drop
/// unless hyper still reads into them.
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
