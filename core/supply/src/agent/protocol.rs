//! The messages on the agent's socket.
//!
//! A connection carries one request and one reply at a time. Integers are big-endian.
//!
//! ```text
//! frame = length of the rest (4 bytes) || version (1 byte, = 1) || kind (1 byte) || body
//! hello = the group's code point (2 bytes) || share digest (32 bytes; zeros in the paper's groups)
//! ```
//!
//! | Kind | Request | Body | Reply |
//! |---|---|---|---|
//! | 1 | Start | hello | Started |
//! | 2 | Answer | hello, the client's suffix | Key |
//! | 3 | Finish | hello, length of the client's suffix (2 bytes), that suffix, the server's suffix | Key |
//! | 4 | Status | empty | Status |
//! | 5 | On terms | Flags (1 byte): 1 if hellos are retransmitted, 2 if keys must be fresh; the number of only-peers (1 byte); each with a byte of length before it; the kind and body of another request | That request's |
//! | 6 | Reload | empty; only from root or the agent's user | Reloaded |
//! | 7 | Tunnel | JSON with `peer`, `name`, `due` and `expiry`, for the metrics; likewise | Noted |
//!
//! | Kind | Reply | Body |
//! |---|---|---|
//! | 129 | Started | 1 if keys are reserved, else 0 (1 byte); the client's suffix |
//! | 130 | Key | The QKD key (32 bytes); after Answer, the server's suffix |
//! | 132 | Status | JSON, as `qkdkem status --json` prints it |
//! | 134 | Reloaded | 0 if a KME's credentials were refused, else 1 (1 byte); lines of UTF-8 for the operator |
//! | 135 | Noted | empty |
//! | 255 | Failed | The reason's code (1 byte); its detail in UTF-8 |
//!
//! What Start reserves belongs to its connection, so Finish follows on the same one. Any other request,
//! or the end of the connection, releases it.
//!
//! Kind 5 is used only if there are terms to state. An agent of 0.2 refuses it. A service with only-peers
//! then fails, and one that only retransmits sends the plain request.

pub use qkdkem_engine::Hello;
pub use qkdkem_engine::Terms;
use qkdkem_hybrid::{Group, KEY_ONLY, QKD_KEY_LEN, ShareDigest};
use zeroize::Zeroizing;

use crate::{Error, Reason};

const VERSION: u8 = 1;
/// The kind of a message that holds terms, and then a request. An agent that does not know it
/// refuses it, and so cannot overlook the terms.
const ON_TERMS: u8 = 5;
/// The most bytes in a request: two trailers, and as much again for the rest.
pub const MAX_REQUEST: usize = 32 << 10;
/// The most bytes in a reply. A status takes a few thousand for each active peer.
pub const MAX_REPLY: usize = 128 << 20;

/// From a provider or the `qkdkem` command.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Request<'a> {
    /// Make the suffix of a hello.
    Start(&'static Group, ShareDigest),
    /// Answer this hello.
    Answer(Hello<'a>),
    /// Give the key for this hello and the suffix of its reply.
    Finish(Hello<'a>, &'a [u8]),
    /// Describe yourself.
    Status,
    /// Read your settings and credentials again.
    Reload,
    /// Put this JSON about a tunnel into your metrics.
    Tunnel(&'a [u8]),
}

/// From the agent.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reply<'a> {
    /// A hello's suffix, and whether the connection now holds keys for it.
    Started(&'a [u8], bool),
    /// A key, and for a server the suffix of its reply.
    Key(&'a [u8; QKD_KEY_LEN], &'a [u8]),
    /// JSON.
    Status(&'a [u8]),
    /// What the operator should know of a reload that was taken, and whether no credentials were refused.
    Reloaded(&'a str, bool),
    /// A tunnel's report was taken.
    Noted,
    /// A reason and its detail.
    Failed(Reason, &'a str),
}

impl<'a> Request<'a> {
    /// The whole frame.
    pub fn encode(&self) -> Zeroizing<Vec<u8>> {
        let head = |group: &Group, digest: &ShareDigest| {
            [&group.code_point.to_be_bytes()[..], &digest.0].concat()
        };
        match self {
            Self::Start(group, digest) => frame(1, &[&head(group, digest)]),
            Self::Answer(hello) => frame(2, &[&head(hello.group, &hello.digest), hello.suffix]),
            Self::Finish(hello, reply) => {
                let len = (hello.suffix.len() as u16).to_be_bytes();
                frame(
                    3,
                    &[&head(hello.group, &hello.digest), &len, hello.suffix, reply],
                )
            }
            Self::Status => frame(4, &[]),
            Self::Reload => frame(6, &[]),
            Self::Tunnel(json) => frame(7, &[json]),
        }
    }

    /// The whole frame, for a service with these terms.
    pub fn encode_on(&self, terms: &Terms) -> Zeroizing<Vec<u8>> {
        let plain = self.encode();
        if *terms == Terms::default() {
            return plain;
        }
        let flags = u8::from(terms.retransmits) | u8::from(terms.is_fresh) << 1;
        let mut head = vec![flags, terms.only_peers.len() as u8];
        for peer in &*terms.only_peers {
            head.push(peer.len() as u8);
            head.extend_from_slice(peer.as_bytes());
        }
        frame(ON_TERMS, &[&head, &plain[5..]])
    }

    /// Parses a frame's payload.
    pub fn decode(payload: &'a [u8]) -> Result<(Self, Terms), Error> {
        let request = match open(payload)? {
            (ON_TERMS, body) => Self::body_on_terms(body),
            (kind, body) => Self::body(kind, body).map(|it| (it, Terms::default())),
        };
        request.ok_or_else(malformed)
    }

    fn body_on_terms(mut body: &'a [u8]) -> Option<(Self, Terms)> {
        let (&[flags @ 0..=3, count], rest) = body.split_first_chunk()? else {
            return None;
        };
        body = rest;
        let peer = |_| {
            let len = *body.split_off_first()?;
            let name = body.split_off(..usize::from(len))?;
            Some(str::from_utf8(name).ok()?.into())
        };
        let terms = Terms {
            only_peers: (0..count).map(peer).collect::<Option<_>>()?,
            retransmits: flags & 1 != 0,
            is_fresh: flags & 2 != 0,
        };
        let (kind, body) = body.split_first().filter(|_| terms != Terms::default())?;
        Some((Self::body(*kind, body)?, terms))
    }

    fn body(kind: u8, body: &'a [u8]) -> Option<Self> {
        match (kind, body) {
            (4, []) => return Some(Self::Status),
            (6, []) => return Some(Self::Reload),
            (7, json) => return Some(Self::Tunnel(json)),
            _ => {}
        }
        let (code_point, body) = body.split_first_chunk()?;
        let code_point = u16::from_be_bytes(*code_point);
        let key_only = (code_point == KEY_ONLY.code_point).then_some(&KEY_ONLY);
        let (digest, body) = body.split_first_chunk()?;
        let group = Group::with_code_point(code_point).or(key_only)?;
        let digest = ShareDigest(*digest);
        let hello = |suffix| Hello {
            group,
            digest,
            suffix,
        };
        match kind {
            1 => body.is_empty().then_some(Self::Start(group, digest)),
            2 => Some(Self::Answer(hello(body))),
            3 => {
                let (len, body) = body.split_first_chunk()?;
                let (suffix, reply) = body.split_at_checked(u16::from_be_bytes(*len).into())?;
                Some(Self::Finish(hello(suffix), reply))
            }
            _ => None,
        }
    }
}

impl<'a> Reply<'a> {
    /// The whole frame.
    pub fn encode(&self) -> Zeroizing<Vec<u8>> {
        match *self {
            Self::Started(suffix, holds) => frame(129, &[&[holds.into()], suffix]),
            Self::Key(key, suffix) => frame(130, &[key, suffix]),
            Self::Status(json) => frame(132, &[json]),
            Self::Reloaded(text, is_whole) => frame(134, &[&[is_whole.into()], text.as_bytes()]),
            Self::Noted => frame(135, &[]),
            Self::Failed(reason, detail) => frame(255, &[&[reason as u8], detail.as_bytes()]),
        }
    }

    /// Parses a frame's payload.
    pub fn decode(payload: &'a [u8]) -> Result<Self, Error> {
        let reply = match open(payload)? {
            (129, [holds @ (0 | 1), suffix @ ..]) => Some(Self::Started(suffix, *holds == 1)),
            (130, body) => body
                .split_first_chunk()
                .map(|(key, suffix)| Self::Key(key, suffix)),
            (132, json) => Some(Self::Status(json)),
            (134, [is_whole @ (0 | 1), text @ ..]) => {
                let text = str::from_utf8(text).ok();
                text.map(|text| Self::Reloaded(text, *is_whole == 1))
            }
            (135, []) => Some(Self::Noted),
            (255, [code, detail @ ..]) => {
                // A newer agent may have reasons that we lack. Its text still says what they are.
                let reason = Reason::from_code(*code).unwrap_or(Reason::Internal);
                str::from_utf8(detail)
                    .ok()
                    .map(|detail| Self::Failed(reason, detail))
            }
            _ => None,
        };
        reply.ok_or_else(malformed)
    }
}

/// The length of the payload that follows a frame's first four bytes.
pub fn payload_len(header: [u8; 4], limit: usize) -> Result<usize, Error> {
    match u32::from_be_bytes(header) as usize {
        len if len <= limit => Ok(len),
        len => Err(refused(&format!(
            "a message of {len} bytes is over the limit of {limit}"
        ))),
    }
}

fn frame(kind: u8, parts: &[&[u8]]) -> Zeroizing<Vec<u8>> {
    let len = 2 + parts.iter().map(|part| part.len()).sum::<usize>();
    // Sized once, since growing would leave an unwiped copy of a key.
    let mut frame = Zeroizing::new(Vec::with_capacity(4 + len));
    frame.extend((len as u32).to_be_bytes());
    frame.extend([VERSION, kind]);
    parts.iter().for_each(|part| frame.extend_from_slice(part));
    frame
}

fn open(payload: &[u8]) -> Result<(u8, &[u8]), Error> {
    match payload {
        [VERSION, kind, body @ ..] => Ok((*kind, body)),
        [other, _, ..] => Err(refused(&format!(
            "a message has version {other}, and this end speaks {VERSION}"
        ))),
        _ => Err(malformed()),
    }
}

pub(super) fn malformed() -> Error {
    refused("a message is malformed, or names an unknown group")
}

fn refused(what: &str) -> Error {
    Error::new(
        Reason::AgentRefused,
        format!("{what}; run the module and the agent from the same release"),
    )
}
