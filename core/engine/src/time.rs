use std::ops::{Add, Sub};
use std::time::Duration;

/// A reading of a monotonic clock, in microseconds. Unlike `Instant`, a test can make one up, and
/// it fits in a word of shared memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Time(pub u64);

impl Add<Duration> for Time {
    type Output = Self;

    fn add(self, duration: Duration) -> Self {
        Self(self.0 + duration.as_micros() as u64)
    }
}

impl Sub for Time {
    type Output = Duration;

    /// Gives zero if `earlier` is in fact later.
    fn sub(self, earlier: Self) -> Duration {
        Duration::from_micros(self.0.saturating_sub(earlier.0))
    }
}

/// What a host's clocks show when time has passed that its processes did not live through.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs, reason = "the messages describe the variants")]
pub enum Jump {
    #[error("this host was suspended")]
    Suspended,
    #[error("this host's clock was set, as it is after a snapshot is restored")]
    WallClock,
    #[error("this process has stood still, as it does in a snapshot")]
    StoodStill,
}
