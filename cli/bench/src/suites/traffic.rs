//! Real traffic on the paper's link, through nginx and two agents, with and without expansion.
//!
//! Each arm of each row starts cold, with KMEs, agents and an nginx of its own.

use std::time::{Duration, Instant};
use std::{iter, thread};

use anyhow::{Context, Result};
use qkdkem_simulator::{Profile, Spec};

use super::agent::FLAT;
use super::common::{share, times};
use crate::groups::{self, TRIPLE};
use crate::link::{Ends, Link, Tuning, Waited};
use crate::programs::{self, Server};
use crate::results::{Label, Results, Sample, TIME};
use crate::run::Run;
use crate::schedule::{progress, side_by_side};
use crate::usage;
use crate::worker::{Traffic, Worker};
use qkdkem_harness::Process;

/// Arms that run side by side start this far apart, so that their handshakes seldom meet.
const STAGGER: Duration = Duration::from_millis(1007);
/// The times of the handshakes that began after the first second.
const LATER: &str = "later_ms";

#[derive(Clone, Copy)]
struct Row {
    name: &'static str,
    traffic: Traffic,
    goal: Goal,
}

#[derive(Clone, Copy)]
enum Goal {
    /// With a key for each handshake, none waits after this many, and with expansion none after the
    /// first burst.
    NoWaitAfter(usize),
    /// With expansion, a crowd shares a few keys.
    FewKeys,
    /// With expansion, QKD costs next to nothing. After the first second, the 99th percentile may
    /// be so many times the baseline's.
    KeepsUp(Option<f64>),
}

#[derive(Clone, Copy, PartialEq)]
enum Arm {
    Baseline,
    Fresh,
    Expanded,
}

impl Row {
    fn new(name: &'static str, at_once: usize, millis: u64, bursts: usize, goal: Goal) -> Self {
        let period = Duration::from_millis(millis);
        let traffic = Traffic {
            at_once,
            period,
            bursts,
        };
        Self {
            name,
            traffic,
            goal,
        }
    }

    fn label(self, arm: Arm) -> Label {
        let arm = match arm {
            Arm::Baseline => groups::baseline(),
            Arm::Fresh => "a key each",
            Arm::Expanded => "expansion",
        };
        Label::new(self.name, arm)
    }

    fn duration(self) -> Duration {
        self.traffic.period * (self.traffic.bursts as u32 - 1)
    }
}

/// What runs side by side in each stage.
fn stages(run: &Run) -> Vec<Vec<(Row, Arm)>> {
    use {Arm::*, Goal::*};
    let together = |rows: &[Row]| {
        let arms = |row: &Row| [Baseline, Fresh, Expanded].map(|arm| (*row, arm));
        Vec::from_iter(rows.iter().flat_map(arms))
    };
    if run.args.quick {
        return vec![together(&[Row::new(
            "10 a second",
            1,
            100,
            4,
            KeepsUp(None),
        )])];
    }
    let mut stages = vec![together(&[
        Row::new("6 at once every 70 s", 6, 70_000, 4, NoWaitAfter(18)),
        Row::new("6 at once every 25 s", 6, 25_000, 9, NoWaitAfter(6)),
        Row::new("one every 20 s", 1, 20_000, 11, NoWaitAfter(4)),
        Row::new("one every 5 s", 1, 5000, 40, NoWaitAfter(1)),
        Row::new("3 a second", 1, 333, 180, NoWaitAfter(30)),
        Row::new("50 a second", 1, 20, 3000, KeepsUp(None)),
    ])];
    // These need the cores to themselves. The baseline runs twice, so that drift cancels. With a key
    // each, nearly all of 500 a second fail, and that takes less time to show.
    let crowd = Row::new("200 at once", 200, 0, 1, FewKeys);
    let heavy = |count| Row::new("500 a second", 1, 2, count, KeepsUp(Some(1.5)));
    for (row, short) in [(crowd, crowd), (heavy(10_000), heavy(2500))] {
        stages.extend([Baseline, Expanded, Baseline].map(|arm| vec![(row, arm)]));
        stages.push(vec![(short, Fresh)]);
    }
    stages
}

pub(super) fn measure(run: &Run, results: &mut Results) -> Result<()> {
    let (stages, mut outcomes) = (stages(run), Vec::new());
    let bar = progress(stages.len());
    for stage in stages {
        let services = stage
            .into_iter()
            .map(|(row, arm)| Service::start(run, row, arm));
        let services = services.collect::<Result<Vec<_>>>()?;
        let stagger = run.pick(STAGGER, Duration::ZERO);
        let plays = iter::zip(0.., services);
        for outcome in side_by_side(plays, |(place, it), _| it.play(stagger * place)) {
            outcomes.push(outcome?);
        }
        bar.inc(1);
    }
    outcomes.iter().for_each(|it| it.record(results));
    outcomes.iter().try_for_each(|it| it.judge(results))
}

struct Service {
    row: Row,
    arm: Arm,
    clients: Worker,
    nginx: Server,
    agents: [Process; 2],
    ends: Ends,
    link: Link,
}

impl Service {
    fn start(run: &Run, row: Row, arm: Arm) -> Result<Self> {
        let link = run.simulated(Spec::default().profile(Profile::CerberisXgr))?;
        let tuning = Tuning {
            expansion: arm == Arm::Expanded,
            ..Tuning::DEPLOYED
        };
        let group = match arm {
            Arm::Baseline => groups::baseline(),
            Arm::Fresh | Arm::Expanded => TRIPLE,
        };
        let ends = link.ends(tuning, &run.scratch)?;
        let agents = programs::agents(&ends)?;
        let nginx = run.nginx(&ends, &[group])?;
        let clients = Worker::http(run, group, &ends, nginx.address)?;
        Ok(Self {
            row,
            arm,
            clients,
            nginx,
            agents,
            ends,
            link,
        })
    }

    fn play(mut self, delay: Duration) -> Result<Outcome> {
        thread::sleep(delay);
        let (row, agents, started) = (self.row, self.agents, Instant::now());
        let memory = || anyhow::Ok(usage::memory(&agents[0])? + usage::memory(&agents[1])?);
        let (times, early) = thread::scope(|scope| {
            let early = scope.spawn(|| {
                thread::sleep(row.duration() / 4);
                memory()
            });
            (self.clients.play(row.traffic), early.join())
        });
        let elapsed = started.elapsed();
        let megabytes = [
            early.ok().context("cannot read the agents' memory")??,
            memory()?,
        ];
        let keys = self.link.counts()?.keys().drawn;
        // An agent that has ended has written all of its audit log.
        drop((self.nginx, agents));
        Ok(Outcome {
            row,
            arm: self.arm,
            times: times?,
            waits: self.ends.waits()?,
            keys,
            elapsed,
            megabytes,
        })
    }
}

struct Outcome {
    row: Row,
    arm: Arm,
    times: Vec<Sample>,
    /// For each handshake that got a key.
    waits: Vec<Waited>,
    keys: u64,
    /// More than the row's duration, if the machine could not keep up.
    elapsed: Duration,
    /// Of both agents, after a quarter of the time and at the end.
    megabytes: [f64; 2],
}

impl Outcome {
    fn failed(&self) -> usize {
        self.times.iter().filter(|it| it.is_err()).count()
    }

    fn waited_after(&self, count: usize) -> usize {
        self.waits
            .iter()
            .skip(count)
            .filter(|it| it.either())
            .count()
    }

    fn record(&self, results: &mut Results) {
        let label = self.row.label(self.arm);
        // Where the link has too few keys for one each, failures are the result and no error.
        let may_fail = self.arm == Arm::Fresh && !matches!(self.row.goal, Goal::NoWaitAfter(_));
        for time in self.times.iter().filter(|it| it.is_ok() || !may_fail) {
            results.add(&label, TIME, time.clone());
        }
        let Traffic {
            at_once, period, ..
        } = self.row.traffic;
        let is_later = |turn: usize| period * (turn / at_once) as u32 >= Duration::from_secs(1);
        for (_, time) in (0..)
            .zip(&self.times)
            .filter(|(turn, it)| is_later(*turn) && it.is_ok())
        {
            results.add(&label, LATER, time.clone());
        }
        for (metric, value) in [
            ("handshakes", self.times.len() as f64),
            ("failed", self.failed() as f64),
            ("waited", self.waited_after(0) as f64),
            ("keys_drawn", self.keys as f64),
            ("early_megabytes", self.megabytes[0]),
            ("megabytes", self.megabytes[1]),
        ] {
            results.add(&label, metric, Ok(value));
        }
    }

    fn judge(&self, results: &mut Results) -> Result<()> {
        let (label, keys, total) = (self.row.label(self.arm), self.keys, self.times.len());
        let failed = format!("{} of {total} failed", self.failed());
        let subject = format!("{} on cerberis-xgr, {}", label.case, label.arm);
        match (self.row.goal, self.arm) {
            (Goal::NoWaitAfter(mut count), Arm::Fresh | Arm::Expanded) => {
                if self.arm == Arm::Expanded {
                    count = self.row.traffic.at_once;
                }
                let waited = self.waited_after(count);
                let goal = format!("none fails, and none waits after the first {count}");
                let measured = format!("{failed}, and {waited} later ones waited");
                results.target(&subject, &goal, measured, waited == 0);
            }
            (Goal::FewKeys, Arm::Expanded) => {
                let goal = "none fails, with at most 10 keys";
                let measured = format!("{failed}, with {keys} keys");
                results.target(&subject, goal, measured, keys <= 10);
            }
            (Goal::KeepsUp(tail), Arm::Expanded) => {
                let ours = results.summary(&label, TIME)?;
                let baseline = self.row.label(Arm::Baseline);
                let theirs = results.summary(&baseline, TIME)?;
                if let Some(limit) = tail {
                    let p99 = |arm| results.summary(arm, LATER)?.p99.context("too few samples");
                    let (ours, theirs) = (p99(&label)?, p99(&baseline)?);
                    let goal = format!(
                        "99th percentile after the first second at most {limit} times {}",
                        baseline.arm
                    );
                    results.target(&subject, &goal, times(ours, theirs), ours <= limit * theirs);
                }
                let mut target =
                    |goal: &str, measured, met| results.target(&subject, goal, measured, met);

                let (waited, waits) = share(self.waited_after(0), total);
                let measured = format!("{failed}, and {waited} waited");
                target("none fails, and under 1% wait", measured, waits < 0.01);

                let rate = keys as f64 / self.elapsed.as_secs_f64();
                let goal = "about one key a second (at most 1.2)";
                let measured = format!("{rate:.2} keys a second, over {:.1?}", self.elapsed);
                target(goal, measured, rate <= 1.2);

                let goal = format!("median at most 1.2 times {}", groups::baseline());
                let measured = times(ours.median, theirs.median) + &ours.tail_against(&theirs);
                target(&goal, measured, ours.median <= 1.2 * theirs.median);

                let [early, late] = self.megabytes;
                let goal = format!("flat memory (under {FLAT} MB more for each agent)");
                let measured = format!("both agents have {early:.1} MB, then {late:.1} MB");
                target(&goal, measured, late - early < 2.0 * FLAT);
            }
            _ => {}
        }
        Ok(())
    }
}
