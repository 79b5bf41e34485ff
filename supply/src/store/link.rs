//! The connection to the KME, and what is known of its health.

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use etsi_client::{ErrorKind, v004, v014};

use crate::log::Log;
use crate::metrics::Metrics;
use crate::settings::Api;
use crate::site::Access;
use crate::streak::Streak;
use crate::sync::lock;
use crate::{Error, Reason};

/// After this many calls in a row get no answer, calls fail at once until a probe gets one.
const FAILURES_TO_TRIP: u64 = 3;
/// How long another worker's failures are believed. Its probes renew them, unless it has ended.
const HEARSAY: Duration = Duration::from_secs(4);

pub(super) struct Link {
    pub(super) kme: Kme,
    pub(super) allows_repeated_keys: bool,
    /// Whether the last UUID that the KME found was in upper case. Unset until it found one.
    pub(super) upper_case_ids: OnceLock<AtomicBool>,
    failures: Arc<Streak>,
    health: Arc<Mutex<Health>>,
    metrics: Arc<Metrics>,
    log: Arc<Log>,
}

pub(super) enum Kme {
    V014(v014::Kme),
    V004(v004::Kme, v004::Qos),
}

#[derive(Default)]
struct Health {
    /// The cause of an outage that has not been seen to end.
    outage: Option<Error>,
    /// How many outages and restarts have ended. The KME may have forgotten keys from before the last.
    epoch: u64,
    /// When the last one ended.
    recovered: Option<Instant>,
    /// Whether only a status has been answered since it tripped.
    on_trial: bool,
    /// The call that then hung again. Until one for keys is answered, a status proves nothing.
    stalled: Option<Call>,
    latency: Duration,
    last_answer: Option<Instant>,
}

/// A call, as the metrics name it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Call {
    Draw,
    Collect,
    Stream,
    Status,
}

impl Link {
    /// `previous` is the link to the same KME before a reload.
    pub(super) fn new(
        access: &Access,
        metrics: &Arc<Metrics>,
        log: &Arc<Log>,
        previous: Option<&Self>,
    ) -> Result<Self, Error> {
        let token = access.token.as_ref().map(|token| token.as_str());
        let kme = match (&access.kme.api, &access.credentials) {
            (Api::V014(addresses), Some(credentials)) => {
                Kme::V014(v014::Kme::new(addresses, credentials, token)?)
            }
            (Api::V014(_), None) => {
                return Err(Error::new(Reason::Settings, "ETSI 014 needs kme.cert"));
            }
            (Api::V004(addresses, qos), credentials) => Kme::V004(
                v004::Kme::new(addresses, credentials.as_ref())?,
                qos.clone(),
            ),
        };
        Ok(Self {
            kme,
            allows_repeated_keys: access.kme.danger_allow_repeated_keys,
            upper_case_ids: OnceLock::new(),
            failures: previous
                .map_or(&access.failures, |link| &link.failures)
                .clone(),
            health: previous.map(|link| link.health.clone()).unwrap_or_default(),
            metrics: metrics.clone(),
            log: log.clone(),
        })
    }

    pub(super) fn v014(&self) -> Result<&v014::Kme, Error> {
        match &self.kme {
            Kme::V014(kme) => Ok(kme),
            Kme::V004(..) => Err(Error::new(
                Reason::Flow,
                "an ETSI 004 KME serves only the flow \"client\"",
            )),
        }
    }

    /// Fails if the KME is known to be down, so that nobody waits for it.
    pub(super) fn check(&self) -> Result<(), Error> {
        if self.failures.count() < FAILURES_TO_TRIP {
            return Ok(());
        }
        let last = match &lock(&self.health).outage {
            Some(cause) => cause.detail().to_owned(),
            None if self.failures.since_last() < HEARSAY => "see the log of another worker".into(),
            None => return Ok(()),
        };
        let detail = format!(
            "{FAILURES_TO_TRIP} calls in a row failed, and it is probed every second. The last: {last}"
        );
        Err(Error::new(Reason::KmeDown, detail))
    }

    /// Changes whenever the KME may have forgotten the keys drawn so far.
    pub(super) fn epoch(&self) -> u64 {
        let mut health = lock(&self.health);
        if matches!(&self.kme, Kme::V014(kme) if kme.take_sign_of_restart()) {
            health.epoch += 1;
        }
        health.epoch
    }

    pub(super) fn latency(&self) -> Duration {
        lock(&self.health).latency
    }

    pub(super) fn in_outage(&self) -> bool {
        lock(&self.health).outage.is_some()
    }

    /// The call on which the KME hangs although it gives its status.
    pub(super) fn stalled(&self) -> Option<Call> {
        lock(&self.health).stalled
    }

    pub(super) fn answered_within(&self, period: Duration) -> bool {
        lock(&self.health)
            .last_answer
            .is_some_and(|time| time.elapsed() < period)
    }

    /// Awaits a KME call, and learns from how it went.
    pub(super) async fn watch<T>(
        &self,
        call: Call,
        request: impl Future<Output = Result<T, etsi_client::Error>>,
    ) -> Result<T, etsi_client::Error> {
        let started = Instant::now();
        let result = request.await;
        self.observe(call, started, result.as_ref().err());
        result
    }

    pub(super) fn observe(&self, call: Call, started: Instant, error: Option<&etsi_client::Error>) {
        // Only silence counts. An error reply comes quickly, and a stranger's key ID can cause one.
        let silence = error
            .filter(|error| matches!(error.kind(), ErrorKind::Unreachable | ErrorKind::Timeout));
        // Some KMEs have no status route.
        if let Some(error) = error.filter(|_| call != Call::Status || silence.is_some()) {
            self.metrics
                .kme_errors
                .with_label_values(&[Error::from(error.clone()).reason().label()])
                .inc();
        }
        match silence {
            Some(error) => self.failed(call, error, started),
            None => self.answered(call, started.elapsed()),
        }
    }

    fn failed(&self, call: Call, error: &etsi_client::Error, started: Instant) {
        let mut health = lock(&self.health);
        // Calls made during an outage go on timing out after it has ended.
        if health.recovered.is_some_and(|time| started < time) {
            return;
        }
        let failures = self.failures.extend();
        if health.on_trial
            && error.kind() == ErrorKind::Timeout
            && matches!(call, Call::Draw | Call::Collect)
        {
            health.stalled = Some(call);
        }
        // One late reply is no outage, but one refused connection may be a restart.
        if failures >= FAILURES_TO_TRIP || error.kind() == ErrorKind::Unreachable {
            health.outage = Some(error.clone().into());
        }
        if failures == FAILURES_TO_TRIP {
            self.log.warn(format_args!(
                "the KME is down; only pooled keys serve until it answers: {error}"
            ));
        }
    }

    fn answered(&self, call: Call, took: Duration) {
        let name = match call {
            Call::Draw => "draw",
            Call::Collect => "collect",
            Call::Stream => "stream",
            Call::Status => "status",
        };
        self.metrics
            .kme_seconds
            .with_label_values(&[name])
            .observe(took.as_secs_f64());
        let mut health = lock(&self.health);
        health.last_answer = Some(Instant::now());
        match call {
            Call::Status if health.stalled.is_some() => return,
            Call::Status => health.on_trial |= self.failures.count() >= FAILURES_TO_TRIP,
            _ => (health.on_trial, health.stalled) = (false, None),
        }
        if health.outage.take().is_some() {
            health.epoch += 1;
            health.recovered = health.last_answer;
            self.log
                .notice("the KME answers again; keys pooled before the outage are dropped");
        }
        if call == Call::Status {
            // A KME can answer this and still hang on keys: then the next failure trips again.
            self.failures.cut_to(FAILURES_TO_TRIP - 1);
        } else {
            self.failures.cut_to(0);
            // Quick to rise and slow to fall, since too small a pool makes handshakes wait.
            health.latency = match took > health.latency {
                true if health.latency.is_zero() => took,
                true => (health.latency + took) / 2,
                false => (health.latency * 7 + took) / 8,
            };
        }
    }
}

/// The deadline for a KME call that a handshake waits for until `deadline`. It is a little
/// earlier, so that the handshake gets the call's own error.
pub(super) fn before(deadline: Instant) -> Instant {
    deadline
        - (deadline.saturating_duration_since(Instant::now()) / 20).min(Duration::from_millis(25))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Settings;

    #[tokio::test]
    async fn three_silences_trip_it_and_those_from_a_past_outage_do_not() {
        let text = "sae_id = 'a'\npeer.sae_id = 'b'\nlog.level = 'off'\n\
                    kme = { api = '004', url = 'tcp://127.0.0.1:1' }";
        let settings = Settings::parse(text, "qkdkem.toml".as_ref()).unwrap();
        let access = Access {
            kme: settings.kme.unwrap(),
            credentials: None,
            token: None,
            failures: Streak::new(&crate::PlainHost).unwrap().into(),
        };
        let (metrics, log) = (Metrics::new().unwrap(), Log::open(&settings.log));
        let link = Link::new(&access, &metrics.into(), &log.into(), None).unwrap();
        let Kme::V004(kme, _) = &link.kme else {
            unreachable!()
        };
        // With no time left, it does not connect.
        let early = Instant::now();
        let timeout = kme.ping(early).await.unwrap_err();

        for _ in 0..3 {
            assert!(link.check().is_ok());
            link.observe(Call::Stream, early, Some(&timeout));
        }
        assert_eq!(link.check().unwrap_err().reason(), Reason::KmeDown);
        link.observe(Call::Status, Instant::now(), None);
        link.observe(Call::Status, early, Some(&timeout));
        assert!(link.check().is_ok());
        link.observe(Call::Stream, Instant::now(), Some(&timeout));
        assert!(link.check().is_err());
    }
}
