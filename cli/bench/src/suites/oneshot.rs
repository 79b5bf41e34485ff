//! What programs pay that start, do one thing and exit.

use std::time::Duration;

use anyhow::Result;

use super::steady::{self, WARM_UP};
use crate::groups::{self, TRIPLE};
use crate::link::{Ends, Tuning};
use crate::programs::{self, OneShot, Stack};
use crate::results::{Label, Results, TIME};
use crate::run::Run;
use crate::schedule::Arm;

pub(super) fn load(run: &Run, results: &mut Results) -> Result<()> {
    let link = run.link(Duration::ZERO)?;
    let ends = link.ends(Tuning::DEFAULT, &run.scratch)?;
    let deployed = link.ends(Tuning::DEPLOYED, &run.scratch)?;
    let (stack, locked) = (run.stack(&ends.client)?, run.locked(&deployed.client)?);
    // OpenSSL passes over a module that does not load, which would be fast indeed.
    let openssl = |stack: &Stack, provider: &str| {
        let mut command = stack.command("openssl");
        command.args(["list", "-providers"]);
        OneShot::new(command, [format!("name: {provider}")])
    };
    let plain = openssl(&Stack::plain(), "OpenSSL Default");
    let mut arms = [
        ("with the module", openssl(&stack, "qkdkem")),
        ("as deployed, locked", openssl(&locked, "qkdkem")),
        ("without", plain),
    ]
    .map(|(name, program)| Arm::new("openssl list", name, program).warm_up(run.pick(20, 1)));
    run.schedule(run.pick(500, 2)).run(&mut arms, results)
}

pub(super) fn curl(run: &Run, results: &mut Results) -> Result<()> {
    let link = run.link(Duration::ZERO)?;
    let ends = link.ends(Tuning::DEFAULT, &run.scratch)?;
    let labels = compare(
        run,
        "local KME",
        &ends,
        run.pick((10, 200), (1, 2)),
        results,
    )?;
    let more = results.paired(labels.each_ref(), TIME, |a, b| a - b)?;
    results.target(
        "a one-shot curl, local KME, no agent",
        "under 10 ms more than without QKD",
        format!("{} ms more", more.text()),
        more.median < 10.0,
    );

    let link = run.link(run.slow_call())?;
    let ends = link.ends(Tuning::DEPLOYED, &run.scratch)?;
    let _agents = programs::agents(&ends)?;
    let (warm_up, rounds) = run.pick((WARM_UP, 400), (2, 6));
    let [ours, _] = compare(run, "agents, slow KME", &ends, (warm_up, rounds), results)?;
    let (measured, waited) = steady::waited(&ends, warm_up, &ours, results)?;
    let subject = "one-shot curl through two agents, slow KME: handshakes that wait";
    results.target(subject, "under 5%", measured, waited < 0.05);
    Ok(())
}

/// Times curl under the lock, and without our module, against one nginx.
fn compare(
    run: &Run,
    case: &str,
    ends: &Ends,
    (warm_up, rounds): (usize, usize),
    results: &mut Results,
) -> Result<[Label; 2]> {
    let nginx = run.nginx(ends, &groups::ladder())?;
    let arm = |stack: Stack, group| -> Result<Arm<_>> {
        Ok(Arm::new(case, group, nginx.curl(&stack, group)?).warm_up(warm_up))
    };
    let mut arms = [
        arm(run.locked(&ends.client)?, TRIPLE)?,
        arm(Stack::plain(), groups::baseline())?,
    ];
    run.schedule(rounds).run(&mut arms, results)?;
    Ok(arms.map(|arm| arm.label))
}
