//! The CPU time and the memory that a process uses.

use std::fs;
use std::time::Duration;

use anyhow::{Context, Result};
use nix::time::ClockId;
use nix::unistd::Pid;
use qkdkem_harness::Process;

/// The CPU time of these processes' threads and living children.
pub(crate) fn cpu<'a>(processes: impl IntoIterator<Item = &'a Process>) -> Result<Duration> {
    let mut pids = Vec::new();
    for process in processes {
        pids.push(process.pid());
        pids.extend(process.children()?);
    }
    pids.into_iter().map(cpu_of).sum()
}

/// The CPU time of all of one process's threads.
pub(crate) fn cpu_of(pid: Pid) -> Result<Duration> {
    Ok(ClockId::pid_cpu_clock_id(pid)?.now()?.into())
}

/// Its resident memory in MB.
pub(crate) fn memory(process: &Process) -> Result<f64> {
    let status = fs::read_to_string(format!("/proc/{}/smaps_rollup", process.pid()))?;
    let kibibytes = status
        .lines()
        .find_map(|line| line.strip_prefix("Rss:")?.split_whitespace().next())
        .context("the kernel does not tell a process's memory")?;
    Ok(kibibytes.parse::<f64>()? * 1024.0 / 1e6)
}
