//! Giving a running agent new settings, and renewed credentials.
//!
//! One KME's credentials hold back nothing else, since a peer that was removed must not be served.
//! Nor does our identity hold back a change of trust, since a KME that was revoked must not be used.

use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use super::credentials::Verdict::{Accepted, Distrusted, Refused, Unknown};
use super::credentials::{self, Taken, Trial, Versions};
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
const DISTRUSTED: &str = "the KME is no longer trusted, so its peers get no keys";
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
        if versions != *in_use || config.distrusted != old.distrusted {
            self.driver.reload(config)?;
        }
        let before = std::mem::replace(in_use, versions);
        let mut whole = in_use.iter().filter(|(_, it)| it.taken == Taken::All);
        if whole.any(|(label, it)| before.get(label) != Some(it)) {
            old.log
                .always("notice", "took up the renewed credentials")
                .write();
        }
        Ok(remarks.refusals)
    }

    /// Loads the credentials, and tries those that are not `in_use` at their KMEs. Until a KME has
    /// accepted our new identity it keeps the old, if it has any.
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
            let is_same_kme = old.settings.kme(label).is_some_and(|it| {
                it.api.addresses() == kme.api.addresses() && it.sae_id == kme.sae_id
            });
            let has_old = is_same_kme
                && in_use
                    .get(label)
                    .is_some_and(|it| it.taken != Taken::Nothing);
            let (list, context, taken, error) = match (verdict, has_old) {
                (Accepted, _) => continue,
                (Refused(it), true) => (&mut remarks.refusals, KEPT, Taken::Trust, it),
                (Refused(it), false) => (&mut remarks.refusals, UNSERVED, Taken::Nothing, it),
                (Unknown(it), true) => (&mut remarks.notes, WAITING, Taken::Trust, it),
                (Unknown(it), false) => (&mut remarks.notes, UNTRIED, Taken::All, it),
                (Distrusted(it), _) => {
                    config.distrusted.insert(label.clone());
                    let taken = if has_old {
                        Taken::Trust
                    } else {
                        Taken::Nothing
                    };
                    (&mut remarks.refusals, DISTRUSTED, taken, it)
                }
            };
            if taken == Taken::Trust {
                config.keep_identity(kme, &old);
            }
            versions
                .entry(label.clone())
                .and_modify(|it| it.taken = taken);
            list.push(format!("{context}: {}", error.at_kme(label)));
        }
        Ok((Arc::new(config), versions, remarks))
    }
}
