//! Handshakes back to back against a KME with no delay. Keys are fetched as they are needed.

use std::time::Duration;

use anyhow::Result;
use qkdkem_supply::settings::Flow;

use super::common::{THROUGH_AGENTS, judge_median, times};
use crate::groups::{self, PAPERS, TRIPLE};
use crate::link::Tuning;
use crate::pair::{CPU, Pair, Running};
use crate::programs;
use crate::results::{Label, Results, TIME};
use crate::run::Run;
use crate::schedule::Arm;

const CASE: &str = "interleaved";

pub(super) fn measure(run: &Run, results: &mut Results) -> Result<()> {
    let link = run.link(Duration::ZERO)?;
    let ends = link.ends(Tuning::DEFAULT, &run.scratch)?;
    let with_agents = link.ends(Tuning::DEPLOYED, &run.scratch)?;
    let _agents = programs::agents(&with_agents)?;
    let arm = |name, pair| arm(run, CASE, name, pair);

    let mut arms = Vec::new();
    for group in groups::ladder().into_iter().chain([PAPERS]) {
        arms.push(arm(group, Pair::loading(run, group, &ends)?)?);
    }
    arms.push(arm(
        THROUGH_AGENTS,
        Pair::loading(run, TRIPLE, &with_agents)?,
    )?);
    if let Some(stack) = run.reference_stack(Flow::Server, &link)? {
        let mut reference = arm("reference", Pair::on(PAPERS, &stack))?;
        reference.block /= 10;
        arms.push(reference);
    }
    run.schedule(run.pick(100, 1)).run(&mut arms, results)?;

    let baseline = groups::baseline();
    let [alone, through_agents, theirs] =
        [TRIPLE, THROUGH_AGENTS, baseline].map(|arm| Label::new(CASE, arm));
    let conditions = "flat out, local KME";
    judge_median(conditions, [&alone, &theirs], 1.0, results)?;
    judge_median(conditions, [&through_agents, &theirs], 1.0, results)?;
    for (what, metric) in [("mean", TIME), ("CPU per handshake", CPU)] {
        let ours = results.summary(&alone, metric)?.mean;
        let theirs = results.summary(&theirs, metric)?.mean;
        results.target(
            &format!("{TRIPLE}, {conditions}: {what}"),
            &format!("at most 1.1 times {baseline}"),
            times(ours, theirs),
            ours / theirs <= 1.1,
        );
    }
    Ok(())
}

/// Each triple hybrid as deployed, as a module and linked in, beside the same KEMs without QKD.
pub(super) fn hybrids(run: &Run, results: &mut Results) -> Result<()> {
    let link = run.link(Duration::ZERO)?;
    let ends = link.ends(Tuning::DEPLOYED, &run.scratch)?;
    let _agents = programs::agents(&ends)?;
    for (group, plain) in groups::hybrids() {
        let mut arms = [
            arm(run, group, "module", Pair::loading(run, group, &ends)?)?,
            arm(run, group, "linked in", Pair::new(group, &ends))?,
            arm(run, group, plain, Pair::plain(plain))?,
        ];
        run.schedule(run.pick(12, 1)).run(&mut arms, results)?;
    }
    Ok(())
}

/// Turns are short, since the machine's speed changes within a second. Taking a key is what starts
/// a refill, so each arm's keys are fetched in its own turns.
fn arm(run: &Run, case: &str, name: &str, pair: Pair) -> Result<Arm<Running>> {
    Ok(Arm {
        block: run.pick(100, 10),
        warm_up: run.pick(200, 2),
        ..Arm::new(case, name, pair.start(run)?)
    })
}
