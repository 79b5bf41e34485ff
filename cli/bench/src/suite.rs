//! The names of the suites, and which of them a run has.

use anyhow::{Result, ensure};
use clap::ValueEnum;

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
    /// The same in each triple hybrid, as a module and linked in
    Hybrids,
    /// Handshakes in memory with rustls, directly and through agents
    Rustls,
    /// Handshakes 3 ms apart against a slow KME, with agents and without
    Steady,
    /// Who waits for a slow KME in the paper's groups
    Waits,
    /// Requests a second through nginx and two agents, from 32 and 256 clients
    Nginx,
    /// The same from 1 to 256 clients
    Clients,
    /// Loading the module in a program that does not use it, also under the lock
    Load,
    /// One-shot curl, alone and through agents
    Curl,
    /// A round trip to the agent
    Agent,
    /// status, /metrics, reload, peer add and audit, with 10 peers and with 10,000
    Peers,
    /// A key for WireGuard, from the start of the command, beside a classical one from `openssl s_client`
    Wireguard,
    /// An IKE exchange between two strongSwan daemons; it needs root
    Ike,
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
            [] => possible(suite) && *suite != Self::Ike && (quick || *suite != Self::Cerberis),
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
}
