//! What the agent tells of itself: to Prometheus, and to `qkdkem status`.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use indexmap::IndexMap;
use prometheus::TextEncoder;
use prometheus::proto::{MetricFamily, MetricType};
use serde::{Deserialize, Serialize};

use super::protocol::{Reply, Request, Terms};
use super::{Address, Agent, Client};
use crate::admission::{Rules, Signed};
use crate::settings::DEFAULT_KME;
use crate::{Error, PlainHost, Settings};

/// The most peers that a health check names.
const MAX_LISTED: usize = 20;
/// How much longer than `kme.timeout` a status may take for each peer.
const TIME_PER_PEER: Duration = Duration::from_millis(1);

/// An agent's state.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Status {
    /// Its version.
    pub version: String,
    /// Its SAE ID.
    pub sae_id: String,
    /// The addresses in its `[kme]`.
    pub kme: Vec<String>,
    /// Why a KME counts as down, if any does.
    pub kme_error: Option<String>,
    /// Each KME that has a peer, by its label.
    pub kmes: BTreeMap<String, KmeStatus>,
    /// The peers for which a KME refuses this host or the peer's name, and why.
    pub refusals: BTreeMap<String, String>,
    /// Each peer, and why no key can be had for it now if that is so.
    #[serde(default)]
    pub obstacles: BTreeMap<String, Option<String>>,
    /// Why the audit log is behind or has a gap, if so.
    pub audit_error: Option<String>,
    /// Whom it admits. An older agent does not say.
    pub admission: Option<Rules>,
    /// The last hello that each peer has signed, since the agent started.
    #[serde(default)]
    pub last_signed: BTreeMap<String, Signed>,
    /// Its metrics. Of a histogram there are the `_sum` and the `_count`.
    pub samples: Vec<Sample>,
}

/// The state of one of an agent's KMEs.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct KmeStatus {
    /// The agent's SAE ID there.
    pub sae_id: String,
    /// Its addresses.
    pub addresses: Vec<String>,
    /// Why it counts as down, if it does.
    pub error: Option<String>,
}

/// One metric's value for one set of labels.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Sample {
    /// The metric's name.
    pub name: String,
    /// Its labels. A hub has 200,000 samples, and a tree for each would triple their size.
    pub labels: IndexMap<String, String>,
    /// Its value.
    pub value: f64,
}

impl Status {
    /// Passes if keys can be had for `peer`, or without one for any peer, and the audit log is
    /// complete. Otherwise it gives the cause.
    pub fn check(&self, peer: Option<&str>) -> Result<(), String> {
        let obstacle = match peer.map(|peer| (peer, self.obstacles.get(peer))) {
            Some((_, Some(obstacle))) => obstacle.clone(),
            Some((peer, None)) => Some(format!("{peer:?} is not a peer in the agent's settings")),
            None if self.obstacles.values().any(Option::is_none) => None,
            None => {
                let first = self.obstacles.values().flatten().next().cloned();
                Some(first.unwrap_or_else(|| {
                    "the agent reports no peer; add one, or restart it after an upgrade".into()
                }))
            }
        };
        obstacle
            .or_else(|| self.audit_error.clone())
            .map_or(Ok(()), Err)
    }

    /// At a site with several peers, a line for each of those that can get no key, up to 20.
    pub fn unserved(&self) -> String {
        let obstacles = self.obstacles.iter().filter(|_| self.obstacles.len() > 1);
        let mut unserved = obstacles.filter_map(|(peer, it)| Some((peer, it.as_ref()?)));
        let listed = unserved.by_ref().take(MAX_LISTED);
        let lines =
            String::from_iter(listed.map(|(peer, why)| format!("No keys for {peer:?}: {why}\n")));
        match unserved.count() {
            0 => lines,
            more => format!("{lines}No keys for {more} more; see `qkdkem status --json`\n"),
        }
    }
}

/// Asks the agent that `settings` name.
pub fn status(settings: &Settings) -> Result<Status, Error> {
    let agent = settings.agent.as_ref().ok_or_else(|| {
        let detail = "there is no [agent] section, so each process has counters of its own; run an agent, or set log.audit";
        Error::settings(detail)
    })?;
    let timeout = settings.timeout + TIME_PER_PEER * settings.peers.len() as u32;
    let address = Address::new(agent, timeout, Arc::new(PlainHost));
    let client = Client::new(address, Terms::default());
    let call = client.send(Request::Status, None)?;
    call.receive(|reply, _| match reply {
        Reply::Status(json) => serde_json::from_slice(json).ok(),
        _ => None,
    })
}

impl Agent {
    /// Reports the audit lines that the last agent at this socket ended without writing, and
    /// keeps count for the next one. Call it once, before [`serve`](Self::serve).
    pub fn account_for_audit_lines(&self) -> Result<(), Error> {
        let socket = &self.listening().socket;
        self.driver
            .keep_tally(socket.with_added_extension("unwritten"))
    }

    /// The metrics in Prometheus's text format.
    pub fn metrics_text(&self) -> String {
        self.driver.read_gauges();
        // Encoding fails only for a family without samples, and `gather` returns none such.
        let text = TextEncoder::new().encode_to_string(&self.driver.metrics().gather());
        text.unwrap_or_default()
    }

    /// Only what a health check reads. At a hub, the metrics take far longer to gather.
    pub fn health(&self) -> Status {
        Status {
            version: env!("CARGO_PKG_VERSION").into(),
            obstacles: self.driver.obstacles(),
            audit_error: self.driver.audit_error(),
            ..Status::default()
        }
    }

    /// What `qkdkem status` shows.
    pub fn status(&self) -> Status {
        let down = self.driver.read_gauges();
        let families = self.driver.metrics().gather();
        let config = self.driver.config();
        let settings = &config.settings;
        let kmes = config.kmes_in_use().map(|kme| {
            let status = KmeStatus {
                sae_id: kme.sae_id.clone(),
                addresses: kme.api.addresses(),
                error: down.get(&kme.label).map(Error::to_string),
            };
            (kme.label.clone(), status)
        });
        Status {
            sae_id: settings.sae_id.clone(),
            kme: settings
                .kme(DEFAULT_KME)
                .iter()
                .flat_map(|kme| kme.api.addresses())
                .collect(),
            kme_error: down.values().next().map(Error::to_string),
            kmes: kmes.collect(),
            samples: families.iter().flat_map(samples).collect(),
            admission: Some(config.admission()),
            last_signed: self.driver.last_signed(),
            refusals: self.driver.refusals(),
            ..self.health()
        }
    }
}

fn samples(family: &MetricFamily) -> impl Iterator<Item = Sample> {
    family.get_metric().iter().flat_map(|metric| {
        let labels = metric.get_label().iter();
        let labels = labels.map(|it| (it.name().to_owned(), it.value().to_owned()));
        let sample = |ending: &str, value| Sample {
            name: [family.name(), ending].concat(),
            labels: labels.clone().collect(),
            value,
        };
        match family.get_field_type() {
            MetricType::COUNTER => vec![sample("", metric.get_counter().get_value())],
            MetricType::HISTOGRAM => vec![
                sample("_sum", metric.get_histogram().get_sample_sum()),
                sample("_count", metric.get_histogram().get_sample_count() as f64),
            ],
            _ => vec![sample("", metric.get_gauge().get_value())],
        }
    })
}
