//! The key supply's counters. `docs/operating.md` describes each. Label values are never a peer's text.

use prometheus::core::Collector;
use prometheus::proto::MetricFamily;
use prometheus::{
    CounterVec, GaugeVec, Histogram, HistogramOpts, HistogramVec, IntCounter, IntCounterVec,
    IntGauge, IntGaugeVec, Opts, Registry,
};

use crate::settings::DEFAULT_KME;

pub(crate) struct Metrics {
    registry: Registry,
    pub(crate) exchanges: IntCounterVec,
    pub(crate) hellos: IntCounterVec,
    pub(crate) waited: IntCounter,
    pub(crate) wait_seconds: Histogram,
    pub(crate) peer_waits: IntCounterVec,
    pub(crate) peer_wait_seconds: CounterVec,
    pub(crate) drawn: IntCounterVec,
    pub(crate) collected: IntCounterVec,
    pub(crate) used: IntCounterVec,
    pub(crate) expired: IntCounterVec,
    pub(crate) lost: IntCounterVec,
    pub(crate) unconfirmed: IntCounterVec,
    pub(crate) held: IntGaugeVec,
    pub(crate) pool: IntGaugeVec,
    pub(crate) expanded: IntCounterVec,
    pub(crate) expanded_age: GaugeVec,
    pub(crate) expanded_overdue: GaugeVec,
    pub(crate) kme_up: IntGaugeVec,
    pub(crate) link_up: IntGaugeVec,
    pub(crate) kme_stock: GaugeVec,
    pub(crate) kme_capacity: GaugeVec,
    pub(crate) kme_seconds: HistogramVec,
    pub(crate) kme_errors: IntCounterVec,
    pub(crate) credential_expiry: GaugeVec,
    pub(crate) reload_ok: IntGauge,
    pub(crate) lines_dropped: IntCounter,
    pub(crate) audit_ok: IntGauge,
    pub(crate) audit_waiting: IntGauge,
    pub(crate) audit_lost: IntCounter,
    pub(crate) peers: IntGaugeVec,
    pub(crate) tunnel_due: GaugeVec,
    pub(crate) tunnel_expiry: GaugeVec,
}

impl Metrics {
    pub(crate) fn new() -> prometheus::Result<Self> {
        const SECONDS: &[f64] = &[
            0.0001, 0.001, 0.005, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0,
        ];
        let registry = Registry::new();
        let r = &registry;
        let opts = |name: &str, help: &str| Opts::new(name, help).namespace("qkdkem");
        let seconds = |name, help| HistogramOpts::from(opts(name, help)).buckets(SECONDS.into());
        let counter =
            |name, help, labels: &[&str]| add(r, IntCounterVec::new(opts(name, help), labels));
        let keys = |name, help| counter(name, help, &["peer"]);
        let level =
            |name, help, labels: &[&str]| add(r, IntGaugeVec::new(opts(name, help), labels));
        let gauge = |name, help, labels: &[&str]| add(r, GaugeVec::new(opts(name, help), labels));
        let flag = |name, help| add(r, IntGauge::with_opts(opts(name, help)));
        let total = |name, help| add(r, IntCounter::with_opts(opts(name, help)));
        let wait = seconds(
            "handshake_wait_seconds",
            "Time that a key exchange spent getting its key.",
        );
        let peer_wait = opts(
            "peer_wait_seconds_total",
            "Time that key exchanges with this peer waited for the KME.",
        );
        let latency = seconds("kme_request_seconds", "Time that the KME took to answer.");
        level("build_info", "The version of qkdkem.", &["version"])?
            .with_label_values(&[env!("CARGO_PKG_VERSION")])
            .set(1);
        Ok(Self {
            exchanges: counter(
                "key_exchanges_total",
                "Key exchanges that derived a secret, or failed for a cause.",
                &["group", "flow", "role", "peer", "result"],
            )?,
            hellos: counter(
                "hellos_total",
                "Derived secrets, by what the other end's hello showed of its sender.",
                &["peer", "hello"],
            )?,
            waited: total(
                "key_exchanges_waited_total",
                "Key exchanges that waited for the KME.",
            )?,
            wait_seconds: add(r, Histogram::with_opts(wait))?,
            peer_waits: keys(
                "peer_waits_total",
                "Key exchanges with this peer that waited for the KME.",
            )?,
            peer_wait_seconds: add(r, CounterVec::new(peer_wait, &["peer"]))?,
            drawn: keys("keys_drawn_total", "New keys received from the KME.")?,
            collected: keys(
                "keys_collected_total",
                "Keys received from the KME by their IDs.",
            )?,
            used: keys("keys_used_total", "Keys that went into a secret.")?,
            expired: keys("keys_expired_total", "Keys dropped for their age.")?,
            lost: keys(
                "keys_lost_total",
                "Keys dropped unused for any other reason.",
            )?,
            unconfirmed: keys(
                "keys_unconfirmed_total",
                "Keys asked for in requests whose reply was lost.",
            )?,
            held: level(
                "keys_held",
                "Keys in memory, pooled or in a handshake.",
                &["peer"],
            )?,
            pool: level("pool_keys", "Keys kept ahead of need.", &["peer", "kind"])?,
            expanded: keys(
                "key_exchanges_expanded_total",
                "Key exchanges whose QKD input was derived from a shared key.",
            )?,
            expanded_age: gauge(
                "expanded_key_age_seconds",
                "Time since the first use of the oldest key that is being expanded.",
                &["peer"],
            )?,
            expanded_overdue: gauge(
                "expanded_key_overdue_ratio",
                "How far an expanded key has gone from its renewal (0) to its end (1).",
                &["peer"],
            )?,
            kme_up: level(
                "kme_up",
                "0 while handshakes that need the KME fail at once.",
                &["kme"],
            )?,
            link_up: level(
                "link_up",
                "0 while handshakes with this peer that need the KME fail at once.",
                &["peer", "kme"],
            )?,
            kme_stock: gauge(
                "kme_stored_keys",
                "Keys that the KME says it has.",
                &["peer"],
            )?,
            kme_capacity: gauge(
                "kme_max_keys",
                "Keys that the KME says it can store.",
                &["peer"],
            )?,
            kme_seconds: add(r, HistogramVec::new(latency, &["call", "kme"]))?,
            kme_errors: counter("kme_errors_total", "Failed KME calls.", &["cause", "kme"])?,
            credential_expiry: gauge(
                "credential_expiry_timestamp_seconds",
                "When a certificate of the KME link expires.",
                &["credential", "kme"],
            )?,
            reload_ok: flag(
                "last_reload_successful",
                "0 if the last reload was refused.",
            )?,
            lines_dropped: total(
                "log_lines_dropped_total",
                "Lines of the log and the audit log that were lost.",
            )?,
            audit_ok: flag(
                "audit_ok",
                "0 while the audit log cannot be written, and from a loss until a reload.",
            )?,
            audit_waiting: flag(
                "audit_lines_waiting",
                "Lines that wait for the audit log's disk.",
            )?,
            audit_lost: total(
                "audit_lines_lost_total",
                "Lines of the audit log that were lost.",
            )?,
            peers: level("peer_info", "1 for each peer in the settings.", &["peer"])?,
            tunnel_due: gauge(
                "tunnel_key_due_timestamp_seconds",
                "When a tunnel's key is to be renewed, or 0 if it has none.",
                &["peer", "tunnel"],
            )?,
            tunnel_expiry: gauge(
                "tunnel_key_expiry_timestamp_seconds",
                "When a tunnel's traffic ends for want of a new key, or 0 if it has none.",
                &["peer", "tunnel"],
            )?,
            registry,
        })
    }

    /// All samples. Those of `[kme]` have no `kme` label.
    pub(crate) fn gather(&self) -> Vec<MetricFamily> {
        let mut families = self.registry.gather();
        for metric in families.iter_mut().flat_map(MetricFamily::mut_metric) {
            let mut labels = metric.take_label();
            labels.retain(|label| (label.name(), label.value()) != ("kme", DEFAULT_KME));
            metric.set_label(labels);
        }
        families
    }
}

fn add<C: Collector + Clone + 'static>(
    registry: &Registry,
    metric: prometheus::Result<C>,
) -> prometheus::Result<C> {
    let metric = metric?;
    registry.register(Box::new(metric.clone()))?;
    Ok(metric)
}
