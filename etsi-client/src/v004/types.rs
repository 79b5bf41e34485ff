//! The standard's parameters, apart from any wire format.

use std::fmt;

use crate::KeyBytes;

/// A key stream's ID (KSID): the bytes of a UUID, public and the same at both ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct StreamId(pub [u8; 16]);

impl StreamId {
    /// Names no stream. In OPEN_CONNECT it asks for a new one.
    pub(super) const NIL: Self = Self([0; 16]);
}

/// As a UUID.
impl fmt::Display for StreamId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0
            .iter()
            .enumerate()
            .try_for_each(|(at, byte)| match at {
                4 | 6 | 8 | 10 => write!(f, "-{byte:02x}"),
                _ => write!(f, "{byte:02x}"),
            })
    }
}

/// The quality of service asked of a stream. The default is one that QUBIP's server accepts,
/// with chunks of 32 bytes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Qos {
    /// The size of each key, in bytes.
    pub key_chunk_size: u32,
    /// The highest key rate, in bit/s.
    pub max_bps: u32,
    /// The lowest key rate, in bit/s.
    pub min_bps: u32,
    /// The largest deviation from the rate, in bit/s.
    pub jitter: u32,
    /// A priority, whose meaning is up to the KME.
    pub priority: u32,
    /// How long the KME may take over a call on the stream.
    pub timeout_ms: u32,
    /// How long the KME keeps the stream's keys.
    pub ttl_s: u32,
    /// The format of metadata, in at most 255 bytes; empty for none.
    pub metadata_mimetype: String,
}

impl Default for Qos {
    fn default() -> Self {
        Self {
            key_chunk_size: 32,
            max_bps: 40_000,
            min_bps: 5000,
            jitter: 10,
            priority: 0,
            timeout_ms: 5000,
            ttl_s: 3600,
            metadata_mimetype: "application/json".to_owned(),
        }
    }
}

/// The outcome of a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Status {
    /// 0: success.
    Success,
    /// 1: the stream is open, and the peer has yet to join it. Not a failure.
    PeerPending,
    /// 2: there is not enough key.
    InsufficientKey,
    /// 3: the peer has not joined. QUBIP's server also says this of an unknown stream.
    PeerNotConnected,
    /// 4: there is no QKD connection.
    NoQkdConnection,
    /// 5: the stream ID is already in use.
    StreamInUse,
    /// 6: the stream's timeout passed.
    Timeout,
    /// 7: the QoS cannot be met; the reply holds a counter-offer.
    QosNotMet,
    /// 8: the metadata does not fit; no key is lost.
    MetadataTooLarge,
    /// A value that the standard does not define yet.
    Other(u32),
}

impl Status {
    const DEFINED: [Self; 9] = [
        Self::Success,
        Self::PeerPending,
        Self::InsufficientKey,
        Self::PeerNotConnected,
        Self::NoQkdConnection,
        Self::StreamInUse,
        Self::Timeout,
        Self::QosNotMet,
        Self::MetadataTooLarge,
    ];
}

impl From<u32> for Status {
    fn from(value: u32) -> Self {
        Self::DEFINED
            .get(value as usize)
            .copied()
            .unwrap_or(Self::Other(value))
    }
}

impl From<Status> for u32 {
    fn from(status: Status) -> Self {
        match status {
            Status::Other(value) => value,
            _ => Status::DEFINED
                .iter()
                .take_while(|&&defined| defined != status)
                .count() as u32,
        }
    }
}

/// The reply to OPEN_CONNECT.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct OpenReply {
    /// The outcome.
    pub status: Status,
    /// The QoS granted, or with [`Status::QosNotMet`] the one offered.
    pub qos: Option<Qos>,
    /// The stream. With [`Status::QosNotMet`] QUBIP's server has opened it all the same.
    pub id: Option<StreamId>,
}

/// The reply to GET_KEY.
#[derive(Debug)]
pub enum GetKeyReply {
    /// Status 0.
    Key(Chunk),
    /// Status 8.
    MetadataTooLarge {
        /// The capacity to ask with, in bytes.
        needed: u32,
    },
    /// Any other status.
    Failed(Status),
}

/// One key of a stream.
#[derive(Debug)]
pub struct Chunk {
    /// Its position in the stream, counted in chunks.
    pub index: u32,
    /// The secret.
    pub key: KeyBytes,
    /// Its metadata, in the format of [`Qos::metadata_mimetype`].
    pub metadata: Vec<u8>,
}
