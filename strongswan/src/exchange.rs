//! One key exchange. strongSwan does not say which end we are, so the first call does.

use std::mem;

use qkdkem_hybrid::Secret;
use qkdkem_supply::{ClientExchange, Endpoint, Error, Reason};

use crate::method::Method;

#[derive(Default)]
pub(crate) enum Exchange {
    #[default]
    New,
    Initiated(ClientExchange),
    Done {
        payload: Vec<u8>,
        secret: Secret,
    },
    Failed,
}

impl Exchange {
    /// Our payload. An initiator asks again when it must repeat its request with a cookie, and
    /// gets the same one.
    pub(crate) fn payload(&mut self, endpoint: &Endpoint, method: Method) -> Result<&[u8], Error> {
        if let Self::New = self {
            *self = Self::Failed;
            *self = Self::Initiated(endpoint.start(method.0)?);
        }
        match self {
            Self::Initiated(client) => Ok(method.payload(client.share(), &[])),
            Self::Done { payload, .. } => Ok(payload),
            Self::New | Self::Failed => Err(is_over()),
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
        let (payload, secret) = match mem::replace(self, Self::Failed) {
            Self::New => {
                let (ours, secret) = endpoint.answer(method.0, theirs)?;
                (method.payload(&ours, received).to_vec(), secret)
            }
            Self::Initiated(client) => {
                let secret = endpoint.finish(&client, theirs)?;
                (method.payload(client.share(), &[]).to_vec(), secret)
            }
            Self::Done { .. } | Self::Failed => return Err(is_over()),
        };
        *self = Self::Done { payload, secret };
        Ok(())
    }

    /// strongSwan 6.0 asks for this even if the responder has refused an additional exchange.
    pub(crate) fn secret(&self) -> Result<&[u8], Error> {
        match self {
            Self::Done { secret, .. } => Ok(secret.expose()),
            Self::Failed => Err(is_over()),
            Self::New | Self::Initiated(_) => Err(Error::new(
                Reason::BadShare,
                "it sent no share at all, which is how it refuses an exchange; its log says why",
            )),
        }
    }
}

fn is_over() -> Error {
    Error::new(Reason::Misuse, "this exchange has already ended")
}
