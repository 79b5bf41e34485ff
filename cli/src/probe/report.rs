//! What a probe found, for people, for scripts and for Prometheus.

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
}

impl Report {
    pub(super) fn new(target: &Target, group: &str) -> Self {
        Self {
            target: target.to_string(),
            offered: group.to_owned(),
            ..Self::default()
        }
    }

    pub(super) fn render(&self, format: Format) -> String {
        match format {
            Format::Text => self.text(),
            Format::Json => format!("{:#}\n", serde_json::json!(self)),
            Format::Prometheus => self.prometheus(),
        }
    }

    fn text(&self) -> String {
        let mut text = match &self.error {
            None => format!("OK: {} used QKD\n", self.target),
            Some(error) => format!("FAILED: {}: {error}\n", self.target),
        };
        let mut row = |name: &str, value: &str| text += &format!("  {name:<11} {value}\n");
        if let Some(qkd) = &self.handshake {
            row("group", &qkd.group);
            for (name, value) in [
                ("key ID", &qkd.key_id),
                ("flow", &qkd.flow),
                ("peer", &qkd.peer),
            ] {
                // The server chose two of these.
                value
                    .iter()
                    .for_each(|value| row(name, &value.escape_debug().to_string()));
            }
            if let Some(key) = qkd.key {
                row("key", &key.text());
            }
            row("handshake", &qkd.cost());
            match &self.classical {
                None => {}
                Some(Comparison::Failed { error }) => {
                    row("compared", &format!("no classical handshake: {error}"))
                }
                Some(Comparison::Made(classical)) => {
                    row(
                        "compared",
                        &format!("{}: {}", classical.group, classical.cost()),
                    );
                    let more = qkd.bytes() as i64 - classical.bytes() as i64;
                    let slower = 1e3 * (qkd.seconds - classical.seconds);
                    row("QKD adds", &format!("{slower:.1} ms, {more} bytes"));
                }
            }
        }
        for downgrade in &self.downgrades {
            row(
                downgrade.name,
                downgrade.detail.as_deref().unwrap_or("refused"),
            );
        }
        text
    }

    fn prometheus(&self) -> String {
        let escaped = |text: &str| {
            text.replace('\\', "\\\\")
                .replace('"', "\\\"")
                .replace('\n', "\\n")
        };
        let labels = format!(
            r#"target="{}",group="{}""#,
            self.target,
            escaped(&self.offered)
        );
        let mut text = String::new();
        let mut gauge = |name: &str, help: &str, samples: Vec<(String, f64)>| {
            if !samples.is_empty() {
                text += &format!(
                    "# HELP qkdkem_probe_{name} {help}\n# TYPE qkdkem_probe_{name} gauge\n"
                );
            }
            for (more, value) in samples {
                text += &format!("qkdkem_probe_{name}{{{labels}{more}}} {value}\n");
            }
        };
        let flag = |value: bool| vec![(String::new(), value.into())];
        gauge(
            "success",
            "Whether QKD was used and every requested check passed.",
            flag(self.ok),
        );
        gauge(
            "qkd",
            "Whether the handshake used a QKD key.",
            flag(self.qkd),
        );
        if let Some(key) = self.handshake.as_ref().and_then(|it| it.key) {
            gauge(
                "key_expanded",
                "Whether that key may serve other handshakes too.",
                flag(key != KeyKind::Fresh),
            );
            gauge(
                "key_age_seconds",
                "The time since its first use.",
                vec![(String::new(), key.age_seconds())],
            );
        }

        let classical = match &self.classical {
            Some(Comparison::Made(handshake)) => Some(handshake),
            _ => None,
        };
        let each = |value: fn(&Handshake) -> f64| {
            let handshakes =
                [("probe", self.handshake.as_ref()), ("classical", classical)].into_iter();
            Vec::from_iter(
                handshakes
                    .filter_map(|(kind, it)| Some((format!(r#",handshake="{kind}""#), value(it?)))),
            )
        };
        gauge(
            "duration_seconds",
            "How long the handshake took.",
            each(|it| it.seconds),
        );
        gauge(
            "sent_bytes",
            "What the probe sent in the handshake.",
            each(|it| it.bytes_sent as f64),
        );
        gauge(
            "received_bytes",
            "What it received.",
            each(|it| it.bytes_received as f64),
        );
        let refusals = self
            .downgrades
            .iter()
            .map(|it| (format!(r#",downgrade="{}""#, it.name), it.refused.into()));
        gauge(
            "refused",
            "Whether the server refused this way around QKD.",
            refusals.collect(),
        );
        text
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
