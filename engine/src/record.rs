//! What the engine reports for the metrics, the log and the audit log.

use std::time::Duration;

use qkdkem_hybrid::{Group, Side};

use crate::{Error, Failure, Flow, HandshakeId, KeyId, Name};

/// Something that has happened.
#[derive(Clone, Debug)]
pub enum Record {
    /// A key for this peer came from the KME.
    KeyReceived(Name, Origin),
    /// A key is gone. Each that was received gets exactly one of these.
    KeyGone {
        /// The peer that it was for.
        peer: Name,
        /// Its ID.
        id: KeyId,
        /// How it came.
        origin: Origin,
        /// What became of it.
        fate: Fate,
    },
    /// The KME may have spent this many of a peer's keys on a call whose reply was lost.
    Unconfirmed(Name, usize),
    /// A key exchange has ended.
    Exchange(Exchange),
    /// Handshakes that need the KME now fail at once: all of them, or those with one peer.
    Down(Option<Name>, Failure),
    /// An outage has ended, of the KME or of its link to one peer.
    Up(Option<Name>),
    /// Work that no handshake waited for has failed. The text says which work.
    BackgroundFailure(&'static str, Error),
    /// A peer has shown that its KME lacks a key which had been pooled here for this long.
    KeysLostAtPeer(Name, Duration),
}

/// One end's part in one handshake.
#[derive(Clone, Debug)]
pub struct Exchange {
    /// The group.
    pub group: &'static Group,
    /// Which end this is.
    pub side: Side,
    /// The flow, if the share could be read.
    pub flow: Option<Flow>,
    /// The peer, if it is listed.
    pub peer: Option<Name>,
    /// How long it waited for the KME.
    pub waited: Duration,
    /// The key that it got.
    pub result: Result<KeyId, Error>,
}

/// How a key came from the KME.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    /// As a new key.
    Drawn,
    /// By the ID that the peer named.
    Collected,
}

/// What became of a key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    /// It went to a handshake in this group, which had waited for this long, in this step.
    Used(&'static Group, Duration, HandshakeId),
    /// It grew too old.
    Expired,
    /// It was dropped for another reason.
    Lost,
}
