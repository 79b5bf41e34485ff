//! How `qkdkem wireguard` gets its key's age into the agent's metrics.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::client::{Address, Client};
use super::protocol::{self, Reply, Request, Terms};
use crate::metrics::Metrics;
use crate::{Error, PlainHost, Reason, Settings};

/// A tunnel's key. The times are dates, so that they also show a process that has stopped reporting.
#[derive(Debug, Deserialize, Serialize)]
pub struct TunnelReport {
    /// The other end's SAE ID.
    pub peer: String,
    /// The interface, or what takes its place.
    pub name: String,
    /// When the key is to be renewed, in seconds since 1970, or 0 if there is none.
    pub due: u64,
    /// When it ends, likewise.
    pub expiry: u64,
}

impl TunnelReport {
    /// Sends it to the agent, if `settings` name one.
    pub fn send(&self, settings: &Settings) -> Result<(), Error> {
        let Some(agent) = &settings.agent else {
            return Ok(());
        };
        let json = serde_json::to_vec(self).map_err(|it| Error::new(Reason::Internal, it))?;
        let address = Address::new(agent, settings.timeout, Arc::new(PlainHost));
        let client = Client::new(address, Terms::default());
        let call = client.send(Request::Tunnel(&json), None)?;
        call.receive(|reply, _| (reply == Reply::Noted).then_some(()))
    }

    /// The agent's part. A service's workers must not be able to silence the alert.
    pub(super) fn note(json: &[u8], is_trusted: bool, metrics: &Metrics) -> Result<(), Error> {
        if !is_trusted {
            let detail = "only root and the agent's own user may report on a tunnel; use sudo";
            return Err(Error::new(Reason::AgentRefused, detail));
        }
        let report: Self = serde_json::from_slice(json).map_err(|_| protocol::malformed())?;
        let labels = [&report.peer, &report.name];
        (metrics.tunnel_due.with_label_values(&labels)).set(report.due as f64);
        (metrics.tunnel_expiry.with_label_values(&labels)).set(report.expiry as f64);
        Ok(())
    }
}
