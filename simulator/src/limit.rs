//! How much a KME takes on at once, and how busy it has been.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    fmt,
    str::FromStr,
    sync::Arc,
    time::{Duration, Instant},
};

use serde::{Deserialize, Serialize};
use tokio::sync::Semaphore;

use crate::Condition;

/// A way in which a KME is limited to some number, N.
#[derive(Clone, Copy, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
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

/// How busy one KME is and has been, and what it is set to withstand.
#[derive(Clone, Debug, Default, Deserialize, Eq, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Traffic {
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
    /// The conditions that are on.
    pub conditions: BTreeSet<Condition>,
}

/// Who turned a call away.
pub(crate) enum TurnedAway {
    Kme,
    BusyProxy,
    BrokenProxy,
}

/// Decides which calls and connections one KME accepts.
#[derive(Default)]
pub(crate) struct Gate {
    pub(crate) traffic: Traffic,
    /// Has one permit for each call that [`Limit::Calls`] allows at a time.
    pub(crate) queue: Option<Arc<Semaphore>>,
    /// When the ETSI 014 calls of the last second were accepted.
    accepted: VecDeque<Instant>,
}

impl Gate {
    pub(crate) fn set_limit(&mut self, limit: Limit, most: Option<u32>) {
        match most {
            Some(most) => self.traffic.limits.insert(limit, most),
            None => self.traffic.limits.remove(&limit),
        };
        if limit == Limit::Calls {
            // Closing the old queue lets the calls in it go ahead.
            self.queue.take().inspect(|old| old.close());
            self.queue = most.map(|most| Arc::new(Semaphore::new(most as usize)));
        }
    }

    pub(crate) fn has(&self, condition: &Condition) -> bool {
        self.traffic.conditions.contains(condition)
    }

    /// Accepts an ETSI 014 call, or counts it as turned away.
    pub(crate) fn accept_http(&mut self) -> Result<(), TurnedAway> {
        let is_old = |time: &mut Instant| time.elapsed() >= Duration::from_secs(1);
        while self.accepted.pop_front_if(is_old).is_some() {}
        let rate = self.accepted.len() as u64;
        let refusal = if self.has(&Condition::BadGateway) {
            TurnedAway::BrokenProxy
        } else if self.reached(Limit::ProxyCalls, self.traffic.open_calls)
            || self.reached(Limit::ProxyCallsPerSecond, rate)
        {
            TurnedAway::BusyProxy
        } else if self.reached(Limit::CallsPerSecond, rate) {
            TurnedAway::Kme
        } else {
            self.accepted.push_back(Instant::now());
            return Ok(());
        };
        self.traffic.calls_turned_away += 1;
        Err(refusal)
    }

    pub(crate) fn reached(&self, limit: Limit, count: u64) -> bool {
        let most = self.traffic.limits.get(&limit);
        most.is_some_and(|&most| count >= most.into())
    }
}
