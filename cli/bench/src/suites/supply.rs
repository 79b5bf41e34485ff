//! What each way of getting keys saves, as the KME gets slower.

use std::time::Duration;

use anyhow::Result;
use qkdkem_simulator::{Api, Spec};
use qkdkem_supply::settings::Flow;

use crate::groups;
use crate::link::{Ahead, Link, OWN_POOL, Tuning};
use crate::pair::Pair;
use crate::results::Results;
use crate::run::Run;
use crate::schedule::Arm;

/// A pool starts with the fourth handshake, and lookahead needs a few more.
const WARM_UP_AHEAD: usize = 16;
const REFERENCE_FLOWS: [Flow; 2] = [Flow::Server, Flow::Client];

struct Mode {
    name: &'static str,
    flow: Flow,
    ahead: Ahead,
    /// Each handshake has a new provider, and so a new connection to the KME.
    cold: bool,
}

#[rustfmt::skip]
const MODES: [Mode; 7] = [
    Mode { name: "cold",      flow: Flow::Server, ahead: Ahead::Nothing,   cold: true },
    Mode { name: "kept",      flow: Flow::Server, ahead: Ahead::Nothing,   cold: false },
    Mode { name: "pool",      flow: Flow::Server, ahead: Ahead::Pool,      cold: false },
    Mode { name: "lookahead", flow: Flow::Server, ahead: Ahead::Lookahead, cold: false },
    Mode { name: "cold",      flow: Flow::Client, ahead: Ahead::Nothing,   cold: true },
    Mode { name: "kept",      flow: Flow::Client, ahead: Ahead::Nothing,   cold: false },
    Mode { name: "pool",      flow: Flow::Client, ahead: Ahead::Pool,      cold: false },
];

impl Mode {
    /// ETSI 004 has only the client flow, and no pool.
    fn all_for(link: &Link) -> impl Iterator<Item = &'static Self> {
        let in_004 = |mode: &Self| mode.flow == Flow::Client && mode.ahead == Ahead::Nothing;
        MODES
            .iter()
            .filter(move |mode| link.is_014() || in_004(mode))
    }

    fn warm_up(&self) -> usize {
        match self.ahead {
            Ahead::Nothing => 1,
            _ => WARM_UP_AHEAD,
        }
    }
}

pub(super) fn keys(run: &Run, link: &Link) -> usize {
    let ours = Mode::all_for(link).map(|mode| {
        let unused = match mode.ahead {
            Ahead::Nothing => 0,
            _ => 2 * OWN_POOL,
        };
        mode.warm_up() + rounds(run) + unused
    });
    let references = REFERENCE_FLOWS.iter().flat_map(|flow| run.reference(*flow));
    ours.sum::<usize>() + references.count() * (1 + rounds(run))
}

fn rounds(run: &Run) -> usize {
    run.pick(7, 1)
}

pub(super) fn measure(run: &Run, results: &mut Results) -> Result<()> {
    if run.has_own_kmes() {
        return compare(run, "own", &[run.link(Duration::ZERO)?], results);
    }
    for &millis in run.pick(&[0, 10, 50, 100, 200][..], &[0, 5]) {
        let delay = Duration::from_millis(millis);
        let streams = Spec::default()
            .api(Api::Etsi004)
            .delays(Duration::ZERO, delay);
        let links = [run.link(delay)?, run.simulated(streams)?];
        compare(run, &format!("{millis} ms"), &links, results)?;
    }
    Ok(())
}

fn compare(run: &Run, case: &str, links: &[Link], results: &mut Results) -> Result<()> {
    let baseline = groups::baseline();
    let mut arms = vec![Arm::new(case, baseline, Pair::plain(baseline).start(run)?)];
    for link in links {
        let api = if link.is_014() { "014" } else { "004" };
        for mode in Mode::all_for(link) {
            let tuning = Tuning {
                flow: mode.flow,
                ahead: mode.ahead,
                ..Tuning::DEFAULT
            };
            let pair = Pair::new(groups::TRIPLE, &link.ends(tuning, &run.scratch)?).cold(mode.cold);
            let name = format!("{api} {} {}", mode.flow, mode.name);
            arms.push(Arm::new(case, &name, pair.start(run)?).warm_up(mode.warm_up()));
        }
    }
    for flow in REFERENCE_FLOWS {
        if let Some(stack) = run.reference_stack(flow, &links[0])? {
            let worker = Pair::on(groups::PAPERS, &stack).start(run)?;
            arms.push(Arm::new(case, &format!("014 {flow} reference"), worker));
        }
    }
    run.schedule(rounds(run)).run(&mut arms, results)
}
