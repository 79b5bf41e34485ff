//! A verified TLS 1.3 connection, and why one failed.

use std::io::{self, ErrorKind, Read};
use std::net::IpAddr;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow, ensure};
use openssl::ssl::{
    self, ShutdownState, Ssl, SslMethod, SslOptions, SslStream, SslVerifyMode, SslVersion,
};
use openssl::x509::verify::{X509CheckFlags, X509VerifyFlags};
use openssl::x509::{X509, X509VerifyResult};
use qkdkem_hybrid::Group;
use qkdkem_supply::settings::read_bytes;

use super::args::Args;
use super::report::{Handshake, KeyKind};
use super::socket::Socket;
use super::starttls::StartTls;
use super::target::Target;
use super::wire;
use qkdkem_libssl::{self as libssl, Library, Recorder, Ticket};

/// `SSL_OP_ALLOW_NO_DHE_KEX`
const RESUME_WITHOUT_KEY_EXCHANGE: SslOptions = SslOptions::from_bits_retain(1 << 10);
/// `SSL_R_TLSV1_ALERT_INTERNAL_ERROR`
const ALERT_INTERNAL_ERROR: i32 = 1080;
/// How much a server may send before its tickets.
const MAX_SKIPPED: u64 = 1 << 16;

pub(super) struct Client {
    library: Library,
    /// `None` for the system's.
    authorities: Option<Vec<X509>>,
    servername: Option<String>,
    pub(super) timeout: Duration,
    pub(super) starttls: Option<StartTls>,
}

impl Client {
    pub(super) fn new(args: &Args) -> anyhow::Result<Self> {
        Ok(Self {
            library: Library::new(args.config.as_deref(), args.only_peer.as_slice())?,
            authorities: args.cafile.as_deref().map(authorities).transpose()?,
            servername: args.servername.clone(),
            timeout: args.timeout,
            starttls: args.starttls,
        })
    }

    /// A connection on which the server awaits a hello.
    pub(super) fn socket(&self, target: &Target) -> anyhow::Result<Socket> {
        let mut socket = Socket::connect(target, self.timeout)?;
        if let Some(protocol) = self.starttls {
            protocol.ask(&mut socket)?;
            (socket.sent, socket.received) = (0, 0);
        }
        Ok(socket)
    }

    /// The name that the server is asked for, and must prove.
    pub(super) fn name<'a>(&'a self, target: &'a Target) -> &'a str {
        self.servername
            .as_deref()
            .unwrap_or(&target.host)
            .trim_end_matches('.')
    }

    /// With a ticket, lets the server resume in any way that it likes.
    pub(super) fn connect(
        &self,
        target: &Target,
        groups: &str,
        ticket: Option<&Ticket>,
    ) -> anyhow::Result<Connection> {
        let mut ssl = self.ssl(self.name(target), groups, ticket)?;
        let recorder = Recorder::attach(&mut ssl)?;
        let mut stream = SslStream::new(ssl, self.socket(target)?)?;
        let start = Instant::now();
        match stream.connect() {
            Ok(()) => Ok(Connection {
                time: start.elapsed(),
                stream,
                recorder,
            }),
            Err(error) => Err(explain(&error, stream.ssl().verify_result(), groups)),
        }
    }

    /// A locked server may answer a TLS 1.2 hello, and fail only when it comes to derive the keys.
    pub(super) fn is_locked_out_of_tls12(&self, target: &Target) -> anyhow::Result<bool> {
        let mut builder = self.library.builder(SslMethod::tls_client())?;
        builder.set_max_proto_version(Some(SslVersion::TLS1_2))?;
        let mut ssl = Ssl::new(&builder.build())?;
        if self.name(target).parse::<IpAddr>().is_err() {
            ssl.set_hostname(self.name(target))?;
        }
        let mut stream = SslStream::new(ssl, self.socket(target)?)?;
        let Err(error) = stream.connect() else {
            return Ok(false);
        };
        let queue = error.ssl_error().map_or(&[][..], |stack| stack.errors());
        let had_hello = stream.ssl().peer_certificate().is_some();
        Ok(had_hello
            && queue
                .iter()
                .any(|it| it.reason_code() == ALERT_INTERNAL_ERROR))
    }

    fn ssl(&self, name: &str, groups: &str, ticket: Option<&Ticket>) -> anyhow::Result<Ssl> {
        // In OpenSSL 3.0 a group's name is case-sensitive.
        let groups = Group::named(groups).map_or(groups, |group| group.name);
        let mut builder = self.library.tls13(SslMethod::tls_client(), groups)?;
        builder.set_verify(SslVerifyMode::PEER);
        match &self.authorities {
            None => builder.set_default_verify_paths()?,
            Some(authorities) => {
                for authority in authorities {
                    builder.cert_store_mut().add_cert(authority.clone())?;
                }
                builder
                    .verify_param_mut()
                    .set_flags(X509VerifyFlags::PARTIAL_CHAIN)?;
            }
        }
        let mut ssl = match ticket {
            None => Ssl::new(&builder.build())?,
            Some(ticket) => {
                builder.set_options(RESUME_WITHOUT_KEY_EXCHANGE);
                ticket.resume(&builder.build())?
            }
        };
        ssl.param_mut()
            .set_hostflags(X509CheckFlags::NO_PARTIAL_WILDCARDS);
        // An empty name would turn the check off.
        ensure!(
            !name.is_empty(),
            "the server's name is empty; give one with --servername"
        );
        match name.parse::<IpAddr>() {
            Ok(address) => ssl.param_mut().set_ip(address)?,
            Err(_) => {
                ssl.param_mut().set_host(name)?;
                ssl.set_hostname(name)?;
            }
        }
        Ok(ssl)
    }
}

pub(super) struct Connection {
    stream: SslStream<Socket>,
    recorder: Recorder,
    time: Duration,
}

impl Connection {
    /// Describes the handshake. Call it once, before anything else is sent.
    pub(super) fn summary(&self) -> anyhow::Result<Handshake> {
        let group = libssl::negotiated_group(self.stream.ssl()).context("libssl names no group")?;
        let key = Group::named(&group).map(|group| wire::key(group, &self.recorder.take()));
        let key = key.transpose()?;
        Ok(Handshake {
            group,
            flow: key.as_ref().map(|key| key.flow.to_string()),
            peer: key.as_ref().and_then(|key| key.peer.clone()),
            key: key.as_ref().map(|key| KeyKind::of(key.grant)),
            key_id: key.map(|key| key.id),
            seconds: self.time.as_secs_f64(),
            bytes_sent: self.stream.get_ref().sent,
            bytes_received: self.stream.get_ref().received,
        })
    }

    pub(super) fn was_resumed(&self) -> bool {
        self.stream.ssl().session_reused()
    }

    /// Closes the connection, and returns the last ticket that the server sent, if any.
    pub(super) fn ticket(&mut self) -> Option<Ticket> {
        // The server sends its tickets before it answers our close_notify. Errors after that do not
        // matter.
        let _ = self.stream.shutdown();
        let _ = io::copy(&mut (&mut self.stream).take(MAX_SKIPPED), &mut io::sink());
        let is_ticket = |message: &Vec<u8>| message.first() == Some(&wire::NEW_SESSION_TICKET);
        let has_ticket = self.recorder.take().iter().any(is_ticket);
        Ticket::of(self.stream.ssl()).filter(|_| has_ticket)
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        // Servers log a connection that ends without notice.
        if !self.stream.get_shutdown().contains(ShutdownState::SENT) {
            let _ = self.stream.shutdown();
        }
    }
}

fn authorities(path: &Path) -> anyhow::Result<Vec<X509>> {
    let bytes = read_bytes(path).map_err(|cause| anyhow!("--cafile: {cause}"))?;
    let pem = X509::stack_from_pem(&bytes)
        .ok()
        .filter(|list| !list.is_empty());
    pem.or_else(|| Some(vec![X509::from_der(&bytes).ok()?]))
        .with_context(|| {
            format!(
                "--cafile: {} holds no certificate; name a PEM (ASCII or UTF-8) or DER file",
                path.display()
            )
        })
}

fn explain(error: &ssl::Error, verified: X509VerifyResult, groups: &str) -> anyhow::Error {
    if verified != X509VerifyResult::OK {
        return anyhow!(
            "the server's certificate is not trusted: {verified}; name its CA with --cafile, or its name with --servername"
        );
    }
    let queue = error.ssl_error().map_or(&[][..], |stack| stack.errors());
    if let Some(ours) = queue.iter().find(|entry| entry.file() == "qkdkem") {
        let reason = ours.reason().unwrap_or_default();
        let reason = reason.split(" (").next().unwrap_or_default();
        return anyhow!("{reason}: {}", ours.data().unwrap_or_default());
    }
    let cause = match (
        queue.first().and_then(|entry| entry.reason()),
        error.io_error(),
    ) {
        (_, Some(error)) if error.kind() == ErrorKind::TimedOut => {
            return anyhow!(
                "the handshake timed out; check that this port speaks TLS, or raise --timeout"
            );
        }
        (Some(reason), _) => reason.to_owned(),
        (None, _) => error.to_string(),
    };
    let says = |text| cause.contains(text);
    let fix = if says("handshake failure") {
        format!(
            "the server does not accept {groups}: check its groups, and that it has loaded the provider"
        )
    } else if says("protocol version") || says("unsupported protocol") {
        "the server does not speak TLS 1.3: turn that on".to_owned()
    } else if says("illegal parameter") || says("internal error") {
        "the server could not get a QKD key, or lacks this site's current card: its log says why"
            .to_owned()
    } else if says("bad record mac") {
        "the two KMEs gave different keys: run `qkdkem doctor --peer-config FILE --spend-keys`"
            .to_owned()
    } else {
        "check that this port speaks TLS, and see the server's log".to_owned()
    };
    anyhow!("the handshake failed ({cause}); {fix}")
}
