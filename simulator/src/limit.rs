//! The ways to limit how much a KME takes on.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

/// A way in which a KME is limited to some number, N.
#[derive(Clone, Copy, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Limit {
    /// Works on N calls at a time and queues the rest, even those whose caller then goes away.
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
    pub const ALL: &[Self] = &[
        Self::Calls,
        Self::CallsPerSecond,
        Self::ProxyCalls,
        Self::ProxyCallsPerSecond,
        Self::Connections,
    ];

    /// The name used in files and on the command line.
    pub fn name(self) -> &'static str {
        match self {
            Self::Calls => "calls",
            Self::CallsPerSecond => "calls-per-second",
            Self::ProxyCalls => "proxy-calls",
            Self::ProxyCallsPerSecond => "proxy-calls-per-second",
            Self::Connections => "connections",
        }
    }
}

impl fmt::Display for Limit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Limit {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let found = Self::ALL.iter().copied().find(|limit| limit.name() == name);
        found.ok_or_else(|| {
            let names: Vec<_> = Self::ALL.iter().map(|limit| limit.name()).collect();
            format!("the limits are {}", names.join(", "))
        })
    }
}
