//! The ways to limit how much a KME takes on.

use std::fmt;

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

/// A way in which a KME is limited to some number, N.
#[derive(Clone, Copy, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Limit {
    /// Works on N calls at a time and queues the rest, which spend keys even if the caller has gone.
    Calls,
    /// 014: answers 429 if it has accepted N calls in the last second.
    CallsPerSecond,
    /// 014: a proxy answers 503 with an HTML page while N calls are under way.
    ProxyCalls,
    /// 014: a proxy answers 503 with an HTML page if N calls were accepted in the last second.
    ProxyCallsPerSecond,
    /// Closes a new connection while N are open.
    Connections,
}

impl Limit {
    /// Every limit.
    pub fn all() -> &'static [Self] {
        Self::value_variants()
    }
}

/// The name used in files and on the command line.
impl fmt::Display for Limit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}
