//! The audit log's lines on their way to the file: in order, and by one writer at a time.

use std::cell::Cell;
use std::collections::VecDeque;
use std::mem;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use super::disk::{Disk, PATIENCE};
use crate::audit::{Audit, Chain, Mark};
use crate::log::Line;
use crate::sink::{Position, Unfinished};
use crate::sync::lock;

/// The most lines that wait for the disk, in each log.
pub(super) const MAX_QUEUED: usize = 65_536;

/// What the thread that has an audit line does about it, while the disk is healthy.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Urgency {
    /// It writes the line, which is cheaper than waking the log's thread.
    Write,
    /// It waits a short while for the log's thread to write it.
    Await,
    /// It goes on.
    Later,
}

/// One write takes lines up to this many bytes, which a pipe never splits.
const MAX_WRITE: usize = nix::libc::PIPE_BUF;
/// The most unwritten lines that are copied into the log at exit.
const MAX_RESCUED: usize = 1000;
const RETRY_PERIOD: Duration = Duration::from_millis(100);
const FIX: &str = "check the disk under log.audit, and that the program's user may write there";

#[derive(Default)]
pub(in crate::driver) struct Backlog {
    state: Mutex<State>,
    /// Tells handshakes that a write has ended.
    write_ended: Condvar,
    /// Tells the tally that a line was left behind.
    fell_behind: Condvar,
}

#[derive(Default)]
struct State {
    audit: Option<Arc<Audit>>,
    chain: Chain,
    /// Where the last write went.
    position: Option<Position>,
    /// The chain's last lines, and how many keys' lines each stands for: one, unless it is a mark.
    lines: VecDeque<(String, u64)>,
    /// How many bytes of the first line are in the file.
    torn: usize,
    /// Lost lines that no line marks yet.
    unmarked: u64,
    /// Lost lines since the last reload.
    lost: u64,
    /// All lines so far, and those of them that the file has or marks as lost.
    added: u64,
    settled: u64,
    /// Whether any line that is not settled has been left to wait, and is not just being written.
    is_behind: bool,
    is_writing: bool,
    disk: Disk,
    /// Whether the log has been told that the disk is not healthy.
    has_warned: bool,
}

impl Backlog {
    /// `run` is random.
    pub(super) fn new(run: u64) -> Self {
        let backlog = Self::default();
        lock(&backlog.state).chain = Chain::new(run);
        backlog
    }

    /// Makes a line of a JSON object, and says whether there was room for it. `wake` calls the log's thread.
    pub(super) fn add(
        &self,
        audit: &Arc<Audit>,
        object: String,
        urgency: Urgency,
        wake: impl Fn(),
    ) -> bool {
        let mut state = lock(&self.state);
        state.start(audit);
        if state.lines.len() >= MAX_QUEUED {
            state.lose(1);
            return false;
        }
        state.mark_gap();
        state.push(object, 1);
        state.added += 1;

        let (ours, deadline) = (state.added, Instant::now() + PATIENCE);
        while urgency != Urgency::Later && state.settled < ours && state.disk.is_healthy() {
            let now = Instant::now();
            if now >= deadline {
                state.disk.failed("the disk does not answer".into());
            } else if urgency == Urgency::Write && !state.is_writing && state.disk.is_proven(now) {
                state = self.write(state);
            } else {
                if !state.is_writing {
                    wake();
                }
                let waited = self.write_ended.wait_timeout(state, deadline - now);
                state = waited.unwrap_or_else(PoisonError::into_inner).0;
            }
        }
        if !state.disk.is_healthy() {
            self.fall_behind(&mut state);
        }
        if !state.lines.is_empty() && !state.is_writing {
            wake();
        }
        true
    }

    /// Makes one write for the log's thread. Returns when the next is due, if one is.
    pub(super) fn catch_up(&self) -> Option<Duration> {
        let mut state = lock(&self.state);
        // The writer wakes the thread again if it leaves lines behind.
        if state.is_writing || state.lines.is_empty() {
            return None;
        }
        state = self.write(state);
        let (is_healthy, log) = (state.disk.is_healthy(), state.audit.as_ref()?.log.clone());
        let has_changed = mem::replace(&mut state.has_warned, !is_healthy) == is_healthy;
        let news = has_changed.then(|| match (is_healthy, state.disk.fault()) {
            (true, _) => log.notice("the audit log takes lines at once again"),
            (false, Some(cause)) => log.warn(format_args!(
                "cannot write the audit log: {cause}; lines wait in memory, so {FIX}"
            )),
            (false, None) => log.warn(
                "the audit log is slow, so keys leave before their lines are written; check the \
                 disk under log.audit",
            ),
        });
        let pause = state.disk.fault().map_or(Duration::ZERO, |_| RETRY_PERIOD);
        let next = (!state.lines.is_empty()).then_some(pause);
        drop(state);
        news.unwrap_or_default().write();
        next
    }

    /// Writes the first few lines. The lock is released meanwhile.
    fn write<'a>(&'a self, mut state: MutexGuard<'a, State>) -> MutexGuard<'a, State> {
        let audit = state.audit.clone().expect("each line comes with a file");
        let (text, torn) = (state.next_write(), state.torn);
        let (last, pointer) = (state.position, state.chain.pointer(state.lines.len()));
        state.is_writing = true;
        drop(state);
        // By this mark a reader knows that the earlier lines were rotated away, and not cut off.
        let position = Cell::new(last);
        let heading = |at: Position| {
            position.set(Some(at));
            let has_moved = last.is_some_and(|last| !at.follows(last));
            has_moved.then(|| pointer(audit.mark(Mark::Continued)))
        };
        let began = Instant::now();
        let result = audit.file.append(&text, torn, &heading);
        let ended = Instant::now();

        let mut state = lock(&self.state);
        state.is_writing = false;
        match result {
            Ok(()) => {
                state.disk.wrote(began, ended);
                state.position = position.get();
                state.remove(text.len());
            }
            Err(Unfinished { written, cause }) => {
                state.disk.failed(cause);
                state.remove(written);
                self.fall_behind(&mut state);
            }
        }
        self.write_ended.notify_all();
        state
    }

    /// Marks the start now, and a gap for the lines that an earlier process has `lost`.
    pub(super) fn start(&self, audit: &Arc<Audit>, lost: u64) {
        let mut state = lock(&self.state);
        state.start(audit);
        state.lose(lost);
        state.mark_gap();
        self.fall_behind(&mut state);
    }

    /// Marks a clean stop, if there was a start.
    pub(super) fn stop(&self) {
        let mut state = lock(&self.state);
        if !state.chain.is_empty() {
            state.mark_gap();
            state.mark(Mark::Stop, 0);
        }
    }

    /// Takes past losses as known.
    pub(in crate::driver) fn forget_losses(&self) {
        lock(&self.state).lost = 0;
    }

    /// Sends waiting lines to the file of the new settings.
    pub(in crate::driver) fn reload(&self, audit: Option<&Arc<Audit>>) {
        let mut state = lock(&self.state);
        let _old = audit.map(|it| state.audit.replace(it.clone()));
        drop(state);
    }

    /// What the health check reports.
    pub(in crate::driver) fn error(&self) -> Option<String> {
        let state = lock(&self.state);
        match (state.disk.fault(), state.lost) {
            (None, 0) => None,
            (Some(cause), 0) => Some(format!("the audit log is behind: {cause}; {FIX}")),
            (_, lost) => Some(format!(
                "the audit log has lost {lost} lines; check the disk under log.audit, and then \
                 reload the agent to clear this"
            )),
        }
    }

    pub(in crate::driver) fn waiting(&self) -> usize {
        lock(&self.state).lines.len()
    }

    /// How many lines the file neither has nor marks as lost.
    pub(super) fn unwritten(&self) -> u64 {
        let state = lock(&self.state);
        state.added - state.settled
    }

    pub(super) fn wait_until_behind(&self) {
        drop(
            self.fell_behind
                .wait_while(lock(&self.state), |it| !it.is_behind),
        );
    }

    /// Like [`unwritten`](Self::unwritten), but 0 while the disk keeps up.
    pub(super) fn overdue(&self) -> u64 {
        let state = lock(&self.state);
        if state.is_behind {
            state.added - state.settled
        } else {
            0
        }
    }

    /// Makes all unwritten lines overdue, since the process is ending. Returns the first of them as
    /// lines for the log.
    pub(super) fn give_up(&self) -> Vec<Line> {
        let mut state = lock(&self.state);
        self.fall_behind(&mut state);
        let rescue = |(line, _): &(String, _)| {
            let log = &state.audit.as_ref()?.log;
            Some(log.always("unwritten audit line", line.trim_end()))
        };
        state
            .lines
            .iter()
            .take(MAX_RESCUED)
            .filter_map(rescue)
            .collect()
    }

    fn fall_behind(&self, state: &mut State) {
        state.is_behind = state.settled < state.added;
        self.fell_behind.notify_one();
    }
}

impl State {
    fn start(&mut self, audit: &Arc<Audit>) {
        self.audit.get_or_insert_with(|| audit.clone());
        if self.chain.is_empty() {
            self.mark(Mark::Start, 0);
        }
    }

    fn mark(&mut self, mark: Mark, count: u64) {
        if let Some(audit) = &self.audit {
            self.push(audit.mark(mark), count);
        }
    }

    fn push(&mut self, object: String, count: u64) {
        self.lines.push_back((self.chain.add(object), count));
    }

    fn lose(&mut self, count: u64) {
        self.added += count;
        self.unmarked += count;
        self.lost += count;
    }

    fn mark_gap(&mut self) {
        if let count @ 1.. = mem::take(&mut self.unmarked) {
            self.mark(Mark::Gap(count), count);
        }
    }

    fn next_write(&self) -> String {
        let mut text = String::new();
        for (line, _) in &self.lines {
            if !text.is_empty() && text.len() + line.len() > MAX_WRITE {
                break;
            }
            text += line;
        }
        text
    }

    /// Removes the lines that the first `written` bytes complete.
    fn remove(&mut self, mut written: usize) {
        while let Some((line, count)) = self.lines.front().filter(|it| it.0.len() <= written) {
            written -= line.len();
            self.settled += count;
            self.lines.pop_front();
        }
        self.torn = written;
        self.is_behind &= self.settled < self.added;
        if self.lines.len() < MAX_QUEUED {
            self.mark_gap();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use serde_json::Value;

    use super::*;
    use crate::Settings;
    use crate::log::Log;
    use crate::settings::{Level, LogSettings};

    #[test]
    fn lines_beyond_the_limit_are_counted_and_marked_in_their_place() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("audit");
        let log = Log::open(&LogSettings {
            level: Level::Off,
            ..LogSettings::default()
        });
        let settings = Settings::parse("[agent]\nsocket = 'a'", &path).unwrap();
        let audit = Audit::open(&path, &settings, &log).unwrap();
        let backlog = Backlog::new(7);
        let object = |number| format!("{{\"number\":{number}}}");
        let add = |number| backlog.add(&audit, object(number), Urgency::Later, || ());
        // The start's mark takes one place.
        let room = MAX_QUEUED - 1;
        assert!(add(0));
        assert_eq!((backlog.unwritten(), backlog.overdue()), (1, 0));
        fs::remove_dir_all(&dir).unwrap();
        assert_eq!(backlog.catch_up(), Some(RETRY_PERIOD));
        assert_eq!((1..room + 7).filter(|it| !add(*it)).count(), 7);
        assert_eq!(backlog.overdue(), room as u64 + 7);

        fs::create_dir(&dir).unwrap();
        assert_eq!(backlog.catch_up(), Some(Duration::ZERO));
        assert!(add(room));
        while backlog.catch_up().is_some() {}
        let text = fs::read_to_string(&path).unwrap();
        let mut lines = Vec::from_iter(text.lines().map(|it| it.parse::<Value>().unwrap()));
        let seqs = lines.iter().map(|it| it["seq"].clone());
        assert!(seqs.eq(1..=room + 3) && lines.remove(0)["result"] == "start");
        let gap = lines.remove(room);
        assert!(gap["result"] == "gap" && gap["lost_lines"] == 7, "{gap}");
        assert!(lines.iter().map(|it| it["number"].clone()).eq(0..=room));
        assert_eq!(backlog.unwritten(), 0);

        assert!(backlog.error().unwrap().contains("lost 7 lines"));
        backlog.forget_losses();
        assert_eq!(backlog.error(), None);
    }
}
