//! Synthetic faults and habits that a KME can be given while it runs.

use std::{collections::BTreeMap, fmt, str::FromStr};

use serde::{Deserialize, Serialize};

/// The size of a reply under [`Fault::Oversized`].
pub(crate) const OVERSIZED_BYTES: usize = 16 << 20;

macro_rules! faults {
    ($(#[doc = $doc:literal] $variant:ident $(($peer:ident))? = $name:literal,)*) => {
        /// Something that one KME does wrong, or unusually.
        #[derive(Clone, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
        #[serde(into = "String", try_from = "String")]
        pub enum Fault {
            $(#[doc = $doc] $variant $((faults!(@type $peer)))?,)*
        }

        impl Fault {
            /// Every fault, about this peer where it names one.
            pub fn all(peer: &str) -> Vec<Self> {
                vec![$(Self::$variant $(({ let $peer = peer.to_owned(); $peer }))?),*]
            }

            /// What it does, in a line.
            pub fn description(&self) -> &'static str {
                match self { $(Self::$variant { .. } => $doc.trim_start(),)* }
            }
        }

        /// The name used in files and on the command line.
        impl fmt::Display for Fault {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                match self { $(Self::$variant $(($peer))? => write!(f, $name $(, $peer)?),)* }
            }
        }
    };
    (@type $peer:ident) => { String };
}

faults! {
    /// Refuses connections and closes those it has.
    Down = "down",
    /// The same on the first 014 address only.
    FirstAddressDown = "first-address-down",
    /// Holds each request until the fault is cleared.
    Hang = "hang",
    /// Accepts connections and never starts TLS.
    Silent = "silent",
    /// Has no keys to draw.
    Empty = "empty",
    /// Has lost its QKD link: 503, or 004 status 4.
    Unavailable = "unavailable",
    /// Replies with bytes that mean nothing.
    Rubbish = "rubbish",
    /// Replies with 16 MiB.
    Oversized = "oversized",
    /// Does the work of a request for keys, then closes the connection without replying.
    LostReply = "lost-reply",
    /// Closes each connection after one reply, without notice.
    ClosesConnections = "closes-connections",
    /// Closes a kept connection when its next request arrives.
    DropsKeptConnections = "drops-kept-connections",
    /// Speaks TLS 1.2 only.
    Tls12Only = "tls12-only",
    /// Never answers a TLS hello of more than 1,024 bytes.
    HangsOnLargeHello = "hangs-on-large-hello",
    /// Delivers bytes that differ from the other KME's.
    DifferentKeys = "different-keys",
    /// Gives each new key the same bytes; over 004 the same per index, as QUBIP's server does.
    RepeatedKeys = "repeated-keys",
    /// Makes keys that are all zero.
    ZeroKeys = "zero-keys",
    /// Delivers only the first half of each key.
    ShortKeys = "short-keys",
    /// Lets a key be collected again and again.
    KeepsKeys = "keeps-keys",
    /// Learns of a key drawn elsewhere only after `lateness`.
    LateKeys = "late-keys",
    /// 014: hands out the last key drawn again, under the same ID.
    RepeatedIds = "repeated-ids",
    /// 014: answers with 500, and quotes the keys in URL-safe base64.
    QuotesKeys = "quotes-keys",
    /// 014: labels a collected key with another ID than was asked for.
    WrongIds = "wrong-ids",
    /// 014: spells key IDs in upper case.
    UpperCaseIds = "upper-case-ids",
    /// 014: finds a key only by the spelling that it was drawn with.
    CaseSensitiveIds = "case-sensitive-ids",
    /// 014: makes key IDs that look like UUIDs but have no valid version.
    NonV4Ids = "non-v4-ids",
    /// 014: makes key IDs that are not UUIDs.
    NonUuidIds = "non-uuid-ids",
    /// 014: gives its status, and never answers a request for keys.
    HangsOnKeys = "hangs-on-keys",
    /// 014: has no status route.
    NoStatus = "no-status",
    /// 014: leaves required fields out of its status.
    SparseStatus = "sparse-status",
    /// 014: adds an extension with counters above 2^32 to its status.
    StatusExtension = "status-extension",
    /// 014: reports its stock and every limit as 0.
    ZeroLimits = "zero-limits",
    /// 014: announces batches of 128 and serves one key a request.
    WrongLimits = "wrong-limits",
    /// 014: answers POST with 405.
    GetOnly = "get-only",
    /// 014: answers POST with 400 "Unexpected token".
    CannotParsePost = "cannot-parse-post",
    /// 014: answers GET for keys with 405.
    PostOnly = "post-only",
    /// 014: ignores `size`.
    IgnoresSize = "ignores-size",
    /// 014: ignores `number` and `size` in a query.
    IgnoresQuery = "ignores-query",
    /// 014: answers an unknown key ID with 401.
    NotFoundIs401 = "not-found-is-401",
    /// 014: answers a draw from an empty store with 404 "item not found".
    EmptyIs404 = "empty-is-404",
    /// 014: gives a single key as an object, in place of a list of one.
    KeyWithoutList = "key-without-list",
    /// 014: folds a header of each reply over two lines.
    FoldsHeaders = "folds-headers",
    /// 014: refuses every client certificate with 400 and an HTML page.
    RefusesClients = "refuses-clients",
    /// 014: redirects every request to another path of its own.
    Redirect = "redirect",
    /// 004: blocks the first caller until its peer connects, or status 6.
    BlocksFirstCaller = "blocks-first-caller",
    /// 004: answers the first caller with status 1.
    PeerNotConnected = "peer-not-connected",
    /// 004: answers with status 7 and opens the stream anyway, as QUBIP's server does.
    CounterOffer = "counter-offer",
    /// 004: has 2,000 bytes of metadata, and status 8 for any smaller buffer.
    LargeMetadata = "large-metadata",
    /// 014: holds each request about this peer until it is cleared.
    HangsOnLink(peer) = "hangs-on-link={}",
    /// 014: the same for requests for keys only.
    HangsOnLinkKeys(peer) = "hangs-on-link-keys={}",
    /// 014: a proxy answers every request with 502 and an HTML page.
    BadGateway = "bad-gateway",
    /// 014: serves any peer name. The names that are no site's share one store.
    AnyPeer = "any-peer",
    /// 004: answers an unknown stream ID with status 6.
    UnknownStreamTimesOut = "unknown-stream-times-out",
}

impl Fault {
    /// Whether it lasts until it is cleared, and cannot strike a number of times.
    pub(crate) fn is_a_state(&self) -> bool {
        use Fault::*;
        matches!(
            self,
            Down | FirstAddressDown
                | HangsOnLink(_)
                | HangsOnLinkKeys(_)
                | BadGateway
                | AnyPeer
                | UnknownStreamTimesOut
        )
    }
}

impl FromStr for Fault {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let (_, peer) = name.split_once('=').unwrap_or_default();
        let found = Self::all(peer)
            .into_iter()
            .find(|it| it.to_string() == name);
        found.ok_or_else(|| "no such fault; `qkdkem sim faults` lists them".into())
    }
}

impl From<Fault> for String {
    fn from(fault: Fault) -> Self {
        fault.to_string()
    }
}

impl TryFrom<String> for Fault {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        name.parse()
    }
}

/// The faults that are on at one KME, each with the number of times it has left, if limited.
#[derive(Debug, Default)]
pub(crate) struct Faults(BTreeMap<Fault, Option<u64>>);

impl Faults {
    pub(crate) fn set(&mut self, fault: Fault, times: Option<u64>) {
        match times {
            Some(0) => self.0.remove(&fault),
            _ => self.0.insert(fault, times),
        };
    }

    pub(crate) fn is_on(&self, fault: Fault) -> bool {
        self.0.contains_key(&fault)
    }

    /// Whether the fault strikes now, which uses up one of its times.
    pub(crate) fn strikes(&mut self, fault: Fault) -> bool {
        let Some(&times) = self.0.get(&fault) else {
            return false;
        };
        self.set(fault, times.map(|left| left - 1));
        true
    }

    pub(crate) fn list(&self) -> Vec<Fault> {
        self.0.keys().cloned().collect()
    }
}
