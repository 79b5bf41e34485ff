//! A small file that says how many audit lines are unwritten, for as long as any are.
//!
//! An agent that ends while its disk is full cannot mark the loss there. The next one does.

use std::fs;
use std::io::Read;
use std::path::PathBuf;
use std::sync::Mutex;
use std::time::Duration;

use super::backlog::Backlog;
use crate::sync::lock;

const PERIOD: Duration = Duration::from_millis(50);

pub(super) struct Tally {
    path: PathBuf,
    /// What the file says.
    saved: Mutex<u64>,
}

impl Tally {
    /// Also returns the count that an earlier agent has left.
    pub(super) fn open(path: PathBuf) -> (Self, u64) {
        let mut text = String::new();
        let _ = fs::File::open(&path).and_then(|it| it.take(16).read_to_string(&mut text));
        let left = text.trim().parse().unwrap_or(0);
        let saved = Mutex::new(left);
        (Self { path, saved }, left)
    }

    /// Never returns. It needs a thread of its own, since the log's may be stuck in a write.
    pub(super) fn follow(&self, backlog: &Backlog) {
        loop {
            if self.save(backlog) == 0 {
                backlog.wait_until_behind();
            }
            std::thread::sleep(PERIOD);
        }
    }

    /// Brings the file up to date if it can, and returns what it says.
    pub(super) fn save(&self, backlog: &Backlog) -> u64 {
        let mut saved = lock(&self.saved);
        let new = self.path.with_extension("new");
        let count = backlog.overdue();
        let result = match count {
            _ if count == *saved => Ok(()),
            0 => fs::remove_file(&self.path),
            _ => fs::write(&new, format!("{count}\n")).and_then(|()| fs::rename(&new, &self.path)),
        };
        if result.is_ok() || count == 0 {
            *saved = count;
        }
        *saved
    }
}
