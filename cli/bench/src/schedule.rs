//! Taking samples of several arms in turn, so that a change in the machine's speed hits all alike.

use std::sync::OnceLock;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::{Deserialize, Serialize};

use crate::results::{Label, Results, Sample, TIME, WARM_UP};

/// Samples taken back to back.
#[derive(Default, Deserialize, Serialize)]
pub(crate) struct Batch {
    /// In milliseconds.
    pub(crate) times: Vec<Sample>,
    /// Other values, each for the batch as a whole.
    pub(crate) metrics: Vec<(String, f64)>,
}

/// Something to time.
pub(crate) trait Subject {
    /// A failed sample goes into the batch. An error means that measuring cannot go on.
    fn take(&mut self, count: usize) -> Result<Batch>;
}

/// A function that takes one sample, and returns its time.
impl<F: FnMut() -> Result<f64>> Subject for F {
    fn take(&mut self, count: usize) -> Result<Batch> {
        let times = (0..count).map(|_| self().map_err(|error| format!("{error:#}")));
        Ok(Batch {
            times: times.collect(),
            ..Batch::default()
        })
    }
}

pub(crate) struct Arm<S> {
    pub(crate) label: Label,
    pub(crate) subject: S,
    /// Samples before the first round.
    pub(crate) warm_up: usize,
    /// Samples in each round.
    pub(crate) block: usize,
}

impl<S> Arm<S> {
    pub(crate) fn new(case: &str, name: &str, subject: S) -> Self {
        Self {
            label: Label::new(case, name),
            subject,
            warm_up: 1,
            block: 1,
        }
    }

    pub(crate) fn warm_up(self, warm_up: usize) -> Self {
        Self { warm_up, ..self }
    }
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Schedule {
    pub(crate) rounds: usize,
    /// The least time from the start of one round to the next. Lost time is not made up.
    pub(crate) period: Duration,
    /// A rest after each turn, which keeps real KMEs from running out.
    pub(crate) rest: Duration,
}

impl Schedule {
    pub(crate) fn run<S: Subject>(self, arms: &mut [Arm<S>], results: &mut Results) -> Result<()> {
        let warm_up = arms.iter().map(|arm| arm.warm_up).max().unwrap_or(0);
        let bar = progress(warm_up + self.rounds);
        let mut due = Instant::now();
        for round in 0..warm_up + self.rounds {
            thread::sleep(due.saturating_duration_since(Instant::now()));
            due = (due + self.period).max(Instant::now() + self.period / 2);
            // Whoever goes first finds the caches cold, so that place goes round.
            for turn in 0..arms.len() {
                let arm = &mut arms[(round + turn) % arms.len()];
                let (count, metric) = match round.checked_sub(warm_up) {
                    Some(_) => (arm.block, TIME),
                    None if warm_up - round <= arm.warm_up => (1, WARM_UP),
                    None => continue,
                };
                let batch = arm.subject.take(count)?;
                for time in batch.times {
                    results.add(&arm.label, metric, time);
                }
                for (name, value) in batch.metrics.iter().filter(|_| metric == TIME) {
                    results.add(&arm.label, name, Ok(*value));
                }
                thread::sleep(self.rest);
            }
            bar.inc(1);
        }
        Ok(())
    }
}

/// Does `work` on each item in a thread of its own. All begin at one instant, which they are told.
pub(crate) fn side_by_side<T: Send, U: Send>(
    items: impl IntoIterator<Item = T>,
    work: impl Fn(T, Instant) -> U + Sync,
) -> Vec<U> {
    let start = OnceLock::new();
    thread::scope(|scope| {
        let spawn = |item| scope.spawn(|| work(item, *start.wait()));
        let threads = Vec::from_iter(items.into_iter().map(spawn));
        start.get_or_init(Instant::now);
        let outcomes = threads.into_iter().map(|thread| thread.join());
        Vec::from_iter(outcomes.map(|it| it.unwrap_or_else(|it| std::panic::resume_unwind(it))))
    })
}

/// A bar on standard error, if that is a terminal.
pub(crate) fn progress(steps: usize) -> ProgressBar {
    let style = ProgressStyle::with_template("  {bar:40} {pos}/{len}, {eta} left");
    ProgressBar::new(steps as u64)
        .with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()))
        .with_finish(ProgressFinish::AndClear)
}

pub(crate) fn millis(duration: Duration) -> f64 {
    duration.as_secs_f64() * 1e3
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use super::*;

    impl Subject for (char, &RefCell<String>) {
        fn take(&mut self, count: usize) -> Result<Batch> {
            self.1.borrow_mut().push(self.0);
            Ok(Batch {
                times: vec![Err("broken".into()); count],
                ..Batch::default()
            })
        }
    }

    #[test]
    fn arms_take_turns_and_failures_in_the_warm_up_count() {
        let (order, mut results) = (RefCell::default(), Results::default());
        let mut arms = [('a', 2), ('b', 1)].map(|(name, warm_up)| {
            Arm::new("", &name.to_string(), (name, &order)).warm_up(warm_up)
        });
        let schedule = Schedule {
            rounds: 2,
            ..Schedule::default()
        };
        schedule.run(&mut arms, &mut results).unwrap();
        assert_eq!(*order.borrow(), ["a", "ba", "ab", "ba"].concat());
        assert_eq!(results.samples(&arms[0].label, TIME).len(), 2);
        assert_eq!(results.failures(), 7);
    }
}
