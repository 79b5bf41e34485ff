//! Whom a host admits, and what it has seen, in the form that an agent reports.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::time::{Duration, UNIX_EPOCH};

use serde::{Deserialize, Serialize};

use super::key::PublicKey;
use crate::Settings;

/// The admission that a host runs with.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct Rules {
    /// Whether a peer without keys is refused.
    pub required: bool,
    /// Whether hellos in the paper's groups pass unsigned.
    pub allows_paper_groups: bool,
    /// The public half of the key that signs its own hellos.
    pub key: Option<String>,
    /// Each peer's keys.
    pub peers: BTreeMap<String, BTreeSet<String>>,
}

impl Rules {
    /// Those of `settings`, whose key file holds `key`.
    pub fn new(settings: &Settings, key: Option<PublicKey>) -> Self {
        let peers = settings.peers.iter().map(|peer| {
            let keys = peer.admission.iter().map(PublicKey::to_string);
            (peer.sae_id.clone(), keys.collect())
        });
        Self {
            required: settings.requires_admission,
            allows_paper_groups: settings.admits_paper_groups,
            key: key.map(|key| key.to_string()),
            peers: peers.collect(),
        }
    }
}

/// The last hello that a peer has signed.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Signed {
    /// With which key.
    pub key: String,
    /// When, in seconds since 1970.
    pub time: u64,
}

impl Signed {
    /// The time, in UTC.
    pub fn date(&self) -> impl fmt::Display {
        // The formatter stops at the year 9999.
        let time = Duration::from_secs(self.time.min(253_402_300_799));
        humantime::format_rfc3339_seconds(UNIX_EPOCH + time)
    }
}
