//! From what the engine records to the metrics, the log and the audit log.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use etsi_client::tls::Credentials;
use qkdkem_engine::{
    Call, Exchange, Fate, Flow, Health, KeyUse, Name, Origin, PeerState, Record, Standing,
};

use super::Driver;
use super::journal::Urgency;
use crate::admission::{PublicKey, Signed};
use crate::audit::{self, Audit};
use crate::backend::{Backend, Cause, Delivery, Failure, Request};
use crate::caller::Caller;
use crate::clocks::date;
use crate::config::Config;
use crate::log::Line;
use crate::settings::{DEFAULT_KME, section};
use crate::sync::lock;
use crate::{Error, Reason};

impl Driver {
    pub(super) fn report(&self, config: &Config, record: Record, caller: Option<&Caller>) {
        let (metrics, log) = (&self.metrics, &config.log);
        let line = match record {
            Record::KeyReceived(peer, origin) => {
                let counter = match origin {
                    Origin::Drawn => &metrics.drawn,
                    Origin::Collected => &metrics.collected,
                };
                counter.with_label_values(&[&peer]).inc();
                return metrics.held.with_label_values(&[&peer]).inc();
            }
            Record::KeyGone { peer, id, origin, fate } => {
                let counter = match fate {
                    Fate::Used => &metrics.used,
                    Fate::Expired => &metrics.expired,
                    Fate::Lost => &metrics.lost,
                };
                counter.with_label_values(&[&peer]).inc();
                metrics.held.with_label_values(&[&peer]).dec();
                if let Some(file) = &config.audit
                    && let Some(line) = audit::unused(file, &peer, &id, origin, fate)
                {
                    self.audit(file, line, Urgency::Later);
                }
                return;
            }
            Record::Unconfirmed(peer, count) => {
                return metrics.unconfirmed.with_label_values(&[&peer]).inc_by(count as u64);
            }
            Record::Exchange(exchange) => return self.report_exchange(config, exchange, caller),
            Record::Down(None, failure) => log.warn(format_args!(
                "the KME is down; only pooled keys serve until it answers: {failure}"
            )),
            Record::Down(Some(peer), failure) => log.warn(format_args!(
                "the KME is down for {peer:?}; only pooled keys serve until it answers: {failure}"
            )),
            Record::Up(kme, None) if &*kme == DEFAULT_KME => {
                log.notice("the KME answers again; keys pooled before the outage are dropped")
            }
            Record::Up(kme, None) => log.notice(format_args!(
                "the KME answers again at [{}]; keys pooled before the outage are dropped",
                section(&kme)
            )),
            Record::Up(_, Some(peer)) => log.notice(format_args!(
                "the KME answers again for {peer:?}; keys pooled before the outage are dropped"
            )),
            Record::PeerKeepsStreams(peer) => log.warn(format_args!(
                "{peer:?} keeps its ETSI 004 streams, and this end opens one for each handshake, which \
                 is slow; set streams = \"kept\" under [kme] here too"
            )),
            Record::BackgroundFailure(work, error) => log.error(work, &error.into()),
            Record::KeysLostAtPeer(peer, age) => log.warn(format_args!(
                "the KME of {peer:?} has lost a key that was pooled here for {age:.1?}, so the pool \
                 is dropped; unless that KME has restarted, set {}.max_key_age below its expiry",
                section(kme_of(config, &peer))
            )),
        };
        self.write_later(line);
    }

    fn report_exchange(&self, config: &Config, exchange: Exchange, caller: Option<&Caller>) {
        if let Some(file) = &config.audit
            && let Some(line) = audit::used(file, &exchange, caller)
        {
            // A step that has waited ends on the KME thread, which all handshakes depend on.
            let urgency = match exchange.waited.is_zero() {
                true => Urgency::Write,
                false => Urgency::Await,
            };
            self.audit(file, line, urgency);
        }
        if let (Some(peer), Some(key)) = (&exchange.peer, exchange.signer) {
            lock(&self.signers).insert(peer.clone(), (PublicKey(key), date()));
        }
        let Exchange {
            group,
            side,
            flow,
            peer,
            hello,
            waited,
            result,
            ..
        } = exchange;
        let (metrics, peer) = (&self.metrics, peer.as_deref().unwrap_or_default());
        let outcome = match result {
            Ok(KeyUse { id, expanded, .. }) => {
                metrics
                    .hellos
                    .with_label_values(&[peer, hello.name()])
                    .inc();
                if expanded.is_some() {
                    metrics.expanded.with_label_values(&[peer]).inc();
                }
                let how = expanded.map_or("", |_| ", expanded");
                let (group, id) = (group.name, id.escape_debug());
                let message = format_args!(
                    "{group}: derived a secret as {side} with {peer:?}, key {id}{how}"
                );
                self.write_later(config.log.info(message));
                "derived"
            }
            Err(error) => Error::from(error).reason().label(),
        };
        let role = side.name();
        let labels = [group.name, flow.map_or("", Flow::name), role, peer, outcome];
        metrics.exchanges.with_label_values(&labels).inc();
        metrics.wait_seconds.observe(waited.as_secs_f64());
        if !waited.is_zero() {
            metrics.waited.inc();
            metrics.peer_waits.with_label_values(&[peer]).inc();
            let seconds = metrics.peer_wait_seconds.with_label_values(&[peer]);
            seconds.inc_by(waited.as_secs_f64());
        }
    }

    pub(super) fn report_call(&self, call: &Call, failure: Option<&Failure>, took: Duration) {
        let (request, kme) = (&call.request, &*call.kme);
        let name = match request {
            Request::Status => "status",
            Request::Draw(_) => "draw",
            Request::Collect(_) => "collect",
            Request::Open | Request::Join(_) | Request::Read(_) | Request::Close(_) => "stream",
        };
        if failure.is_none_or(|it| it.delivery == Delivery::Answered) {
            self.metrics
                .kme_seconds
                .with_label_values(&[name, kme])
                .observe(took.as_secs_f64());
        }
        let is_about_us = |it: &Error| {
            matches!(
                it.reason(),
                Reason::KmeUnknownSae | Reason::KmeRefused | Reason::Credentials
            )
        };
        match failure.map(|it| Error::from(it.clone())) {
            None => drop(lock(&self.refusals).remove(&*call.peer)),
            Some(error) if is_about_us(&error) && name != "collect" => {
                drop(lock(&self.refusals).insert(call.peer.to_string(), error.to_string()))
            }
            _ => {}
        }
        // Some KMEs have no status route.
        let counts = |it: &&Failure| *request != Request::Status || it.cause != Cause::Rejected;
        if let Some(failure) = failure.filter(counts) {
            let cause = Error::from(failure.clone()).reason().label();
            self.metrics
                .kme_errors
                .with_label_values(&[cause, kme])
                .inc();
        }
    }

    /// The peers for which the KME has refused this host or the peer's name, and not served since.
    pub(crate) fn refusals(&self) -> BTreeMap<String, String> {
        lock(&self.refusals).clone()
    }

    /// The last hello that each listed peer has signed, since the driver started.
    pub(crate) fn last_signed(&self) -> BTreeMap<String, Signed> {
        let (config, signers) = (self.config(), lock(&self.signers).clone());
        let signed = |(peer, (key, time)): (Name, (PublicKey, u64))| {
            let (peer, key) = (config.settings.peers.find(&peer)?, key.to_string());
            Some((peer.sae_id.clone(), Signed { key, time }))
        };
        signers.into_iter().filter_map(signed).collect()
    }

    /// Each peer, and why no key can be had for it now, as far as is known.
    pub(crate) fn obstacles(&self) -> BTreeMap<String, Option<String>> {
        let mut refusals = self.refusals();
        let state = lock(&self.state);
        let is_dry = |peer: &PeerState| {
            let held = peer.ready + peer.set_aside + peer.collected_ahead + peer.expansion.keys;
            // Some KMEs report every count as 0.
            held == 0 && peer.stock.stored == Some(0) && peer.stock.capacity != Some(0)
        };
        let dry = BTreeSet::from_iter(state.engine.peers().filter(is_dry).map(|it| it.name));
        let obstacles = state.engine.links().map(|(peer, health)| {
            let obstacle = match (health, refusals.remove(&**peer)) {
                (Health::Down(error), _) => Some(Error::from(error).to_string()),
                (_, Some(refusal)) => Some(refusal),
                (Health::Unknown, _) => {
                    Some("the KME has not answered yet; run `qkdkem doctor`".into())
                }
                (Health::Up, _) if dry.contains(peer) => Some(format!(
                    "the KME is out of keys for {peer:?}; check the QKD link"
                )),
                (Health::Up, _) => None,
            };
            (peer.to_string(), obstacle)
        });
        obstacles.collect()
    }

    /// Has a line written without waiting for it.
    pub(crate) fn write_later(&self, line: Line) {
        if !self.journal.push(line) {
            self.metrics.lines_dropped.inc();
        }
    }

    fn audit(&self, file: &Arc<Audit>, line: String, urgency: Urgency) {
        if !self.journal.audit(file, line, urgency) {
            self.count_lost_audit_lines(1);
        }
    }

    fn count_lost_audit_lines(&self, count: u64) {
        self.metrics.lines_dropped.inc_by(count);
        self.metrics.audit_lost.inc_by(count);
    }

    /// Ends the report of lines that were lost.
    pub(crate) fn forget_audit_losses(&self) {
        self.journal.backlog().forget_losses();
    }

    /// What is wrong with the audit log, if anything is.
    pub(crate) fn audit_error(&self) -> Option<String> {
        self.journal.backlog().error()
    }

    /// Keeps the number of unwritten audit lines at `path`, and reports those that it finds there.
    pub(crate) fn keep_tally(&self, path: PathBuf) -> Result<(), Error> {
        let lost = self
            .journal
            .keep_tally(path, self.config().audit.as_ref())?;
        self.count_lost_audit_lines(lost);
        Ok(())
    }

    /// Brings the gauges up to date. Returns the label of each KME that is down, with the cause.
    pub(crate) fn read_gauges(&self) -> BTreeMap<String, Error> {
        let state = lock(&self.state);
        let peers: Vec<_> = state.engine.peers().collect();
        let kmes = state.engine.kmes();
        let kmes: BTreeMap<_, _> = kmes.map(|(name, it)| (name.to_string(), it)).collect();
        let (config, backends) = (state.config.clone(), state.backends.clone());
        drop(state);

        let backlog = self.journal.backlog();
        self.metrics.audit_waiting.set(backlog.waiting() as i64);
        self.metrics.audit_ok.set(backlog.error().is_none().into());
        for peer in config.settings.peers.iter() {
            self.metrics.peers.with_label_values(&[&peer.sae_id]).set(1);
        }
        for peer in &peers {
            self.set_gauges(peer, kme_of(&config, &peer.name));
            if config.settings.expansion.is_some() {
                self.set_expansion_gauges(peer);
            }
        }
        for (label, access) in &config.kmes {
            // A KME that has not been reached yet has no reading.
            if let Some(health @ (Health::Up | Health::Down(_))) = kmes.get(label) {
                let kme_up = self.metrics.kme_up.with_label_values(&[label]);
                kme_up.set(matches!(health, Health::Up).into());
            }
            if let Some(credentials) = access.iter().find_map(|it| it.credentials.as_ref()) {
                self.set_expiry(label, credentials, &*backends[label.as_str()]);
            }
        }
        let down = kmes.into_iter().filter_map(|(label, health)| match health {
            Health::Down(error) => Some((label, error.into())),
            _ => None,
        });
        down.collect()
    }

    fn set_expiry(&self, kme: &str, credentials: &Credentials, backend: &dyn Backend) {
        for (name, time) in [
            ("cert", Some(credentials.identity.not_after())),
            ("ca", credentials.trust.not_after()),
            ("kme", backend.certificate_expiry()),
        ] {
            let Some(time) = time else { continue };
            let seconds = time.duration_since(UNIX_EPOCH).unwrap_or_default();
            self.metrics
                .credential_expiry
                .with_label_values(&[name, kme])
                .set(seconds.as_secs_f64());
        }
    }

    /// Forgets what went wrong under the old settings, and the gauges that new ones may not have.
    /// The next reading sets the others again.
    pub(super) fn clear_gauges(&self) {
        self.journal.backlog().reload(self.config().audit.as_ref());
        lock(&self.refusals).clear();
        let metrics = &self.metrics;
        metrics.peers.reset();
        metrics.pool.reset();
        metrics.kme_up.reset();
        metrics.link_up.reset();
        metrics.expanded_age.reset();
        metrics.expanded_overdue.reset();
        metrics.kme_stock.reset();
        metrics.kme_capacity.reset();
        metrics.credential_expiry.reset();
    }

    fn set_expansion_gauges(&self, peer: &PeerState) {
        let (metrics, name, service) = (&self.metrics, &*peer.name, peer.expansion);
        metrics
            .pool
            .with_label_values(&[name, "expansion"])
            .set(service.keys as i64);
        metrics
            .expanded_age
            .with_label_values(&[name])
            .set(service.age.as_secs_f64());
        metrics
            .expanded_overdue
            .with_label_values(&[name])
            .set(service.overdue);
        metrics.expanded.with_label_values(&[name]);
    }

    fn set_gauges(&self, peer: &PeerState, kme: &str) {
        let (metrics, name) = (&self.metrics, &*peer.name);
        for (kind, count) in [
            ("ready", peer.ready),
            ("set_aside", peer.set_aside),
            ("collected_ahead", peer.collected_ahead),
        ] {
            metrics
                .pool
                .with_label_values(&[name, kind])
                .set(count as i64);
        }
        for (gauge, count) in [
            (&metrics.kme_stock, peer.stock.stored),
            (&metrics.kme_capacity, peer.stock.capacity),
        ] {
            count.inspect(|count| gauge.with_label_values(&[name]).set(*count as f64));
        }
        metrics
            .link_up
            .with_label_values(&[name, kme])
            .set(peer.is_up.into());
        // A counter that appears only with its first count would hide that count from a rate.
        metrics.held.with_label_values(&[name]);
        metrics.peer_wait_seconds.with_label_values(&[name]);
        for counter in [
            &metrics.peer_waits,
            &metrics.drawn,
            &metrics.collected,
            &metrics.used,
            &metrics.expired,
            &metrics.lost,
            &metrics.unconfirmed,
        ] {
            counter.with_label_values(&[name]);
        }
        for hello in [Standing::Signed, Standing::Proved, Standing::Anonymous] {
            metrics.hellos.with_label_values(&[name, hello.name()]);
        }
    }
}

/// The label of a peer's KME.
fn kme_of<'a>(config: &'a Config, peer: &str) -> &'a str {
    let peer = config.settings.peers.find(peer);
    peer.map_or(DEFAULT_KME, |it| &it.kme)
}
