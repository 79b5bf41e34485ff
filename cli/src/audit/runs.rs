//! Whether each process's lines are all there, from its start to its stop.
//!
//! Lines that follow each other are kept as one stretch, and the stretches are joined at the end.
//! So the files can come in any order.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::time::SystemTime;

use qkdkem_supply::audit::{Event, Hash, Link, Process};
use serde::Serialize;

use super::files::Place;
use super::findings::{Findings, Kind};
use super::scope::Time;

#[derive(Default)]
pub(super) struct Runs {
    stretches: Vec<Stretch>,
    /// For each run that has not stopped, the position of the stretch that was read last.
    latest: HashMap<u64, usize>,
    /// The writer of each such run.
    writers: HashMap<u64, Process>,
    /// A run and a `seq` with which it has begun a new file.
    continuations: HashSet<(u64, u64)>,
    /// When an agent has started, for each machine and socket.
    agents: HashMap<(String, String), Vec<Time>>,
    here: Here,
}

struct Stretch {
    run: u64,
    first: End,
    last: End,
    /// What its first line says of the one before, and its last line of itself.
    prev: Hash,
    hash: Hash,
    has_stop: bool,
}

#[derive(Clone, Copy)]
struct End {
    seq: u64,
    time: Time,
    place: Place,
}

/// The last line so far of a run that may still be writing.
#[derive(Serialize)]
pub(super) struct Open {
    pub(super) run: String,
    pub(super) seq: u64,
    pub(super) hash: String,
    /// Whether its process was seen to run.
    pub(super) is_running: bool,
}

impl Runs {
    pub(super) fn take(
        &mut self,
        link: Link,
        event: &Event<'_>,
        time: Time,
        place: Place,
        findings: &mut Findings<'_>,
    ) {
        let Link { run, seq, hash, .. } = link;
        if !link.is_intact {
            let text = || "this line was altered: it does not match its hash".into();
            findings.add(Kind::Altered, place, Time::ALWAYS, text);
        }
        if let Event::Start(process) | Event::Continued(process) = event {
            self.writers.insert(run, process.clone());
            if let Event::Continued(_) = event {
                self.continuations.insert((run, seq));
                return;
            }
            if let Some(agent) = agent(process) {
                self.agents.entry(agent).or_default().push(time);
            }
        }

        let (end, prev) = (End { seq, time, place }, link.prev.unwrap_or_default());
        let has_stop = *event == Event::Stop;
        match self.latest.get(&run).map(|at| &mut self.stretches[*at]) {
            Some(it) if it.last.seq == seq - 1 && it.hash == prev => {
                (it.last, it.hash, it.has_stop) = (end, hash, has_stop);
            }
            _ => {
                self.latest.insert(run, self.stretches.len());
                self.stretches.push(Stretch {
                    run,
                    first: end,
                    last: end,
                    prev,
                    hash,
                    has_stop,
                });
            }
        }
        if has_stop {
            self.latest.remove(&run);
            self.writers.remove(&run);
        }
    }

    pub(super) fn check(mut self, findings: &mut Findings<'_>) -> Vec<Open> {
        let order = |it: &Stretch| (it.run, it.first.seq, it.first.place);
        self.stretches.sort_unstable_by_key(order);
        let mut open = Vec::new();
        for run in self.stretches.chunk_by(|a, b| a.run == b.run) {
            let End { seq, time, place } = run[0].first;
            if seq > 1 && !self.continuations.contains(&(run[0].run, seq)) {
                findings.add(Kind::Missing, place, time..=time, || {
                    format!("{} of its process before this one", missing(seq - 1))
                });
            }
            let mut last = &run[0];
            for next in &run[1..] {
                check_joint(last, next, findings);
                if next.last.seq > last.last.seq {
                    last = next;
                }
            }
            if !run.iter().any(|it| it.has_stop) {
                open.extend(self.check_end(last, findings));
            }
        }
        open
    }

    /// For a run without a stop. Returns it unless it is known to have ended.
    fn check_end(&self, stretch: &Stretch, findings: &mut Findings<'_>) -> Option<Open> {
        let End { seq, time, place } = stretch.last;
        let writer = self.writers.get(&stretch.run);
        let starts = writer.and_then(|it| self.agents.get(&agent(it)?));
        let next_start = starts.into_iter().flatten().filter(|it| **it > time).min();
        let is_running = writer.and_then(|it| self.here.is_running(it, time));
        if let Some(writer) = writer.filter(|_| next_start.is_some() || is_running == Some(false)) {
            let span = time..=*next_start.unwrap_or(&time);
            findings.add(Kind::UncleanStop, place, span, || {
                format!(
                    "process {} has no clean stop after this line of {time}: it was killed, or its \
                     last lines are missing",
                    writer.pid
                )
            });
            return None;
        }
        Some(Open {
            run: format!("{:016x}", stretch.run),
            seq,
            hash: format!("{:032x}", stretch.hash),
            is_running: is_running == Some(true),
        })
    }
}

fn check_joint(before: &Stretch, after: &Stretch, findings: &mut Findings<'_>) {
    let (last, next) = (before.last, after.first);
    let (places, times) = ([next.place, last.place], [next.time, last.time]);
    match next.seq.saturating_sub(last.seq) {
        0 => findings.add_pair(Kind::Repeated, places, [next.time; 2], |other| {
            format!("this line's number is also among the lines up to {other}; is one a copy?")
        }),
        1 if after.prev != before.hash => {
            findings.add_pair(Kind::Altered, places, times, |other| {
                format!("this line does not follow from {other}, so one of them was altered")
            });
        }
        1 if next.place.file == last.place.file && next.place < last.place => {
            findings.add_pair(Kind::Altered, places, times, |other| {
                format!("this line was moved: it was written after {other}")
            });
        }
        1 => {}
        step => findings.add_pair(Kind::Missing, places, times, |other| {
            format!("{} between {other} and this one", missing(step - 1))
        }),
    }
}

fn missing(count: u64) -> String {
    match count {
        1 => "1 line is missing".into(),
        _ => format!("{count} lines are missing"),
    }
}

fn agent(process: &Process) -> Option<(String, String)> {
    process.machine.clone().zip(process.socket.clone())
}

/// The processes that ran here before the logs were read. One that stops later is not missed.
struct Here {
    own: Process,
    time: Time,
    pids: HashSet<u32>,
}

impl Default for Here {
    fn default() -> Self {
        let time = SystemTime::now().into();
        let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
        let pids = entries.filter_map(|it| it.file_name().to_str()?.parse().ok());
        Self {
            own: Process::current(None),
            time,
            pids: pids.collect(),
        }
    }
}

impl Here {
    /// `None` if that cannot be seen from here.
    fn is_running(&self, process: &Process, last_line: Time) -> Option<bool> {
        let place = |it: &Process| it.machine.clone().zip(it.pid_namespace);
        // With `hidepid`, a user sees only their own processes.
        let is_visible = place(process)? == place(&self.own)? && self.pids.contains(&1);
        is_visible.then(|| last_line >= self.time || self.pids.contains(&process.pid))
    }
}
