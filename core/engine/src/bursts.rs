//! How many keys to keep through a pause, judged from the last bursts of handshakes.
//!
//! [`Demand`](crate::demand::Demand) forgets within seconds, since its keys are for handshakes that
//! are under way. This remembers for as long as keys can be held. One handshake is a burst too.

use std::collections::VecDeque;
use std::time::Duration;

use crate::Time;
use crate::loss::push_bounded;

/// A burst is over after this long without a handshake.
const QUIET: Duration = Duration::from_secs(2);
/// Handshakes that go on for longer than this are steady demand.
const LONGEST: Duration = Duration::from_secs(4);
const REMEMBERED: usize = 5;

#[derive(Default)]
pub(crate) struct Bursts {
    latest: VecDeque<Burst>,
    /// Whether the first burst is taken for a sign of more, as it is between admitted agents.
    is_trusted: bool,
}

struct Burst {
    start: Time,
    end: Time,
    size: usize,
}

impl Bursts {
    /// Notes a handshake, which needed `keys` of the kind that is counted here.
    pub(crate) fn record(&mut self, keys: usize, is_trusted: bool, now: Time) {
        self.is_trusted |= is_trusted;
        let (start, end, size) = (now, now, keys);
        match self.latest.back_mut().filter(|last| now - last.end < QUIET) {
            Some(last) => (last.end, last.size) = (now, last.size + keys),
            None => push_bounded(&mut self.latest, Burst { start, end, size }, REMEMBERED),
        }
    }

    /// The size of the largest recent burst that has ended.
    ///
    /// A key waits through one pause at the server and one at the client, so a burst counts only
    /// for half of the key's `lifetime`. A lone handshake counts only if it is trusted.
    pub(crate) fn size(&self, lifetime: Duration, now: Time) -> usize {
        let counts = |burst: &&Burst| {
            (QUIET..lifetime / 2).contains(&(now - burst.end)) && burst.end - burst.start <= LONGEST
        };
        let sizes = self.latest.iter().filter(counts).map(|burst| burst.size);
        match sizes.max() {
            Some(1) if self.latest.len() == 1 && !self.is_trusted => 0,
            size => size.unwrap_or(0),
        }
    }

    pub(crate) fn was_quiet_at(&self, time: Time) -> bool {
        let mut bursts = self.latest.iter();
        !bursts.any(|it| (it.start..it.end + QUIET).contains(&time))
    }

    /// When the last burst is over, and the pause that came before it.
    pub(crate) fn last_pause(&self) -> Option<(Time, Duration)> {
        let mut latest = self.latest.iter().rev();
        let last = latest.next()?;
        let before = latest.next().or(self.is_trusted.then_some(last))?;
        Some((last.end + QUIET, last.start - before.end))
    }
}
