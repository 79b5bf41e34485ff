//! Child processes: ending them, and what they cost.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use nix::sys::signal::{Signal, kill};
use nix::time::ClockId;
use nix::unistd::Pid;

use crate::Scratch;

const START_TIMEOUT: Duration = Duration::from_secs(30);

/// A child that is ended when dropped.
pub(crate) struct Process {
    pub(crate) child: Child,
    name: String,
    log: PathBuf,
}

impl Process {
    /// Starts `command` with its standard error in a file.
    pub(crate) fn start(command: &mut Command, scratch: &Scratch) -> Result<Self> {
        let log = scratch.file("stderr.log", "")?;
        let name = command.get_program().to_string_lossy().into_owned();
        let child = command.stderr(File::create(&log)?).spawn();
        let child = child.with_context(|| not_installed(&name))?;
        Ok(Self { child, name, log })
    }

    /// Starts a server, and waits until it is `ready`.
    pub(crate) fn serve(
        command: &mut Command,
        scratch: &Scratch,
        ready: impl Fn() -> bool,
    ) -> Result<Self> {
        let mut process = Self::start(command.stdin(Stdio::null()).stdout(Stdio::null()), scratch)?;
        let deadline = Instant::now() + START_TIMEOUT;
        while !ready() {
            if process.child.try_wait()?.is_some() || Instant::now() > deadline {
                bail!("{} did not start: {}", process.name, process.last_words());
            }
            thread::sleep(Duration::from_millis(5));
        }
        Ok(process)
    }

    pub(crate) fn last_words(&self) -> String {
        last_lines(&fs::read_to_string(&self.log).unwrap_or_default())
    }

    /// The CPU time of all its threads and of its living children.
    pub(crate) fn cpu(&self) -> Result<Duration> {
        let pid = self.pid();
        // Some kernels lack the file. nginx's workers must then not pass for idle.
        let children = fs::read_to_string(format!("/proc/{pid}/task/{pid}/children"))
            .context("cannot list a process's children; the kernel needs CONFIG_PROC_CHILDREN")?;
        let children = children.split_whitespace().flat_map(str::parse);
        children.map(Pid::from_raw).chain([pid]).map(cpu).sum()
    }

    /// Its resident memory in MB.
    pub(crate) fn memory(&self) -> Result<f64> {
        let status = fs::read_to_string(format!("/proc/{}/smaps_rollup", self.pid()))?;
        let kibibytes = status
            .lines()
            .find_map(|line| line.strip_prefix("Rss:")?.split_whitespace().next())
            .context("the kernel does not tell a process's memory")?;
        Ok(kibibytes.parse::<f64>()? * 1024.0 / 1e6)
    }

    fn pid(&self) -> Pid {
        Pid::from_raw(self.child.id().cast_signed())
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // Not SIGKILL, which would orphan nginx's workers.
        if let Ok(None) = self.child.try_wait() {
            let _ = kill(self.pid(), Signal::SIGTERM);
            let _ = self.child.wait();
        }
    }
}

/// The CPU time of all of a process's threads.
pub(crate) fn cpu(pid: Pid) -> Result<Duration> {
    Ok(ClockId::pid_cpu_clock_id(pid)?.now()?.into())
}

pub(crate) fn not_installed(program: &str) -> String {
    format!("cannot run {program}; install it or put it on PATH")
}

/// The end of a program's output, on one line.
pub(crate) fn last_lines(output: &str) -> String {
    let lines: Vec<_> = output.lines().collect();
    lines[lines.len().saturating_sub(4)..].join(" | ")
}
