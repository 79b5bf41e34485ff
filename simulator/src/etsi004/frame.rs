//! ETSI GS QKD 004 on the wire, in the format of QUBIP's server.

use uuid::Uuid;

pub(crate) const HEADER_BYTES: usize = 8;
pub(crate) const MAX_PAYLOAD_BYTES: usize = 4096;

pub(crate) const OPEN_CONNECT: u8 = 2;
pub(crate) const GET_KEY: u8 = 4;
pub(crate) const CLOSE: u8 = 8;

const VERSION: [u8; 3] = [1, 0, 1];
const MIMETYPE_BYTES: usize = 256;

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum Status {
    Success = 0,
    PeerNotYetConnected = 1,
    NotEnoughKey = 2,
    PeerNotConnected = 3,
    NoQkdConnection = 4,
    KsidInUse = 5,
    Timeout = 6,
    QosNotMet = 7,
    MetadataTooSmall = 8,
}

#[derive(Clone, Debug, Eq, PartialEq)]
pub(crate) struct Qos {
    pub(crate) chunk_bytes: u32,
    pub(crate) max_bps: u32,
    pub(crate) min_bps: u32,
    pub(crate) jitter: u32,
    pub(crate) priority: u32,
    pub(crate) timeout_ms: u32,
    pub(crate) ttl_s: u32,
    pub(crate) mimetype: Vec<u8>,
}

pub(crate) struct Open {
    pub(crate) source: String,
    pub(crate) destination: String,
    pub(crate) qos: Qos,
    pub(crate) ksid: Uuid,
}

pub(crate) enum Request {
    Open(Open),
    GetKey {
        ksid: Uuid,
        index: u32,
        metadata_capacity: u32,
    },
    Close(Uuid),
}

pub(crate) enum Response {
    Status(Status),
    Stream {
        status: Status,
        qos: Qos,
        ksid: Uuid,
    },
    Key {
        index: u32,
        key: Vec<u8>,
        metadata: Vec<u8>,
    },
    MetadataNeeds(usize),
}

impl Request {
    /// `None` unless the payload is exactly one request of a known kind.
    pub(crate) fn parse(kind: u8, payload: &[u8]) -> Option<Self> {
        let mut rest = Reader(payload);
        let request = match kind {
            OPEN_CONNECT => Self::Open(Open {
                source: rest.text()?,
                destination: rest.text()?,
                qos: rest.qos()?,
                ksid: rest.ksid()?,
            }),
            GET_KEY => Self::GetKey {
                ksid: rest.ksid()?,
                index: rest.u32()?,
                metadata_capacity: rest.u32()?,
            },
            CLOSE => Self::Close(rest.ksid()?),
            _ => return None,
        };
        rest.0.is_empty().then_some(request)
    }
}

impl Response {
    pub(crate) fn payload(&self) -> Vec<u8> {
        let words = |words: &[u32]| {
            words
                .iter()
                .flat_map(|word| word.to_be_bytes())
                .collect::<Vec<_>>()
        };
        match self {
            Self::Status(status) => words(&[*status as u32]),
            Self::Stream { status, qos, ksid } => {
                let mut mimetype = qos.mimetype.clone();
                mimetype.resize(MIMETYPE_BYTES, 0);
                let head = words(&[
                    *status as u32,
                    qos.chunk_bytes,
                    qos.max_bps,
                    qos.min_bps,
                    qos.jitter,
                    qos.priority,
                    qos.timeout_ms,
                    qos.ttl_s,
                ]);
                [&head[..], &mimetype, ksid.as_bytes()].concat()
            }
            Self::Key {
                index,
                key,
                metadata,
            } => {
                let head = words(&[Status::Success as u32, *index, key.len() as u32]);
                [&head[..], key, &words(&[metadata.len() as u32]), metadata].concat()
            }
            Self::MetadataNeeds(len) => words(&[Status::MetadataTooSmall as u32, *len as u32]),
        }
    }
}

/// The kind and payload length in a header. The version is ignored, as QUBIP's server ignores it.
pub(crate) fn parse_header([_, _, _, kind, len @ ..]: [u8; HEADER_BYTES]) -> (u8, usize) {
    (kind, u32::from_be_bytes(len) as usize)
}

/// The whole reply to a request of `kind`.
pub(crate) fn reply(kind: u8, payload: &[u8]) -> Vec<u8> {
    [
        &VERSION[..],
        &[kind + 1],
        &(payload.len() as u32).to_be_bytes(),
        payload,
    ]
    .concat()
}

struct Reader<'a>(&'a [u8]);

impl Reader<'_> {
    fn array<const N: usize>(&mut self) -> Option<[u8; N]> {
        let (head, rest) = self.0.split_first_chunk()?;
        self.0 = rest;
        Some(*head)
    }

    fn u32(&mut self) -> Option<u32> {
        self.array().map(u32::from_be_bytes)
    }

    fn ksid(&mut self) -> Option<Uuid> {
        self.array().map(Uuid::from_bytes)
    }

    fn text(&mut self) -> Option<String> {
        let end = self.0.iter().position(|&byte| byte == 0)?;
        let text = str::from_utf8(&self.0[..end]).ok()?.to_owned();
        self.0 = &self.0[end + 1..];
        Some(text)
    }

    fn qos(&mut self) -> Option<Qos> {
        Some(Qos {
            chunk_bytes: self.u32()?,
            max_bps: self.u32()?,
            min_bps: self.u32()?,
            jitter: self.u32()?,
            priority: self.u32()?,
            timeout_ms: self.u32()?,
            ttl_s: self.u32()?,
            mimetype: self
                .array::<MIMETYPE_BYTES>()?
                .into_iter()
                .take_while(|&b| b != 0)
                .collect(),
        })
    }
}
