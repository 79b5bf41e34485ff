//! One long-lived client against slow KMEs: who waits, and how many keys go unused.

use std::time::Duration;

use anyhow::Result;
use qkdkem_simulator::{Profile, Spec};
use qkdkem_supply::settings::Flow;

use super::common::{THROUGH_AGENTS, judge_median, share};
use crate::groups::{self, PAPERS, TRIPLE};
use crate::link::{Ends, Link, Tuning, Waited};
use crate::pair::Pair;
use crate::programs;
use crate::results::{Label, Results, TIME};
use crate::run::Run;
use crate::schedule::{Arm, Schedule};

/// The targets hold from the 50th handshake on.
pub(super) const WARM_UP: usize = 49;
const AUDITED: Tuning = Tuning {
    audit: true,
    ..Tuning::DEFAULT
};

/// Each arm in turn makes a run of handshakes, with a pause of 3 ms before each.
pub(super) fn lookahead(run: &Run, results: &mut Results) -> Result<()> {
    let conditions = "3 ms between handshakes, slow KME";
    let arm = |name, pair: Pair| -> Result<_> {
        let pair = pair.pause(Duration::from_millis(3)).start(run)?;
        Ok(Arm {
            block: run.pick(50, 11),
            ..Arm::new("3 ms apart", name, pair).warm_up(WARM_UP)
        })
    };
    let baseline = groups::baseline();
    let (mut arms, mut set_ups) = (vec![arm(baseline, Pair::plain(baseline))?], Vec::new());
    for (name, tuning, limit) in [
        (TRIPLE, AUDITED, 1.1),
        (THROUGH_AGENTS, Tuning::DEPLOYED, 1.05),
    ] {
        let link = run.link(run.slow_call())?;
        let ends = link.ends(tuning, &run.scratch)?;
        let agents = tuning.agent.then(|| programs::agents(&ends)).transpose()?;
        arms.push(arm(name, Pair::loading(run, TRIPLE, &ends)?)?);
        set_ups.push((agents, link, ends, limit));
    }
    run.schedule(run.pick(200, 1)).run(&mut arms, results)?;

    for (Arm { label, .. }, (_, link, ends, limit)) in arms[1..].iter().zip(&set_ups) {
        judge_median(conditions, [label, &arms[0].label], *limit, results)?;
        let (measured, unused) = unused(link, ends, label, results)?;
        let subject = format!("{}, {conditions}: keys drawn and never used", label.arm);
        results.target(&subject, "under 2%", measured, unused < 0.02);
        let (measured, waited) = waited(ends, WARM_UP, label, results)?;
        let subject = format!("{}, {conditions}: handshakes that wait", label.arm);
        results.target(&subject, "under 1%", measured, waited < 0.01);
    }
    Ok(())
}

pub(super) fn cerberis(run: &Run, results: &mut Results) -> Result<()> {
    let link = run.simulated(Spec::default().profile(Profile::CerberisXgr))?;
    let ends = link.ends(AUDITED, &run.scratch)?;
    let worker = Pair::new(TRIPLE, &ends).start(run)?;
    let mut arms = [Arm::new("1 a second", TRIPLE, worker).warm_up(0)];
    let schedule = Schedule {
        period: Duration::from_secs(1),
        ..run.schedule(run.pick(600, 3))
    };
    schedule.run(&mut arms, results)?;

    waited(&ends, 0, &arms[0].label, results)?;
    let (measured, unused) = unused(&link, &ends, &arms[0].label, results)?;
    results.target(
        "keys drawn and never used, on cerberis-xgr at one handshake a second",
        "under 5%, and no failure",
        format!("{measured}, {} failures", results.failures()),
        unused < 0.05,
    );
    Ok(())
}

/// The paper's groups have no lookahead, so the end that collects must wait.
pub(super) fn papers_group(run: &Run, results: &mut Results) -> Result<()> {
    let (warm_up, rounds) = run.pick((15, 40), (6, 4));
    for flow in [Flow::Server, Flow::Client] {
        let link = run.link(run.slow_call())?;
        let ends = link.ends(Tuning { flow, ..AUDITED }, &run.scratch)?;
        let worker = Pair::new(PAPERS, &ends).start(run)?;
        let mut arms = [Arm::new(&format!("{flow} flow"), PAPERS, worker).warm_up(warm_up)];
        run.schedule(0).run(&mut arms, results)?;
        arms[0].warm_up = 0;
        let collector = if flow == Flow::Server { "alice" } else { "bob" };
        let before = link.counts()?.kmes[collector].connections;
        run.schedule(rounds).run(&mut arms, results)?;

        let connections = link.counts()?.kmes[collector].connections - before;
        let waits = ends.waits()?;
        let count = |end: fn(&&Waited) -> bool| waits.iter().skip(warm_up).filter(end).count();
        let (client, server) = (count(|it| it.client), count(|it| it.server));
        let (drawer, goal) = match flow {
            Flow::Server => (
                server,
                "one KME wait, on a kept connection; the server does not wait",
            ),
            Flow::Client => (client, "one KME wait, on a kept connection"),
        };
        let median = results.summary(&arms[0].label, TIME)?.median;
        results.target(
            &format!("{PAPERS}, {flow} flow, slow KME"),
            goal,
            format!(
                "in {rounds} handshakes the client waited {client} times and the server {server}, \
                 on {connections} new connections; median {median:.1} ms"
            ),
            drawer == 0 && connections == 0,
        );
    }
    Ok(())
}

/// The share of handshakes after the first `skipped` in which either end waited for its KME.
pub(super) fn waited(
    ends: &Ends,
    skipped: usize,
    label: &Label,
    results: &mut Results,
) -> Result<(String, f64)> {
    let waits = ends.waits()?.into_iter().skip(skipped);
    let waits = Vec::from_iter(waits.map(Waited::either));
    for waited in &waits {
        results.add(label, "waited", Ok(u8::from(*waited).into()));
    }
    let count = waits.iter().filter(|waited| **waited).count();
    Ok(share(count, waits.len()))
}

/// The share of the keys that the KME gave out which served no handshake, pooled ones included.
fn unused(link: &Link, ends: &Ends, label: &Label, results: &mut Results) -> Result<(String, f64)> {
    // A request that is under way still takes its keys.
    std::thread::sleep(Duration::from_millis(300));
    let (drawn, used) = (link.counts()?.keys().drawn as usize, ends.waits()?.len());
    results.add(label, "keys_per_handshake", Ok(drawn as f64 / used as f64));
    Ok(share(drawn.saturating_sub(used), drawn))
}
