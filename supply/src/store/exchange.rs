//! One step of one handshake: its deadline, its waiting, and its entry in the metrics.

use std::sync::Arc;
use std::time::{Duration, Instant};

use etsi_client::KeyBytes;
use qkdkem_hybrid::{Group, Layout, Side};

use super::ledger::Held;
use super::{Active, Core, Peer, Store};
use crate::settings::Flow;
use crate::{Error, Host, Reason};

pub(super) struct Exchange {
    pub(super) active: Arc<Active>,
    pub(super) deadline: Instant,
    /// Unknown until the hello is read.
    pub(super) flow: Option<Flow>,
    /// Time spent waiting for the KME.
    pub(super) waited: Duration,
    core: Arc<Core>,
    group: &'static Group,
    side: Side,
    peer: Option<Arc<Peer>>,
}

impl Exchange {
    /// `waited` is what an earlier step of the handshake has used of the timeout.
    pub(super) fn begin(
        store: &Store,
        group: &'static Group,
        side: Side,
        waited: Duration,
    ) -> Result<Self, Error> {
        let active = store.core.active();
        if group.layout == Layout::Trailer && active.site.settings.names_roles() {
            let why = "the reference's variables do not say which SAE this host is";
            return Err(Error::new(
                Reason::Settings,
                format!("{} needs a settings file: {why}", group.name),
            ));
        }
        let deadline = Instant::now() + active.site.settings.timeout.saturating_sub(waited);
        Ok(Self {
            active,
            deadline,
            flow: None,
            waited,
            core: store.core.clone(),
            group,
            side,
            peer: None,
        })
    }

    /// Settles who is at the other end: `sae_id`, or the first peer.
    pub(super) fn meet(&mut self, store: &Store, sae_id: Option<&str>) -> Result<Arc<Peer>, Error> {
        let peer = store.peer(&self.active, sae_id.unwrap_or(self.active.first_peer()))?;
        Ok(self.peer.insert(peer).clone())
    }

    /// Runs `task` on the worker thread and waits for it.
    pub(super) fn call<T: Send + 'static>(
        &mut self,
        task: impl Future<Output = Result<T, Error>> + Send + 'static,
    ) -> Result<T, Error> {
        let core = self.core.clone();
        self.wait(|host, deadline| core.worker.call(host, deadline, task))
    }

    /// `wait` gives `None` if the deadline passes.
    pub(super) fn wait<T>(
        &mut self,
        wait: impl FnOnce(&dyn Host, Instant) -> Result<Option<Result<T, Error>>, Error>,
    ) -> Result<T, Error> {
        let started = Instant::now();
        let outcome = wait(&*self.active.site.host, self.deadline);
        self.waited += started.elapsed();
        let outcome = outcome?.map(|result| result.map_err(|error| self.name_the_peer(error)));
        outcome.unwrap_or_else(|| {
            let timeout = humantime::format_duration(self.active.site.settings.timeout);
            let detail = format!("the KME gave no key within {timeout}; check it with `qkdkem doctor`, or raise kme.timeout");
            Err(Error::new(Reason::KmeTimeout, detail))
        })
    }

    fn name_the_peer(&self, error: Error) -> Error {
        match error.reason() {
            Reason::KmeUnknownSae => Error::new(
                error.reason(),
                format!("{:?}: {}", self.peer_label(), error.detail()),
            ),
            _ => error,
        }
    }

    /// Ends the exchange by spending its key.
    pub(super) fn derive(&self, key: Held) -> KeyBytes {
        self.count("derived");
        let (group, side, id, peer) = (self.group.name, self.side, key.id(), self.peer_label());
        self.active.site.log.info(format_args!(
            "{group}: derived a secret as {side} with {peer:?}, key {id}"
        ));
        key.spend(self.group, self.waited)
    }

    /// Ends the exchange without a key.
    pub(super) fn fail(&self, error: &Error) {
        self.count(error.reason().label());
    }

    fn count(&self, result: &str) {
        let metrics = &self.core.metrics;
        let role = if self.side == Side::Client {
            "client"
        } else {
            "server"
        };
        let labels = [
            self.group.name,
            self.flow.map_or("", Flow::name),
            role,
            self.peer_label(),
            result,
        ];
        metrics.exchanges.with_label_values(&labels).inc();
        metrics.wait_seconds.observe(self.waited.as_secs_f64());
        metrics.waited.inc_by((!self.waited.is_zero()).into());
    }

    fn peer_label(&self) -> &str {
        self.peer.as_ref().map_or("", |peer| peer.sae_id())
    }
}
