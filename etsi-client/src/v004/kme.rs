//! Opens streams and reads keys in whatever way a device accepts.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant, SystemTime};

use tokio::sync::oneshot;
use tokio::time::timeout_at;

use super::qubip::{Request, open_reply};
use super::{Address, Client, GetKeyReply, OpenReply, Qos, Status, StreamId};
use crate::tls::Credentials;
use crate::{Error, ErrorKind, KeyBytes, lock};

/// Room for metadata. We do not read it, but QUBIP's server refuses a request without room for it.
const METADATA_CAPACITY: u32 = 1024;
const MAX_METADATA_LEN: u32 = 64 << 10;
/// How long we wait to learn of, and then to close, a stream that nobody wants any more.
const CLEAN_UP_TIME: Duration = Duration::from_secs(5);

/// One KME, at one address or several. Calls may run concurrently, and clones share all state.
///
/// It fails over as [`v014::Kme`](crate::v014::Kme) does, with [`ping`](Self::ping) as the probe.
#[derive(Clone, Debug)]
pub struct Kme {
    client: Client,
    /// The last QoS that was refused, and the counter-offer that then worked.
    bargain: Arc<Mutex<Option<(Qos, Qos)>>>,
}

/// The arguments of one [`Kme::open`].
struct Opening {
    source: String,
    destination: String,
    qos: Qos,
    id: Option<StreamId>,
    deadline: Instant,
}

impl Kme {
    /// Makes a client, without connecting. `tls://` addresses need `credentials`.
    pub fn new(addresses: &[Address], credentials: Option<&Credentials>) -> Result<Self, Error> {
        Ok(Self {
            client: Client::with_addresses(addresses, credentials)?,
            bargain: Arc::default(),
        })
    }

    /// Opens a new stream between two URIs, or joins the stream `id`. The caller must close it.
    ///
    /// A counter-offer is taken if it keeps the chunk size. An `id` that is unknown or in use is
    /// [`ErrorKind::KeyNotFound`]. A stream that opens up to 5 s after the deadline, or after this
    /// future was dropped, is closed in the background.
    pub async fn open(
        &self,
        source: &str,
        destination: &str,
        qos: &Qos,
        id: Option<StreamId>,
        deadline: Instant,
    ) -> Result<StreamId, Error> {
        let opening = Opening {
            source: source.to_owned(),
            destination: destination.to_owned(),
            qos: qos.clone(),
            id,
            deadline,
        };
        let (sender, mut receiver) = oneshot::channel();
        let kme = self.clone();
        let task = tokio::spawn(async move {
            if let Err(Ok(unwanted)) = sender.send(kme.negotiate(&opening).await) {
                kme.discard(unwanted).await;
            }
        });
        // Wait a moment longer than the task, whose own timeout has the better message.
        let limit = deadline + Duration::from_millis(5);
        match timeout_at(limit.into(), &mut receiver).await {
            Ok(Ok(outcome)) => return outcome,
            // The task has panicked, which must not be reported as a timeout of the KME.
            Ok(Err(_)) => {
                if let Err(Ok(panic)) = task.await.map_err(|error| error.try_into_panic()) {
                    std::panic::resume_unwind(panic);
                }
            }
            Err(_) => {}
        }
        receiver.close();
        receiver.try_recv().unwrap_or_else(|_| {
            Err(Error::new(
                ErrorKind::Timeout,
                "the KME did not answer OPEN_CONNECT in time",
                "check the KME, and that it does not block the first caller until the peer joins, \
                 since the peer learns a new stream's ID only afterwards",
            )
            .spent(true))
        })
    }

    /// The key at `index` of a stream, which must be `len` bytes long and not all zero.
    pub async fn key(
        &self,
        id: StreamId,
        index: u32,
        len: usize,
        deadline: Instant,
    ) -> Result<KeyBytes, Error> {
        let get = |capacity| self.client.get_key(id, index, capacity, deadline);
        let mut reply = get(METADATA_CAPACITY).await?;
        if let GetKeyReply::MetadataTooLarge { needed } = reply
            && needed <= MAX_METADATA_LEN
        {
            reply = get(needed.max(METADATA_CAPACITY)).await?;
        }
        match reply {
            GetKeyReply::Key(chunk) => match chunk.key.expose().len() {
                got if got == len => Ok(chunk.key),
                got => Err(Error::bad_reply(format_args!(
                    "has a key of the wrong length, {got} bytes instead of {len}"
                ))),
            },
            GetKeyReply::MetadataTooLarge { .. } => {
                Err(failure("GET_KEY", Status::MetadataTooLarge))
            }
            GetKeyReply::Failed(status) => Err(failure("GET_KEY", status)),
        }
    }

    /// Closes a stream. One that the KME no longer knows counts as closed.
    pub async fn close(&self, id: StreamId, deadline: Instant) -> Result<(), Error> {
        match self.client.close(id, deadline).await? {
            Status::Success | Status::PeerPending | Status::PeerNotConnected => Ok(()),
            status => Err(failure("CLOSE", status)),
        }
    }

    /// Shows that the KME answers, by closing the all-zero stream, which cannot exist.
    pub async fn ping(&self, deadline: Instant) -> Result<(), Error> {
        self.client.close(StreamId::NIL, deadline).await.map(drop)
    }

    /// When the KME's certificate expires, once a call has been answered over TLS. With several
    /// addresses, it is the earliest of the certificates that they last presented.
    pub fn peer_not_after(&self) -> Option<SystemTime> {
        self.client.link.peer_not_after()
    }

    async fn negotiate(&self, opening: &Opening) -> Result<StreamId, Error> {
        let agreed = lock(&self.bargain).clone();
        let agreed = agreed.filter(|(asked, _)| *asked == opening.qos);
        let qos = agreed.as_ref().map_or(&opening.qos, |(_, agreed)| agreed);
        let first = self.request(opening, qos, opening.id).await?;
        if first.status != Status::QosNotMet {
            return self.accept(opening, opening.id, first).await;
        }

        // By the standard nothing is open now, but QUBIP's server has opened the stream that it
        // names. Asking again for that stream with the offered QoS covers both cases: either it
        // opens, or it is "in use" because it is already ours.
        let named = first
            .id
            .filter(|&named| opening.id.is_none_or(|id| id == named));
        let outcome = match first
            .qos
            .filter(|offer| offer.key_chunk_size == opening.qos.key_chunk_size)
        {
            Some(offer) => {
                let id = named.or(opening.id);
                let outcome = match (self.request(opening, &offer, id).await, named) {
                    (Ok(second), Some(named)) if second.status == Status::StreamInUse => Ok(named),
                    (Ok(second), _) => self.accept(opening, id, second).await,
                    (Err(error), _) => Err(error),
                };
                *lock(&self.bargain) = outcome.is_ok().then(|| (opening.qos.clone(), offer));
                outcome
            }
            None => Err(failure("OPEN_CONNECT", Status::QosNotMet)),
        };
        if let Some(stray) = first
            .id
            .filter(|stray| outcome.as_ref().ok() != Some(stray))
        {
            self.discard(stray).await;
        }
        outcome
    }

    async fn request(
        &self,
        opening: &Opening,
        qos: &Qos,
        id: Option<StreamId>,
    ) -> Result<OpenReply, Error> {
        let mut request = Request::open(&opening.source, &opening.destination, qos, id)?;
        request.grace = CLEAN_UP_TIME;
        open_reply(&self.client.link.call(&request, opening.deadline).await?)
    }

    /// Checks a final reply, and closes what it opened if that is of no use.
    async fn accept(
        &self,
        opening: &Opening,
        asked: Option<StreamId>,
        reply: OpenReply,
    ) -> Result<StreamId, Error> {
        let opened = reply.id.or(asked);
        let resized = reply
            .qos
            .is_some_and(|qos| ![0, opening.qos.key_chunk_size].contains(&qos.key_chunk_size));
        let bad = |flaw| (Error::bad_reply(flaw), opened);
        let (error, stray) = match (reply.status, opened) {
            (Status::Success | Status::PeerPending, None) => bad("names no stream"),
            (Status::Success | Status::PeerPending, Some(id)) => match asked {
                Some(asked) if asked != id => bad("names another stream than the one asked for"),
                _ if resized => bad("grants another chunk size than the one asked for"),
                _ => return Ok(id),
            },
            (Status::QosNotMet, _) => (failure("OPEN_CONNECT", reply.status), reply.id),
            (status, _) => (failure("OPEN_CONNECT", status), None),
        };
        if let Some(stray) = stray {
            self.discard(stray).await;
        }
        Err(error)
    }

    async fn discard(&self, id: StreamId) {
        // If this fails too, the stream's TTL ends it.
        let _ = self.close(id, Instant::now() + CLEAN_UP_TIME).await;
    }
}

fn failure(call: &str, status: Status) -> Error {
    let (kind, meaning, fix) = match status {
        Status::InsufficientKey => (
            ErrorKind::OutOfKeys,
            "is out of keys",
            "wait for it to refill, or check its QKD link",
        ),
        Status::PeerPending | Status::PeerNotConnected => (
            ErrorKind::KeyNotFound,
            "has no such stream, or the peer has not joined it",
            "check that both ends use linked KMEs and name each other",
        ),
        Status::NoQkdConnection => (
            ErrorKind::UnknownSae,
            "has no QKD connection to the peer",
            "check both SAE IDs, which travel as scheme://host, and its QKD link",
        ),
        Status::StreamInUse => (
            ErrorKind::KeyNotFound,
            "says that the stream is already in use",
            "use each stream once, and give each end its own KME",
        ),
        Status::Timeout => (
            ErrorKind::Timeout,
            "timed out",
            "raise timeout_ms in the QoS, and check that the peer connects",
        ),
        Status::QosNotMet => (
            ErrorKind::Rejected,
            "cannot meet the QoS, and made no usable counter-offer",
            "ask for a chunk size and rates that it allows",
        ),
        Status::MetadataTooLarge => (
            ErrorKind::Rejected,
            "wants ever more room for metadata",
            "have it send at most 64 KiB",
        ),
        Status::Success | Status::Other(_) => (
            ErrorKind::Server,
            "failed",
            "look the status up in its manual",
        ),
    };
    let cause = format!("the KME {meaning} (status {} to {call})", u32::from(status));
    Error::new(kind, cause, fix).with_status(status)
}
