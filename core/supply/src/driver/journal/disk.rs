//! What the latest writes show of the audit log's disk.

use std::time::{Duration, Instant};

/// The longest that a handshake waits for another thread to write its line.
pub(super) const PATIENCE: Duration = Duration::from_millis(250);
/// An append takes microseconds. A busy machine makes one slower than this, but not several in a row.
const SLOW: Duration = Duration::from_millis(5);
const MAX_SLOW_WRITES: u32 = 3;
/// How long a quick write vouches for the next one.
const PROOF_LIFETIME: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Disk {
    /// When the last write ended, if it was quick.
    proven_at: Option<Instant>,
    slow_writes: u32,
    /// Why lines do not reach the file.
    fault: Option<String>,
}

impl Disk {
    pub(super) fn wrote(&mut self, began: Instant, ended: Instant) {
        let took = ended - began;
        self.fault = None;
        self.proven_at = (took < SLOW).then_some(ended);
        self.slow_writes = match took {
            _ if took < SLOW => 0,
            _ if took < PATIENCE => self.slow_writes.saturating_add(1),
            _ => MAX_SLOW_WRITES,
        };
    }

    pub(super) fn failed(&mut self, cause: String) {
        (self.fault, self.proven_at) = (Some(cause), None);
    }

    pub(super) fn fault(&self) -> Option<&str> {
        self.fault.as_deref()
    }

    /// Whether a handshake waits until its line is written.
    pub(super) fn is_healthy(&self) -> bool {
        self.fault.is_none() && self.slow_writes < MAX_SLOW_WRITES
    }

    /// Whether a handshake writes its line itself, which it cannot give up on.
    pub(super) fn is_proven(&self, now: Instant) -> bool {
        self.proven_at.is_some_and(|at| now - at < PROOF_LIFETIME)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn handshakes_rely_on_a_disk_as_far_as_its_latest_writes_allow() {
        let (mut disk, mut now) = (Disk::default(), Instant::now());
        assert!(disk.is_healthy() && !disk.is_proven(now));
        for (millis, is_healthy, is_proven) in [
            (0, true, true),
            (20, true, false),
            (20, true, false),
            (20, false, false),
            (0, true, true),
            (300, false, false),
            (20, false, false),
            (0, true, true),
        ] {
            let began = now;
            now += Duration::from_millis(millis);
            disk.wrote(began, now);
            assert_eq!(
                (disk.is_healthy(), disk.is_proven(now)),
                (is_healthy, is_proven)
            );
        }
        assert!(!disk.is_proven(now + PROOF_LIFETIME));
        disk.failed("full".into());
        assert!(!disk.is_healthy() && !disk.is_proven(now));
    }
}
