//! How lines reach the log and the audit log.
//!
//! A key's line is in the audit log before the key leaves, unless the disk fails or is slow. Then
//! lines wait, and a thread writes them when it can. That thread also writes the log.

mod backlog;
mod disk;
mod tally;

use std::path::PathBuf;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::JoinHandle;
use std::time::Duration;

pub(super) use self::backlog::Urgency;
use self::backlog::{Backlog, MAX_QUEUED};
use self::tally::Tally;
use super::thread;
use crate::Error;
use crate::audit::Audit;
use crate::log::Line;
use crate::sync::lock;

pub(super) struct Journal {
    jobs: Sender<Job>,
    work: Arc<Work>,
    /// The thread, and a channel that it closes when it ends.
    running: Mutex<Option<(JoinHandle<()>, Receiver<()>)>>,
    tally: OnceLock<Arc<Tally>>,
}

enum Job {
    Log(Line),
    Audit,
    Stop,
}

struct Work {
    /// How many of the log's lines are in the channel.
    queued: AtomicUsize,
    /// Whether a [`Job::Audit`] is in it.
    is_called: AtomicBool,
    backlog: Backlog,
}

impl Journal {
    pub(super) fn start() -> Result<Self, Error> {
        let (jobs, to_do) = mpsc::channel();
        let (alive, ended) = mpsc::channel();
        let work = Arc::new(Work {
            queued: AtomicUsize::new(0),
            is_called: AtomicBool::new(false),
            backlog: Backlog::new(u64::from_ne_bytes(crate::random()?)),
        });
        let shared = work.clone();
        let thread = thread::spawn("qkdkem-log", move || {
            shared.run(&to_do);
            drop(alive);
        })?;
        Ok(Self {
            jobs,
            work,
            running: Mutex::new(Some((thread, ended))),
            tally: OnceLock::new(),
        })
    }

    /// Queues a line of the log, and says whether there was room for it.
    pub(super) fn push(&self, line: Line) -> bool {
        let reserve = |queued| (queued < MAX_QUEUED).then_some(queued + 1);
        line.is_empty()
            || self
                .work
                .queued
                .fetch_update(Relaxed, Relaxed, reserve)
                .is_ok()
                && self.jobs.send(Job::Log(line)).is_ok()
    }

    /// Adds a line to the audit log, and says whether there was room for it.
    pub(super) fn audit(&self, audit: &Arc<Audit>, line: String, urgency: Urgency) -> bool {
        self.backlog().add(audit, line, urgency, || self.wake())
    }

    pub(super) fn backlog(&self) -> &Backlog {
        &self.work.backlog
    }

    /// Keeps a tally at `path` for as long as the process lives. Marks its start, and as lost the
    /// lines that the last one has left there, and returns their number.
    pub(super) fn keep_tally(
        &self,
        path: PathBuf,
        audit: Option<&Arc<Audit>>,
    ) -> Result<u64, Error> {
        let (tally, lost) = Tally::open(path);
        if let Some(audit) = audit {
            if lost > 0 {
                let message =
                    format_args!("the last agent ended with {lost} audit lines unwritten");
                audit.log.warn(message).write();
            }
            self.backlog().start(audit, lost);
            self.wake();
        }
        let (tally, work) = (
            self.tally.get_or_init(|| tally.into()).clone(),
            self.work.clone(),
        );
        thread::spawn("qkdkem-tally", move || tally.follow(&work.backlog))?;
        Ok(lost)
    }

    /// Waits until all lines are written, a write fails, or the disk has taken none for `patience`.
    /// Returns how many are left.
    pub(super) fn stop(&self, patience: Duration) -> u64 {
        let Some((thread, ended)) = lock(&self.running).take() else {
            return 0;
        };
        self.backlog().stop();
        let _ = self.jobs.send(Job::Stop);
        let left = || self.work.queued.load(Relaxed) as u64 + self.backlog().unwritten();
        let mut before = left();
        let is_stuck = loop {
            match ended.recv_timeout(patience) {
                Err(RecvTimeoutError::Timeout) if left() == before => break true,
                Err(RecvTimeoutError::Timeout) => before = left(),
                _ => break false,
            }
        };
        if !is_stuck {
            let _ = thread.join();
        }
        let unwritten = self.backlog().give_up();
        if let Some(tally) = self.tally.get() {
            tally.save(self.backlog());
        }
        unwritten.into_iter().for_each(Line::write);
        left()
    }

    fn wake(&self) {
        if !self.work.is_called.swap(true, SeqCst) {
            let _ = self.jobs.send(Job::Audit);
        }
    }
}

impl Work {
    fn run(&self, jobs: &Receiver<Job>) {
        loop {
            match jobs.recv_timeout(self.backlog.catch_up().unwrap_or(Duration::MAX)) {
                Ok(Job::Log(line)) => {
                    line.write();
                    self.queued.fetch_sub(1, Relaxed);
                }
                Ok(Job::Audit) => self.is_called.store(false, SeqCst),
                Err(RecvTimeoutError::Timeout) => {}
                Ok(Job::Stop) | Err(RecvTimeoutError::Disconnected) => break,
            }
        }
        while self.backlog.catch_up() == Some(Duration::ZERO) {}
    }
}
