//! One of the two processes of a pair.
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
use qkdkem_libssl::Library;
use serde::{Deserialize, Serialize};

use crate::programs::Certificate;
use crate::schedule::{Batch, millis};

use super::tls;

/// What one of the two processes is told.
#[derive(Deserialize, Serialize)]
pub(crate) struct End {
    pub(crate) group: String,
    pub(crate) settings: Option<PathBuf>,
    pub(crate) cold: bool,
    pub(crate) pause: Duration,
    pub(crate) certificate: Certificate,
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
        let socket = tls::connect(address)?;
        let stream = Ssl::new(context)?.connect(Counted { socket, bytes });
        let time = millis(started.elapsed());
        let mut stream = stream.map_err(|error| anyhow!("{error}"))?;
        tls::check(stream.ssl(), &self.group)?;
        let mut rest = Vec::new();
        stream.get_mut().socket.read_to_end(&mut rest)?;
        anyhow::ensure!(rest == [0], "the server did not finish");
        Ok(time)
    }

    fn client_context(&self) -> Result<SslContext> {
        tls::trusting(self.builder()?, &self.certificate)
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
