//! QUBIP's wire format: a header of version, type and length, then big-endian fields.

use std::io;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use zeroize::Zeroizing;

use super::{Chunk, GetKeyReply, OpenReply, Qos, Status, StreamId};
use crate::error::quote;
use crate::link::{self, Io};
use crate::{Error, KeyBytes};

/// The largest payload of a reply, in bytes.
pub const MAX_FRAME_LEN: usize = 128 << 10;

const VERSION: [u8; 3] = [1, 0, 1];
// The type of each reply is that of its request plus one.
const OPEN_CONNECT: u8 = 2;
const GET_KEY: u8 = 4;
const CLOSE: u8 = 8;
const MIMETYPE_LEN: usize = 256;
const MAX_URI_LEN: usize = 1024;

pub(super) struct Request {
    kind: u8,
    payload: Vec<u8>,
    /// How long past the deadline to wait for the reply.
    pub(super) grace: Duration,
}

impl Request {
    pub(super) fn open(
        source: &str,
        destination: &str,
        qos: &Qos,
        id: Option<StreamId>,
    ) -> Result<Self, Error> {
        if id == Some(StreamId::NIL) {
            let cause = "an all-zero stream ID would make the KME open a new stream";
            return Err(Error::config(
                cause,
                "pass the ID that the peer got, or none",
            ));
        }
        let mut payload = Vec::new();
        for uri in [source, destination] {
            payload.extend(c_string(uri, MAX_URI_LEN)?);
            payload.push(0);
        }
        let numbers = [
            qos.key_chunk_size,
            qos.max_bps,
            qos.min_bps,
            qos.jitter,
            qos.priority,
            qos.timeout_ms,
            qos.ttl_s,
        ];
        payload.extend(numbers.into_iter().flat_map(u32::to_be_bytes));
        let mimetype = c_string(&qos.metadata_mimetype, MIMETYPE_LEN - 1)?;
        payload.extend(mimetype.iter().chain(&[0; MIMETYPE_LEN]).take(MIMETYPE_LEN));
        payload.extend(id.unwrap_or(StreamId::NIL).0);
        Ok(Self::new(OPEN_CONNECT, payload))
    }

    pub(super) fn get_key(id: StreamId, index: u32, capacity: u32) -> Self {
        Self::new(
            GET_KEY,
            [&id.0[..], &index.to_be_bytes(), &capacity.to_be_bytes()].concat(),
        )
    }

    pub(super) fn close(id: StreamId) -> Self {
        Self::new(CLOSE, id.0.to_vec())
    }

    fn new(kind: u8, payload: Vec<u8>) -> Self {
        Self {
            kind,
            payload,
            grace: Duration::ZERO,
        }
    }

    /// Writes the request and reads its reply's payload, unless the header is wrong.
    pub(super) async fn exchange(
        &self,
        io: &mut dyn Io,
    ) -> io::Result<Result<Zeroizing<Vec<u8>>, Error>> {
        let len = (self.payload.len() as u32).to_be_bytes();
        io.write_all(&[&VERSION[..], &[self.kind], &len, &self.payload].concat())
            .await?;
        io.flush().await?;

        let mut head = [0; 8];
        io.read_exact(&mut head).await?;
        let mut payload = match header(head, self.kind + 1) {
            Ok(len) => Zeroizing::new(vec![0; len]),
            Err(error) => return Ok(Err(error)),
        };
        io.read_exact(&mut payload).await?;
        Ok(Ok(payload))
    }
}

impl link::Request for Request {
    fn is_repeatable(&self) -> bool {
        self.kind != OPEN_CONNECT
    }

    fn probe(&self) -> Self {
        Self::close(StreamId::NIL)
    }

    fn grace(&self) -> Duration {
        self.grace
    }
}

/// Checks the header of a reply that should be of type `expected`, and returns its payload's length.
pub fn header(bytes: [u8; 8], expected: u8) -> Result<usize, Error> {
    let [major, _, _, kind, len @ ..] = bytes;
    let len = u32::from_be_bytes(len) as usize;
    Err(Error::bad_reply(match major {
        1 if kind != expected => format!("is of type {kind}, not {expected}"),
        1 if len > MAX_FRAME_LEN => "is larger than 128 KiB".to_owned(),
        1 => return Ok(len),
        0x15 | 0x16 => "is TLS, so its address should begin with tls://".to_owned(),
        b'H' => "is HTTP, so it may offer ETSI 014 rather than 004".to_owned(),
        _ => "is not in version 1 of QUBIP's ETSI 004 format".to_owned(),
    }))
}

/// Parses the payload of a reply to OPEN_CONNECT.
pub fn open_reply(payload: &[u8]) -> Result<OpenReply, Error> {
    let mut fields = Fields(payload);
    let status = fields.number()?.into();
    if fields.0.is_empty() {
        return Ok(OpenReply {
            status,
            qos: None,
            id: None,
        });
    }
    let qos = Qos {
        key_chunk_size: fields.number()?,
        max_bps: fields.number()?,
        min_bps: fields.number()?,
        jitter: fields.number()?,
        priority: fields.number()?,
        timeout_ms: fields.number()?,
        ttl_s: fields.number()?,
        metadata_mimetype: {
            let padded = fields.bytes(MIMETYPE_LEN)?;
            String::from_utf8_lossy(padded.split(|&byte| byte == 0).next().unwrap_or(padded))
                .into_owned()
        },
    };
    let id = Some(StreamId(fields.array()?)).filter(|&id| id != StreamId::NIL);
    fields.end(OpenReply {
        status,
        qos: Some(qos),
        id,
    })
}

/// Parses the payload of a reply to GET_KEY.
pub fn get_key_reply(payload: &[u8]) -> Result<GetKeyReply, Error> {
    let mut fields = Fields(payload);
    let reply = match fields.number()?.into() {
        Status::Success => GetKeyReply::Key(Chunk {
            index: fields.number()?,
            key: KeyBytes::copy_from(fields.counted()?),
            metadata: fields.counted()?.to_vec(),
        }),
        Status::MetadataTooLarge => GetKeyReply::MetadataTooLarge {
            needed: fields.number()?,
        },
        status => return Ok(GetKeyReply::Failed(status)),
    };
    fields.end(reply)
}

/// Parses the payload of a reply to CLOSE.
pub fn close_reply(payload: &[u8]) -> Result<Status, Error> {
    let mut fields = Fields(payload);
    let status = fields.number()?.into();
    fields.end(status)
}

/// The unread rest of a payload.
struct Fields<'a>(&'a [u8]);

impl<'a> Fields<'a> {
    fn bytes(&mut self, len: usize) -> Result<&'a [u8], Error> {
        self.0
            .split_off(..len)
            .ok_or_else(|| Error::bad_reply("ends in the middle of a field"))
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N], Error> {
        let mut array = [0; N];
        array.copy_from_slice(self.bytes(N)?);
        Ok(array)
    }

    fn number(&mut self) -> Result<u32, Error> {
        self.array().map(u32::from_be_bytes)
    }

    fn counted(&mut self) -> Result<&'a [u8], Error> {
        let len = self.number()?;
        self.bytes(len as usize)
    }

    fn end<T>(self, parsed: T) -> Result<T, Error> {
        match self.0.len() {
            0 => Ok(parsed),
            extra => Err(Error::bad_reply(format_args!(
                "has {extra} bytes after its last field"
            ))),
        }
    }
}

fn c_string(text: &str, max_len: usize) -> Result<&[u8], Error> {
    if text.len() > max_len || text.contains('\0') {
        let cause = format!("{} cannot be sent to an ETSI 004 KME", quote(text));
        return Err(Error::config(
            cause,
            format_args!("use at most {max_len} bytes, none of them zero"),
        ));
    }
    Ok(text.as_bytes())
}
