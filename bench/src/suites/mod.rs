//! The suites. Each sets up its arms, has them measured and holds the figures against its targets.

mod agent;
mod kem;
mod local;
mod oneshot;
mod paper;
mod service;
mod steady;
mod supply;
mod traffic;

use anyhow::{Result, ensure};
use clap::ValueEnum;

use crate::Run;
use crate::groups;
use crate::link::Link;
use crate::results::{Label, Results, TIME};

/// The name of the arm that has the recommended group and an agent at each end.
const THROUGH_AGENTS: &str = "through agents";

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(crate) enum Suite {
    /// Keygen, encapsulate and decapsulate, with and without QKD (the paper's Figures 3 and 4)
    Kem,
    /// Handshakes in every group, by two timers (the paper's Table I and Figure 5)
    Paper,
    /// Both flows and APIs, from a cold connection to lookahead, at KME delays of 0 to 200 ms
    Supply,
    /// Handshakes flat out against a local KME, with agents and without
    Local,
    /// Handshakes 3 ms apart against a slow KME, with agents and without
    Steady,
    /// Who waits for a slow KME in the paper's groups
    Waits,
    /// Requests a second through nginx and two agents, from 32 clients
    Nginx,
    /// The same from 1 to 256 clients
    Clients,
    /// Loading the module in a program that does not use it
    Load,
    /// One-shot curl, alone and through agents
    Curl,
    /// A round trip to the agent
    Agent,
    /// Memory after ten times the handshakes
    Memory,
    /// Rare, bursty and heavy traffic on the cerberis-xgr profile, with and without expansion
    Traffic,
    /// One handshake a second for ten minutes on the cerberis-xgr profile
    Cerberis,
}

impl Suite {
    /// The others take keys by the thousand, or read the simulator's counts.
    const ON_OWN_KMES: [Self; 3] = [Self::Kem, Self::Paper, Self::Supply];

    /// The suites that were `named`, or the usual ones.
    pub(crate) fn select(named: &[Self], own_kmes: bool, quick: bool) -> Result<Vec<Self>> {
        let possible = |suite: &Self| !own_kmes || Self::ON_OWN_KMES.contains(suite);
        ensure!(
            named.iter().all(possible),
            "only the suites kem, paper and supply run on your own KMEs"
        );
        let chosen = |suite: &Self| match named {
            [] => possible(suite) && (quick || *suite != Self::Cerberis),
            _ => named.contains(suite),
        };
        Ok(Self::value_variants()
            .iter()
            .copied()
            .filter(chosen)
            .collect())
    }

    pub(crate) fn name(self) -> String {
        let value = self.to_possible_value().unwrap_or_default();
        value.get_name().into()
    }

    pub(crate) fn about(self) -> String {
        let value = self.to_possible_value().unwrap_or_default();
        value.get_help().cloned().unwrap_or_default().to_string()
    }

    /// The most keys that it takes from a user's own KMEs.
    pub(crate) fn keys(self, run: &Run, link: &Link) -> usize {
        match self {
            Self::Kem => kem::keys(run),
            Self::Paper => paper::keys(run),
            Self::Supply => supply::keys(run, link),
            _ => 0,
        }
    }

    pub(crate) fn run(self, run: &Run, results: &mut Results) -> Result<()> {
        let measure = match self {
            Self::Kem => kem::measure,
            Self::Paper => paper::measure,
            Self::Supply => supply::measure,
            Self::Local => local::measure,
            Self::Steady => steady::lookahead,
            Self::Waits => steady::papers_group,
            Self::Nginx => service::targets,
            Self::Clients => service::sweep,
            Self::Load => oneshot::load,
            Self::Curl => oneshot::curl,
            Self::Agent => agent::round_trip,
            Self::Memory => agent::memory,
            Self::Traffic => traffic::measure,
            Self::Cerberis => steady::cerberis,
        };
        measure(run, results)
    }
}

/// The KMEs that the paper's measurements are repeated on, each with the name of its case. The
/// calibrated one takes as long over a call as the paper's Figure 4 shows.
fn papers_links(run: &Run) -> Result<Vec<(&'static str, Link)>> {
    let local = run.link(std::time::Duration::ZERO)?;
    Ok(match run.has_own_kmes() {
        true => vec![("own", local)],
        false => vec![("local", local), ("calibrated", run.link(run.slow_call())?)],
    })
}

/// "12 of 1000 (1.20%)", and the share.
fn share(part: usize, whole: usize) -> (String, f64) {
    let share = part as f64 / whole as f64;
    (format!("{part} of {whole} ({:.2}%)", 100.0 * share), share)
}

/// Holds the first arm's handshakes to `limit` times the second's. Both the ratio of the medians
/// and the median of the ratios within each round must meet it.
fn judge_median(
    conditions: &str,
    arms: [&Label; 2],
    limit: f64,
    results: &mut Results,
) -> Result<()> {
    let [ours, theirs] = arms.map(|arm| results.summary(arm, TIME));
    let (ours, theirs) = (ours?, theirs?);
    let ratio = ours.median / theirs.median;
    let by_rounds = results.paired(arms, TIME, |a, b| a / b)?.median;
    results.target(
        &format!("{}, {conditions}: median", arms[0].arm),
        &format!("at most {limit:.1} times {}", groups::baseline()),
        format!(
            "{ratio:.2} times ({:.3} against {:.3} ms), {by_rounds:.2} by rounds{}",
            ours.median,
            theirs.median,
            ours.tail_against(&theirs)
        ),
        ratio.max(by_rounds) <= limit,
    );
    Ok(())
}
