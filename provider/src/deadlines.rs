//! One timer for the deadlines of all paused jobs, since hosts reserve few descriptors for us.
//!
//! The timer is in the epoll set of the job whose deadline is next, and moves on when that job
//! stops waiting. It cannot be in all of them: Linux allows a file in only 500 nested sets.

use std::collections::BTreeMap;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use nix::sys::epoll::{Epoll, EpollEvent, EpollFlags};
use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};
use qkdkem_supply::PerProcess;

/// While this lives, its epoll set becomes readable at the deadline.
pub(crate) struct Deadline(Key);

impl Deadline {
    pub(crate) fn set(epoll: &Arc<Epoll>, at: Instant) -> nix::Result<Self> {
        let deadline = Self((at, epoll.0.as_raw_fd()));
        let mut deadlines = deadlines();
        deadlines.waiting.insert(deadline.0, epoll.clone());
        let moved = deadlines.move_timer();
        drop(deadlines);
        moved.map(|()| deadline)
    }
}

impl Drop for Deadline {
    fn drop(&mut self) {
        let mut deadlines = deadlines();
        deadlines.waiting.remove(&self.0);
        // If the kernel is out of memory, the next job to come or go tries again.
        let _ = deadlines.move_timer();
    }
}

/// The descriptor tells apart two jobs with the same deadline.
type Key = (Instant, RawFd);

#[derive(Default)]
struct Deadlines {
    waiting: BTreeMap<Key, Arc<Epoll>>,
    /// The timer and where it is. It is closed while no job waits.
    timer: Option<(TimerFd, Key, Arc<Epoll>)>,
}

impl Deadlines {
    fn move_timer(&mut self) -> nix::Result<()> {
        let next = self.waiting.first_key_value();
        if next.map(|(key, _)| key) == self.timer.as_ref().map(|(_, key, _)| key) {
            return Ok(());
        }
        let timer = match self.timer.take() {
            Some((timer, _, epoll)) => epoll.delete(&timer).map(|()| timer)?,
            None => TimerFd::new(ClockId::CLOCK_MONOTONIC, TimerFlags::TFD_CLOEXEC)?,
        };
        if let Some((&key @ (at, _), epoll)) = next {
            // A time of zero would disarm the timer.
            let left = at
                .saturating_duration_since(Instant::now())
                .max(Duration::from_micros(1));
            timer.set(Expiration::OneShot(left.into()), TimerSetTimeFlags::empty())?;
            epoll.add(&timer, EpollEvent::new(EpollFlags::EPOLLIN, 0))?;
            self.timer = Some((timer, key, epoll.clone()));
        }
        Ok(())
    }
}

fn deadlines() -> MutexGuard<'static, Deadlines> {
    static DEADLINES: PerProcess<Mutex<Deadlines>> = PerProcess::new();
    let deadlines = DEADLINES.get(Mutex::default);
    deadlines.lock().unwrap_or_else(PoisonError::into_inner)
}
