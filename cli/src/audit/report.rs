//! An audit's result, as JSON and as text.

use std::collections::BTreeMap;
use std::fmt;

use serde::Serialize;

use super::findings::{Findings, Group};
use super::keys::{Day, Figures};
use super::runs::Open;
use crate::table::{self, counted, printable};

/// The text lists no more open runs than these.
const MAX_OPEN: usize = 20;

#[derive(Clone, Copy, Default, clap::ValueEnum)]
pub(super) enum Period {
    #[default]
    Day,
    Month,
    Year,
    All,
}

#[derive(Serialize)]
pub(super) struct Report {
    pub(super) ok: bool,
    files: usize,
    lines: u64,
    rows: Vec<Row>,
    failures: Vec<Group>,
    notes: Vec<Group>,
    open_runs: Vec<Open>,
}

#[derive(Serialize)]
struct Row {
    site: String,
    peer: String,
    period: String,
    #[serde(flatten)]
    figures: Figures,
}

impl Report {
    pub(super) fn new(
        files: usize,
        lines: u64,
        days: Vec<Day>,
        period: Period,
        findings: Findings<'_>,
        open_runs: Vec<Open>,
    ) -> Self {
        let mut sums = BTreeMap::<_, Figures>::new();
        for day in days {
            let time = day.midnight.to_string();
            let period = match period {
                Period::Day => &time[..10],
                Period::Month => &time[..7],
                Period::Year => &time[..4],
                Period::All => "all",
            };
            let sum = sums.entry((day.site, day.peer, period.to_owned()));
            sum.or_default().add(&day.figures);
        }
        let row = |((site, peer, period), figures)| Row {
            site,
            peer,
            period,
            figures,
        };
        let (failures, notes): (Vec<_>, _) =
            findings.into_groups().partition(|it| it.kind.is_failure());
        Self {
            ok: failures.is_empty(),
            files,
            lines,
            rows: sums.into_iter().map(row).collect(),
            failures,
            notes,
            open_runs,
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}", figures(&self.rows))?;

        for (label, groups) in [("FAILED", &self.failures), ("note", &self.notes)] {
            for group in groups {
                for it in &group.first {
                    let text = printable(&format!("{}:{}: {}", it.file, it.line, it.message));
                    writeln!(f, "{label}: {text}")?;
                }
                if let more @ 1.. = group.count - group.first.len() as u64 {
                    writeln!(f, "{label}: and {more} more like that")?;
                }
            }
        }
        for open in self.open_runs.iter().take(MAX_OPEN) {
            let Open { run, seq, hash, .. } = open;
            let state = match open.is_running {
                true => "goes on",
                false => "goes on or was killed, which its own host can tell,",
            };
            writeln!(
                f,
                "note: run {run} {state} after its line {seq}, with hash {hash}"
            )?;
        }
        if let more @ 1.. = self.open_runs.len().saturating_sub(MAX_OPEN) {
            writeln!(f, "note: and {more} more like that")?;
        }

        let (lines, files) = (self.lines, self.files);
        let verdict = match (self.ok, lines) {
            (false, _) => "FAILED",
            (true, 0) => "The logs are empty",
            (true, _) => "Passed",
        };
        let failures: u64 = self.failures.iter().map(|it| it.count).sum();
        writeln!(
            f,
            "{verdict}. Files: {files}, lines: {lines}, failures: {failures}."
        )
    }
}

/// A log may come from another site, so its names are escaped.
fn figures(rows: &[Row]) -> String {
    let expanded = |it: &Figures| match it.expanded {
        0 => "0".into(),
        count => format!("{count} from {}", counted(it.expanded_keys, "key")),
    };
    let oldest = |it: &Figures| match it.expanded {
        0 => "-".into(),
        _ => format!("{:.1} s", f64::from(it.oldest_key_ms) / 1000.0),
    };
    let wasted = |it: &Figures| it.expired + it.lost;
    table::of(
        rows,
        [
            ("SITE", &|it| printable(&it.site)),
            ("PEER", &|it| printable(&it.peer)),
            ("PERIOD", &|it| it.period.clone()),
            ("HANDSHAKES", &|it| it.figures.handshakes.to_string()),
            ("BOTH ENDS", &|it| it.figures.both_ends.to_string()),
            ("FRESH", &|it| it.figures.fresh.to_string()),
            ("EXPANDED", &|it| expanded(&it.figures)),
            ("OLDEST", &|it| oldest(&it.figures)),
            ("WASTED", &|it| wasted(&it.figures).to_string()),
        ],
    )
}
