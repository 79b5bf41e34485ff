//! Child processes that do not outlive their owner.

use std::io::{self, BufReader};
use std::net::{Ipv4Addr, TcpListener};
use std::process::{Child, ChildStdin, ChildStdout, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Context, Result, ensure};
use nix::sys::signal::{Signal, kill, killpg};
use nix::sys::wait::{Id, WaitPidFlag, WaitStatus, waitid};
use nix::unistd::{Pid, getpgid};
use tempfile::NamedTempFile;

/// How long a process may take to do what it is waited for. A busy machine must not reach it.
const PATIENCE: Duration = Duration::from_secs(90);

/// A child whose output goes to a temporary file, and which is ended when dropped.
///
/// If its command gave it a process group of its own, that whole group is killed. Otherwise it gets
/// SIGTERM, so that it can end its workers and write out its logs.
pub struct Process {
    child: Child,
    name: String,
    output: NamedTempFile,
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
        let output = output.context("cannot make a temporary file; check TMPDIR")?;
        let file = || output.as_file().try_clone().map(Stdio::from);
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
        String::from_utf8_lossy(&fs::read(&self.output).unwrap_or_default()).into_owned()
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
    pub fn until<T>(&self, what: &str, mut look: impl FnMut() -> Option<T>) -> Result<T> {
        let started = Instant::now();
        loop {
            let (was_running, waited) = (self.is_running(), started.elapsed());
            if let Some(found) = look() {
                return Ok(found);
            }
            ensure!(
                was_running && waited < PATIENCE,
                "{} did not {what}: {}",
                self.name,
                self.last_words()
            );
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
        Ok(self.end()?)
    }

    fn end(&mut self) -> io::Result<ExitStatus> {
        if let Some(status) = self.status {
            return Ok(status);
        }
        let pid = self.pid();
        let _ = match getpgid(Some(pid)) == Ok(pid) {
            true => killpg(pid, Signal::SIGKILL),
            false => kill(pid, Signal::SIGTERM),
        };
        Ok(*self.status.insert(self.child.wait()?))
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.end();
    }
}

/// A loopback port that was free a moment ago, for programs that cannot pick their own.
pub fn free_port() -> io::Result<u16> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    Ok(listener.local_addr()?.port())
}
