//! One connection for each key. `docs/protocol.md` specifies it.
//!
//! After a renewal the connection stays open and silent. Either end closes it to ask for the next
//! key, and the caller calls whenever it has ended. A crash at either end therefore asks too.

use std::io;
use std::net::{self, Ipv4Addr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use rustls::{ConnectionCommon, Error as Tls};
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpStream, lookup_host};
use tokio::sync::mpsc::Receiver;
use tokio::time::{sleep, timeout};
use tokio_rustls::{TlsAcceptor, TlsConnector};
use zeroize::Zeroizing;

use crate::gate::{self, GATE_TIME};
use crate::hand_over::EXEC_TIME;
use crate::keeper::pause;
use crate::key::{KEY_LEN, Key};
use crate::log::{Log, say};
use crate::site::Site;
use crate::tunnel::{Tunnel, now};

const EXPORTER_LABEL: &[u8] = b"EXPORTER-qkdkem v1 wireguard";
const CONNECT_TIME: Duration = Duration::from_secs(3);
/// After this long without an acknowledgement, the other host counts as gone.
const SILENCE: Duration = Duration::from_secs(5);
/// The longest sleep. tokio's clock stops during a suspend, and a reload can bring a key forward.
const NAP: Duration = Duration::from_millis(250);

/// Calls the other end, for ever.
pub(crate) async fn call(tunnel: Arc<Tunnel>, address: String) {
    let (mut log, mut failures) = (Log::default(), 0_u32);
    loop {
        let began = now();
        let renewed = call_once(&tunnel, &address).await;
        let has_renewed = conclude(&tunnel, &mut log, began, renewed).await;
        failures = if has_renewed {
            0
        } else {
            failures.saturating_add(1)
        };
        sleep(pause(failures, now() - began)).await;
    }
}

/// Answers the peer's calls, for ever. A new call ends the last one, of which the peer has given up.
pub(crate) async fn listen(tunnel: Arc<Tunnel>, mut calls: Receiver<net::TcpStream>) {
    let (mut log, mut next) = (Log::default(), calls.recv().await);
    while let Some(stream) = next {
        let serve = async {
            let began = now();
            conclude(&tunnel, &mut log, began, answer(&tunnel, stream).await).await;
            std::future::pending().await
        };
        next = tokio::select! {
            call = calls.recv() => call,
            never = serve => never,
        };
    }
}

/// Logs how a renewal went. If it went well, this lasts until either end wants the next.
async fn conclude(
    tunnel: &Tunnel,
    log: &mut Log,
    began: Duration,
    renewed: Result<TcpStream>,
) -> bool {
    let (name, peer) = (&tunnel.name, &tunnel.peer);
    let renewed = renewed.with_context(|| format!("{name}: no new key for {peer:?}"));
    let Some(mut stream) = log.outcome(renewed) else {
        return false;
    };
    let time = (now() - began).as_millis();
    say(format_args!(
        "{name}: a new key for {peer:?} is in place, after {time} ms"
    ));
    loop {
        let left = tunnel.keeper().due_in(now());
        if left.is_zero() || timeout(left.min(NAP), stream.read_u8()).await.is_ok() {
            return true;
        }
    }
}

async fn call_once(tunnel: &Tunnel, address: &str) -> Result<TcpStream> {
    // No key is spent unless both ends can install it.
    let site = tunnel.tend().and_then(|()| tunnel.site())?;
    let mut stream = connect(address).await.with_context(|| {
        format!("cannot reach `qkdkem wireguard --listen` at {address}, outside the tunnel")
    })?;
    let pass_gate = async {
        gate::knock(&mut stream, &site).await?;
        let is_ready = stream.read_u8().await? != 0;
        ensure!(
            is_ready,
            "the other end cannot install one now; see its log"
        );
        Ok(())
    };
    within(GATE_TIME, pass_gate).await?;

    let renew = async {
        let connector = TlsConnector::from(site.credentials.client.clone());
        // An address is sent as no name at all.
        let connecting = connector.connect(Ipv4Addr::UNSPECIFIED.into(), stream);
        let mut tls = connecting.await.map_err(explain)?;
        let (key, agreed_at) = (export(tls.get_ref().1, &site)?, now());
        let has_dropped = tunnel.keeper().has_dropped_session();
        tls.write_u8(has_dropped.into()).await?;
        tls.flush().await?;
        let they_dropped = tls.read_u8().await.map_err(explain)? != 0;
        tunnel.keeper().install(&key, agreed_at, they_dropped)?;
        tls.write_u8(1).await?;
        tls.flush().await?;
        tunnel.keeper().confirm();
        Ok(tls.into_inner().0)
    };
    within(patience(tunnel, &site), renew).await
}

async fn answer(tunnel: &Tunnel, stream: net::TcpStream) -> Result<TcpStream> {
    let mut stream = TcpStream::from_std(stream)?;
    watch(&stream)?;
    let site = tunnel.tend().and_then(|()| tunnel.site());
    stream.write_u8(site.is_ok().into()).await?;
    let site = site?;

    let renew = async {
        let acceptor = TlsAcceptor::from(site.credentials.server.clone());
        let mut tls = acceptor.accept(stream).await.map_err(explain)?;
        let (key, agreed_at) = (export(tls.get_ref().1, &site)?, now());
        let they_dropped = tls.read_u8().await.map_err(explain)? != 0;
        let ended = tunnel.keeper().install(&key, agreed_at, they_dropped)?;
        tls.write_u8(ended.into()).await?;
        tls.flush().await?;
        tls.read_u8().await.map_err(explain)?;
        tunnel.keeper().confirm();
        Ok(tls.into_inner().0)
    };
    within(patience(tunnel, &site), renew).await
}

async fn connect(address: &str) -> Result<TcpStream> {
    let mut outcome = Err(anyhow!("the name has no address"));
    for address in lookup_host(address).await? {
        let connect = async { Ok(TcpStream::connect(address).await?) };
        outcome = within(CONNECT_TIME, connect).await;
        if outcome.is_ok() {
            break;
        }
    }
    let stream = outcome?;
    watch(&stream)?;
    Ok(stream)
}

/// Has the kernel end the connection if the other host has lost power or its link.
fn watch(stream: &TcpStream) -> io::Result<()> {
    let (socket, second) = (SockRef::from(stream), Duration::from_secs(1));
    let probes = TcpKeepalive::new().with_time(2 * second);
    socket.set_tcp_keepalive(&probes.with_interval(second))?;
    socket.set_tcp_user_timeout(Some(SILENCE))?;
    stream.set_nodelay(true)
}

/// Each end waits for its KME, and then for its target.
fn patience(tunnel: &Tunnel, site: &Site) -> Duration {
    let has_interface = tunnel.keeper().public_keys().is_some();
    let target = if has_interface {
        SILENCE
    } else {
        2 * EXEC_TIME
    };
    2 * site.settings.timeout + target
}

async fn within<T>(time: Duration, work: impl Future<Output = Result<T>>) -> Result<T> {
    let outcome = timeout(time, work).await;
    outcome.map_err(|_| anyhow!("no answer within {time:?}"))?
}

fn export<Side>(tls: &ConnectionCommon<Side>, site: &Site) -> Result<Key> {
    let mut bytes = Zeroizing::new(vec![0; KEY_LEN]);
    tls.export_keying_material(&mut bytes[..], EXPORTER_LABEL, Some(&site.context))?;
    let key = Key::new(&bytes);
    zeroize::zeroize_stack::<{ 32 << 10 }>();
    Ok(key)
}

/// Says what a failed handshake means here.
fn explain(error: io::Error) -> anyhow::Error {
    match error.get_ref().and_then(|it| it.downcast_ref()) {
        Some(Tls::Other(supply)) => anyhow!("{supply}"),
        Some(Tls::InvalidCertificate(_)) => anyhow!(error).context("another has taken its place"),
        _ => anyhow!(error).context(
            "the other end broke off, as it does if it gets no key or the two KMEs gave different \
             keys; its log has the cause",
        ),
    }
}
