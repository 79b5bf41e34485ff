//! The standard's three calls.

use std::time::Instant;

use super::qubip::{self, Request};
use super::transport::Frames;
use super::{Address, GetKeyReply, OpenReply, Qos, Status, StreamId};
use crate::link::Link;
use crate::tls::Credentials;
use crate::{Error, LinkInfo};

/// The standard's calls to one address, one to one. A status other than 0 is a reply, not an
/// error. Clones share their kept connections.
#[derive(Clone, Debug)]
pub struct Client {
    pub(super) link: Link<Frames>,
}

impl Client {
    /// Makes a client, without connecting. A `tls://` address needs `credentials`.
    pub fn new(address: &Address, credentials: Option<&Credentials>) -> Result<Self, Error> {
        Self::with_addresses(std::slice::from_ref(address), credentials)
    }

    pub(super) fn with_addresses(
        addresses: &[Address],
        credentials: Option<&Credentials>,
    ) -> Result<Self, Error> {
        let targets = addresses.iter().map(|address| address.0.clone()).collect();
        Ok(Self {
            link: Link::new(targets, credentials)?,
        })
    }

    /// Opens a connection for the next call, and describes it. In TLS 1.3 only that call shows
    /// whether the KME accepts our certificate.
    pub async fn connect(&self, deadline: Instant) -> Result<LinkInfo, Error> {
        self.link.first().connect(deadline).await
    }

    /// OPEN_CONNECT: opens a new stream between two URIs, or joins the stream `id`.
    pub async fn open_connect(
        &self,
        source: &str,
        destination: &str,
        qos: &Qos,
        id: Option<StreamId>,
        deadline: Instant,
    ) -> Result<OpenReply, Error> {
        let request = Request::open(source, destination, qos, id)?;
        qubip::open_reply(&self.link.call(&request, deadline).await?)
    }

    /// GET_KEY: the chunk at `index`, with up to `metadata_capacity` bytes of metadata.
    pub async fn get_key(
        &self,
        id: StreamId,
        index: u32,
        metadata_capacity: u32,
        deadline: Instant,
    ) -> Result<GetKeyReply, Error> {
        let request = Request::get_key(id, index, metadata_capacity);
        let reply = qubip::get_key_reply(&self.link.call(&request, deadline).await?)?;
        if let GetKeyReply::Key(chunk) = &reply {
            if chunk.index != index {
                // Its number is not quoted: in another layout, those bytes are the key's.
                return Err(Error::bad_reply(format_args!(
                    "has another index than {index}"
                )));
            }
            chunk.key.check_not_blank()?;
        }
        Ok(reply)
    }

    /// CLOSE: ends this end's use of a stream.
    pub async fn close(&self, id: StreamId, deadline: Instant) -> Result<Status, Error> {
        let reply = self.link.call(&Request::close(id), deadline).await;
        reply
            .and_then(|payload| qubip::close_reply(&payload))
            .map_err(|error| error.spent(false))
    }
}
