//! A rustls client and server at a lab's hosts.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::sync::Arc;

use qkdkem_rustls::Qkd;
use qkdkem_tests::Host;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{
    ClientConfig, ClientConnection, ConfigBuilder, HandshakeKind, RootCertStore, ServerConfig,
    StreamOwned, WantsVerifier,
};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpListener;
use tokio::runtime::{Builder, Runtime};
use tokio_rustls::TlsAcceptor;

pub(crate) const REQUEST: &[u8] = b"GET / HTTP/1.0\r\n\r\n";
pub(crate) const RESPONSE: &[u8] = b"HTTP/1.0 200 OK\r\nContent-Length: 2\r\n\r\nok";

pub(crate) type Connection = StreamOwned<ClientConnection, TcpStream>;

pub(crate) fn qkd(host: &Host) -> Qkd {
    Qkd::load(host.settings()).unwrap()
}

pub(crate) fn client(
    builder: ConfigBuilder<ClientConfig, WantsVerifier>,
    host: &Host,
) -> Arc<ClientConfig> {
    let mut roots = RootCertStore::empty();
    let ca = CertificateDer::from_pem_file(host.site.ca()).unwrap();
    roots.add(ca).unwrap();
    Arc::new(builder.with_root_certificates(roots).with_no_client_auth())
}

pub(crate) fn server(
    builder: ConfigBuilder<ServerConfig, WantsVerifier>,
    host: &Host,
) -> ServerConfig {
    let cert = CertificateDer::from_pem_file(host.site.server_cert()).unwrap();
    let key = PrivateKeyDer::from_pem_file(host.site.server_key()).unwrap();
    let builder = builder.with_no_client_auth();
    builder.with_single_cert(vec![cert], key).unwrap()
}

/// Makes a client's hello, and sends it nowhere.
pub(crate) fn begin(config: &Arc<ClientConfig>) -> Result<ClientConnection, rustls::Error> {
    ClientConnection::new(config.clone(), Ipv4Addr::LOCALHOST.into())
}

/// Makes a handshake with a loopback port.
pub(crate) fn connect(config: &Arc<ClientConfig>, port: u16) -> io::Result<Connection> {
    let mut tls = begin(config).map_err(io::Error::other)?;
    let mut socket = TcpStream::connect((Ipv4Addr::LOCALHOST, port))?;
    socket.set_nodelay(true)?;
    tls.complete_io(&mut socket)?;
    Ok(StreamOwned::new(tls, socket))
}

pub(crate) fn get_page(connection: &mut Connection) -> io::Result<()> {
    connection.write_all(REQUEST)?;
    let mut status = [0; 12];
    connection.read_exact(&mut status)?;
    assert_eq!(&status, b"HTTP/1.0 200");
    Ok(())
}

/// Gets a page on a new connection, and says whether that resumed a session.
pub(crate) fn fetch(config: &Arc<ClientConfig>, port: u16) -> io::Result<bool> {
    let mut connection = connect(config, port)?;
    get_page(&mut connection)?;
    Ok(connection.conn.handshake_kind() == Some(HandshakeKind::Resumed))
}

/// A tokio-rustls server with one worker thread, which answers each request with [`RESPONSE`].
pub(crate) struct Server {
    pub(crate) port: u16,
    _runtime: Runtime,
}

impl Server {
    pub(crate) fn start(config: ServerConfig) -> Self {
        let mut builder = Builder::new_multi_thread();
        let runtime = builder.worker_threads(1).enable_io().build().unwrap();
        let listener = runtime.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
        let port = listener.local_addr().unwrap().port();
        let acceptor = TlsAcceptor::from(Arc::new(config));
        runtime.spawn(async move {
            while let Ok((socket, _)) = listener.accept().await {
                tokio::spawn(answer(acceptor.clone(), socket));
            }
        });
        Self {
            port,
            _runtime: runtime,
        }
    }
}

async fn answer(acceptor: TlsAcceptor, socket: tokio::net::TcpStream) -> io::Result<()> {
    socket.set_nodelay(true)?;
    let mut lines = BufReader::new(acceptor.accept(socket).await?).lines();
    while lines.next_line().await?.is_some_and(|it| !it.is_empty()) {}
    lines.get_mut().write_all(RESPONSE).await?;
    lines.get_mut().shutdown().await
}
