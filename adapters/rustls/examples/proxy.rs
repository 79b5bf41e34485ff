//! A reverse proxy that takes only QKD handshakes, and prints a line of JSON for each connection.
//!
//! Usage: proxy SETTINGS CERT KEY LISTEN BACKEND

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use nix::sys::signal::{SigSet, Signal};
use qkdkem_rustls::Qkd;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use serde_json::{Value, json};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;

/// Each handshake that waits for a key takes one of tokio's 512 blocking threads.
const MAX_CONNECTIONS: usize = 256;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(30);

fn main() -> Result<()> {
    let args: Vec<_> = std::env::args().skip(1).collect();
    let [settings, cert, key, listen, backend] = &args[..] else {
        bail!("usage: proxy SETTINGS CERT KEY LISTEN BACKEND");
    };
    let backend = backend.parse().context("BACKEND must be IP:PORT")?;
    let chain = CertificateDer::pem_file_iter(cert).and_then(Iterator::collect);
    let key = PrivateKeyDer::from_pem_file(key).context("cannot read KEY")?;

    let qkd = Arc::new(Qkd::load(settings)?);
    let config = qkd
        .server_builder()
        .with_no_client_auth()
        .with_single_cert(chain.context("cannot read CERT")?, key)?;

    // Blocked before any thread starts, so that they arrive only at `wait` below.
    let signals = SigSet::from_iter([Signal::SIGINT, Signal::SIGTERM]);
    signals.thread_block()?;
    let runtime = tokio::runtime::Runtime::new()?;
    let listener = runtime.block_on(TcpListener::bind(listen))?;
    eprintln!("listening on {}", listener.local_addr()?);
    runtime.spawn(serve(listener, Arc::new(config).into(), qkd, backend));
    signals.wait()?;
    // Dropping the runtime drops its tasks and so `qkd`, which writes out the audit log.
    Ok(())
}

async fn serve(listener: TcpListener, acceptor: TlsAcceptor, qkd: Arc<Qkd>, backend: SocketAddr) {
    let places = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    while let Ok(place) = places.clone().acquire_owned().await {
        let (client, address) = match listener.accept().await {
            Ok(accepted) => accepted,
            Err(error) => {
                eprintln!("cannot accept a connection: {error}");
                sleep(Duration::from_millis(100)).await;
                continue;
            }
        };
        let (acceptor, qkd) = (acceptor.clone(), qkd.clone());
        tokio::spawn(async move {
            let mut record = json!({ "client": address.to_string() });
            if let Err(error) = relay(client, acceptor, &qkd, backend, &mut record).await {
                record["error"] = format!("{error:#}").into();
            }
            println!("{record}");
            drop(place);
        });
    }
}

async fn relay(
    client: TcpStream,
    acceptor: TlsAcceptor,
    qkd: &Qkd,
    backend: SocketAddr,
    record: &mut Value,
) -> Result<()> {
    let started = Instant::now();
    let client = timeout(HANDSHAKE_TIMEOUT, acceptor.accept(client)).await??;
    record["handshake_us"] = json!(started.elapsed().as_micros());
    let group = client.get_ref().1.negotiated_key_exchange_group();
    record["group"] = group.and_then(|it| qkd.group_name(it.name())).into();

    let backend = TcpStream::connect(backend).await;
    let (from_backend, to_backend) = backend.context("cannot reach BACKEND")?.into_split();
    let (from_client, to_client) = tokio::io::split(client);
    let (mut received, mut sent) = (0, 0);
    let result = tokio::try_join!(
        copy(from_client, to_backend, &mut received),
        copy(from_backend, to_client, &mut sent),
    );
    record["bytes_received"] = received.into();
    record["bytes_sent"] = sent.into();
    result.map(drop)
}

/// Unlike `tokio::io::copy`, this has a count also for a connection that breaks.
async fn copy(
    mut from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
    count: &mut usize,
) -> Result<()> {
    let mut buffer = vec![0; 16 << 10];
    while let len @ 1.. = from.read(&mut buffer).await? {
        to.write_all(&buffer[..len]).await?;
        to.flush().await?;
        *count += len;
    }
    // The other end may have gone already, having read all that it wanted.
    let _ = to.shutdown().await;
    Ok(())
}
