//! The suites. Each sets up its arms, has them measured and holds the figures against its targets.

mod agent;
mod common;
mod kem;
mod local;
mod oneshot;
mod paper;
mod peers;
mod rustls;
mod service;
mod steady;
mod supply;
mod traffic;
mod tunnels;

use anyhow::Result;

use crate::link::Link;
use crate::results::Results;
use crate::run::Run;
use crate::suite::Suite;

/// The most keys that a suite takes from a user's own KMEs.
pub(crate) fn keys(suite: Suite, run: &Run, link: &Link) -> usize {
    match suite {
        Suite::Kem => kem::keys(run),
        Suite::Paper => paper::keys(run),
        Suite::Supply => supply::keys(run, link),
        _ => 0,
    }
}

pub(crate) fn measure(suite: Suite, run: &Run, results: &mut Results) -> Result<()> {
    let measure = match suite {
        Suite::Kem => kem::measure,
        Suite::Paper => paper::measure,
        Suite::Supply => supply::measure,
        Suite::Local => local::measure,
        Suite::Hybrids => local::hybrids,
        Suite::Rustls => rustls::measure,
        Suite::Steady => steady::lookahead,
        Suite::Waits => steady::papers_group,
        Suite::Nginx => service::targets,
        Suite::Clients => service::sweep,
        Suite::Load => oneshot::load,
        Suite::Curl => oneshot::curl,
        Suite::Agent => agent::round_trip,
        Suite::Peers => peers::measure,
        Suite::Wireguard => tunnels::wireguard,
        Suite::Ike => tunnels::ike,
        Suite::Memory => agent::memory,
        Suite::Traffic => traffic::measure,
        Suite::Cerberis => steady::cerberis,
    };
    measure(run, results)
}
