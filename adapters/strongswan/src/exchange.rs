//! One key exchange. strongSwan does not say which end we are, so the first call does.

use std::mem;
use std::time::{Duration, Instant};

use qkdkem_hybrid::Secret;
use qkdkem_supply::{ClientExchange, Endpoint, Error, Reason};

use crate::method::Method;

/// An initiator's payload when it cannot start, which has the length of no method's share.
///
/// If it gives none, strongSwan destroys the IKE SA that is being rekeyed, and its children. If the
/// responder refuses this one, both ends keep what they have and the rekey is tried again.
pub(crate) const NO_KEY: &[u8] = &[0];

/// How long a share is offered again. A signed one must outlast the retransmissions that follow.
const REUSE: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(crate) enum Exchange {
    #[default]
    New,
    Initiated(ClientExchange, Instant),
    Done {
        payload: Vec<u8>,
        secret: Secret,
    },
    Failed(Error),
}

impl Exchange {
    /// Our payload. An initiator asks again at once when it must repeat its request with a cookie,
    /// and minutes later for each of its `keyingtries`.
    pub(crate) fn payload(&mut self, endpoint: &Endpoint, method: Method) -> Result<&[u8], Error> {
        if matches!(self, Self::Initiated(_, since) if since.elapsed() > REUSE) {
            *self = Self::New;
        }
        if let Self::New = self {
            *self = Self::Failed(is_over());
            *self = match endpoint.start(method.0) {
                Ok(client) => Self::Initiated(client, Instant::now()),
                Err(error) => Self::Failed(error),
            };
        }
        match self {
            Self::Initiated(client, _) => Ok(method.payload(client.share(), &[])),
            Self::Done { payload, .. } => Ok(payload),
            Self::Failed(error) => Err(error.clone()),
            Self::New => Err(is_over()),
        }
    }

    /// Takes the peer's payload, and derives the secret.
    pub(crate) fn receive(
        &mut self,
        endpoint: &Endpoint,
        method: Method,
        received: &[u8],
    ) -> Result<(), Error> {
        let theirs = method.share(received);
        let (payload, secret) = match mem::replace(self, Self::Failed(is_over())) {
            Self::New if received == NO_KEY => return Err(peer_has_no_key()),
            Self::New => {
                let (ours, secret) = endpoint.answer(method.0, theirs)?;
                (method.payload(&ours, received).to_vec(), secret)
            }
            Self::Initiated(client, _) => {
                let secret = endpoint.finish(&client, theirs)?;
                (method.payload(client.share(), &[]).to_vec(), secret)
            }
            Self::Failed(error) => return Err(error),
            Self::Done { .. } => return Err(is_over()),
        };
        *self = Self::Done { payload, secret };
        Ok(())
    }

    /// strongSwan 6.0 asks for this even if the responder has refused an additional exchange.
    pub(crate) fn secret(&self) -> Result<&[u8], Error> {
        match self {
            Self::Done { secret, .. } => Ok(secret.expose()),
            Self::Failed(error) => Err(error.clone()),
            Self::New | Self::Initiated(..) => Err(peer_has_no_key()),
        }
    }
}

fn peer_has_no_key() -> Error {
    let detail = "it sent none, which is how it says that it has no key for us; its log says why";
    Error::new(Reason::BadShare, detail)
}

fn is_over() -> Error {
    Error::new(Reason::Misuse, "this exchange has already ended")
}
