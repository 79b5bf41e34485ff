//! One connection to a KME: the TLS handshake, who is calling, and then the API's own server.

mod etsi004;
mod etsi014;
mod folding;

use std::{io, sync::Arc, time::Duration};

use rustls::NamedGroup;
use tokio::net::TcpStream;

use crate::{
    Api, Fault,
    ledger::SiteIndex,
    network::{InUse, Network, pause},
    tls::{Caller, Tls},
};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(30);
/// The most that a KME reads of a hello under [`Fault::HangsOnLargeHello`].
const SMALL_HELLO: u16 = 1024;

pub(crate) async fn serve(
    mut stream: TcpStream,
    api: Api,
    network: Arc<Network>,
    site: SiteIndex,
    tls: Arc<Tls>,
) -> io::Result<()> {
    stream.set_nodelay(true)?;
    let delay = {
        let kme = &mut network.state().ledger.kmes[site];
        kme.counts.connections += 1;
        kme.connection_delay
    };
    let Some(_open) = InUse::connection(&network, site) else {
        return Ok(());
    };
    let minds_size = network.has(site, Fault::HangsOnLargeHello);
    let is_too_large =
        minds_size && api != Api::Etsi004Tcp && hello_len(&stream).await? > SMALL_HELLO;
    if network.strikes(site, Fault::Silent)
        || (is_too_large && network.strikes(site, Fault::HangsOnLargeHello))
    {
        return tokio::io::copy(&mut stream, &mut tokio::io::sink())
            .await
            .map(drop);
    }
    pause(delay).await;
    if api == Api::Etsi004Tcp {
        return etsi004::serve(stream, &network, site, Caller::Local).await;
    }

    let acceptor = match network.strikes(site, Fault::Tls12Only) {
        true => &tls.tls12_acceptor,
        false => &tls.acceptor,
    };
    let handshake = acceptor.accept(stream).into_fallible();
    let stream = match tokio::time::timeout(HANDSHAKE_TIMEOUT, handshake).await? {
        Ok(stream) => stream,
        Err((error, mut stream)) => {
            // Closing with bytes unread would reset the connection, and the alert could be lost.
            let mut sink = tokio::io::sink();
            let rest = tokio::io::copy(&mut stream, &mut sink);
            let _ = tokio::time::timeout(HANDSHAKE_TIMEOUT, rest).await;
            return Err(error);
        }
    };
    let session = stream.get_ref().1;
    let group = session
        .negotiated_key_exchange_group()
        .map(|group| group.name());
    if group == Some(NamedGroup::X25519MLKEM768) {
        network.state().ledger.kmes[site]
            .counts
            .post_quantum_connections += 1;
    }
    let sae_id = tls.caller(session.peer_certificates().unwrap_or_default());
    let is_caller = |&site: &SiteIndex| Some(&network.spec.sites[site].sae_id) == sae_id.as_ref();
    let (site, caller) = match network.sites_at(site).find(is_caller) {
        Some(site) => (site, Caller::Local),
        None if sae_id.is_some() => (site, Caller::Foreign),
        None => (site, Caller::Untrusted),
    };
    match api {
        Api::Etsi014 => etsi014::serve(stream, &network, site, caller).await,
        _ => etsi004::serve(stream, &network, site, caller).await,
    }
}

/// The length that the first TLS record claims. It is left unread.
async fn hello_len(stream: &TcpStream) -> io::Result<u16> {
    let mut header = [0; 5];
    stream.peek(&mut header).await?;
    Ok(u16::from_be_bytes([header[3], header[4]]))
}
