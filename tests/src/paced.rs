//! Handshakes at a steady rate, from `tests/c/load.c`.

use std::fs;
use std::time::Duration;

use tempfile::TempDir;

use crate::{Host, OpenSsl, Process, until};

/// The bytes that `load.c` appends to its file for a finished handshake: a UUID and a line end.
const ID_LINE: u64 = 37;
const MAX_THREADS: u64 = 256;

/// A client that starts each handshake on time, however long the earlier ones take.
pub struct Paced {
    process: Process,
    dir: TempDir,
}

/// The results of a client's handshakes.
#[derive(Clone, Copy, Debug)]
pub struct Tally {
    /// How many fetched the page.
    pub finished: u64,
    /// How many did not.
    pub failed: u64,
    /// The mean time that one took.
    pub mean: Duration,
}

impl Paced {
    /// Starts `count` handshakes with a loopback port, `rate` a second.
    #[track_caller]
    pub fn start(host: &Host, port: u16, rate: u64, count: u64) -> Self {
        let dir = tempfile::tempdir().unwrap();
        let mut command = host.command(OpenSsl::system().compile("load", host));
        command
            .args([port.into(), count.min(MAX_THREADS)].map(|it| it.to_string()))
            .args(["finished", "failed"].map(|name| dir.path().join(name)))
            .args([rate, count].map(|it| it.to_string()));
        Self {
            process: Process::spawn(&mut command),
            dir,
        }
    }

    /// How many have finished so far.
    pub fn finished(&self) -> u64 {
        self.size("finished") / ID_LINE
    }

    /// Waits until `count` have finished or failed.
    #[track_caller]
    pub fn reach(&self, count: u64) {
        until("more handshakes have ended", || {
            self.finished() + self.size("failed") >= count
        });
    }

    /// Waits for the last one.
    #[track_caller]
    pub fn wait(self) -> Tally {
        let mean = Duration::from_micros(self.process.wait_for("mean ").parse().unwrap());
        Tally {
            finished: self.finished(),
            failed: self.size("failed"),
            mean,
        }
    }

    fn size(&self, name: &str) -> u64 {
        fs::metadata(self.dir.path().join(name)).map_or(0, |file| file.len())
    }
}
