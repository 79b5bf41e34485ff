//! Handshakes back to back against a KME with no delay. Keys are fetched as they are needed.

use std::time::Duration;

use anyhow::Result;
use qkdkem_supply::settings::Flow;

use crate::Run;
use crate::groups::{self, PAPERS, TRIPLE};
use crate::link::Tuning;
use crate::results::{Label, Results, TIME};
use crate::schedule::Arm;
use crate::worker::{CPU, Pair};

const CASE: &str = "interleaved";
const CPU_CASE: &str = "long runs";
const REFERENCE: &str = "reference";

pub(super) fn measure(run: &Run, results: &mut Results) -> Result<()> {
    let link = run.link(Duration::ZERO)?;
    let ends = link.ends(Tuning::DEFAULT, &run.scratch)?;
    // A block must outlast the pool, or keys would be fetched during other arms' turns.
    let arm = |case, group: &str, block| -> Result<_> {
        Ok(Arm {
            block,
            warm_up: run.pick(200, 2),
            ..Arm::new(case, group, Pair::new(group, &ends).start(run)?)
        })
    };

    let block = run.pick(500, 10);
    let groups = groups::ladder().into_iter().chain([PAPERS]);
    let mut arms = groups
        .map(|group| arm(CASE, group, block))
        .collect::<Result<Vec<_>>>()?;
    if let Some(stack) = run.reference_stack(Flow::Server, &link)? {
        arms.push(Arm {
            block: block / 10,
            ..Arm::new(CASE, REFERENCE, Pair::on(PAPERS, &stack).start(run)?)
        });
    }
    run.schedule(run.pick(10, 1)).run(&mut arms, results)?;
    drop(arms);

    let [ours, theirs] = [TRIPLE, groups::baseline()].map(|group| arm(CPU_CASE, group, 2 * block));
    run.schedule(run.pick(7, 1))
        .run(&mut [ours?, theirs?], results)?;
    judge(run, results)
}

fn judge(run: &Run, results: &mut Results) -> Result<()> {
    let baseline = groups::baseline();
    let [ours, theirs, papers, reference] = [TRIPLE, baseline, PAPERS, REFERENCE]
        .map(|arm| results.summary(&Label::new(CASE, arm), TIME));
    let [cpu, their_cpu] =
        [TRIPLE, baseline].map(|arm| results.summary(&Label::new(CPU_CASE, arm), CPU));
    let (ours, theirs) = (ours?, theirs?);
    for (what, ours, theirs, limit) in [
        ("median", ours.median, theirs.median, 1.0),
        ("mean", ours.mean, theirs.mean, 1.1),
        ("CPU per handshake", cpu?.mean, their_cpu?.mean, 1.1),
    ] {
        results.target(
            &format!("{TRIPLE}, flat out, local KME: {what}"),
            &format!("at most {limit:.1} times {baseline}"),
            format!(
                "{:.2} times ({ours:.3} against {theirs:.3} ms)",
                ours / theirs
            ),
            ours / theirs <= limit,
        );
    }

    let subject = format!("{PAPERS}, flat out, local KME: handshakes a second");
    let goal = "at least 7 times the reference's";
    if run.reference(Flow::Server).is_none() {
        results.unmeasured_target(&subject, goal, "needs --reference");
        return Ok(());
    }
    let [ours, theirs] = [papers?, reference?].map(|time| 1e3 / time.mean);
    let measured = format!("{:.1} times ({ours:.0} against {theirs:.0})", ours / theirs);
    results.target(&subject, goal, measured, ours / theirs >= 7.0);
    Ok(())
}
