//! What the engine reports for the metrics, the log and the audit log.

use std::time::Duration;

use qkdkem_hybrid::{Group, Side};

use crate::{Error, Failure, Flow, HandshakeId, KeyId, Name, Result, Standing};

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
    /// An outage has ended, of this KME or of its link to one peer.
    Up(Name, Option<Name>),
    /// Work that no handshake waited for has failed. The text says which work.
    BackgroundFailure(&'static str, Error),
    /// This peer keeps ETSI 004 streams, and we open one for each handshake.
    PeerKeepsStreams(Name),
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
    /// What shows that the other end is that peer, and not a stranger who uses its name.
    pub hello: Standing,
    /// The admission key that signed the hello, if it is [signed](Standing::Signed).
    pub signer: Option<[u8; 32]>,
    /// How long it waited for the KME.
    pub waited: Duration,
    /// The step that ended it.
    pub step: HandshakeId,
    /// The key that it got.
    pub result: Result<KeyUse>,
}

/// The key of one handshake.
#[derive(Clone, Debug)]
pub struct KeyUse {
    /// Its ID.
    pub id: KeyId,
    /// How it came.
    pub origin: Origin,
    /// Present if the handshake's input was derived from it, so that it may serve others too.
    pub expanded: Option<Expanded>,
}

/// One handshake's use of an expanded key.
#[derive(Clone, Copy, Debug)]
pub struct Expanded {
    /// Whether it is the key's first use at this end.
    pub is_first: bool,
    /// Which use it is by the server's count, from 1.
    pub number: u32,
    /// The time since the key's first use, by the server's clock.
    pub age: Duration,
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
    /// It went to a handshake, or to several by expansion. Each has a record of its own.
    Used,
    /// It grew too old.
    Expired,
    /// It was dropped for another reason.
    Lost,
}
