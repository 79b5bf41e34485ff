//! What a step can come to, and what a hello holds between a client's two steps.

use qkdkem_hybrid::PAPER_ID_LEN;
use qkdkem_hybrid::trailer::TrailerError;
use uuid::Uuid;
use uuid::fmt::Hyphenated;

use crate::context::Supplied;
use crate::expansion::Input;
use crate::ledger::Held;
use crate::link::{Named, Spare};
use crate::lookahead::Offers;
use crate::{Error, HandshakeId, Key, KeyId, Name};

/// The paper's suffix for "no key".
pub(super) const NO_ID: [u8; PAPER_ID_LEN] = [0; PAPER_ID_LEN];

/// Where a step has got to. `W` is what remains to be done when the KME has delivered.
pub(crate) enum Progress<K, W> {
    Waiting(W),
    /// A client's suffix, and what it has reserved.
    Started(Vec<u8>, Reserved<K>),
    /// A key, and at a server its suffix.
    Keyed(Vec<u8>, Held<K>),
    Expanded(Vec<u8>, Input<K>),
}

/// What a hello holds until the server answers.
pub(crate) struct Reserved<K> {
    /// In the client flow, the key or the stream that it names.
    pub(super) named: Option<Supplied<K>>,
    pub(super) offers: Offers<K>,
    pub(super) spare: Option<Spare>,
}

impl<K, W> Progress<K, W> {
    pub(crate) fn map<T>(self, wrap: impl FnOnce(W) -> T) -> Progress<K, T> {
        match self {
            Self::Waiting(rest) => Progress::Waiting(wrap(rest)),
            Self::Started(suffix, reserved) => Progress::Started(suffix, reserved),
            Self::Keyed(suffix, key) => Progress::Keyed(suffix, key),
            Self::Expanded(suffix, input) => Progress::Expanded(suffix, input),
        }
    }
}

impl<K: Key> Reserved<K> {
    pub(crate) fn nothing(hello: HandshakeId) -> Self {
        Self {
            named: None,
            offers: Offers::none(hello),
            spare: None,
        }
    }

    /// Drops what is shared with peers that have moved to another KME, or to another name there.
    pub(crate) fn forget(&mut self, has_moved: impl Fn(&Name) -> bool) {
        self.named.take_if(|it| match it {
            Supplied::Key(key) | Supplied::FirstKey(key, _) => has_moved(key.peer()),
            Supplied::Stream(stream) => has_moved(&stream.name.peer),
            Supplied::Retry => false,
        });
        self.offers.forget(has_moved);
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.named.is_none() && self.offers.is_empty() && self.spare.is_none()
    }
}

/// The key that a suffix in the paper's layout names, unless it is all zero.
pub(super) fn named_in_paper(suffix: &[u8]) -> Result<Option<Named>, Error> {
    let uuid = Uuid::from_slice(suffix).or(Err(TrailerError::Truncated))?;
    Ok((!uuid.is_nil()).then_some(Named::Uuid(uuid)))
}

pub(super) fn paper_suffix(id: &KeyId) -> Result<Vec<u8>, Error> {
    match id.parse().map(Hyphenated::into_uuid) {
        Ok(uuid) if !uuid.is_nil() => Ok(uuid.as_bytes().to_vec()),
        _ => Err(Error::NotAUuid(id.clone())),
    }
}
