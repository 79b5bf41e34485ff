//! A loopback port of a KME, which can go down and come back.

use std::{
    io,
    net::{Ipv4Addr, Shutdown, SocketAddr},
    sync::Arc,
    time::Duration,
};

use socket2::{Domain, Socket, Type};
use tokio::{net::TcpListener, sync::watch};

use crate::{
    Api,
    ledger::SiteIndex,
    network::{Network, pause},
    server,
    tls::Tls,
};

const BACKLOG: i32 = 1024;
const ACCEPT_RETRY: Duration = Duration::from_millis(10);

pub(crate) struct Port {
    pub(crate) api: Api,
    pub(crate) address: SocketAddr,
    socket: Socket,
    /// Whether it is listening. Every change, even to the same value, ends its connections.
    up: watch::Sender<bool>,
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
                // `accept` fails if we are out of descriptors, or the socket has just been shut
                // down.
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
            let served = server::serve(stream, self.api, network.clone(), site, tls.clone());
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
