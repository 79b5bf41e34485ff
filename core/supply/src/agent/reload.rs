//! Giving a running agent new settings, and renewed credentials.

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
    /// Why the credential files are not in use, as the log has last been told.
    refusal: Option<Error>,
}

impl Reloader {
    /// `versions` were read before the driver's credentials.
    pub(super) fn new(driver: Arc<Driver>, versions: Versions) -> Self {
        driver.metrics().reload_ok.set(1);
        let state = Mutex::new(State {
            versions,
            has_settings: true,
            refusal: None,
        });
        Self { driver, state }
    }

    /// Takes the settings that `load` gives, with what `apply` does, and returns what the operator
    /// should also know. On failure, nothing changes.
    pub(super) fn reload<T>(
        &self,
        load: impl FnOnce() -> Result<(Settings, T), Error>,
        apply: impl FnOnce(T) -> Option<String>,
    ) -> Result<Vec<String>, Error> {
        let mut state = lock(&self.state);
        let result = load().and_then(|(settings, rest)| {
            let log = Log::open(&settings.log);
            let (config, versions, mut notes) = self.prepare(settings, log, &state.versions)?;
            self.driver.reload(config)?;
            self.driver.forget_audit_losses();
            (state.versions, state.refusal) = (versions, None);
            notes.extend(apply(rest));
            Ok(notes)
        });
        state.has_settings = result.is_ok();
        self.driver.metrics().reload_ok.set(result.is_ok().into());
        let log = &self.driver.config().log;
        match &result {
            Ok(notes) => {
                notes
                    .iter()
                    .for_each(|it| log.always("warning", it).write());
                log.always("notice", "reloaded the settings and credentials")
                    .write();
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
                (state.refusal, retry_at) = (None, None);
            } else if found != seen {
                // A certificate and its key are often replaced one after the other.
                retry_at = Some(Instant::now());
            } else if retry_at.is_some_and(|at| at <= Instant::now()) {
                let refusal = self.renew(&config, &mut state.versions).err();
                if let Some(error) = refusal.as_ref().filter(|_| refusal != state.refusal) {
                    let context = "the renewed credentials are refused, and the old ones stay";
                    log.always("error", format_args!("{context}: {error}"))
                        .write();
                }
                retry_at = Some(Instant::now() + RETRY_PERIOD);
                state.refusal = refusal;
            }
            seen = found;
            let is_ok = state.has_settings && state.refusal.is_none();
            self.driver.metrics().reload_ok.set(is_ok.into());
        }
    }

    fn renew(&self, old: &Config, in_use: &mut Versions) -> Result<(), Error> {
        let (config, versions, _) = self.prepare(old.settings.clone(), old.log.clone(), in_use)?;
        if versions != *in_use {
            self.driver.reload(config)?;
            *in_use = versions;
            old.log
                .always("notice", "took up the renewed credentials")
                .write();
        }
        Ok(())
    }

    /// Loads the credentials, and tries those that are not `in_use` at their KMEs. A KME that does
    /// not answer keeps its old ones, and gets a note.
    fn prepare(
        &self,
        settings: Settings,
        log: Arc<Log>,
        in_use: &Versions,
    ) -> Result<(Arc<Config>, Versions, Vec<String>), Error> {
        let mut versions = credentials::versions(&settings);
        let mut config = Config::load(settings, log)?;
        let (old, (_, backends)) = (self.driver.config(), config.instantiate()?);
        // A file may have changed while it was loaded.
        let after = credentials::versions(&config.settings);
        let is_new = |kme: &&KmeSettings| {
            let old = in_use.get(&kme.label);
            old != versions.get(&kme.label) || old != after.get(&kme.label)
        };
        let changed = Vec::from_iter(config.kmes_in_use().filter(is_new).cloned());

        let refusals = self.driver.refusals();
        let trial = |kme: &KmeSettings| {
            // A KME may also say that we are not allowed when it means the peer.
            let peer = config.settings.peers_at(kme).min_by_key(|it| {
                let is_unknown = old.settings.peers.find(&it.sae_id).is_none();
                (refusals.contains_key(&it.sae_id), is_unknown)
            });
            Trial {
                backend: backends[kme.label.as_str()].clone(),
                peer: peer.map(|it| it.kme_sae_id.clone()).unwrap_or_default(),
                timeout: kme.timeout,
            }
        };
        let verdicts = credentials::hold(changed.iter().map(trial).collect())?;

        let mut notes = Vec::new();
        for (kme, verdict) in changed.iter().zip(verdicts) {
            let error = match verdict {
                Verdict::Accepted => continue,
                Verdict::Refused(error) => return Err(error.at_kme(&kme.label)),
                Verdict::Unknown(error) => error.at_kme(&kme.label),
            };
            let is_same_kme = |it: &KmeSettings| {
                it.api.addresses() == kme.api.addresses() && it.sae_id == kme.sae_id
            };
            match in_use.get(&kme.label) {
                Some(version) if old.settings.kme(&kme.label).is_some_and(is_same_kme) => {
                    let config = Arc::get_mut(&mut config).expect("it is not shared yet");
                    let access = old.kmes[&kme.label].clone();
                    config.kmes.insert(kme.label.clone(), access);
                    versions.insert(kme.label.clone(), version.clone());
                    notes.push(format!(
                        "the old credentials stay until the KME has accepted the new ones: {error}"
                    ));
                }
                _ => notes.push(format!("the new KME could not be tried: {error}")),
            }
        }
        Ok((config, versions, notes))
    }
}
