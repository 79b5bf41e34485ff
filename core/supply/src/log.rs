//! Our own log. Hosts hide or shorten what is on OpenSSL's error queue.
//!
//! It waits for no lock, so a fork at any moment leaves it usable in the child.

use std::fmt::Display;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Instant, SystemTime};

use crate::settings::{Level, LogSettings};
use crate::sink::{LogFile, Stderr};
use crate::{Error, Reason};

/// At most this many lines for one reason in each period. The rest are counted.
const LINES_PER_PERIOD: u64 = 5;
const PERIOD_SECONDS: u64 = 10;

pub(crate) struct Log {
    level: Level,
    /// Why the file is not used, if one was asked for.
    file: Option<Result<LogFile, String>>,
    stderr: Stderr,
    opened: Instant,
    /// One for each reason's code; warnings take the unused code 0.
    limits: [Limit; Reason::ALL.len() + 1],
}

impl Log {
    pub(crate) fn open(settings: &LogSettings) -> Arc<Self> {
        Arc::new(Self {
            level: settings.level,
            stderr: Stderr::new(),
            file: settings.file.as_deref().map(LogFile::open),
            opened: Instant::now(),
            limits: std::array::from_fn(|_| Limit::default()),
        })
    }

    pub(crate) fn error(self: &Arc<Self>, context: &str, error: &Error) -> Line {
        let class = error.reason() as usize;
        self.limited(class, "error", format_args!("{context}: {error}"))
    }

    pub(crate) fn warn(self: &Arc<Self>, message: impl Display) -> Line {
        self.limited(0, "warning", message)
    }

    /// For rare events that an operator wants to see, though nothing is wrong.
    pub(crate) fn notice(self: &Arc<Self>, message: impl Display) -> Line {
        self.limited(0, "notice", message)
    }

    pub(crate) fn info(self: &Arc<Self>, message: impl Display) -> Line {
        match self.level {
            Level::Info => self.line("info", message),
            _ => Line(None),
        }
    }

    /// For what no stranger can cause, and no flood of failed handshakes may crowd out.
    pub(crate) fn always(self: &Arc<Self>, label: &str, message: impl Display) -> Line {
        match self.level {
            Level::Off => Line(None),
            _ => self.line(label, message),
        }
    }

    fn limited(self: &Arc<Self>, class: usize, label: &str, message: impl Display) -> Line {
        if self.level < Level::Warn {
            return Line(None);
        }
        match self.limits[class].admit(self.opened.elapsed().as_secs() / PERIOD_SECONDS) {
            None => Line(None),
            Some(0) => self.line(label, message),
            Some(skipped) => self.line(
                label,
                format_args!("{message} ({skipped} like it were not logged)"),
            ),
        }
    }

    fn line(self: &Arc<Self>, label: &str, message: impl Display) -> Line {
        let time = humantime::format_rfc3339_millis(SystemTime::now());
        let line = format!("{time} qkdkem[{}] {label}: {message}", std::process::id());
        Line(Some((self.clone(), line)))
    }

    fn write(&self, line: &str) {
        let Some(file) = &self.file else {
            return self.stderr.write(line);
        };
        let file = file.as_ref().map_err(String::clone);
        let text = format!("{line}\n");
        let append = |file: &LogFile| file.append(&text, 0, &|_| None).map_err(|it| it.cause);
        if let Err(cause) = file.and_then(append) {
            self.stderr.write(&format!("{line} (log.file: {cause})"));
        }
    }
}

/// A line that is still to be written, by this thread or by one that may wait for the disk. It is
/// empty if the level or a limit has left it out.
#[derive(Default)]
#[must_use]
pub(crate) struct Line(Option<(Arc<Log>, String)>);

impl Line {
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    pub(crate) fn write(self) {
        if let Some((log, line)) = self.0 {
            log.write(&line);
        }
    }
}

#[derive(Default)]
struct Limit {
    period: AtomicU64,
    lines: AtomicU64,
    skipped: AtomicU64,
}

impl Limit {
    /// If a line may be written, how many were skipped since the last.
    fn admit(&self, period: u64) -> Option<u64> {
        if self.period.fetch_max(period, Relaxed) < period {
            self.lines.store(0, Relaxed);
        }
        if self.lines.fetch_add(1, Relaxed) < LINES_PER_PERIOD {
            return Some(self.skipped.swap(0, Relaxed));
        }
        self.skipped.fetch_add(1, Relaxed);
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_is_cut_short_and_counted() {
        let limit = Limit::default();
        assert_eq!((0..100).filter_map(|_| limit.admit(0)).count(), 5);
        assert_eq!(limit.admit(1), Some(95));
        assert_eq!(limit.admit(1), Some(0));
    }
}
