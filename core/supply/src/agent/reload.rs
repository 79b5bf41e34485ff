//! Giving a running agent new settings, and renewed credentials.
//!
//! One KME's credentials hold back nothing else, since a peer that was removed must not be served.

use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use super::credentials::{self, Trial, Verdict, Versions};
use crate::config::Config;
use crate::driver::Driver;
use crate::log::Log;
use crate::settings::KmeSettings;
use crate::sync::lock;
use crate::{Error, Settings};

/// How often the credential files are read.
const WATCH_PERIOD: Duration = Duration::from_secs(1);
/// How often credentials that are not in use yet are tried again.
const RETRY_PERIOD: Duration = Duration::from_secs(5);

const KEPT: &str = "the renewed credentials are refused, so for their KME the old settings stay";
const UNSERVED: &str = "the new KME's peers get no keys until its credentials work";
const WAITING: &str = "the old credentials stay until the KME has accepted the new ones";
const UNTRIED: &str = "the new KME could not be tried";

pub(super) struct Reloader {
    driver: Arc<Driver>,
    /// Held for a whole reload, so that there is one at a time.
    state: Mutex<State>,
}

struct State {
    /// The credentials in use.
    versions: Versions,
    /// Whether the last reload that was asked for was taken.
    has_settings: bool,
    /// Why credential files are not in use, as the log has last been told.
    refusals: Vec<String>,
}

/// What the operator should know of a reload that was taken.
#[derive(Default)]
pub(super) struct Remarks {
    /// One for each KME whose new credentials do not work.
    pub(super) refusals: Vec<String>,
    pub(super) notes: Vec<String>,
}

impl Reloader {
    /// `versions` were read before the driver's credentials.
    pub(super) fn new(driver: Arc<Driver>, versions: Versions) -> Self {
        driver.metrics().reload_ok.set(1);
        let state = Mutex::new(State {
            versions,
            has_settings: true,
            refusals: Vec::new(),
        });
        Self { driver, state }
    }

    /// Takes the settings that `load` gives, with what `apply` does. On failure, nothing changes.
    pub(super) fn reload<T>(
        &self,
        load: impl FnOnce() -> Result<(Settings, T), Error>,
        apply: impl FnOnce(T) -> Option<String>,
    ) -> Result<Remarks, Error> {
        let mut state = lock(&self.state);
        let result = load().and_then(|(settings, rest)| {
            let log = Log::open(&settings.log);
            let (config, versions, mut remarks) = self.prepare(settings, log, &state.versions)?;
            self.driver.reload(config)?;
            self.driver.forget_audit_losses();
            (state.versions, state.refusals) = (versions, remarks.refusals.clone());
            remarks.notes.extend(apply(rest));
            Ok(remarks)
        });
        state.has_settings = result.is_ok();
        self.publish(&state);
        let log = &self.driver.config().log;
        match &result {
            Ok(Remarks { refusals, notes }) => {
                refusals
                    .iter()
                    .for_each(|it| log.always("error", it).write());
                notes
                    .iter()
                    .for_each(|it| log.always("warning", it).write());
                let message = match refusals.is_empty() {
                    true => "reloaded the settings and credentials",
                    false => "reloaded all other settings and credentials",
                };
                log.always("notice", message).write();
            }
            Err(error) => {
                let context = "the reload is refused, and the old settings stay";
                log.always("error", format_args!("{context}: {error}"))
                    .write();
            }
        }
        result
    }

    /// Takes up renewed credential files, under the settings in use. It never returns.
    pub(super) fn watch(&self) {
        let (mut seen, mut retry_at) = (Versions::new(), None);
        loop {
            thread::sleep(WATCH_PERIOD);
            let mut state = lock(&self.state);
            let config = self.driver.config();
            let found = credentials::versions(&config.settings);
            let log = &config.log;
            if found == state.versions {
                (state.refusals, retry_at) = (Vec::new(), None);
            } else if found != seen {
                // A certificate and its key are often replaced one after the other.
                retry_at = Some(Instant::now());
            } else if retry_at.is_some_and(|at| at <= Instant::now()) {
                let refusals = self.renew(&config, &mut state.versions);
                let refusals = refusals.unwrap_or_else(|error| vec![format!("{KEPT}: {error}")]);
                for news in refusals.iter().filter(|it| !state.refusals.contains(it)) {
                    log.always("error", news).write();
                }
                retry_at = Some(Instant::now() + RETRY_PERIOD);
                state.refusals = refusals;
            }
            seen = found;
            self.publish(&state);
        }
    }

    fn publish(&self, state: &State) {
        let is_ok = state.has_settings && state.refusals.is_empty();
        self.driver.metrics().reload_ok.set(is_ok.into());
    }

    /// Takes up the credentials that work, and returns why the others do not.
    fn renew(&self, old: &Config, in_use: &mut Versions) -> Result<Vec<String>, Error> {
        let (config, versions, remarks) =
            self.prepare(old.settings.clone(), old.log.clone(), in_use)?;
        if versions != *in_use {
            self.driver.reload(config)?;
            *in_use = versions;
            old.log
                .always("notice", "took up the renewed credentials")
                .write();
        }
        Ok(remarks.refusals)
    }

    /// Loads the credentials, and tries those that are not `in_use` at their KMEs. Until a KME has
    /// accepted the new ones it keeps the old, if it has any.
    fn prepare(
        &self,
        settings: Settings,
        log: Arc<Log>,
        in_use: &Versions,
    ) -> Result<(Arc<Config>, Versions, Remarks), Error> {
        let mut versions = credentials::versions(&settings);
        let (old, mut config) = (
            self.driver.config(),
            Config::load_what_can_be(settings, log)?,
        );
        // A file may have changed while it was loaded.
        let after = credentials::versions(&config.settings);
        let is_new = |kme: &&KmeSettings| {
            let old = in_use.get(&kme.label);
            config.kmes[&kme.label].is_err()
                || old != versions.get(&kme.label)
                || old != after.get(&kme.label)
        };
        let changed = Vec::from_iter(config.kmes_in_use().filter(is_new).cloned());
        let refusals = self.driver.refusals();
        let trial = |kme: &KmeSettings| {
            // A KME may also say that we are not allowed when it means the peer.
            let peer = config.settings.peers_at(kme).min_by_key(|it| {
                let is_unknown = old.settings.peers.find(&it.sae_id).is_none();
                (refusals.contains_key(&it.sae_id), is_unknown)
            });
            Ok(Trial {
                backend: config.backend(kme)?,
                peer: peer.map(|it| it.kme_sae_id.clone()).unwrap_or_default(),
                timeout: kme.timeout,
            })
        };
        let trials = changed.iter().map(trial).collect::<Result<_, Error>>()?;
        let mut remarks = Remarks::default();
        for (kme, verdict) in changed.iter().zip(credentials::hold(trials)?) {
            let label = &kme.label;
            let (is_refused, error) = match verdict {
                Verdict::Accepted => continue,
                Verdict::Refused(error) => (true, error.at_kme(label)),
                Verdict::Unknown(error) => (false, error.at_kme(label)),
            };
            let is_same_kme = old.settings.kme(label).is_some_and(|it| {
                it.api.addresses() == kme.api.addresses() && it.sae_id == kme.sae_id
            });
            let kept = in_use.get(label).filter(|it| is_same_kme && !it.is_empty());
            if kept.is_some() {
                config.kmes.insert(label.clone(), old.kmes[label].clone());
            }
            if kept.is_some() || is_refused {
                // No files have the empty version, so the watch goes on trying them.
                versions.insert(label.clone(), kept.cloned().unwrap_or_default());
            }
            let (list, context) = match (is_refused, kept) {
                (true, Some(_)) => (&mut remarks.refusals, KEPT),
                (true, None) => (&mut remarks.refusals, UNSERVED),
                (false, Some(_)) => (&mut remarks.notes, WAITING),
                (false, None) => (&mut remarks.notes, UNTRIED),
            };
            list.push(format!("{context}: {error}"));
        }
        Ok((Arc::new(config), versions, remarks))
    }
}
