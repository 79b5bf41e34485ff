//! What several suites have in common.

use anyhow::Result;

use crate::link::Link;
use crate::results::{Label, Results, TIME};
use crate::run::Run;

/// The name of the arm that has the recommended group and both sites [as deployed](crate::link::Tuning::DEPLOYED).
pub(super) const THROUGH_AGENTS: &str = "through agents";

/// The KMEs that the paper's measurements are repeated on, each with the name of its case. The
/// calibrated one takes as long over a call as the paper's Figure 4 shows.
pub(super) fn papers_links(run: &Run) -> Result<Vec<(&'static str, Link)>> {
    let local = run.link(std::time::Duration::ZERO)?;
    Ok(match run.has_own_kmes() {
        true => vec![("own", local)],
        false => vec![("local", local), ("calibrated", run.link(run.slow_call())?)],
    })
}

/// "12 of 1000 (1.20%)", and the share.
pub(super) fn share(part: usize, whole: usize) -> (String, f64) {
    let share = part as f64 / whole as f64;
    (format!("{part} of {whole} ({:.2}%)", 100.0 * share), share)
}

/// Compares two times in milliseconds.
pub(super) fn times(ours: f64, theirs: f64) -> String {
    let ratio = ours / theirs;
    format!("{ratio:.2} times ({ours:.3} against {theirs:.3} ms)")
}

/// Holds the first arm's handshakes to `limit` times the second's. Both the ratio of the medians
/// and the median of the ratios within each round must meet it.
pub(super) fn judge_median(
    conditions: &str,
    arms: [&Label; 2],
    limit: f64,
    results: &mut Results,
) -> Result<()> {
    let [ours, theirs] = arms.map(|arm| results.summary(arm, TIME));
    let (ours, theirs) = (ours?, theirs?);
    let ratio = ours.median / theirs.median;
    let by_rounds = results.paired(arms, TIME, |a, b| a / b)?.median;
    let (medians, tail) = (
        times(ours.median, theirs.median),
        ours.tail_against(&theirs),
    );
    results.target(
        &format!("{}, {conditions}: median", arms[0].arm),
        &format!("at most {limit:.2} times {}", arms[1].arm),
        format!("{medians}, {by_rounds:.2} by rounds{tail}"),
        ratio.max(by_rounds) <= limit,
    );
    Ok(())
}
