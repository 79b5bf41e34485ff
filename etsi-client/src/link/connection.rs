//! One TCP or TLS connection to a KME. It carries 004's calls, and describes the link for both APIs.

use std::io;
use std::mem::MaybeUninit;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustls::ClientConfig;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpStream, lookup_host};
use tokio::runtime::Handle;
use tokio::task::spawn_blocking;
use tokio::time::timeout_at;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use zeroize::Zeroize;

use super::failure::{Stage, explain, timed_out, unreachable};
use super::target::Target;
use crate::Error;
use crate::tls::{CertificateInfo, ClientAuth, Remote};

/// What a new connection showed, for diagnosis.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LinkInfo {
    /// The address that answered.
    pub remote: SocketAddr,
    /// How long TCP took to connect: one round trip.
    pub round_trip: Duration,
    /// The TLS version, such as `TLSv1_3`; `None` without TLS.
    pub protocol: Option<&'static str>,
    /// The key exchange group, such as `X25519MLKEM768`.
    pub group: Option<&'static str>,
    /// The KME's certificate.
    pub certificate: Option<CertificateInfo>,
    /// Whether the KME asked for our certificate, and we could present it.
    pub sent_certificate: bool,
}

pub(crate) trait Io: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Io for T {}

enum Stream {
    Plain(TcpStream),
    Tls(Box<TlsStream<TcpStream>>),
}

/// Where and how to connect.
#[derive(Clone)]
pub(crate) struct Dialer {
    pub(crate) target: Target,
    pub(crate) tls: Option<Arc<ClientConfig>>,
    /// Who signs for us, unless we hold the key.
    pub(crate) remote: Option<Arc<Remote>>,
}

impl Dialer {
    /// Runs a TLS handshake until `deadline`, and says what became of our certificate in it. `step`
    /// is what the KME has failed to do if time runs out.
    pub(crate) async fn handshake<T: Send + 'static>(
        &self,
        handshake: impl Future<Output = T> + Send + 'static,
        step: &str,
        deadline: Instant,
    ) -> (Result<T, Error>, ClientAuth) {
        let handshake = ClientAuth::observe(timeout_at(deadline.into(), handshake));
        let (outcome, auth) = match &self.remote {
            None => handshake.await,
            // rustls waits for a signature in the middle of a poll, which would stall every other task.
            Some(remote) => {
                let apart = spawn_blocking(|| Handle::current().block_on(handshake));
                match timeout_at(deadline.into(), apart).await {
                    Ok(Ok(ended)) => ended,
                    _ if remote.is_busy() => {
                        let cause = "the token with our key for the KME did not sign in time";
                        let fix = "check the token, or allow a longer timeout";
                        return (Err(Error::config(cause, fix)), ClientAuth::Sent);
                    }
                    _ => return (Err(timed_out(&self.target, step)), ClientAuth::NotAsked),
                }
            }
        };
        (outcome.map_err(|_| timed_out(&self.target, step)), auth)
    }

    pub(crate) async fn open(&self, deadline: Instant) -> Result<Connection, Error> {
        let target = &self.target;
        let remotes = resolve(target, deadline).await?;
        let (tcp, remote, round_trip) = connect(target, &remotes, deadline).await?;
        let (stream, auth) = match &self.tls {
            None => (Stream::Plain(tcp), ClientAuth::NotAsked),
            Some(config) => {
                let handshake =
                    TlsConnector::from(config.clone()).connect(target.host.clone(), tcp);
                let step = "finish the TLS handshake";
                let (stream, auth) = self.handshake(handshake, step, deadline).await;
                let stream = stream?.map_err(|e| explain(target, &e, Stage::Connecting(auth)))?;
                (Stream::Tls(Box::new(stream)), auth)
            }
        };
        let session = match &stream {
            Stream::Plain(_) => None,
            Stream::Tls(tls) => Some(tls.get_ref().1),
        };
        let info = LinkInfo {
            remote,
            round_trip,
            protocol: session.and_then(|s| s.protocol_version()?.as_str()),
            group: session.and_then(|s| s.negotiated_key_exchange_group()?.name().as_str()),
            certificate: session
                .and_then(|s| CertificateInfo::from_der(s.peer_certificates()?.first()?)),
            sent_certificate: auth == ClientAuth::Sent,
        };
        Ok(Connection {
            stream,
            auth,
            info,
            has_answered: false,
        })
    }
}

pub(crate) struct Connection {
    stream: Stream,
    auth: ClientAuth,
    pub(crate) info: LinkInfo,
    pub(crate) has_answered: bool,
}

impl Connection {
    pub(crate) fn io(&mut self) -> &mut dyn Io {
        match &mut self.stream {
            Stream::Plain(tcp) => tcp,
            Stream::Tls(tls) => tls,
        }
    }

    /// Whether the KME has neither closed it nor sent anything unasked. This asks the kernel:
    /// a runtime that has been idle would not know yet.
    pub(crate) fn is_quiet(&self) -> bool {
        let tcp = match &self.stream {
            Stream::Plain(tcp) => tcp,
            Stream::Tls(tls) => tls.get_ref().0,
        };
        let peeked = socket2::SockRef::from(tcp).peek(&mut [MaybeUninit::uninit()]);
        peeked.is_err_and(|e| e.kind() == io::ErrorKind::WouldBlock)
    }

    /// Whether TLS holds neither unread data nor a close_notify.
    pub(crate) fn is_drained(&mut self) -> bool {
        let Stream::Tls(tls) = &mut self.stream else {
            return true;
        };
        let state = tls.get_mut().1.process_new_packets();
        state.is_ok_and(|state| state.plaintext_bytes_to_read() == 0 && !state.peer_has_closed())
    }

    /// Wipes the last plaintext, which rustls decrypted in place in the buffer that it reads into.
    pub(crate) fn wipe(&mut self) {
        struct Wiper;

        impl io::Read for Wiper {
            fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
                buffer.zeroize();
                Err(io::ErrorKind::WouldBlock.into())
            }
        }

        if let Stream::Tls(tls) = &mut self.stream {
            let _ = tls.get_mut().1.read_tls(&mut Wiper);
        }
    }

    /// Says why an exchange broke off.
    pub(crate) fn explain(&mut self, target: &Target, error: &io::Error) -> Error {
        let stage = match self.has_answered {
            true => Stage::Reused,
            false => Stage::FirstRequest(self.auth),
        };
        // If our write failed first, an alert that refuses our certificate is still unread.
        if let Stream::Tls(tls) = &mut self.stream {
            let (tcp, session) = tls.get_mut();
            let _ = session.read_tls(&mut &*socket2::SockRef::from(&*tcp));
            if let Err(alert @ rustls::Error::AlertReceived(_)) = session.process_new_packets() {
                return explain(target, &alert, stage);
            }
        }
        explain(target, error, stage)
    }
}

/// The IP addresses of the host.
pub(crate) async fn resolve(target: &Target, deadline: Instant) -> Result<Vec<SocketAddr>, Error> {
    let host = target.host.to_str();
    let remotes = timeout_at(deadline.into(), lookup_host((&*host, target.port)))
        .await
        .map_err(|_| timed_out(target, "get its name resolved"))?
        .map_err(|e| unreachable(target, e, "check the host name and this machine's DNS"))?;
    Ok(remotes.filter(|it| target.may_be_at(it.ip())).collect())
}

/// Tries each IP address, giving each its share of the time. Also returns how long the last took.
pub(crate) async fn connect(
    target: &Target,
    remotes: &[SocketAddr],
    deadline: Instant,
) -> Result<(TcpStream, SocketAddr, Duration), Error> {
    let mut failure = unreachable(target, "its name has no address", "check the host name");
    for (at, &remote) in remotes.iter().enumerate() {
        let started = Instant::now();
        let limit = share(deadline, remotes.len() - at);
        failure = match timeout_at(limit.into(), TcpStream::connect(remote)).await {
            Ok(Ok(tcp)) => {
                // Failing to set this costs only time.
                let _ = tcp.set_nodelay(true);
                return Ok((tcp, remote, started.elapsed()));
            }
            Ok(Err(e)) => explain(target, &e, Stage::Connecting(ClientAuth::NotAsked)),
            Err(_) => timed_out(target, "accept a connection"),
        };
    }
    Err(failure)
}

/// The end of the first of `parts` equal shares of the time until `deadline`.
pub(super) fn share(deadline: Instant, parts: usize) -> Instant {
    let now = Instant::now();
    now + deadline.saturating_duration_since(now) / parts.try_into().unwrap_or(u32::MAX)
}
