//! A loopback port of a KME, which can go down and come back.

use std::{
    io,
    net::{Ipv4Addr, Shutdown, SocketAddr},
    sync::Arc,
    time::Duration,
};

use rustls::NamedGroup;
use socket2::{Domain, Socket, Type};
use tokio::{
    net::{TcpListener, TcpStream},
    sync::watch,
};

use crate::{
    Api, Fault, etsi004, etsi014,
    ledger::SiteIndex,
    limit::InUse,
    network::{Network, pause},
    tls::Tls,
};

const BACKLOG: i32 = 1024;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(30);
const ACCEPT_RETRY: Duration = Duration::from_millis(10);

pub(crate) struct Port {
    pub(crate) api: Api,
    pub(crate) address: SocketAddr,
    socket: Socket,
    /// Whether it is listening. Every change, even to the same value, ends its connections.
    up: watch::Sender<bool>,
}

/// Who is at the other end of a connection.
#[derive(Clone, Copy, Eq, PartialEq)]
pub(crate) enum Caller {
    /// The SAE of this KME.
    Local,
    /// Someone else with a certificate from our CA.
    Foreign,
    /// Someone whose certificate is not trusted.
    Untrusted,
}

impl Port {
    pub(crate) fn bind(api: Api, port: u16) -> io::Result<Self> {
        let bind = |address: SocketAddr| {
            let socket = Socket::new(Domain::IPV4, Type::STREAM, None)?;
            socket.set_reuse_address(true)?;
            socket.bind(&address.into())?;
            io::Result::Ok(socket)
        };
        // Linux lets a socket that stops listening keep its port only if it asked for it by number.
        let chooser = bind((Ipv4Addr::LOCALHOST, port).into())?;
        let address = chooser
            .local_addr()?
            .as_socket()
            .ok_or(io::ErrorKind::AddrNotAvailable)?;
        let socket = bind(address)?;
        socket.set_nonblocking(true)?;
        socket.listen(BACKLOG)?;
        Ok(Self {
            api,
            address,
            socket,
            up: watch::Sender::new(true),
        })
    }

    /// Starts or stops listening. New connections see the change as soon as this returns.
    pub(crate) fn set_up(&self, up: bool) -> io::Result<()> {
        if up != *self.up.borrow() {
            match up {
                true => self.socket.listen(BACKLOG)?,
                false => self.socket.shutdown(Shutdown::Read)?,
            }
            self.up.send_replace(up);
        }
        Ok(())
    }

    pub(crate) fn close_connections(&self) {
        self.up.send_modify(|_| ());
    }

    pub(crate) async fn serve(
        self: Arc<Self>,
        network: Arc<Network>,
        site: SiteIndex,
        tls: Arc<Tls>,
    ) {
        let mut changes = self.up.subscribe();
        loop {
            if !*changes.borrow_and_update() {
                let _ = changes.changed().await;
                continue;
            }
            tokio::select! {
                biased;
                _ = changes.changed() => {}
                // Out of descriptors, or shut down a moment before we were told.
                _ = self.accept(&network, site, &tls) => pause(ACCEPT_RETRY).await,
            }
        }
    }

    async fn accept(
        &self,
        network: &Arc<Network>,
        site: SiteIndex,
        tls: &Arc<Tls>,
    ) -> io::Result<()> {
        let listener = TcpListener::from_std(self.socket.try_clone()?.into())?;
        loop {
            let (stream, _) = listener.accept().await?;
            let mut changes = self.up.subscribe();
            let served = connection(stream, self.api, network.clone(), site, tls.clone());
            tokio::spawn(async move {
                // A client that breaks off or talks nonsense loses its connection and no more.
                tokio::select! {
                    biased;
                    _ = changes.changed() => {}
                    _ = served => {}
                }
            });
        }
    }
}

async fn connection(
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
    if network.strikes(site, Fault::Silent) {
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
