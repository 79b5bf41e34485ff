//! The thread that writes the log and the audit log, so that no handshake waits for a disk.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::Duration;

use super::thread;
use crate::Error;
use crate::log::Line;
use crate::sync::lock;

/// The most lines that wait for the disk.
const MAX_QUEUED: usize = 65_536;

pub(super) struct Journal {
    /// `None` ends the thread.
    lines: Sender<Option<Line>>,
    queued: Arc<AtomicUsize>,
    /// The thread, and a channel that it closes when it ends.
    running: Mutex<Option<(JoinHandle<()>, Receiver<()>)>>,
}

impl Journal {
    pub(super) fn start() -> Result<Self, Error> {
        let (lines, to_write) = mpsc::channel::<Option<Line>>();
        let (alive, ended) = mpsc::channel();
        let queued = Arc::<AtomicUsize>::default();
        let count = queued.clone();
        let thread = thread::spawn("qkdkem-log", move || {
            while let Ok(Some(line)) = to_write.recv() {
                line.write();
                count.fetch_sub(1, Relaxed);
            }
            drop(alive);
        })?;
        Ok(Self {
            lines,
            queued,
            running: Mutex::new(Some((thread, ended))),
        })
    }

    /// Queues a line, and says whether there was room for it.
    pub(super) fn push(&self, line: Line) -> bool {
        let reserve = |queued| (queued < MAX_QUEUED).then_some(queued + 1);
        line.is_empty()
            || self.queued.fetch_update(Relaxed, Relaxed, reserve).is_ok()
                && self.lines.send(Some(line)).is_ok()
    }

    /// Waits until all lines are written, or the disk has taken none for `patience`. Returns how
    /// many are left.
    pub(super) fn stop(&self, patience: Duration) -> usize {
        let Some((thread, ended)) = lock(&self.running).take() else {
            return 0;
        };
        let _ = self.lines.send(None);
        let mut left = self.queued.load(Relaxed);
        while ended.recv_timeout(patience) == Err(RecvTimeoutError::Timeout) {
            if std::mem::replace(&mut left, self.queued.load(Relaxed)) == left {
                return left;
            }
        }
        let _ = thread.join();
        0
    }
}
