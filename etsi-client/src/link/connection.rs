//! One connection to a KME, and what its failures mean.

use std::io;
use std::mem::MaybeUninit;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustls::{AlertDescription as Alert, CertificateError, ClientConfig};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpStream, lookup_host};
use tokio::time::timeout_at;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use zeroize::Zeroize;

use super::{Target, share};
use crate::error::quote;
use crate::tls::CertificateInfo;
use crate::{Error, ErrorKind};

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
}

pub(crate) trait Io: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Io for T {}

enum Stream {
    Plain(TcpStream),
    Tls(Box<TlsStream<TcpStream>>),
}

pub(super) struct Connection {
    stream: Stream,
    remote: SocketAddr,
    round_trip: Duration,
    /// How many requests it has answered.
    pub(super) served: u64,
    pub(super) idle_since: Instant,
}

impl Connection {
    pub(super) async fn open(
        target: &Target,
        tls: Option<&Arc<ClientConfig>>,
        deadline: Instant,
    ) -> Result<Self, Error> {
        let (tcp, remote, round_trip) = connect(target, deadline).await?;
        let stream = match tls {
            None => Stream::Plain(tcp),
            Some(config) => {
                let handshake =
                    TlsConnector::from(config.clone()).connect(target.host.clone(), tcp);
                let stream = timeout_at(deadline.into(), handshake)
                    .await
                    .map_err(|_| timed_out(target, "finish the TLS handshake"))?
                    .map_err(|e| explain(target, &e, true))?;
                Stream::Tls(Box::new(stream))
            }
        };
        Ok(Self {
            stream,
            remote,
            round_trip,
            served: 0,
            idle_since: Instant::now(),
        })
    }

    pub(super) fn io(&mut self) -> &mut dyn Io {
        match &mut self.stream {
            Stream::Plain(tcp) => tcp,
            Stream::Tls(tls) => tls,
        }
    }

    /// Whether the KME has neither closed it nor sent anything unasked. This asks the kernel:
    /// a runtime that has been idle would not know yet.
    pub(super) fn is_quiet(&self) -> bool {
        let tcp = match &self.stream {
            Stream::Plain(tcp) => tcp,
            Stream::Tls(tls) => tls.get_ref().0,
        };
        let peeked = socket2::SockRef::from(tcp).peek(&mut [MaybeUninit::uninit()]);
        peeked.is_err_and(|e| e.kind() == io::ErrorKind::WouldBlock)
    }

    /// Whether TLS holds neither unread data nor a close_notify.
    pub(super) fn is_drained(&mut self) -> bool {
        let Stream::Tls(tls) = &mut self.stream else {
            return true;
        };
        let state = tls.get_mut().1.process_new_packets();
        state.is_ok_and(|state| state.plaintext_bytes_to_read() == 0 && !state.peer_has_closed())
    }

    /// rustls decrypts in place, in the buffer that it offers to the next read.
    pub(super) fn wipe(&mut self) {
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
    pub(super) fn explain(&mut self, target: &Target, error: &io::Error) -> Error {
        // In TLS 1.3 a refusal of our certificate comes after the handshake. If our write failed
        // first, the alert is still unread.
        if let Stream::Tls(tls) = &mut self.stream {
            let (tcp, session) = tls.get_mut();
            let _ = session.read_tls(&mut &*socket2::SockRef::from(&*tcp));
            if let Err(alert @ rustls::Error::AlertReceived(_)) = session.process_new_packets() {
                let error = explain_tls(target, &alert);
                let unserved = self.served == 0 && error.kind() == ErrorKind::Refused;
                return error.spent(!unserved);
            }
        }
        explain(target, error, self.served == 0).spent(true)
    }

    pub(super) fn info(&self) -> LinkInfo {
        let session = match &self.stream {
            Stream::Plain(_) => None,
            Stream::Tls(tls) => Some(tls.get_ref().1),
        };
        LinkInfo {
            remote: self.remote,
            round_trip: self.round_trip,
            protocol: session.and_then(|s| s.protocol_version()?.as_str()),
            group: session.and_then(|s| s.negotiated_key_exchange_group()?.name().as_str()),
            certificate: session
                .and_then(|s| CertificateInfo::from_der(s.peer_certificates()?.first()?)),
        }
    }
}

/// Tries each IP address of the host, giving each its share of the time.
async fn connect(
    target: &Target,
    deadline: Instant,
) -> Result<(TcpStream, SocketAddr, Duration), Error> {
    let unreachable = |cause: &dyn std::fmt::Display, fix| {
        Error::new(
            ErrorKind::Unreachable,
            format_args!("cannot reach the KME at {target}: {cause}"),
            fix,
        )
    };
    let host = target.host.to_str();
    let remotes: Vec<_> = timeout_at(deadline.into(), lookup_host((&*host, target.port)))
        .await
        .map_err(|_| timed_out(target, "get its name resolved"))?
        .map_err(|e| unreachable(&e, "check the host name and this machine's DNS"))?
        .collect();

    let mut failure = unreachable(&"its name has no address", "check the host name");
    for (at, &remote) in remotes.iter().enumerate() {
        let started = Instant::now();
        let limit = share(deadline, remotes.len() - at);
        failure = match timeout_at(limit.into(), TcpStream::connect(remote)).await {
            Ok(Ok(tcp)) => {
                // Failing to set this costs only time.
                let _ = tcp.set_nodelay(true);
                return Ok((tcp, remote, started.elapsed()));
            }
            Ok(Err(e)) => unreachable(
                &e,
                "check the address and port, and that the KME is running",
            ),
            Err(_) => timed_out(target, "accept a connection"),
        };
    }
    Err(failure)
}

pub(super) fn timed_out(target: &Target, step: &str) -> Error {
    Error::new(
        ErrorKind::Timeout,
        format_args!("the KME at {target} did not {step} in time"),
        "check the KME and the network to it, or allow a longer timeout",
    )
}

fn explain(target: &Target, error: &io::Error, fresh: bool) -> Error {
    if let Some(tls) = error.get_ref().and_then(|inner| inner.downcast_ref()) {
        return explain_tls(target, tls);
    }
    let fix = match (fresh, target.tls) {
        (true, true) => {
            "check that it is running and accepts our client certificate, and read its log"
        }
        (true, false) => "check that it is running and does not expect TLS, and read its log",
        (false, _) => "check that it is running, and read its log",
    };
    let cause = format_args!(
        "the KME at {target} closed the connection without a full reply ({})",
        error.kind()
    );
    Error::new(ErrorKind::Unreachable, cause, fix)
}

fn explain_tls(target: &Target, error: &rustls::Error) -> Error {
    use rustls::Error::{AlertReceived, InvalidCertificate, InvalidMessage};

    if let InvalidCertificate(CertificateError::Other(other)) = error
        && let Some(refusal) = other.0.downcast_ref::<Error>()
    {
        return refusal.clone();
    }
    let (kind, what, fix) = match error {
        InvalidCertificate(_) => (
            ErrorKind::Untrusted,
            "has a certificate that cannot be used",
            "have it reissued, with RSA of 2048 bits or more, ECDSA or Ed25519",
        ),
        AlertReceived(
            Alert::BadCertificate
            | Alert::UnsupportedCertificate
            | Alert::CertificateRevoked
            | Alert::CertificateExpired
            | Alert::CertificateUnknown
            | Alert::CertificateRequired
            | Alert::UnknownCA
            | Alert::AccessDenied
            | Alert::DecryptError,
        ) => (
            ErrorKind::Refused,
            "refused our client certificate",
            "use a current certificate from a CA that it trusts, and have this SAE registered there",
        ),
        AlertReceived(Alert::HandshakeFailure) => (
            ErrorKind::Refused,
            "refused the TLS handshake",
            "check that it accepts our client certificate, and ECDHE with AES-GCM or ChaCha20",
        ),
        InvalidMessage(_) => (
            ErrorKind::Unreachable,
            "does not speak TLS",
            "check the port, and that TLS is turned on at the KME",
        ),
        _ => (
            ErrorKind::Unreachable,
            "broke off TLS",
            "check that it offers TLS 1.2 or 1.3 with ECDHE, and read its log",
        ),
    };
    Error::new(
        kind,
        format_args!("the KME at {target} {what} ({})", quote(&error.to_string())),
        fix,
    )
}
