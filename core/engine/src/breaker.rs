//! The health of a KME, or of its link to one peer.
//!
//! After three failures in a row the breaker is open: handshakes that need the KME fail at once,
//! and only probes are sent. Forked workers share the count, so that each need not wait out
//! timeouts of its own to learn what another knows.

use std::time::Duration;

use crate::shared::{Block, Until, Word};
use crate::{Cause, Error, Failure, Result, Time};

pub(crate) const FAILURES_TO_OPEN: u64 = 3;
/// How long another worker's failures count. While that worker runs, each failed probe extends
/// this.
const SHARED_FAILURE_LIFETIME: Duration = Duration::from_secs(4);
/// The shortest time between probes. A failure sends one at once, and the upkeep one every second.
const MIN_PROBE_INTERVAL: Duration = Duration::from_millis(500);
/// Fewer refusals in a row than this never count as an outage, nor do those that are further apart.
const MIN_REFUSALS: u32 = 4;
const MAX_REFUSAL_GAP: Duration = Duration::from_secs(3);

/// Whether keys can be had from a KME, or from its link to one peer.
#[derive(Clone, Debug)]
pub enum Health {
    /// The KME has not answered yet, and has not failed often enough to count as down.
    Unknown,
    /// Handshakes may try it.
    Up,
    /// Handshakes that need it fail at once, with this error.
    Down(Error),
}

pub(crate) struct Breaker {
    failures: Word,
    failed_lately: Until,
    state: State,
    /// When the last outage ended. Failures of calls that were sent before then are ignored.
    recovered: Time,
    next_probe: Time,
}

enum State {
    Healthy,
    /// The last call failed, and the KME is being probed.
    Failing {
        last: Failure,
        probe: Probe,
        /// Whether the KME may be forgetting the keys that were drawn from it.
        is_outage: bool,
    },
    /// It was open, and has answered only a status since. One more failure opens it again.
    HalfOpen,
}

/// The kind of call whose answer would show that a failure is over.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Probe {
    Status,
    Draw,
    Collect,
}

impl Breaker {
    pub(crate) fn new(block: &mut Block) -> Self {
        Self {
            failures: block.word(),
            failed_lately: Until(block.word()),
            state: State::Healthy,
            recovered: Time::default(),
            next_probe: Time::default(),
        }
    }

    /// Fails while the breaker is open.
    pub(crate) fn check(&self, now: Time) -> Result<()> {
        match &self.state {
            _ if self.failures.get() < FAILURES_TO_OPEN => Ok(()),
            State::Failing { last, .. } => Err(Error::Down(Some(last.clone()))),
            _ if self.failed_lately.is_set(now) => Err(Error::Down(None)),
            _ => Ok(()),
        }
    }

    pub(crate) fn is_failing(&self) -> bool {
        matches!(self.state, State::Failing { .. })
    }

    pub(crate) fn in_outage(&self) -> bool {
        matches!(self.state, State::Failing { is_outage, .. } if is_outage)
    }

    /// The probe that is due, if one is, and since when.
    pub(crate) fn due_probe(&self, now: Time) -> Option<(Time, Probe)> {
        match self.state {
            State::Failing { probe, .. } => Some((self.next_probe, probe)).filter(|it| it.0 <= now),
            _ => None,
        }
    }

    pub(crate) fn probe_sent(&mut self, now: Time) {
        self.next_probe = now + MIN_PROBE_INTERVAL;
    }

    /// Notes that a call of this `kind` has failed, and says whether that opened the breaker. A
    /// failure that something else may have caused is not `conclusive`, and alone never does.
    pub(crate) fn failed(
        &mut self,
        kind: Probe,
        failure: &Failure,
        conclusive: bool,
        sent: Time,
        now: Time,
    ) -> bool {
        if sent < self.recovered {
            return false;
        }
        let count = |before: u64| before + u64::from(conclusive || before + 1 != FAILURES_TO_OPEN);
        let before = self.failures.update(count);
        self.failed_lately.set(now + SHARED_FAILURE_LIFETIME);
        let is_open = count(before) >= FAILURES_TO_OPEN;
        // One timeout is no outage. One broken connection is, since the KME may be restarting.
        let may_restart = conclusive && failure.cause != Cause::Timeout;
        self.state = State::Failing {
            last: failure.clone(),
            is_outage: self.in_outage() || is_open || may_restart,
            probe: match self.state {
                State::Failing { probe, .. } => probe,
                // The KME answers a status but fails calls for keys, so probe with those.
                State::HalfOpen if is_open => kind,
                _ => Probe::Status,
            },
        };
        is_open && before < FAILURES_TO_OPEN
    }

    /// Notes that a call was answered, and says whether that ended an outage.
    pub(crate) fn answered(&mut self, is_for_keys: bool, now: Time) -> bool {
        let needs_keys =
            matches!(self.state, State::Failing { probe, .. } if probe != Probe::Status);
        if needs_keys && !is_for_keys {
            return false;
        }
        let ends_outage = self.in_outage();
        if ends_outage {
            self.recovered = now;
        }
        let most = if is_for_keys { 0 } else { FAILURES_TO_OPEN - 1 };
        let was_open = self.failures.update(|count| count.min(most)) >= FAILURES_TO_OPEN;
        self.state = match self.state {
            _ if is_for_keys => State::Healthy,
            State::HalfOpen => State::HalfOpen,
            _ if was_open => State::HalfOpen,
            _ => State::Healthy,
        };
        ends_outage
    }

    /// Lets handshakes try again at once, since new settings may have removed the cause.
    pub(crate) fn retry(&mut self) {
        self.failures.update(|_| 0);
        if let State::Failing { probe, .. } = &mut self.state {
            *probe = Probe::Status;
        }
    }
}

/// A run of calls that the KME has turned away. A short one is overload, and a long one an outage.
#[derive(Default)]
pub(crate) struct Refusals {
    first: Time,
    last: Time,
    count: u32,
    /// Whether one was a call for keys. If not, a status that is given ends the run.
    are_for_keys: bool,
}

impl Refusals {
    pub(crate) fn go_on(&self, now: Time) -> bool {
        self.count > 0 && now - self.last < MAX_REFUSAL_GAP
    }

    pub(crate) fn answered(&mut self, is_for_keys: bool) {
        if is_for_keys || !self.are_for_keys {
            self.count = 0;
        }
    }

    /// Notes one more, and says whether they have gone on for less than `patience`.
    pub(crate) fn are_brief(&mut self, patience: Duration, is_for_keys: bool, now: Time) -> bool {
        if !self.go_on(now) {
            (self.first, self.count, self.are_for_keys) = (now, 0, false);
        }
        self.are_for_keys |= is_for_keys;
        (self.last, self.count) = (now, self.count + 1);
        self.count < MIN_REFUSALS || now - self.first < patience
    }
}
