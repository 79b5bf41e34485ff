//! What the network has done so far.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{Fault, Limit};

/// A snapshot of the whole network.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Counts {
    /// Each KME, by the ID of its SAE.
    pub kmes: BTreeMap<String, KmeCounts>,
    /// Each link that has been used.
    pub links: Vec<LinkCounts>,
}

/// What became of keys. With one receiver for each, `drawn` is the sum of the rest.
///
/// Over ETSI 004 a key is drawn when the first end reads it and collected when the second does;
/// the KME that opened the stream counts the one, and the KME that joined it the other.
#[derive(Clone, Copy, Debug, Default, Deserialize, Eq, PartialEq, Serialize)]
pub struct KeyCounts {
    /// Taken from a store.
    pub drawn: u64,
    /// Delivered to the other end.
    pub collected: u64,
    /// Not collected in time, or before the stream ended.
    pub expired: u64,
    /// Lost in a restart, or by a KME that was told to forget them.
    pub forgotten: u64,
    /// Drawn, and still to be collected.
    pub waiting: u64,
}

/// One KME's counts.
#[derive(Clone, Debug, Default, Deserialize, Eq, PartialEq, Serialize)]
pub struct KmeCounts {
    /// `collected` counts the keys collected here. The other fields count keys drawn here.
    #[serde(flatten)]
    pub keys: KeyCounts,
    /// TCP connections accepted.
    pub connections: u64,
    /// Those whose TLS key exchange was X25519MLKEM768.
    pub post_quantum_connections: u64,
    /// Requests, counted as they arrive.
    pub requests: Requests,
    /// Requests for a key that was unknown, used, expired, late or someone else's.
    pub failed_lookups: u64,
    /// Requests refused for want of keys.
    pub out_of_keys: u64,
    /// ETSI 004 streams that this KME's SAE has opened and not closed.
    pub open_streams: u64,
    /// ETSI 004 streams that it left open until their TTL ran out.
    pub expired_streams: u64,
    /// Calls that it has accepted and not yet answered, queued ones included.
    pub open_calls: u64,
    /// The most of those that there have been at once.
    pub peak_calls: u64,
    /// Calls answered with 429 or 503 because of a limit, or with 502 by a proxy.
    pub calls_turned_away: u64,
    /// Connections that are open.
    pub open_connections: u64,
    /// The most of those that there have been at once.
    pub peak_connections: u64,
    /// Connections closed because of [`Limit::Connections`].
    pub connections_turned_away: u64,
    /// The limits that are set.
    pub limits: BTreeMap<Limit, u32>,
    /// The faults that are on.
    pub faults: Vec<Fault>,
}

/// Requests by route.
#[derive(Clone, Copy, Debug, Default, Deserialize, Eq, PartialEq, Serialize)]
pub struct Requests {
    /// ETSI 014 "Get status".
    pub status: u64,
    /// ETSI 014 "Get key".
    pub enc_keys: u64,
    /// ETSI 014 "Get key with key IDs".
    pub dec_keys: u64,
    /// ETSI 004 OPEN_CONNECT.
    pub open_connect: u64,
    /// ETSI 004 GET_KEY.
    pub get_key: u64,
    /// ETSI 004 CLOSE.
    pub close: u64,
    /// Anything else.
    pub other: u64,
}

impl Requests {
    /// All of them.
    pub fn total(&self) -> u64 {
        let Self {
            status,
            enc_keys,
            dec_keys,
            open_connect,
            get_key,
            close,
            other,
        } = *self;
        status + enc_keys + dec_keys + open_connect + get_key + close + other
    }
}

/// One link's counts, in both directions together.
#[derive(Clone, Debug, Default, Deserialize, Eq, PartialEq, Serialize)]
pub struct LinkCounts {
    /// The SAEs at its ends.
    pub sites: [String; 2],
    /// Keys in the store now.
    pub stock: u64,
    /// What became of the keys drawn from it.
    #[serde(flatten)]
    pub keys: KeyCounts,
}

impl Counts {
    /// The keys of all KMEs together.
    pub fn keys(&self) -> KeyCounts {
        let mut sum = KeyCounts::default();
        for KmeCounts { keys, .. } in self.kmes.values() {
            sum.drawn += keys.drawn;
            sum.collected += keys.collected;
            sum.expired += keys.expired;
            sum.forgotten += keys.forgotten;
            sum.waiting += keys.waiting;
        }
        sum
    }

    /// The requests to all KMEs together.
    pub fn requests(&self) -> u64 {
        self.kmes.values().map(|kme| kme.requests.total()).sum()
    }

    /// The connections to all KMEs together.
    pub fn connections(&self) -> u64 {
        self.kmes.values().map(|kme| kme.connections).sum()
    }

    /// The keys of the link between two SAEs, named in either order.
    pub fn link(&self, a: &str, b: &str) -> KeyCounts {
        let found = self
            .links
            .iter()
            .find(|link| link.sites == [a, b] || link.sites == [b, a]);
        found.map(|link| link.keys).unwrap_or_default()
    }
}
