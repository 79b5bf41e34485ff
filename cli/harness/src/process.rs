//! Child processes that do not outlive their owner.

use std::fs::{self, File};
use std::io::{self, BufReader};
use std::net::{Ipv4Addr, TcpListener};
use std::os::unix::fs::FileExt;
use std::process::{Child, ChildStdin, ChildStdout, Command, ExitStatus, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::sys::signal::{Signal, kill, killpg};
use nix::sys::wait::{Id, WaitPidFlag, WaitStatus, waitid};
use nix::unistd::{Pid, getpgid};

/// How long a process may take to do what it is waited for. A busy machine must not reach it.
const PATIENCE: Duration = Duration::from_secs(90);
/// How long it may take to end after SIGTERM.
const GRACE: Duration = Duration::from_secs(20);

/// A child whose output goes to a temporary file, and which is ended when dropped.
///
/// If its command gave it a process group of its own, that whole group is killed. Otherwise it gets
/// SIGTERM, so that it can end its workers and write out its logs. If it ignores that, it is killed.
pub struct Process {
    child: Child,
    name: String,
    /// It has no name, so that Ctrl-C leaves nothing behind.
    output: File,
    /// Set when it is reaped. Until then, its ID cannot pass to another process.
    status: Option<ExitStatus>,
}

impl Process {
    /// Starts `command`, with whatever standard input that names.
    pub fn spawn(command: &mut Command) -> Result<Self> {
        Self::start(command, None)
    }

    /// Starts `command` with pipes for its standard input and output.
    pub fn spawn_piped(
        command: &mut Command,
    ) -> Result<(Self, ChildStdin, BufReader<ChildStdout>)> {
        let mut process = Self::start(command.stdin(Stdio::piped()), Some(Stdio::piped()))?;
        let pipes = process.take_stdin().zip(process.child.stdout.take());
        let (input, output) = pipes.context("a child has no pipes")?;
        Ok((process, input, BufReader::new(output)))
    }

    fn start(command: &mut Command, stdout: Option<Stdio>) -> Result<Self> {
        let output = tempfile::Builder::new().append(true).tempfile();
        let output = output
            .context("cannot make a temporary file; check TMPDIR")?
            .into_file();
        let file = || output.try_clone().map(Stdio::from);
        let name = command.get_program().to_string_lossy().into_owned();
        command.stdout(stdout.map_or_else(file, Ok)?);
        let child = command.stderr(file()?).spawn();
        let child =
            child.with_context(|| format!("cannot run {name}; install it or put it on PATH"))?;
        Ok(Self {
            child,
            name,
            output,
            status: None,
        })
    }

    /// The program, as its command named it.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its process ID.
    pub fn pid(&self) -> Pid {
        Pid::from_raw(self.child.id().cast_signed())
    }

    /// The process IDs of its own children.
    pub fn children(&self) -> Result<Vec<Pid>> {
        let list = fs::read_to_string(format!("/proc/{0}/task/{0}/children", self.pid()))
            .context("cannot list a process's children; the kernel needs CONFIG_PROC_CHILDREN")?;
        let ids = list.split_whitespace().flat_map(str::parse);
        Ok(ids.map(Pid::from_raw).collect())
    }

    /// Its standard input, if that is a pipe.
    pub fn take_stdin(&mut self) -> Option<ChildStdin> {
        self.child.stdin.take()
    }

    /// What it has printed so far.
    pub fn text(&self) -> String {
        let mut bytes = vec![0; self.output.metadata().map_or(0, |it| it.len() as usize)];
        // The child shares the file's offset, so this must not depend on it.
        let len = self.output.read_at(&mut bytes, 0).unwrap_or(0);
        String::from_utf8_lossy(&bytes[..len]).into_owned()
    }

    /// The last lines that it has printed, joined into one.
    pub fn last_words(&self) -> String {
        let text = self.text();
        let lines = Vec::from_iter(text.lines());
        lines[lines.len().saturating_sub(4)..].join(" | ")
    }

    /// Whether it has not ended.
    pub fn is_running(&self) -> bool {
        let peek = WaitPidFlag::WEXITED | WaitPidFlag::WNOHANG | WaitPidFlag::WNOWAIT;
        self.status.is_none() && waitid(Id::Pid(self.pid()), peek) == Ok(WaitStatus::StillAlive)
    }

    /// Waits until `look` finds something, and fails if the process ends first. `what` completes
    /// the sentence "nginx did not ...".
    pub fn until<T>(&self, what: &str, look: impl FnMut() -> Option<T>) -> Result<T> {
        self.poll(PATIENCE, look)
            .with_context(|| format!("{} did not {what}: {}", self.name, self.last_words()))
    }

    fn poll<T>(&self, limit: Duration, mut look: impl FnMut() -> Option<T>) -> Option<T> {
        let started = Instant::now();
        loop {
            let (was_running, waited) = (self.is_running(), started.elapsed());
            let found = look();
            if found.is_some() || !was_running || waited >= limit {
                return found;
            }
            // A short wait is noticed at once, and a long one costs little.
            thread::sleep(
                (waited / 16).clamp(Duration::from_micros(250), Duration::from_millis(50)),
            );
        }
    }

    /// Waits until it has printed `expected`, and returns the rest of that line.
    pub fn wait_for(&self, expected: &str) -> Result<String> {
        self.until(&format!("print {expected:?}"), || {
            let text = self.text();
            Some(text.split_once(expected)?.1.split_once('\n')?.0.to_owned())
        })
    }

    /// Waits for its end.
    pub fn wait(&mut self) -> Result<ExitStatus> {
        self.until("end", || (!self.is_running()).then_some(()))?;
        Ok(self.end(GRACE)?)
    }

    fn end(&mut self, grace: Duration) -> io::Result<ExitStatus> {
        if let Some(status) = self.status {
            return Ok(status);
        }
        let pid = self.pid();
        if getpgid(Some(pid)) == Ok(pid) {
            let _ = killpg(pid, Signal::SIGKILL);
        } else {
            let _ = kill(pid, Signal::SIGTERM);
            self.poll(grace, || (!self.is_running()).then_some(()));
            let _ = kill(pid, Signal::SIGKILL);
        }
        Ok(*self.status.insert(self.child.wait()?))
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.end(GRACE);
    }
}

/// A loopback port that was free a moment ago, for programs that cannot pick their own.
pub fn free_port() -> io::Result<u16> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    Ok(listener.local_addr()?.port())
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, Read};
    use std::os::unix::process::{CommandExt, ExitStatusExt};

    use nix::errno::Errno;

    use super::*;

    fn shell(script: &str) -> Command {
        let mut command = Command::new("sh");
        command.args(["-c", script]);
        command
    }

    #[test]
    fn a_dropped_process_may_clean_up_and_is_then_gone() {
        let script = "trap 'echo goodbye; exit' TERM; echo ready >&2; while :; do sleep 0.01; done";
        let (process, _input, output) = Process::spawn_piped(&mut shell(script)).unwrap();
        process.wait_for("ready").unwrap();
        let pid = process.pid();
        assert_eq!(getpgid(Some(pid)), getpgid(None));
        drop(process);
        assert_eq!(kill(pid, None), Err(Errno::ESRCH));
        assert_eq!(output.lines().next().unwrap().unwrap(), "goodbye");
    }

    #[test]
    fn a_process_that_ignores_sigterm_is_killed() {
        let script = "trap '' TERM; echo ready; exec sleep 60";
        let mut process = Process::spawn(&mut shell(script)).unwrap();
        process.wait_for("ready").unwrap();
        let status = process.end(Duration::from_millis(10)).unwrap();
        assert_eq!(status.signal(), Some(Signal::SIGKILL as i32));
    }

    #[test]
    fn a_group_of_its_own_ends_with_it_even_if_it_has_exited() {
        for last in ["wait", "exit"] {
            let mut command = shell(&format!("(sleep 60; echo alive) & echo ready >&2; {last}"));
            let (process, _input, mut output) =
                Process::spawn_piped(command.process_group(0)).unwrap();
            process.wait_for("ready").unwrap();
            let has_settled = || (last == "wait" || !process.is_running()).then_some(());
            process.until(last, has_settled).unwrap();
            drop(process);
            // The pipe ends only when every process that holds it has gone.
            assert_eq!(output.read(&mut [0]).unwrap(), 0, "{last}");
        }
    }

    #[test]
    fn a_wait_fails_with_the_last_words_of_a_process_that_ends_early() {
        let mut process = Process::spawn(&mut shell("seq 9; echo oops >&2; exit 3")).unwrap();
        assert_eq!(
            process.wait_for("ready").unwrap_err().to_string(),
            "sh did not print \"ready\": 7 | 8 | 9 | oops"
        );
        assert_eq!(process.wait_for("oo").unwrap(), "ps");
        assert_eq!(process.wait().unwrap().code(), Some(3));
    }
}
