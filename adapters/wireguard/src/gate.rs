//! The challenge that each end must sign before TLS begins.
//!
//! TLS spends the key on its hellos, before either end has proved who it is. With the challenges first,
//! neither spends one unless its peer is there, and a stranger reaches nothing that waits.

use std::collections::{HashMap, VecDeque};
use std::net::{self, IpAddr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc::Sender;
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};

use crate::log::say;
use crate::site::Site;
use crate::tunnel::{Tunnel, now};

/// How the challenges to the caller and to the listener begin. Nothing else that an admission key
/// signs begins like either.
const CALL: &[u8; 24] = b"qkdkem v1 wireguard call";
const WAIT: &[u8; 24] = b"qkdkem v1 wireguard wait";
/// How long either end waits for the other's part.
pub(crate) const GATE_TIME: Duration = Duration::from_secs(5);
/// The most connections that have not signed yet. This fits the usual limit on open files.
const MAX_WAITING: usize = 512;

/// The caller's part.
pub(crate) async fn knock(stream: &mut TcpStream, site: &Site) -> Result<()> {
    let proved = prove(stream, CALL, site).await;
    proved.context("the other end has sent no challenge; see its log")?;
    let is_peer = challenge(stream, WAIT, site).await.context(
        "the other end has refused this one; check this site's card there, and --peer and \
         --public-key at both ends, or without an interface that both name the same port",
    )?;
    ensure!(
        is_peer,
        "its admission key is not the one listed here; give its card to `qkdkem peer add`"
    );
    Ok(())
}

/// Passes on the connections that the peer has made.
pub(crate) async fn guard(
    tunnel: Arc<Tunnel>,
    listener: net::TcpListener,
    calls: Sender<net::TcpStream>,
) {
    let Ok(listener) = TcpListener::from_std(listener) else {
        return;
    };
    let mut waiting = VecDeque::<(IpAddr, JoinHandle<()>)>::new();
    loop {
        let Ok((stream, from)) = listener.accept().await else {
            // Out of descriptors, most likely.
            make_room(&mut waiting).await;
            sleep(Duration::from_millis(1)).await;
            continue;
        };
        waiting.retain(|(_, task)| !task.is_finished());
        if waiting.len() >= MAX_WAITING {
            make_room(&mut waiting).await;
        }
        let (tunnel, calls) = (tunnel.clone(), calls.clone());
        let task = async move {
            if let Ok(Ok(stream)) = timeout(GATE_TIME, admit(stream, from, &tunnel)).await {
                let _ = calls.send(stream).await;
            }
        };
        waiting.push_back((source(from.ip()), tokio::spawn(task)));
    }
}

/// Whoever has one IPv6 address has its whole /64.
fn source(address: IpAddr) -> IpAddr {
    match address.to_canonical() {
        IpAddr::V6(address) => IpAddr::V6((address.to_bits() >> 64 << 64).into()),
        address => address,
    }
}

/// Closes the oldest connection of the source that has the most, so a flood pushes out only itself.
async fn make_room(waiting: &mut VecDeque<(IpAddr, JoinHandle<()>)>) {
    let mut counts = HashMap::<_, usize>::new();
    for (source, _) in &*waiting {
        *counts.entry(*source).or_default() += 1;
    }
    let most = counts.values().max();
    let oldest = waiting.iter().position(|(it, _)| counts.get(it) == most);
    if let Some((_, task)) = oldest.and_then(|at| waiting.remove(at)) {
        task.abort();
        let _ = task.await;
    }
}

/// The listener's part.
async fn admit(mut stream: TcpStream, from: SocketAddr, tunnel: &Tunnel) -> Result<net::TcpStream> {
    let site = tunnel.site()?;
    let is_peer = challenge(&mut stream, CALL, &site).await?;

    // Anyone can cause this line, so there is one a minute.
    static QUIET_UNTIL: AtomicU64 = AtomicU64::new(0);
    let (now, peer) = (now().as_secs(), &tunnel.peer);
    let take_turn = |until| (now >= until).then_some(now + 60);
    if !is_peer
        && QUIET_UNTIL
            .fetch_update(Relaxed, Relaxed, take_turn)
            .is_ok()
    {
        say(format_args!(
            "refused a call from {from}; if that is {peer:?}, check its card here, and --peer and \
             --public-key at both ends"
        ));
    }
    ensure!(is_peer, "not the peer");
    prove(&mut stream, WAIT, &site).await?;
    Ok(stream.into_std()?)
}

/// Says whether the other end has signed a new challenge as the peer.
async fn challenge(stream: &mut TcpStream, role: &[u8; 24], site: &Site) -> Result<bool> {
    let (mut nonce, mut signature) = ([0; 32], [0; 64]);
    aws_lc_rs::rand::fill(&mut nonce).ok().context("no nonce")?;
    let challenge = [&role[..], &nonce].concat();
    stream.write_all(&challenge).await?;
    stream.read_exact(&mut signature).await?;
    let message = [&challenge[..], &site.context].concat();
    Ok(site.credentials.peer.have_signed(&message, &signature))
}

/// Signs the other end's challenge, if it is one for this role.
async fn prove(stream: &mut TcpStream, role: &[u8; 24], site: &Site) -> Result<()> {
    let mut challenge = [0; 24 + 32];
    stream.read_exact(&mut challenge).await?;
    ensure!(challenge.starts_with(role), "it is not `qkdkem wireguard`");
    let message = [&challenge[..], &site.context].concat();
    let signature = site.credentials.signer.sign(&message)?;
    Ok(stream.write_all(&signature).await?)
}
