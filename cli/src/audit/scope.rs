//! Which peer and which time an audit is about.

use std::fmt;
use std::ops::RangeInclusive;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

const DAY: u64 = 86_400_000_000;

#[derive(clap::Args)]
pub(super) struct Scope {
    /// Only the keys shared with this peer
    #[arg(long, value_name = "ID")]
    pub(super) peer: Option<String>,
    /// From this day or time in UTC, such as 2026-01-05 or 2026-01-05T09:30:00Z, or from so long
    /// ago, such as 7d
    #[arg(long, value_name = "TIME", value_parser = |text: &str| Time::parse(text, 0))]
    since: Option<Time>,
    /// Up to this time, or to the end of this day
    #[arg(long, value_name = "TIME", value_parser = |text: &str| Time::parse(text, DAY))]
    until: Option<Time>,
}

impl Scope {
    pub(super) fn is_empty(&self) -> bool {
        self.since.zip(self.until).is_some_and(|(a, b)| a >= b)
    }

    pub(super) fn overlaps(&self, span: RangeInclusive<Time>) -> bool {
        self.since.is_none_or(|it| it <= *span.end())
            && self.until.is_none_or(|it| *span.start() < it)
    }

    pub(super) fn has_peer(&self, peer: &str) -> bool {
        self.peer.as_ref().is_none_or(|it| it == peer)
    }
}

/// Microseconds since 1970. It takes half the room of a `SystemTime`.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Time(u64);

impl Time {
    /// For what has no time that can be trusted.
    pub(super) const ALWAYS: RangeInclusive<Self> = Self(0)..=Self(u64::MAX);

    /// A date stands for `offset` after its beginning.
    fn parse(text: &str, offset: u64) -> Result<Self, &'static str> {
        let time = |text: &str| humantime::parse_rfc3339_weak(text).ok().map(Self::from);
        let date = || Some(Self(time(&format!("{text}T00:00:00"))?.0 + offset));
        let ago = || SystemTime::now().checked_sub(humantime::parse_duration(text).ok()?);
        let found = time(text).or_else(date).or_else(|| ago().map(Self::from));
        found.ok_or("write it in UTC, like 2026-01-05 or 2026-01-05T09:30:00Z, or like 7d")
    }

    /// When its day began.
    pub(super) fn midnight(self) -> Self {
        Self(self.0 - self.0 % DAY)
    }
}

impl From<SystemTime> for Time {
    fn from(time: SystemTime) -> Self {
        let since = time.duration_since(UNIX_EPOCH).unwrap_or_default();
        Self(since.as_micros() as u64)
    }
}

impl fmt::Display for Time {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_micros(self.0)).fmt(f)
    }
}
