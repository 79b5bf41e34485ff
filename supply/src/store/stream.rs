//! ETSI 004: a key stream for each handshake, of which both ends read the first key.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use etsi_client::v004::{self, StreamId};
use etsi_client::{ErrorKind, Key, KeyId};
use qkdkem_hybrid::QKD_KEY_LEN;
use tokio::time::sleep;
use uuid::Uuid;

use super::collect::Lookup;
use super::exchange::Exchange;
use super::ledger::Held;
use super::link::{self, Call, Kme, Link};
use super::{Active, Core, Peer};
use crate::settings::sae_uri;
use crate::sync::lock;
use crate::{Error, Origin, PlainHost, Reason, suffix};

/// After this many tries to close a stream, a second apart, it is left to its time to live.
const CLOSE_TRIES: usize = 5;

/// The streams that are open at the KME, with their links until closing has begun.
pub(super) type Streams = Mutex<HashMap<Uuid, Option<Arc<Link>>>>;

/// An open stream. Dropping it closes it, in the background.
pub(crate) struct Stream {
    core: Arc<Core>,
    link: Arc<Link>,
    uuid: Uuid,
    pub(super) id: KeyId,
}

impl Peer {
    /// The client's first step: a new stream, whose ID goes into the hello.
    pub(super) fn open_stream(self: &Arc<Self>, exchange: &mut Exchange) -> Result<Stream, Error> {
        let (peer, active) = (self.clone(), exchange.active.clone());
        let link = active.link(Origin::Drawn)?.clone();
        lock(&self.pool).check(&link)?;
        if self.afford(&active, 1, 1) == 0 {
            return Err(self.over_budget());
        }
        let deadline = link::before(exchange.deadline);
        exchange.call(async move {
            let opened = peer.open(&active, &link, None, deadline).await?;
            let id = opened.inspect_err(|error| peer.not_delivered(&active, 1, Some(error)))?;
            Stream::new(&peer.core, &link, Uuid::from_bytes(id.0))
        })
    }

    /// The client's second step, once the server has joined.
    pub(super) fn read_stream(
        self: &Arc<Self>,
        exchange: &mut Exchange,
        stream: Stream,
    ) -> Result<Held, Error> {
        let (peer, active) = (self.clone(), exchange.active.clone());
        stream.link.check()?;
        let deadline = link::before(exchange.deadline);
        exchange.call(async move {
            let key = stream
                .read(&mut Lookup::new(&peer, &active, deadline), deadline)
                .await?;
            peer.ledger.enter(&active, &stream.link, key, Origin::Drawn)
        })
    }

    /// The server's only step.
    pub(super) async fn join_stream(
        &self,
        active: &Active,
        link: &Arc<Link>,
        id: &KeyId,
        deadline: Instant,
    ) -> Result<Key, Error> {
        let uuid = Uuid::try_parse(id.as_str())
            .ok()
            .filter(|uuid| !uuid.is_nil())
            .ok_or_else(|| {
                Error::new(
                    Reason::BadShare,
                    format!("\"{id}\" is not a stream ID; check that both sites use ETSI 004"),
                )
            })?;
        lock(&self.pool).check(link)?;
        let mut lookup = Lookup::new(self, active, deadline);
        while let Err(error) = self
            .open(active, link, Some(StreamId(uuid.into_bytes())), deadline)
            .await?
        {
            if error.may_have_spent_keys() {
                // It may be open, with only the reply lost.
                drop(Stream::new(&self.core, link, uuid));
            }
            lookup.retry(error.into()).await?;
        }
        // Some KMEs open a stream under any ID, which then has to be closed too.
        lookup.extra_calls += 2;
        Stream::new(&self.core, link, uuid)?
            .read(&mut lookup, deadline)
            .await
    }

    /// The inner result is the KME's.
    async fn open(
        &self,
        active: &Active,
        link: &Link,
        id: Option<StreamId>,
        deadline: Instant,
    ) -> Result<Result<StreamId, etsi_client::Error>, Error> {
        let (kme, qos) = v004_of(link)?;
        let (source, destination) = (
            sae_uri(&active.site.settings.sae_id),
            sae_uri(self.sae_id()),
        );
        Ok(link
            .watch(
                Call::Stream,
                kme.open(&source, &destination, qos, id, deadline),
            )
            .await)
    }
}

impl Stream {
    fn new(core: &Arc<Core>, link: &Arc<Link>, uuid: Uuid) -> Result<Self, Error> {
        let id = suffix::key_id(&uuid.to_string())?;
        lock(&core.streams).insert(uuid, Some(link.clone()));
        Ok(Self {
            core: core.clone(),
            link: link.clone(),
            uuid,
            id,
        })
    }

    async fn read(&self, lookup: &mut Lookup<'_>, deadline: Instant) -> Result<Key, Error> {
        let (kme, _) = v004_of(&self.link)?;
        loop {
            let request = kme.key(StreamId(self.uuid.into_bytes()), 0, QKD_KEY_LEN, deadline);
            match self.link.watch(Call::Stream, request).await {
                Ok(bytes) => {
                    return Ok(Key {
                        id: self.id.clone(),
                        bytes,
                    });
                }
                // The stream is real, so this is no unknown ID to charge for.
                Err(error) if error.kind() == ErrorKind::OutOfKeys => {
                    let error = error.into();
                    lock(&lookup.peer.pool).rest_if_empty(&error);
                    return Err(error);
                }
                Err(error) => lookup.retry(error.into()).await?,
            }
        }
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        close(&self.core, self.uuid);
    }
}

fn close(core: &Arc<Core>, uuid: Uuid) {
    let Some(link) = lock(&core.streams).get_mut(&uuid).and_then(Option::take) else {
        return;
    };
    let closer = core.clone();
    core.worker.spawn(async move {
        let Ok((kme, _)) = v004_of(&link) else { return };
        let site = closer.active().site.clone();
        for tries in 1..=CLOSE_TRIES {
            match kme
                .close(
                    StreamId(uuid.into_bytes()),
                    Instant::now() + site.settings.timeout,
                )
                .await
            {
                Err(error) if error.kind() == ErrorKind::KeyNotFound => break,
                Err(error) if tries == CLOSE_TRIES => {
                    site.log.error("closing a key stream", &error.into())
                }
                Err(_) => sleep(Duration::from_secs(1)).await,
                Ok(()) => break,
            }
        }
        lock(&closer.streams).remove(&uuid);
    });
}

/// Closes every stream and waits for that, up to the timeout: the process is about to end.
pub(super) fn close_all(core: &Arc<Core>) {
    let open: Vec<_> = lock(&core.streams).keys().copied().collect();
    if open.is_empty() {
        return;
    }
    open.into_iter().for_each(|uuid| close(core, uuid));
    let (watcher, deadline) = (
        core.clone(),
        Instant::now() + core.active().site.settings.timeout,
    );
    let _ = core.worker.call(&PlainHost, deadline, async move {
        while !lock(&watcher.streams).is_empty() {
            sleep(Duration::from_millis(1)).await;
        }
    });
}

fn v004_of(link: &Link) -> Result<(&v004::Kme, &v004::Qos), Error> {
    match &link.kme {
        Kme::V004(kme, qos) => Ok((kme, qos)),
        Kme::V014(_) => Err(Error::new(
            Reason::Internal,
            "a key stream at an ETSI 014 KME",
        )),
    }
}
