//! Handshakes back to back against a KME with no delay. Keys are fetched as they are needed.

use std::time::Duration;

use anyhow::Result;
use qkdkem_supply::settings::Flow;

use super::common::{THROUGH_AGENTS, judge_median, times};
use crate::groups::{self, PAPERS, TRIPLE};
use crate::link::Tuning;
use crate::pair::{CPU, Pair};
use crate::programs;
use crate::results::{Label, Results, TIME};
use crate::run::Run;
use crate::schedule::Arm;

const CASE: &str = "interleaved";

pub(super) fn measure(run: &Run, results: &mut Results) -> Result<()> {
    let link = run.link(Duration::ZERO)?;
    let ends = link.ends(Tuning::DEFAULT, &run.scratch)?;
    let with_agents = link.ends(Tuning::WITH_AGENTS, &run.scratch)?;
    let _agents = programs::agents(&with_agents)?;
    // Short turns, since the machine's speed changes within a second. Taking a key is what starts a
    // refill, so each arm's keys are fetched in its own turns.
    let block = run.pick(100, 10);
    let arm = |name: &str, pair: Pair| -> Result<_> {
        Ok(Arm {
            block,
            warm_up: run.pick(200, 2),
            ..Arm::new(CASE, name, pair.start(run)?)
        })
    };

    let mut arms = Vec::new();
    for group in groups::ladder().into_iter().chain([PAPERS]) {
        arms.push(arm(group, Pair::loading(run, group, &ends)?)?);
    }
    arms.push(arm(
        THROUGH_AGENTS,
        Pair::loading(run, TRIPLE, &with_agents)?,
    )?);
    if let Some(stack) = run.reference_stack(Flow::Server, &link)? {
        arms.push(Arm {
            block: block / 10,
            ..arm("reference", Pair::on(PAPERS, &stack))?
        });
    }
    run.schedule(run.pick(100, 1)).run(&mut arms, results)?;

    let baseline = groups::baseline();
    let [alone, through_agents, theirs] =
        [TRIPLE, THROUGH_AGENTS, baseline].map(|arm| Label::new(CASE, arm));
    let conditions = "flat out, local KME";
    judge_median(conditions, [&alone, &theirs], 1.0, results)?;
    judge_median(conditions, [&through_agents, &theirs], 1.1, results)?;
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
