//! Faults that last until they are cleared, some of which name a peer.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

/// A lasting state of one KME. The command line treats it as a [`Fault`](crate::Fault).
#[derive(Clone, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(into = "String", try_from = "String")]
#[non_exhaustive]
pub enum Condition {
    /// 014: holds each request about this peer until it is cleared.
    HangsOnLink(String),
    /// 014: the same for requests for keys only.
    HangsOnLinkKeys(String),
    /// 014: a proxy answers every request with 502 and an HTML page.
    BadGateway,
    /// 014: serves any peer name. The names that are no site's share one store.
    AnyPeer,
    /// 004: answers an unknown stream ID with status 6.
    UnknownStreamTimesOut,
}

impl Condition {
    /// One of each kind, with `PEER` where it names a peer.
    pub fn examples() -> Vec<Self> {
        Self::all_for("PEER").into()
    }

    /// What it does, in a line.
    pub fn description(&self) -> &'static str {
        match self {
            Self::HangsOnLink(_) => "014: holds each request about this peer until it is cleared.",
            Self::HangsOnLinkKeys(_) => "014: the same for requests for keys only.",
            Self::BadGateway => "014: a proxy answers every request with 502 and an HTML page.",
            Self::AnyPeer => {
                "014: serves any peer name. The names that are no site's share one store."
            }
            Self::UnknownStreamTimesOut => "004: answers an unknown stream ID with status 6.",
        }
    }

    fn all_for(peer: &str) -> [Self; 5] {
        [
            Self::HangsOnLink(peer.into()),
            Self::HangsOnLinkKeys(peer.into()),
            Self::BadGateway,
            Self::AnyPeer,
            Self::UnknownStreamTimesOut,
        ]
    }
}

impl fmt::Display for Condition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::HangsOnLink(peer) => write!(f, "hangs-on-link={peer}"),
            Self::HangsOnLinkKeys(peer) => write!(f, "hangs-on-link-keys={peer}"),
            Self::BadGateway => f.write_str("bad-gateway"),
            Self::AnyPeer => f.write_str("any-peer"),
            Self::UnknownStreamTimesOut => f.write_str("unknown-stream-times-out"),
        }
    }
}

impl FromStr for Condition {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (_, peer) = text.split_once('=').unwrap_or_default();
        let mut all = Self::all_for(peer).into_iter();
        all.find(|condition| condition.to_string() == text)
            .ok_or_else(|| "no such fault; `qkdkem sim faults` lists them".into())
    }
}

impl From<Condition> for String {
    fn from(condition: Condition) -> Self {
        condition.to_string()
    }
}

impl TryFrom<String> for Condition {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}
