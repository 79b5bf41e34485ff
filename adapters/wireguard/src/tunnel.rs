//! What the threads share: the keeper on the real clock, and the site as its files have it now.

use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result};
use nix::time::ClockId;
use qkdkem_rustls::Settings;
use qkdkem_supply::agent::TunnelReport;

use crate::args::Args;
use crate::keeper::{Event, Keeper};
use crate::log::{Log, say};
use crate::site::{Ends, Site};

/// The time since boot, which goes on while the host is suspended.
pub(crate) fn now() -> Duration {
    let now = ClockId::CLOCK_BOOTTIME.now();
    now.expect("Linux has this clock").into()
}

pub(crate) struct Tunnel {
    pub(crate) name: String,
    pub(crate) peer: String,
    is_caller: bool,
    port: u16,
    path: PathBuf,
    keeper: Mutex<Keeper>,
    /// There is none while the settings are unusable, as when the peer has been removed.
    site: Mutex<Option<Arc<Site>>>,
}

/// The key must be withdrawn even after another thread's panic.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Tunnel {
    pub(crate) fn new(name: String, keeper: Keeper, port: u16, args: &Args) -> Result<Self> {
        let path = Settings::find(args.config.as_deref())?.path;
        let tunnel = Self {
            name,
            peer: args.peer.clone(),
            is_caller: args.connect.is_some(),
            port,
            path: path.context("the reference's variables are set; name a file with --config")?,
            keeper: keeper.into(),
            site: None.into(),
        };
        tunnel.follow_files()?;
        Ok(tunnel)
    }

    pub(crate) fn keeper(&self) -> MutexGuard<'_, Keeper> {
        lock(&self.keeper)
    }

    pub(crate) fn site(&self) -> Result<Arc<Site>> {
        let site = lock(&self.site).clone();
        site.context("the settings cannot be used")
    }

    pub(crate) fn tend(&self) -> Result<()> {
        let (name, peer) = (&self.name, &self.peer);
        let event = self.keeper().tend(now())?;
        match event {
            Some(Event::Expired) => say(format_args!(
                "{name}: the key for {peer:?} has reached --max-age, and is withdrawn"
            )),
            Some(Event::Mended) => say(format_args!(
                "{name}: the key for {peer:?} was replaced, as by a reload, and is put back"
            )),
            None => {}
        }
        Ok(())
    }

    /// Takes up new cards and admission keys, and keeps the agent's metrics current.
    pub(crate) fn follow(&self, interval: Duration) {
        let (mut settings_log, mut agent_log) = (Log::default(), Log::default());
        loop {
            if let Some(site) = settings_log.outcome(self.follow_files()) {
                agent_log.outcome(self.report(&site.settings));
            }
            thread::sleep(interval);
        }
    }

    fn follow_files(&self) -> Result<Arc<Site>> {
        let public_keys = self.keeper().public_keys();
        let ends = Ends {
            peer: self.peer.clone(),
            labels: public_keys.unwrap_or([self.port; 2].map(|it| it.to_string())),
            is_caller: self.is_caller,
        };
        let old = self.site().ok().filter(|site| site.is_current(&ends));
        let site = old.map_or_else(|| Site::load(&self.path, ends).map(Arc::new), Ok);
        // The old one may take a while to drop, which must not be under the lock.
        let _old = std::mem::replace(&mut *lock(&self.site), site.as_ref().ok().cloned());
        site
    }

    fn report(&self, settings: &Settings) -> Result<()> {
        let limits = self.keeper().limits;
        let age = self.keeper().age(now());
        let today = SystemTime::now().duration_since(UNIX_EPOCH)?;
        let date =
            |limit: Duration| age.map_or(0, |age| (today + limit).saturating_sub(age).as_secs());
        let report = TunnelReport {
            peer: self.peer.clone(),
            name: self.name.clone(),
            due: date(limits.every),
            expiry: date(limits.max_age),
        };
        let sent = report.send(settings);
        sent.context("the agent's metrics lack this tunnel")
    }
}
