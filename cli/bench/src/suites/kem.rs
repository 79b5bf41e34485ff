//! The paper's Figures 3 and 4: the three steps of a key exchange, without TLS.

use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Result, ensure};
use qkdkem_hybrid::{Group, OsRandom, QKD_KEY_LEN, Secret};
use qkdkem_supply::{Endpoint, PlainHost, Setup};

use crate::link::Tuning;
use crate::results::{Results, TIME, cell};
use crate::run::Run;
use crate::schedule::{Arm, Batch, Schedule, Subject, millis};

const STEPS: [&str; 3] = ["keygen_ms", "encaps_ms", "decaps_ms"];
const AUTHORS_COLUMNS: [&str; 5] = [
    "Algorithm",
    "Iteration",
    "KeyGen(ms)",
    "Encaps(ms)",
    "Decaps(ms)",
];

pub(super) fn keys(run: &Run) -> usize {
    Group::built_in().count() * (1 + slow_rounds(run))
}

fn slow_rounds(run: &Run) -> usize {
    run.pick(10, 1)
}

pub(super) fn measure(run: &Run, results: &mut Results) -> Result<()> {
    let fast = Schedule {
        rounds: run.pick(100, 1),
        ..Schedule::default()
    };
    measure_case("plain", None, fast, results)?;
    for (case, link) in super::common::papers_links(run)? {
        let ends = link.ends(Tuning::PAPER, &run.scratch)?;
        let endpoints = [endpoint(&ends.client), endpoint(&ends.server)];
        let schedule = match case {
            "local" => fast,
            _ => run.schedule(slow_rounds(run)),
        };
        measure_case(case, Some(&endpoints), schedule, results)?;
    }
    Ok(())
}

fn endpoint(settings: &Path) -> Endpoint {
    let setup = Setup::load(Some(settings), &|_| None, Arc::new(PlainHost));
    Endpoint::new(Arc::new(setup))
}

fn measure_case(
    case: &str,
    endpoints: Option<&[Endpoint; 2]>,
    schedule: Schedule,
    results: &mut Results,
) -> Result<()> {
    let arm = |group: &'static Group| Arm::new(case, group.name, Exchange { group, endpoints });
    let mut arms: Vec<_> = Group::built_in().map(arm).collect();
    schedule.run(&mut arms, results)?;

    for Arm { label, .. } in &arms {
        let name = match endpoints {
            Some(_) => &label.arm,
            None => label.arm.trim_start_matches("qkd_"),
        };
        // A failed exchange has no steps, and gets empty cells.
        let mut steps = STEPS.map(|step| results.samples(label, step).to_vec().into_iter());
        for (iteration, total) in (1..).zip(results.samples(label, TIME).to_vec()) {
            let mut row = vec![name.to_owned(), u32::to_string(&iteration)];
            for step in &mut steps {
                let time = total.is_ok().then(|| step.next()).flatten();
                row.push(time.as_ref().map(cell).unwrap_or_default());
            }
            results.row(&format!("kem_{case}"), &AUTHORS_COLUMNS, row);
        }
    }
    Ok(())
}

struct Exchange<'a> {
    group: &'static Group,
    /// The client and the server, or `None` for the KEMs alone.
    endpoints: Option<&'a [Endpoint; 2]>,
}

impl Exchange<'_> {
    /// The time of each step.
    fn run(&self) -> Result<[f64; 3]> {
        let (group, mut times) = (self.group, [0.0; 3]);
        let secrets: [Secret; 2] = match self.endpoints {
            Some([client, server]) => {
                let started = timed(&mut times[0], || client.start(group))?;
                let (reply, secret) =
                    timed(&mut times[1], || server.answer(group, started.share()))?;
                let recovered = timed(&mut times[2], || client.finish(&started, &reply))?;
                [secret, recovered]
            }
            None => {
                let keys = timed(&mut times[0], || group.generate(&mut OsRandom))?;
                let (reply, secret) = timed(&mut times[1], || {
                    group.encapsulate(keys.public(), &mut OsRandom)
                })?;
                let recovered = timed(&mut times[2], || keys.decapsulate(&reply))?;
                // A secret can be read only with a QKD key. These are compared and dropped.
                [secret, recovered].map(|it| it.join(&[0; QKD_KEY_LEN]))
            }
        };
        ensure!(
            secrets[0].expose() == secrets[1].expose(),
            "the two ends' secrets differ"
        );
        Ok(times)
    }
}

impl Subject for Exchange<'_> {
    fn take(&mut self, count: usize) -> Result<Batch> {
        let mut batch = Batch::default();
        for _ in 0..count {
            let times = self.run().map_err(|error| format!("{error:#}"));
            let steps = STEPS.map(String::from).into_iter();
            batch
                .metrics
                .extend(steps.zip(times.iter().flatten().copied()));
            batch.times.push(times.map(|times| times.iter().sum()));
        }
        Ok(batch)
    }
}

fn timed<T>(time: &mut f64, step: impl FnOnce() -> T) -> T {
    let started = Instant::now();
    let value = step();
    *time = millis(started.elapsed());
    value
}
