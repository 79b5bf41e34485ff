//! The host's clocks, and the jumps by which they show that it has been suspended or restored.
//!
//! A machine that is restored from a snapshot holds keys that it, or a copy of it, has used since.

use std::time::Duration;

use nix::time::ClockId;
use qkdkem_engine::{Jump, Time};

/// How far two clocks may move against each other. Slewing moves all three alike, so this only
/// lets a leap second and small corrections pass.
const TOLERANCE: Duration = Duration::from_millis(1500);
/// The timer reads the clocks every second. After this long without a reading, the process has
/// stood still, though no clock disagrees.
const MAX_GAP: Duration = Duration::from_secs(30);

/// One reading of the three clocks.
#[derive(Clone, Copy)]
pub(crate) struct Clocks {
    /// Stops while the host is suspended.
    monotonic: Duration,
    boot: Duration,
    wall: Duration,
    /// How long the reading took, since a thread can be preempted in the middle of it.
    blur: Duration,
}

impl Clocks {
    pub(crate) fn read() -> Self {
        let monotonic = read(ClockId::CLOCK_MONOTONIC);
        Self {
            monotonic,
            boot: read(ClockId::CLOCK_BOOTTIME),
            wall: read(ClockId::CLOCK_REALTIME),
            blur: read(ClockId::CLOCK_MONOTONIC).saturating_sub(monotonic),
        }
    }

    pub(crate) fn time(&self) -> Time {
        Time::default() + self.boot
    }

    /// What has happened since an `earlier` reading, if anything.
    pub(crate) fn jump_since(&self, earlier: &Self) -> Option<Jump> {
        let Some(ran) = self.monotonic.checked_sub(earlier.monotonic) else {
            return Some(Jump::StoodStill);
        };
        let tolerance = TOLERANCE + earlier.blur + self.blur;
        let has_jumped = |then: Duration, now| (then + ran).abs_diff(now) > tolerance;
        if has_jumped(earlier.boot, self.boot) {
            Some(Jump::Suspended)
        } else if has_jumped(earlier.wall, self.wall) {
            Some(Jump::WallClock)
        } else {
            (ran > MAX_GAP).then_some(Jump::StoodStill)
        }
    }
}

/// The clock that all processes of a host agree on. Keys also age while the host is suspended.
pub(crate) fn now() -> Time {
    Time::default() + read(ClockId::CLOCK_BOOTTIME)
}

/// Seconds since 1970.
pub(crate) fn date() -> u64 {
    read(ClockId::CLOCK_REALTIME).as_secs()
}

fn read(clock: ClockId) -> Duration {
    clock.now().map(Duration::from).unwrap_or_default()
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;

    /// A reading when the monotonic, boot and wall clocks have moved by so many milliseconds.
    pub(crate) fn reading([monotonic, boot, wall]: [i64; 3], blur: u64) -> Clocks {
        let at = |start: i64, moved| Duration::from_millis((start + moved) as u64);
        Clocks {
            monotonic: at(500_000, monotonic),
            boot: at(900_000, boot),
            wall: at(1_800_000_000_000, wall),
            blur: Duration::from_millis(blur),
        }
    }

    fn after(moved: [i64; 3], blur: u64) -> Option<Jump> {
        reading(moved, blur).jump_since(&reading([0; 3], 0))
    }

    #[test]
    fn a_busy_host_and_a_leap_second_are_no_jump() {
        assert_eq!(after([30_000; 3], 0), None);
        assert_eq!(after([1000, 1000, 0], 0), None);
        assert_eq!(after([1000, 6000, 6000], 5000), None);
    }

    #[test]
    fn each_kind_of_jump_is_seen() {
        assert_eq!(after([1000, 3000, 3000], 0), Some(Jump::Suspended));
        assert_eq!(after([1000, 1000, 3000], 0), Some(Jump::WallClock));
        assert_eq!(after([1000, 1000, -1000], 0), Some(Jump::WallClock));
        assert_eq!(after([30_001; 3], 0), Some(Jump::StoodStill));
        assert_eq!(after([-1; 3], 0), Some(Jump::StoodStill));
    }
}
