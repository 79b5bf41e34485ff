//! What a probe found, for people, for scripts and for Prometheus.

use prometheus::TextEncoder;
use prometheus::proto::{Gauge, LabelPair, Metric, MetricFamily, MetricType};
use qkdkem_hybrid::expansion::Grant;
use serde::Serialize;

use super::target::Target;

#[derive(Clone, Copy, Default, clap::ValueEnum)]
pub(super) enum Format {
    #[default]
    Text,
    Json,
    Prometheus,
}

#[derive(Default, Serialize)]
pub(super) struct Report {
    /// Whether the exit status is 0.
    pub(super) ok: bool,
    pub(super) qkd: bool,
    target: String,
    offered: String,
    #[serde(flatten)]
    pub(super) handshake: Option<Handshake>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) classical: Option<Comparison>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(super) downgrades: Vec<Downgrade>,
    pub(super) error: Option<String>,
}

#[derive(Serialize)]
pub(super) struct Handshake {
    pub(super) group: String,
    pub(super) key_id: Option<String>,
    #[serde(flatten)]
    pub(super) key: Option<KeyKind>,
    pub(super) flow: Option<String>,
    pub(super) peer: Option<String>,
    pub(super) seconds: f64,
    pub(super) bytes_sent: usize,
    pub(super) bytes_received: usize,
}

/// Whether a handshake had its key to itself, in the words of the audit log.
#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(tag = "key", rename_all = "lowercase")]
pub(super) enum KeyKind {
    Fresh,
    Expanded { key_use: u32, key_age_ms: u64 },
}

impl KeyKind {
    pub(super) fn of(grant: Option<Grant>) -> Self {
        grant.map_or(Self::Fresh, |grant| Self::Expanded {
            key_use: grant.number,
            key_age_ms: grant.age.as_millis() as u64,
        })
    }

    fn age_seconds(self) -> f64 {
        match self {
            Self::Fresh => 0.0,
            Self::Expanded { key_age_ms, .. } => key_age_ms as f64 / 1e3,
        }
    }

    fn text(self) -> String {
        match self {
            Self::Fresh => "fresh".into(),
            Self::Expanded { key_use, .. } => {
                format!(
                    "expanded: use {key_use}, {:.1} s after its first",
                    self.age_seconds()
                )
            }
        }
    }
}

#[derive(Serialize)]
#[serde(untagged)]
pub(super) enum Comparison {
    Made(Handshake),
    Failed { error: String },
}

#[derive(Serialize)]
pub(super) struct Downgrade {
    pub(super) name: &'static str,
    pub(super) refused: bool,
    pub(super) detail: Option<String>,
}

impl Downgrade {
    /// `finding` says what the server let through, if anything.
    pub(super) fn new(name: &'static str, finding: anyhow::Result<Option<String>>) -> Self {
        let detail = finding.unwrap_or_else(|error| Some(format!("could not tell: {error:#}")));
        Self {
            name,
            refused: detail.is_none(),
            detail,
        }
    }

    pub(super) fn row(&self) -> String {
        row(self.name, self.detail.as_deref().unwrap_or("refused"))
    }
}

/// A line of a report for people.
pub(super) fn row(name: &str, value: &str) -> String {
    format!("  {name:<11} {value}\n")
}

impl Report {
    pub(super) fn new(target: &Target, group: &str) -> Self {
        Self {
            target: target.to_string(),
            offered: group.to_owned(),
            ..Self::default()
        }
    }

    pub(super) fn render(&self, format: Format) -> anyhow::Result<String> {
        Ok(match format {
            Format::Text => self.text(),
            Format::Json => format!("{:#}\n", serde_json::json!(self)),
            Format::Prometheus => TextEncoder::new().encode_to_string(&self.gauges())?,
        })
    }

    fn text(&self) -> String {
        let mut text = match &self.error {
            None => format!("OK: {} used QKD\n", self.target),
            Some(error) => format!("FAILED: {}: {error}\n", self.target),
        };
        if let Some(qkd) = &self.handshake {
            text += &row("group", &qkd.group);
            for (name, value) in [
                ("key ID", &qkd.key_id),
                ("flow", &qkd.flow),
                ("peer", &qkd.peer),
            ] {
                // The server chose two of these.
                text.extend(
                    value
                        .iter()
                        .map(|it| row(name, &it.escape_debug().to_string())),
                );
            }
            text.extend(qkd.key.map(|key| row("key", &key.text())));
            text += &row("handshake", &qkd.cost());
            match &self.classical {
                None => {}
                Some(Comparison::Failed { error }) => {
                    text += &row("compared", &format!("no classical handshake: {error}"));
                }
                Some(Comparison::Made(other)) => {
                    text += &row("compared", &format!("{}: {}", other.group, other.cost()));
                    let more = qkd.bytes() as i64 - other.bytes() as i64;
                    let slower = 1e3 * (qkd.seconds - other.seconds);
                    text += &row("QKD adds", &format!("{slower:.1} ms, {more} bytes"));
                }
            }
        }
        text.extend(self.downgrades.iter().map(Downgrade::row));
        text
    }

    /// Builds the gauges directly, since a `Registry` would sort them and their labels.
    fn gauges(&self) -> Vec<MetricFamily> {
        let gauge = |name: &str, help: &str, samples: Vec<Metric>| {
            let mut family = MetricFamily::default();
            family.set_name(format!("qkdkem_probe_{name}"));
            family.set_help(help.into());
            family.set_field_type(MetricType::GAUGE);
            family.set_metric(samples);
            family
        };
        let flag = |value: bool| vec![self.sample(None, value.into())];
        let key = self.handshake.as_ref().and_then(|it| it.key);
        let of_key = |value: fn(KeyKind) -> f64| {
            Vec::from_iter(key.map(|key| self.sample(None, value(key))))
        };
        let classical = match &self.classical {
            Some(Comparison::Made(handshake)) => Some(handshake),
            _ => None,
        };
        let of_handshakes = |value: fn(&Handshake) -> f64| {
            [("probe", self.handshake.as_ref()), ("classical", classical)]
                .into_iter()
                .filter_map(|(kind, it)| Some(self.sample(Some(("handshake", kind)), value(it?))))
                .collect()
        };
        let refusal = |it: &Downgrade| self.sample(Some(("downgrade", it.name)), it.refused.into());
        let mut gauges = vec![
            gauge(
                "success",
                "Whether QKD was used and every requested check passed.",
                flag(self.ok),
            ),
            gauge(
                "qkd",
                "Whether the handshake used a QKD key.",
                flag(self.qkd),
            ),
            gauge(
                "key_expanded",
                "Whether that key may serve other handshakes too.",
                of_key(|key| (key != KeyKind::Fresh).into()),
            ),
            gauge(
                "key_age_seconds",
                "The time since its first use.",
                of_key(KeyKind::age_seconds),
            ),
            gauge(
                "duration_seconds",
                "How long the handshake took.",
                of_handshakes(|it| it.seconds),
            ),
            gauge(
                "sent_bytes",
                "What the probe sent in the handshake.",
                of_handshakes(|it| it.bytes_sent as f64),
            ),
            gauge(
                "received_bytes",
                "What it received.",
                of_handshakes(|it| it.bytes_received as f64),
            ),
            gauge(
                "refused",
                "Whether the server refused this way around QKD.",
                self.downgrades.iter().map(refusal).collect(),
            ),
        ];
        // The encoder refuses a gauge without samples.
        gauges.retain(|it| !it.get_metric().is_empty());
        gauges
    }

    /// A value with the labels `target` and `group`, and perhaps one `extra`.
    fn sample(&self, extra: Option<(&str, &str)>, value: f64) -> Metric {
        let labels = [("target", &*self.target), ("group", &*self.offered)];
        let labels = labels.into_iter().chain(extra).map(|(name, value)| {
            let mut label = LabelPair::default();
            label.set_name(name.into());
            label.set_value(value.into());
            label
        });
        let mut gauge = Gauge::default();
        gauge.set_value(value);
        let mut sample = Metric::from_gauge(gauge);
        sample.set_label(labels.collect());
        sample
    }
}

impl Handshake {
    fn bytes(&self) -> usize {
        self.bytes_sent + self.bytes_received
    }

    fn cost(&self) -> String {
        let (time, sent, received) = (1e3 * self.seconds, self.bytes_sent, self.bytes_received);
        format!("{time:.1} ms, {sent} bytes sent, {received} received")
    }
}
