//! Full TLS 1.3 handshakes between a client's process and a server's, over TCP on loopback.
//!
//! A handshake is timed from the TCP connect until the client has finished. It counts only if the
//! server then sends a byte to say that it has finished too.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::path::PathBuf;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use openssl::ssl::{Ssl, SslContext, SslContextBuilder, SslFiletype, SslMethod, SslVersion};
use qkdkem_harness::Process;
use qkdkem_libssl::Library;
use serde::{Deserialize, Serialize};

use super::{Job, Worker};
use crate::link::Ends;
use crate::programs::{Certificate, Stack};
use crate::schedule::{Batch, Subject, millis};
use crate::{Run, usage};

/// The metric of both processes' CPU time for each handshake.
pub(crate) const CPU: &str = "cpu_ms";

/// The description of an arm.
pub(crate) struct Pair {
    group: String,
    /// The client's and the server's, for the provider that is linked in.
    settings: Option<[PathBuf; 2]>,
    cold: bool,
    pause: Duration,
    /// The client's and the server's. Without `settings`, they must have the group.
    stacks: [Stack; 2],
}

impl Pair {
    /// In one of OpenSSL's own groups.
    pub(crate) fn plain(group: &str) -> Self {
        Self::on(group, &Stack::plain())
    }

    /// With our module at each end, loaded through `openssl.cnf`; like [`new`](Self::new) without one.
    pub(crate) fn loading(run: &Run, group: &str, ends: &Ends) -> Result<Self> {
        if run.args.module.is_none() {
            return Ok(Self::new(group, ends));
        }
        Ok(Self {
            stacks: [run.stack(&ends.client)?, run.stack(&ends.server)?],
            ..Self::plain(group)
        })
    }

    /// With the provider that is linked into this program at each end.
    pub(crate) fn new(group: &str, ends: &Ends) -> Self {
        Self {
            settings: Some([ends.client.clone(), ends.server.clone()]),
            ..Self::plain(group)
        }
    }

    /// With the providers of `stack`.
    pub(crate) fn on(group: &str, stack: &Stack) -> Self {
        Self {
            group: group.into(),
            settings: None,
            cold: false,
            pause: Duration::ZERO,
            stacks: [stack.clone(), stack.clone()],
        }
    }

    /// Whether each handshake has newly loaded providers. Loading them is not timed.
    pub(crate) fn cold(self, cold: bool) -> Self {
        Self { cold, ..self }
    }

    /// How long the client rests before each handshake.
    pub(crate) fn pause(self, pause: Duration) -> Self {
        Self { pause, ..self }
    }

    pub(crate) fn start(self, run: &Run) -> Result<Running> {
        self.start_with(&run.certificate)
    }

    pub(crate) fn start_with(self, certificate: &Certificate) -> Result<Running> {
        let [client, server] = [0, 1].map(|end| End {
            group: self.group.clone(),
            settings: self.settings.as_ref().map(|both| both[end].clone()),
            cold: self.cold,
            pause: self.pause,
            certificate: certificate.clone(),
        });
        let (server, address) = Worker::start(&self.stacks[1], &Job::Server(server))?;
        let (client, ()) = Worker::start(&self.stacks[0], &Job::Client(client, address))?;
        Ok(Running {
            cpu: usage::cpu([&client.process, &server.process])?,
            client,
            server,
        })
    }
}

/// An arm's two processes.
pub(crate) struct Running {
    client: Worker,
    server: Worker,
    /// Their CPU time after the last batch. What they do between batches counts for the next.
    cpu: Duration,
}

impl Running {
    /// The client's and the server's.
    pub(crate) fn processes(&self) -> [&Process; 2] {
        [&self.client.process, &self.server.process]
    }
}

impl Subject for Running {
    fn take(&mut self, count: usize) -> Result<Batch> {
        let mut batch: Batch = self.client.ask(&count)?;
        for error in batch.times.iter_mut().filter_map(|it| it.as_mut().err()) {
            *error += &format!("; the server's log: {}", self.server.process.last_words());
        }
        let now = usage::cpu(self.processes())?;
        let cpu = millis(now - std::mem::replace(&mut self.cpu, now)) / count as f64;
        batch.metrics.push((CPU.into(), cpu));
        Ok(batch)
    }
}

/// What one of the two processes is told.
#[derive(Deserialize, Serialize)]
pub(super) struct End {
    group: String,
    settings: Option<PathBuf>,
    cold: bool,
    pause: Duration,
    certificate: Certificate,
}

impl End {
    /// Starts a thread that serves one connection at a time, and returns its address.
    pub(super) fn listen(self) -> Result<SocketAddr> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        let (address, mut context) = (listener.local_addr()?, self.server_context()?);
        thread::spawn(move || {
            for socket in listener.incoming().flatten() {
                if let Err(error) = self.accept(socket, &mut context) {
                    eprintln!("{error:#}");
                }
            }
        });
        Ok(address)
    }

    fn accept(&self, socket: TcpStream, context: &mut SslContext) -> Result<()> {
        socket.set_nodelay(true)?;
        let stream = Ssl::new(context)?.accept(socket);
        if self.cold {
            *context = self.server_context()?;
        }
        Ok(stream?.get_mut().write_all(&[0])?)
    }

    /// Returns a function that times so many handshakes with the server at `address`.
    pub(super) fn client(self, address: SocketAddr) -> Result<impl FnMut(usize) -> Result<Batch>> {
        let mut context = self.client_context()?;
        Ok(move |count| {
            let (mut batch, mut bytes) = (Batch::default(), [0; 2]);
            for _ in 0..count {
                thread::sleep(self.pause);
                let time = self.connect(address, &context, &mut bytes);
                batch.times.push(time.map_err(|error| format!("{error:#}")));
                if self.cold {
                    context = self.client_context()?;
                }
            }
            let names = ["bytes_to_server", "bytes_to_client"].map(String::from);
            let averages = bytes.map(|total| total as f64 / count as f64);
            batch.metrics.extend(names.into_iter().zip(averages));
            Ok(batch)
        })
    }

    fn connect(
        &self,
        address: SocketAddr,
        context: &SslContext,
        bytes: &mut [usize; 2],
    ) -> Result<f64> {
        let started = Instant::now();
        let socket = super::connect(address)?;
        let stream = Ssl::new(context)?.connect(Counted { socket, bytes });
        let time = millis(started.elapsed());
        let mut stream = stream.map_err(|error| anyhow!("{error}"))?;
        super::check(stream.ssl(), &self.group)?;
        let mut rest = Vec::new();
        stream.get_mut().socket.read_to_end(&mut rest)?;
        anyhow::ensure!(rest == [0], "the server did not finish");
        Ok(time)
    }

    fn client_context(&self) -> Result<SslContext> {
        super::trusting(self.builder()?, &self.certificate)
    }

    fn server_context(&self) -> Result<SslContext> {
        let mut server = self.builder()?;
        server.set_certificate_chain_file(&self.certificate.cert)?;
        server.set_private_key_file(&self.certificate.key, SslFiletype::PEM)?;
        server.set_num_tickets(0)?;
        Ok(server.build())
    }

    fn builder(&self) -> Result<SslContextBuilder> {
        if let Some(settings) = &self.settings {
            return Library::new(Some(settings), &[])?.tls13(SslMethod::tls(), &self.group);
        }
        let mut builder = SslContext::builder(SslMethod::tls())?;
        builder.set_min_proto_version(Some(SslVersion::TLS1_3))?;
        builder.set_groups_list(&self.group).ok().with_context(|| {
            let version = openssl::version::version();
            format!(
                "no provider has {} on {version}; check that the module loads there",
                self.group
            )
        })?;
        Ok(builder)
    }
}

/// A socket that adds up the bytes that it sends and those that it receives.
#[derive(Debug)]
struct Counted<'a> {
    socket: TcpStream,
    bytes: &'a mut [usize; 2],
}

impl Write for Counted<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.socket.write(bytes).inspect(|len| self.bytes[0] += len)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.socket.flush()
    }
}

impl Read for Counted<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.socket.read(buffer).inspect(|len| self.bytes[1] += len)
    }
}
