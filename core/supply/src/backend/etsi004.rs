//! ETSI GS QKD 004: keys are read by their index from a stream that both ends have opened.

use std::sync::Arc;
use std::time::{Instant, SystemTime};

use etsi_client::ErrorKind;
use etsi_client::v004::{Kme, Qos, StreamId};
use qkdkem_engine::locate;
use qkdkem_hybrid::QKD_KEY_LEN;
use uuid::Uuid;

use super::{
    Answer, Backend, Calling, Cause, Failure, KeyId, Request, Stock, classify, unsupported,
};
use crate::settings::sae_uri;
use crate::{Error, Reason};

/// The back end for ETSI GS QKD 004.
pub struct Etsi004 {
    kme: Kme,
    qos: Qos,
    source: String,
}

impl Etsi004 {
    /// Makes the back end of the SAE `sae_id`, whose streams ask for `qos`.
    pub fn new(kme: Kme, qos: Qos, sae_id: &str) -> Self {
        let source = sae_uri(sae_id);
        Self { kme, qos, source }
    }

    async fn open(
        &self,
        peer: &str,
        id: Option<StreamId>,
        deadline: Instant,
    ) -> Result<KeyId, etsi_client::Error> {
        let destination = sae_uri(peer);
        let opened = self
            .kme
            .open(&self.source, &destination, &self.qos, id, deadline);
        Ok(Uuid::from_bytes(opened.await?.0).to_string().into())
    }
}

impl Backend for Etsi004 {
    fn call<'a>(&'a self, peer: &'a str, request: &'a Request, deadline: Instant) -> Calling<'a> {
        let stream = |id: &str| match Uuid::try_parse(id) {
            Ok(uuid) => Ok(StreamId(uuid.into_bytes())),
            Err(_) => Err(unsupported()),
        };
        Box::pin(async move {
            let answer = match request {
                Request::Status => self
                    .kme
                    .ping(deadline)
                    .await
                    .map(|()| Answer::Stock(Stock::default())),
                Request::Open => self.open(peer, None, deadline).await.map(Answer::Opened),
                Request::Join(id) => self
                    .open(peer, Some(stream(id)?), deadline)
                    .await
                    .map(Answer::Opened),
                Request::Read(id) => {
                    let (uuid, index) = locate(id).ok_or_else(unsupported)?;
                    let key = self
                        .kme
                        .key(StreamId(uuid.into_bytes()), index, QKD_KEY_LEN, deadline)
                        .await;
                    key.map(|key| Answer::Keys(vec![(id.clone(), key)]))
                }
                Request::Close(id) => match self.kme.close(stream(id)?, deadline).await {
                    Err(error) if error.kind() != ErrorKind::KeyNotFound => Err(error),
                    _ => Ok(Answer::Closed),
                },
                Request::Draw(_) | Request::Collect(_) => return Err(unsupported()),
            };
            answer.map_err(|error| failure(peer, request, error))
        })
    }

    fn certificate_expiry(&self) -> Option<SystemTime> {
        self.kme.peer_not_after()
    }

    fn opens_streams(&self) -> bool {
        true
    }
}

fn failure(peer: &str, request: &Request, error: etsi_client::Error) -> Failure {
    // Status 6 says that the KME waited in vain for the other end, which an invented ID causes.
    let peer_never_came = error.kind() == ErrorKind::Timeout && error.status().is_some();
    match request {
        Request::Join(_) | Request::Read(_) if peer_never_came => Failure {
            cause: Cause::NotFound,
            error: Arc::new(Error::new(Reason::KeyNotFound, &error)),
            ..classify(peer, request, error)
        },
        Request::Open if error.kind() == ErrorKind::Timeout => {
            let detail = format!("{error}. If it does block, set streams = \"kept\" at both ends");
            Failure {
                error: Arc::new(Error::new(Reason::KmeTimeout, detail)),
                ..classify(peer, request, error)
            }
        }
        _ => classify(peer, request, error),
    }
}
