//! The suffix of the triple hybrids' shares. `docs/protocol.md` specifies it.

use std::str;

use crate::expansion::{Agreement, Claim, Grant, MAX_CLAIMS, Mark};
use crate::reader::Reader;

/// The version that this code reads and writes.
pub const VERSION: u8 = 1;
/// The most bytes in a trailer.
pub const MAX_LEN: usize = 8192;
/// The most bytes in an SAE ID or a key ID.
pub const MAX_ID_LEN: usize = 255;
/// The most offers in a hello.
pub const MAX_OFFERS: usize = 8;
/// The most keys announced in a reply.
pub const MAX_ANNOUNCED: usize = 128;
/// The length of the server's key tag.
pub const TAG_LEN: usize = 8;
/// The length of an offer's MAC.
pub const OFFER_MAC_LEN: usize = 16;
/// The length of an admission signature (Ed25519).
pub const SIGNATURE_LEN: usize = 64;
/// The most missing keys in a trailer, and the most loss proofs.
pub const MAX_MISSING: usize = 8;
/// The length of a loss proof.
pub const LOSS_PROOF_LEN: usize = 16;
/// The most kept streams in a trailer.
pub const MAX_STREAMS: usize = 16;
/// The most servers that a hello can be limited to.
pub const MAX_SERVERS: usize = 255;

const SENDER: u8 = 1;
const RECIPIENT: u8 = 2;
const KEY_ID: u8 = 3;
const KEY_TAG: u8 = 4;
const WANT: u8 = 5;
const OFFERS: u8 = 6;
const STORE: u8 = 7;
const ANNOUNCED: u8 = 8;
const ADMISSION: u8 = 9;
const MISSING: u8 = 10;
const LOSS_PROOFS: u8 = 11;
const STREAMS: u8 = 12;
const AGREEMENT: u8 = 13;
const CLAIMS: u8 = 14;
const GRANT: u8 = 15;
const RETRANSMITTED: u8 = 16;
const SERVERS: u8 = 17;

/// The random name of a server's set of announced keys: one for each process or agent.
pub type StoreName = [u8; 8];

/// A trailer's fields. Its text comes from the peer: look it up or escape it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Trailer<'a> {
    /// The SAE ID of this share's sender.
    pub sender: &'a str,
    /// In the client flow, the SAE that the client drew the key for.
    pub recipient: Option<&'a str>,
    /// The handshake's key, as the KME spelled its ID. A hello has one only in the client flow.
    pub key_id: Option<&'a str>,
    /// The server's [tag](crate::ShareDigest::key_tag) over the key.
    pub key_tag: Option<[u8; TAG_LEN]>,
    /// Whether the client asks for a key ahead, should none of its offers be taken.
    pub want: bool,
    /// Keys that the client holds already.
    pub offers: Vec<Offer<'a>>,
    /// The server's store.
    pub store: Option<StoreName>,
    /// Keys that the server has set aside for this client.
    pub announced: Vec<&'a str>,
    /// Keys that the other end drew, and that the sender's KME does not have.
    pub missing: Vec<&'a str>,
    /// The client's [proofs](crate::ShareDigest::loss_proof) that keys which it reported are lost.
    pub loss_proofs: Vec<[u8; LOSS_PROOF_LEN]>,
    /// Present if the sender keeps ETSI 004 streams. A hello lists those that the client collects
    /// from, and a reply the one that the server keeps from now on.
    pub streams: Option<Vec<Position>>,
    /// The client's consent to expansion.
    pub agreement: Option<Agreement>,
    /// The client's sessions of expansion.
    pub claims: Vec<Claim>,
    /// Present if the server has expanded the key that it names.
    pub grant: Option<Grant>,
    /// Whether the client sends this hello again, unchanged, until it is answered.
    pub is_retransmitted: bool,
    /// If there are any, the client accepts no other server, which then need not spend a key.
    pub servers: Vec<Mark>,
    /// The client's proof that it is the sender. Always the last field.
    pub admission: Option<Admission>,
}

/// How far one end has read a kept stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Position {
    /// The stream's ID.
    pub stream: [u8; 16],
    /// The index that it will read next.
    pub index: u32,
}

/// A key that a store announced earlier, and that the client has collected.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Offer<'a> {
    /// The store that announced it.
    pub store: StoreName,
    /// How many more keys the client asks of that store.
    pub want: u8,
    /// The client's [proof](crate::ShareDigest::offer_mac) that it holds the key.
    pub mac: [u8; OFFER_MAC_LEN],
    /// The key's ID.
    pub key_id: &'a str,
}

/// A time, and a signature over the share.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Admission {
    /// Seconds since 1970, by the client's clock.
    pub time: u64,
    /// Covers the share's digest and every byte of the trailer before the signature itself.
    pub signature: [u8; SIGNATURE_LEN],
}

/// What is wrong with a trailer. The text completes "the trailer ...".
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum TrailerError {
    /// It ends in the middle of a field, or is absent.
    #[error("is truncated")]
    Truncated,
    /// It is longer than [`MAX_LEN`].
    #[error("is oversized: {0} bytes, and the limit is {MAX_LEN}")]
    Oversized(usize),
    /// Its version is not [`VERSION`].
    #[error("has the unknown version {0} (this end speaks version {VERSION})")]
    Version(u8),
    /// A field appears twice.
    #[error("has a duplicate field of type {0}")]
    Duplicate(u8),
    /// A field's value is empty, oversized or not of its type's form.
    #[error("has an empty, oversized or malformed {0} field")]
    Malformed(&'static str),
    /// A field that is needed is absent.
    #[error("lacks the {0} field")]
    Missing(&'static str),
    /// Something follows the admission field, so the signature would not cover it.
    #[error("goes on after its admission field")]
    AfterAdmission,
}

impl<'a> Trailer<'a> {
    /// Parses a trailer, skipping fields of unknown types.
    pub fn decode(bytes: &'a [u8]) -> Result<Self, TrailerError> {
        if bytes.len() > MAX_LEN {
            return Err(TrailerError::Oversized(bytes.len()));
        }
        let mut reader = Reader(bytes);
        match reader.array().ok_or(TrailerError::Truncated)? {
            [VERSION] => {}
            [other] => return Err(TrailerError::Version(other)),
        }
        let mut trailer = Self::default();
        let mut seen = [false; 256];
        while !reader.0.is_empty() {
            let (kind, value) = reader.field().ok_or(TrailerError::Truncated)?;
            if std::mem::replace(&mut seen[usize::from(kind)], true) {
                return Err(TrailerError::Duplicate(kind));
            }
            if trailer.admission.is_some() {
                return Err(TrailerError::AfterAdmission);
            }
            trailer
                .read_field(kind, value)
                .ok_or(TrailerError::Malformed(field_name(kind)))?;
        }
        match trailer.sender {
            "" => Err(TrailerError::Missing(field_name(SENDER))),
            _ => Ok(trailer),
        }
    }

    fn read_field(&mut self, kind: u8, value: &'a [u8]) -> Option<()> {
        match kind {
            SENDER => self.sender = text(value)?,
            RECIPIENT => self.recipient = Some(text(value)?),
            KEY_ID => self.key_id = Some(text(value)?),
            KEY_TAG => self.key_tag = Some(value.try_into().ok()?),
            WANT => self.want = value.is_empty().then_some(true)?,
            OFFERS => self.offers = Reader(value).list(MAX_OFFERS, Reader::offer)?,
            STORE => self.store = Some(value.try_into().ok()?),
            ANNOUNCED => self.announced = Reader(value).list(MAX_ANNOUNCED, Reader::id)?,
            ADMISSION => {
                let (time, signature) = value.split_first_chunk()?;
                let (time, signature) = (u64::from_be_bytes(*time), signature.try_into().ok()?);
                self.admission = Some(Admission { time, signature });
            }
            MISSING => self.missing = Reader(value).list(MAX_MISSING, Reader::id)?,
            LOSS_PROOFS => self.loss_proofs = Reader(value).list(MAX_MISSING, Reader::array)?,
            STREAMS => self.streams = Some(Reader(value).any(MAX_STREAMS, Reader::position)?),
            AGREEMENT => self.agreement = Some(Agreement::read(Reader(value))?),
            CLAIMS => self.claims = Reader(value).list(MAX_CLAIMS, Claim::read)?,
            GRANT => self.grant = Some(Grant::read(Reader(value))?),
            RETRANSMITTED => self.is_retransmitted = value.is_empty().then_some(true)?,
            SERVERS => self.servers = Reader(value).list(MAX_SERVERS, Mark::read)?,
            _ => {}
        }
        Some(())
    }

    /// Encodes the trailer, fields in the order of their types. Fails beyond a limit.
    pub fn encode(&self) -> Result<Vec<u8>, TrailerError> {
        let mut out = Vec::with_capacity(256);
        out.push(VERSION);
        let mut put = |kind: u8, value: Option<&[u8]>| {
            let Some(value) = value else { return };
            out.push(kind);
            out.extend(u16::try_from(value.len()).unwrap_or(u16::MAX).to_be_bytes());
            out.extend_from_slice(value);
        };
        let mut offers = Vec::new();
        for offer in &self.offers {
            offers.extend(offer.store.iter().chain(&[offer.want]).chain(&offer.mac));
            put_id(&mut offers, offer.key_id, OFFERS)?;
        }
        let announced = id_list(&self.announced, ANNOUNCED)?;
        let missing = id_list(&self.missing, MISSING)?;
        let proofs = self.loss_proofs.as_flattened();
        let streams = self.streams.as_ref().map(|streams| {
            let encode = |it: &Position| [&it.stream[..], &it.index.to_be_bytes()].concat();
            streams.iter().flat_map(encode).collect::<Vec<_>>()
        });
        let agreement = self.agreement.as_ref().map(Agreement::encode);
        let claims: Vec<_> = self.claims.iter().flat_map(Claim::encode).collect();
        let grant = self.grant.as_ref().map(Grant::encode);
        let servers: Vec<_> = self.servers.iter().flat_map(|it| it.0).collect();
        let admission = self
            .admission
            .map(|it| [&it.time.to_be_bytes()[..], &it.signature].concat());

        put(SENDER, Some(self.sender.as_bytes()));
        put(RECIPIENT, self.recipient.map(str::as_bytes));
        put(KEY_ID, self.key_id.map(str::as_bytes));
        put(KEY_TAG, self.key_tag.as_ref().map(|tag| &tag[..]));
        put(WANT, self.want.then_some(&[]));
        put(OFFERS, (!offers.is_empty()).then_some(&offers));
        put(STORE, self.store.as_ref().map(|name| &name[..]));
        put(ANNOUNCED, (!announced.is_empty()).then_some(&announced));
        put(MISSING, (!missing.is_empty()).then_some(&missing));
        put(LOSS_PROOFS, (!proofs.is_empty()).then_some(proofs));
        put(STREAMS, streams.as_deref());
        put(AGREEMENT, agreement.as_deref());
        put(CLAIMS, (!claims.is_empty()).then_some(&claims));
        put(GRANT, grant.as_deref());
        put(RETRANSMITTED, self.is_retransmitted.then_some(&[]));
        put(SERVERS, (!servers.is_empty()).then_some(&servers));
        put(ADMISSION, admission.as_deref());
        // The limits are stated once, in the parser.
        Trailer::decode(&out)?;
        Ok(out)
    }
}

fn field_name(kind: u8) -> &'static str {
    match kind {
        SENDER => "sender",
        RECIPIENT => "recipient",
        KEY_ID => "key ID",
        KEY_TAG => "key tag",
        WANT => "want",
        OFFERS => "offers",
        STORE => "store",
        ANNOUNCED => "announced",
        ADMISSION => "admission",
        MISSING => "missing",
        LOSS_PROOFS => "loss proofs",
        STREAMS => "streams",
        AGREEMENT => "agreement",
        CLAIMS => "claims",
        GRANT => "grant",
        RETRANSMITTED => "retransmitted",
        SERVERS => "servers",
        _ => "unknown",
    }
}

fn text(bytes: &[u8]) -> Option<&str> {
    str::from_utf8(bytes)
        .ok()
        .filter(|text| (1..=MAX_ID_LEN).contains(&text.len()))
}

fn put_id(out: &mut Vec<u8>, id: &str, kind: u8) -> Result<(), TrailerError> {
    out.push(u8::try_from(id.len()).or(Err(TrailerError::Malformed(field_name(kind))))?);
    out.extend_from_slice(id.as_bytes());
    Ok(())
}

fn id_list(ids: &[&str], kind: u8) -> Result<Vec<u8>, TrailerError> {
    let mut out = Vec::new();
    ids.iter().try_for_each(|id| put_id(&mut out, id, kind))?;
    Ok(out)
}

impl<'a> Reader<'a> {
    fn position(&mut self) -> Option<Position> {
        Some(Position {
            stream: self.array()?,
            index: self.number()?,
        })
    }

    fn field(&mut self) -> Option<(u8, &'a [u8])> {
        let [kind, high, low] = self.array()?;
        Some((
            kind,
            self.0
                .split_off(..usize::from(u16::from_be_bytes([high, low])))?,
        ))
    }

    fn id(&mut self) -> Option<&'a str> {
        let [len] = self.array()?;
        text(self.0.split_off(..usize::from(len))?)
    }

    fn offer(&mut self) -> Option<Offer<'a>> {
        let (store, [want], mac) = (self.array()?, self.array()?, self.array()?);
        Some(Offer {
            store,
            want,
            mac,
            key_id: self.id()?,
        })
    }
}
