//! Key IDs to and from the suffixes of shares.

use etsi_client::KeyId;
use qkdkem_hybrid::trailer::TrailerError;
use qkdkem_hybrid::{PAPER_ID_LEN, Trailer};
use uuid::Uuid;
use uuid::fmt::Hyphenated;

use crate::{Error, Reason};

/// The paper's suffix for "no key".
pub(crate) const NO_ID: [u8; PAPER_ID_LEN] = [0; PAPER_ID_LEN];

/// A key's ID, as a peer named it.
#[derive(Clone, Debug)]
pub(crate) enum Named {
    /// The paper's layout keeps a UUID's bytes, and loses its letter case.
    Uuid(Uuid),
    Spelled(KeyId),
}

impl Named {
    /// `None` if the suffix is all zero.
    pub(crate) fn in_paper(suffix: &[u8]) -> Result<Option<Self>, Error> {
        let uuid = Uuid::from_slice(suffix).map_err(|_| malformed(TrailerError::Truncated))?;
        Ok((!uuid.is_nil()).then_some(Self::Uuid(uuid)))
    }

    pub(crate) fn in_trailer(trailer: &Trailer<'_>) -> Result<Option<Self>, Error> {
        trailer
            .key_id
            .map(|id| key_id(id).map(Self::Spelled))
            .transpose()
    }

    /// The ID as text, a UUID in lower case.
    pub(crate) fn key_id(&self) -> Result<KeyId, Error> {
        match self {
            Self::Uuid(uuid) => key_id(&uuid.to_string()),
            Self::Spelled(id) => Ok(id.clone()),
        }
    }
}

pub(crate) fn key_id(text: &str) -> Result<KeyId, Error> {
    KeyId::new(text).map_err(|_| malformed(TrailerError::Malformed("key ID")))
}

/// The paper's suffix for a key.
pub(crate) fn paper(id: &KeyId) -> Result<Vec<u8>, Error> {
    match id.as_str().parse().map(Hyphenated::into_uuid) {
        Ok(uuid) if !uuid.is_nil() => Ok(uuid.as_bytes().to_vec()),
        _ => Err(Error::new(
            Reason::KmeBadReply,
            format!(
                "the KME's key ID \"{id}\" is not a UUID, which this group needs; use qkd_x25519mlkem768"
            ),
        )),
    }
}

pub(crate) fn decode(suffix: &[u8]) -> Result<Trailer<'_>, Error> {
    Trailer::decode(suffix).map_err(malformed)
}

pub(crate) fn encode(trailer: &Trailer<'_>) -> Result<Vec<u8>, Error> {
    trailer
        .encode()
        .map_err(|error| Error::new(Reason::Internal, format!("our own trailer {error}")))
}

pub(crate) fn malformed(error: TrailerError) -> Error {
    qkdkem_hybrid::Error::from(error).into()
}
