//! What one suite has measured, and the files that it goes into.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use serde::Serialize;
use serde_json::{Value, json};

use crate::stats::{Summary, rounded};

/// The metric of a timed sample.
pub(crate) const TIME: &str = "ms";
/// The same during the warm-up. These are kept so that their failures count.
pub(crate) const WARM_UP: &str = "warm_up_ms";

/// A measured value, or why there is none.
pub(crate) type Sample = Result<f64, String>;

/// What is measured (the arm), and under which conditions (the case).
#[derive(Clone, Debug, PartialEq, Serialize)]
pub(crate) struct Label {
    pub(crate) case: String,
    pub(crate) arm: String,
}

impl Label {
    pub(crate) fn new(case: &str, arm: &str) -> Self {
        Self {
            case: case.into(),
            arm: arm.into(),
        }
    }
}

struct Series {
    label: Label,
    metric: String,
    samples: Vec<Sample>,
}

impl Series {
    fn summary(&self) -> Option<Summary> {
        Summary::of(self.samples.iter().flatten().copied().collect())
    }

    fn errors(&self) -> impl Iterator<Item = &String> {
        self.samples.iter().filter_map(|it| it.as_ref().err())
    }
}

#[derive(Serialize)]
struct Target {
    subject: String,
    goal: String,
    measured: String,
    /// `None` if this run cannot say.
    met: Option<bool>,
}

#[derive(Default)]
pub(crate) struct Results {
    series: Vec<Series>,
    targets: Vec<Target>,
    /// Further CSV files, by name.
    tables: BTreeMap<String, Vec<Vec<String>>>,
}

impl Results {
    pub(crate) fn add(&mut self, label: &Label, metric: &str, sample: Sample) {
        let index = self.position(label, metric).unwrap_or_else(|| {
            self.series.push(Series {
                label: label.clone(),
                metric: metric.into(),
                samples: Vec::new(),
            });
            self.series.len() - 1
        });
        self.series[index].samples.push(sample);
    }

    pub(crate) fn samples(&self, label: &Label, metric: &str) -> &[Sample] {
        self.position(label, metric)
            .map_or(&[], |index| &self.series[index].samples)
    }

    pub(crate) fn summary(&self, label: &Label, metric: &str) -> Result<Summary> {
        self.position(label, metric)
            .and_then(|index| self.series[index].summary())
            .with_context(|| format!("no sample of {} succeeded", label.arm))
    }

    /// Summarises `compare` over the two arms' samples of each round, so that drift cancels.
    pub(crate) fn paired(
        &self,
        [first, second]: [&Label; 2],
        metric: &str,
        compare: fn(f64, f64) -> f64,
    ) -> Result<Summary> {
        let pairs = std::iter::zip(self.samples(first, metric), self.samples(second, metric));
        let values = pairs.filter_map(|(a, b)| Some(compare(*a.as_ref().ok()?, *b.as_ref().ok()?)));
        Summary::of(values.collect())
            .with_context(|| format!("{} and {} never both succeeded", first.arm, second.arm))
    }

    /// A target is not met if any sample of the suite has failed so far.
    pub(crate) fn target(&mut self, subject: &str, goal: &str, measured: String, met: bool) {
        self.targets.push(Target {
            subject: subject.into(),
            goal: goal.into(),
            measured,
            met: Some(met && self.failures() == 0),
        });
    }

    pub(crate) fn withhold_verdicts(&mut self) {
        self.targets.iter_mut().for_each(|target| target.met = None);
    }

    /// Adds a row to the CSV file `name`, which starts with `header`.
    pub(crate) fn row(&mut self, name: &str, header: &[&str], row: Vec<String>) {
        let start = || vec![header.iter().map(ToString::to_string).collect()];
        let rows = self.tables.entry(name.into()).or_insert_with(start);
        rows.push(row);
    }

    pub(crate) fn failures(&self) -> usize {
        self.series.iter().map(|it| it.errors().count()).sum()
    }

    /// Prints the main series, the failures and the targets.
    pub(crate) fn print(&self) {
        for series in &self.series {
            let (Label { case, arm }, count) = (&series.label, series.samples.len());
            let shown = [TIME, "requests_per_second"].contains(&series.metric.as_str());
            if let Some(summary) = series.summary().filter(|_| shown) {
                let unit = if series.metric == TIME { "ms" } else { "/s" };
                let tail = summary.p99.map(|it| format!(", p99 {}", rounded(it)));
                let (median, tail) = (summary.text(), tail.unwrap_or_default());
                println!("  {case:<30} {arm:<24} {median} {unit}, n = {count}{tail}");
            }
            if let Some(first) = series.errors().next() {
                let failed = series.errors().count();
                println!("  {case:<30} {arm:<24} {failed} FAILED, the first with: {first}");
            }
        }
        for target in &self.targets {
            let verdict = match target.met {
                Some(true) => "met",
                Some(false) => "MISSED",
                None => "not judged",
            };
            let (subject, goal, measured) = (&target.subject, &target.goal, &target.measured);
            println!("  [{verdict}] {subject}: {measured} (target: {goal})");
        }
    }

    /// Writes every sample to `SUITE.csv`, and the summaries and targets to `SUITE.json`.
    pub(crate) fn write(&self, dir: &Path, suite: &str, environment: &Value) -> Result<()> {
        let header = ["Case", "Arm", "Metric", "Iteration", "Value", "Error"].map(String::from);
        let rows = self.series.iter().flat_map(|series| {
            (1..).zip(&series.samples).map(|(iteration, sample)| {
                [
                    series.label.case.clone(),
                    series.label.arm.clone(),
                    series.metric.clone(),
                    u64::to_string(&iteration),
                    cell(sample),
                    sample.clone().err().unwrap_or_default(),
                ]
            })
        });
        write_csv(dir, suite, [header].into_iter().chain(rows))?;
        for (name, rows) in &self.tables {
            write_csv(dir, name, rows)?;
        }

        let series = self.series.iter().map(|series| {
            json!({
                "case": series.label.case,
                "arm": series.label.arm,
                "metric": series.metric,
                "count": series.samples.len(),
                "failures": series.errors().count(),
                "summary": series.summary(),
            })
        });
        let document = json!({
            "suite": suite,
            "environment": environment,
            "targets": self.targets,
            "series": series.collect::<Vec<_>>(),
        });
        write_json(dir, suite, &document)
    }

    fn position(&self, label: &Label, metric: &str) -> Option<usize> {
        self.series
            .iter()
            .position(|series| series.label == *label && series.metric == metric)
    }
}

/// A sample in a CSV file. A failure leaves the cell empty.
pub(crate) fn cell(sample: &Sample) -> String {
    sample
        .as_ref()
        .map_or_else(|_| String::new(), |value| format!("{value:.6}"))
}

pub(crate) fn write_json(dir: &Path, name: &str, document: &Value) -> Result<()> {
    let path = dir.join(format!("{name}.json"));
    fs::write(&path, format!("{document:#}\n"))
        .with_context(|| format!("cannot write {}", path.display()))
}

fn write_csv<R: IntoIterator<Item: AsRef<[u8]>>>(
    dir: &Path,
    name: &str,
    rows: impl IntoIterator<Item = R>,
) -> Result<()> {
    let path = dir.join(format!("{name}.csv"));
    let written = csv::Writer::from_path(&path).and_then(|mut file| {
        rows.into_iter().try_for_each(|it| file.write_record(it))?;
        Ok(file.flush()?)
    });
    written.with_context(|| format!("cannot write {}", path.display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failure_is_written_down_and_forfeits_the_target() {
        let (mut results, label) = (Results::default(), Label::new("case", "arm"));
        results.add(&label, TIME, Ok(1.5));
        results.add(&label, TIME, Err("no key, \"none\"".into()));
        results.target("speed", "any", "fast".into(), true);
        assert_eq!(results.targets[0].met, Some(false));

        let dir = tempfile::tempdir().unwrap();
        results.write(dir.path(), "suite", &Value::Null).unwrap();
        assert_eq!(
            fs::read_to_string(dir.path().join("suite.csv")).unwrap(),
            "Case,Arm,Metric,Iteration,Value,Error\n\
             case,arm,ms,1,1.500000,\n\
             case,arm,ms,2,,\"no key, \"\"none\"\"\"\n"
        );
    }
}
