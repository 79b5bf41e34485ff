//! ETSI GS QKD 004: a KME's stream server.
//!
//! Its replies have these statuses:
//!
//! | Status | When |
//! |---|---|
//! | 1 | The fault `peer-not-connected`. Otherwise the first caller gets 0. |
//! | 2 | The store is empty, the index was read before, or the peer has closed and never read it. |
//! | 3 | The peer has not opened the stream, or the caller has not. |
//! | 4 | A URI names no site, or the certificate is not this KME's SAE's. |
//! | 5 | The stream ID is already open at this end, or belongs to other sites. |
//! | 6 | The fault `blocks-first-caller`, after the QoS timeout. |
//! | 7 | `min_bps` is above the link's rate, the chunk is above 512 bytes, or the metadata type is not JSON. The reply holds a counter-offer, and no stream is opened. |
//! | 8 | The metadata buffer is too small. A size of 0 asks for none. |

use std::{io, sync::Arc, time::Duration};

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use uuid::Uuid;

use crate::{
    Fault,
    etsi004::frame::{self, Open, Request, Response, Status},
    fault::OVERSIZED_BYTES,
    ledger::SiteIndex,
    network::{InUse, Network},
    tls::Caller,
};

/// Serves one connection until either end closes it. The format has no error message, so a
/// request that cannot be read ends the connection.
pub(super) async fn serve(
    mut stream: impl AsyncRead + AsyncWrite + Unpin,
    network: &Arc<Network>,
    site: SiteIndex,
    caller: Caller,
) -> io::Result<()> {
    let strikes = |fault| network.strikes(site, fault);
    let mut kept = false;
    loop {
        let (kind, payload) = read_frame(&mut stream).await?;
        if kept && strikes(Fault::DropsKeptConnections) {
            return Ok(());
        }
        kept = true;
        count(network, site, kind);
        let request = Request::parse(kind, &payload).ok_or(io::ErrorKind::InvalidData)?;
        let call = InUse::call(network, site);
        tokio::select! {
            biased;
            () = network.hold_request(site) => {}
            // Calls do not overlap, so anything now means that the caller has given up.
            _ = stream.read_u8(), if !network.queues(site) => return Ok(()),
        }

        let reply = if strikes(Fault::Rubbish) {
            b"\xff\x00\x1b[2J%s%n this is no frame".to_vec()
        } else if strikes(Fault::Oversized) {
            frame::reply(kind, &vec![0; OVERSIZED_BYTES])
        } else if caller != Caller::Local || strikes(Fault::Unavailable) {
            frame::reply(kind, &Response::Status(Status::NoQkdConnection).payload())
        } else {
            frame::reply(kind, &answer(network, site, request).await.payload())
        };
        drop(call);
        if kind != frame::CLOSE && strikes(Fault::LostReply) {
            return Ok(());
        }
        stream.write_all(&reply).await?;
        stream.flush().await?;
        if strikes(Fault::ClosesConnections) {
            return Ok(());
        }
    }
}

async fn read_frame(stream: &mut (impl AsyncRead + Unpin)) -> io::Result<(u8, Vec<u8>)> {
    let mut header = [0; frame::HEADER_BYTES];
    stream.read_exact(&mut header).await?;
    let (kind, len) = frame::parse_header(header);
    if len > frame::MAX_PAYLOAD_BYTES {
        return Err(io::ErrorKind::InvalidData.into());
    }
    let mut payload = vec![0; len];
    stream.read_exact(&mut payload).await?;
    Ok((kind, payload))
}

fn count(network: &Network, site: SiteIndex, kind: u8) {
    let requests = &mut network.state().ledger.kmes[site].counts.requests;
    *match kind {
        frame::OPEN_CONNECT => &mut requests.open_connect,
        frame::GET_KEY => &mut requests.get_key,
        frame::CLOSE => &mut requests.close,
        _ => &mut requests.other,
    } += 1;
}

async fn answer(network: &Network, site: SiteIndex, request: Request) -> Response {
    match request {
        Request::Open(open) => open_connect(network, site, open).await,
        Request::GetKey {
            ksid,
            index,
            metadata_capacity,
        } => network.streams(|it, ledger| it.get_key(ledger, site, ksid, index, metadata_capacity)),
        Request::Close(ksid) => Response::Status(close(network, site, ksid)),
    }
}

async fn open_connect(network: &Network, site: SiteIndex, open: Open) -> Response {
    let response = network.streams(|it, ledger| it.open(ledger, site, open));
    network.stream_joined.notify_waiters();
    if let Response::Stream {
        status: Status::Success,
        qos,
        ksid,
    } = &response
        && !network.state().streams.is_joined(*ksid)
        && network.strikes(site, Fault::BlocksFirstCaller)
    {
        let timeout = Duration::from_millis(qos.timeout_ms.into());
        if tokio::time::timeout(timeout, joined(network, *ksid))
            .await
            .is_err()
        {
            close(network, site, *ksid);
            return Response::Status(Status::Timeout);
        }
    }
    response
}

async fn joined(network: &Network, ksid: Uuid) {
    loop {
        let news = network.stream_joined.notified();
        if network.state().streams.is_joined(ksid) {
            return;
        }
        news.await;
    }
}

fn close(network: &Network, site: SiteIndex, ksid: Uuid) -> Status {
    network.streams(|it, ledger| it.close(ledger, site, ksid))
}
