//! Which peers each flow can serve.

use super::{Api, Flow, KmeSettings, PeerSettings, Settings};

impl Settings {
    /// Whether the KME of `peer` allows `flow`.
    pub fn has_flow(&self, peer: &PeerSettings, flow: Flow) -> bool {
        let opens_streams =
            |kme: &KmeSettings| matches!(kme.api, Api::V004(..)) && !kme.keeps_streams;
        flow == Flow::Client || !self.kme(&peer.kme).is_some_and(opens_streams)
    }

    /// Why `[expansion]` has no effect on this host's clients, and the fix.
    pub fn idle_expansion(&self) -> Option<String> {
        let line = "keys are expanded only in the server flow, so [expansion] has no effect when this \
                    host is the client; set flow = \"server\", which over ETSI 004 needs streams = \"kept\"";
        (self.expansion.is_some() && self.flow == Flow::Client).then(|| line.to_owned())
    }

    /// Describes the peers that a mix of KMEs puts out of reach, as a TLS client or as a server.
    pub fn flow_conflicts(&self) -> Vec<String> {
        let mut conflicts = Vec::new();
        if self.flow == Flow::Client
            && let [first, others @ ..] = &self.peers[..]
            && others.iter().any(|peer| peer.kme != first.kme)
        {
            conflicts.push(format!(
                "as a TLS client this host uses the client flow, which reaches only {:?}; to reach \
                 the others, set flow = \"server\", and streams = \"kept\" for each ETSI 004 KME",
                first.sae_id
            ));
        }
        for kme in &self.kmes {
            if self.peers_at(kme).all(|it| self.has_flow(it, Flow::Server)) {
                continue;
            }
            let section = kme.section();
            let cause = format!("the peers at [{section}] have only the client flow");
            let fix = "set streams = \"kept\" at both ends";
            if self.flow == Flow::Server {
                conflicts.push(format!(
                    "{cause}, so as a TLS client this host cannot reach them; if it should, {fix}"
                ));
            }
            if !self.accept_flows.contains(&Flow::Client) {
                conflicts.push(format!(
                    "{cause}, so as a TLS server this host refuses them; add \"client\" to accept_flows, or {fix}"
                ));
            }
        }
        conflicts
    }
}

pub(super) fn no_server_flow_in_004(section: &str) -> String {
    format!(
        "ETSI 004 cannot run the server flow: both ends must open a key stream at their KMEs before \
         either reads it, so the client has to start; use the flow \"client\", or set \
         streams = \"kept\" under [{section}] at both ends"
    )
}
