//! What the agent tells of itself: to Prometheus, and to `qkdkem status`.

use std::collections::BTreeMap;
use std::sync::Arc;

use prometheus::TextEncoder;
use prometheus::proto::{MetricFamily, MetricType};
use serde::{Deserialize, Serialize};

use super::protocol::{Reply, Request};
use super::{Address, Agent, Client};
use crate::admission::{Rules, Signed};
use crate::settings::DEFAULT_KME;
use crate::{Error, PlainHost, Reason, Settings};

/// An agent's state.
#[derive(Clone, Debug, Deserialize, Serialize)]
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
    /// Its labels.
    pub labels: BTreeMap<String, String>,
    /// Its value.
    pub value: f64,
}

impl Status {
    /// The samples of the metric `qkdkem_{name}` that have all these labels.
    pub fn select<'a>(
        &'a self,
        name: &'a str,
        labels: &'a [(&str, &str)],
    ) -> impl Iterator<Item = &'a Sample> {
        self.samples.iter().filter(move |sample| {
            sample.name.strip_prefix("qkdkem_") == Some(name)
                && labels
                    .iter()
                    .all(|(label, value)| sample.labels.get(*label).is_some_and(|it| it == value))
        })
    }

    /// The sum of what [`select`](Self::select) finds.
    pub fn sum(&self, name: &str, labels: &[(&str, &str)]) -> f64 {
        self.select(name, labels)
            .fold(0.0, |sum, sample| sum + sample.value)
    }

    /// Why the agent is not healthy: a peer can get no key, or keys go unrecorded.
    pub fn obstacle(&self) -> Option<String> {
        self.lack_of_keys().or_else(|| self.audit_error.clone())
    }

    /// Why no key can be had now for one of the peers, as far as the agent knows.
    fn lack_of_keys(&self) -> Option<String> {
        if let Some(error) = &self.kme_error {
            return Some(error.clone());
        }
        if let Some(refusal) = self.refusals.values().next() {
            return Some(refusal.clone());
        }
        // It takes three failures for a KME to count as down.
        let has_answered = |error: &Sample| {
            self.select("kme_request_seconds_count", &[])
                .any(|it| it.labels.get("kme") == error.labels.get("kme"))
        };
        if !self.select("kme_errors_total", &[]).all(has_answered) {
            return Some("a KME has not answered yet; run `qkdkem doctor`".into());
        }
        let peers_without = |name| {
            let samples = self.select(name, &[]).filter(|it| it.value == 0.0);
            samples.filter_map(|it| it.labels.get("peer"))
        };
        if let Some(peer) = peers_without("link_up").next() {
            return Some(format!("the KME is down for {peer:?}; run `qkdkem doctor`"));
        }
        // The pool's gauge counts the keys that are being expanded too.
        peers_without("kme_stored_keys")
            .find(|peer| self.sum("pool_keys", &[("peer", peer)]) == 0.0)
            .map(|peer| format!("the KME is out of keys for {peer:?}; check the QKD link"))
    }
}

/// Asks the agent that `settings` name.
pub fn status(settings: &Settings) -> Result<Status, Error> {
    let agent = settings.agent.as_ref().ok_or_else(|| {
        let detail = "there is no [agent] section, so each process has counters of its own; run an agent, or set log.audit";
        Error::new(Reason::Settings, detail)
    })?;
    let client = Client::new(Address::new(agent, settings.timeout, Arc::new(PlainHost)));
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
        let mut path = self.listening().socket.clone().into_os_string();
        path.push(".unwritten");
        self.driver.keep_tally(path.into())
    }

    /// The metrics in Prometheus's text format.
    pub fn metrics_text(&self) -> String {
        // Encoding fails only for a family without samples, and `gather` returns none such.
        TextEncoder::new()
            .encode_to_string(&self.gather().0)
            .unwrap_or_default()
    }

    /// What `qkdkem status` shows.
    pub fn status(&self) -> Status {
        let (families, down) = self.gather();
        let mut samples = Vec::new();
        for (family, metric) in families
            .iter()
            .flat_map(|family| family.get_metric().iter().map(move |it| (family, it)))
        {
            let labels = metric
                .get_label()
                .iter()
                .map(|label| (label.name().to_owned(), label.value().to_owned()));
            let mut push = |ending: &str, value| {
                samples.push(Sample {
                    name: [family.name(), ending].concat(),
                    labels: labels.clone().collect(),
                    value,
                });
            };
            match family.get_field_type() {
                MetricType::COUNTER => push("", metric.get_counter().get_value()),
                MetricType::HISTOGRAM => {
                    push("_sum", metric.get_histogram().get_sample_sum());
                    push("_count", metric.get_histogram().get_sample_count() as f64);
                }
                _ => push("", metric.get_gauge().get_value()),
            }
        }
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
            version: env!("CARGO_PKG_VERSION").into(),
            sae_id: settings.sae_id.clone(),
            kme: settings
                .kme(DEFAULT_KME)
                .iter()
                .flat_map(|kme| kme.api.addresses())
                .collect(),
            kme_error: down.values().next().map(Error::to_string),
            kmes: kmes.collect(),
            samples,
            admission: Some(config.admission()),
            last_signed: self.driver.last_signed(),
            refusals: self.driver.refusals(),
            audit_error: self.driver.audit_error(),
        }
    }

    fn gather(&self) -> (Vec<MetricFamily>, BTreeMap<String, Error>) {
        let down = self.driver.read_gauges();
        (self.driver.metrics().gather(), down)
    }
}
