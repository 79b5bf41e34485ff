//! Full TLS 1.3 handshakes between a client and a server on one thread, through memory.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::io::{self, Read, Write};
use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result, bail};
use openssl::ssl::{
    ErrorCode, Ssl, SslContext, SslContextBuilder, SslFiletype, SslMethod, SslStream, SslVersion,
};
use serde::{Deserialize, Serialize};

use super::{Job, Worker};
use crate::Run;
use crate::link::Ends;
use crate::programs::{Certificate, Stack};
use crate::schedule::{Batch, Subject, millis};
use qkdkem_libssl::Library;

/// The description of an arm.
#[derive(Deserialize, Serialize)]
pub(crate) struct Pair {
    group: String,
    /// The client's and the server's, for our provider. Without them, `stack` has the group.
    settings: Option<[PathBuf; 2]>,
    cold: bool,
    #[serde(skip)]
    stack: Option<Stack>,
}

impl Pair {
    /// In one of OpenSSL's own groups.
    pub(crate) fn plain(group: &str) -> Self {
        Self {
            group: group.into(),
            settings: None,
            cold: false,
            stack: None,
        }
    }

    /// With an instance of our provider at each end.
    pub(crate) fn new(group: &str, ends: &Ends) -> Self {
        Self {
            settings: Some([ends.client.clone(), ends.server.clone()]),
            ..Self::plain(group)
        }
    }

    /// With the providers of `stack`.
    pub(crate) fn on(group: &str, stack: &Stack) -> Self {
        Self {
            stack: Some(stack.clone()),
            ..Self::plain(group)
        }
    }

    /// Whether each handshake has newly loaded providers. Loading them is not timed.
    pub(crate) fn cold(self, cold: bool) -> Self {
        Self { cold, ..self }
    }

    pub(crate) fn start(self, run: &Run) -> Result<Worker> {
        self.start_with(run, run.certificate())
    }

    pub(crate) fn start_with(mut self, run: &Run, certificate: &Certificate) -> Result<Worker> {
        let stack = self
            .stack
            .take()
            .map_or_else(|| Stack::plain(&run.scratch), Ok)?;
        Worker::start(run, &stack, &Job::Pair(self, certificate.clone()))
    }

    fn contexts(&self, certificate: &Certificate) -> Result<[SslContext; 2]> {
        let mut server = self.builder(1)?;
        server.set_certificate_chain_file(&certificate.cert)?;
        server.set_private_key_file(&certificate.key, SslFiletype::PEM)?;
        server.set_num_tickets(0)?;
        Ok([
            super::trusting(self.builder(0)?, certificate)?,
            server.build(),
        ])
    }

    fn builder(&self, end: usize) -> Result<SslContextBuilder> {
        if let Some(settings) = &self.settings {
            return Library::new(Some(&settings[end]))?.tls13(SslMethod::tls(), &self.group);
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

pub(super) struct Running {
    pair: Pair,
    certificate: Certificate,
    contexts: [SslContext; 2],
}

impl Running {
    pub(super) fn new(pair: Pair, certificate: Certificate) -> Result<Self> {
        Ok(Self {
            contexts: pair.contexts(&certificate)?,
            pair,
            certificate,
        })
    }

    fn handshake(&self, [up, down]: &[Wire; 2]) -> Result<()> {
        let (mut client, mut server) = (Ssl::new(&self.contexts[0])?, Ssl::new(&self.contexts[1])?);
        client.set_connect_state();
        server.set_accept_state();
        let mut client = SslStream::new(client, Socket { from: down, to: up })?;
        let mut server = SslStream::new(server, Socket { from: up, to: down })?;
        // Three flights, the last of which the server must read. A fourth would be a retry.
        for (step, is_last) in [(0, false), (1, false), (0, true), (1, true)] {
            match [&mut client, &mut server][step].do_handshake() {
                Err(error) if is_last || error.code() != ErrorCode::WANT_READ => {
                    bail!("{}: {error}", ["client", "server"][step])
                }
                _ => {}
            }
        }
        super::check(client.ssl(), &self.pair.group)
    }
}

impl Subject for Running {
    fn take(&mut self, count: usize) -> Result<Batch> {
        let (mut batch, wires) = (Batch::default(), [Wire::default(), Wire::default()]);
        for _ in 0..count {
            let started = Instant::now();
            let time = self.handshake(&wires).map(|()| millis(started.elapsed()));
            batch.times.push(time.map_err(|error| format!("{error:#}")));
            wires
                .iter()
                .for_each(|wire| wire.borrow_mut().unread.clear());
            if self.pair.cold {
                self.contexts = self.pair.contexts(&self.certificate)?;
            }
        }
        for (name, wire) in ["bytes_to_server", "bytes_to_client"].iter().zip(wires) {
            batch
                .metrics
                .push((name.to_string(), wire.borrow().total as f64 / count as f64));
        }
        Ok(batch)
    }
}

type Wire = RefCell<Bytes>;

#[derive(Default)]
struct Bytes {
    unread: VecDeque<u8>,
    total: usize,
}

struct Socket<'a> {
    from: &'a Wire,
    to: &'a Wire,
}

impl Read for Socket<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self.from.borrow_mut().unread.read(buffer)? {
            0 => Err(io::ErrorKind::WouldBlock.into()),
            count => Ok(count),
        }
    }
}

impl Write for Socket<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let mut wire = self.to.borrow_mut();
        wire.total += bytes.len();
        wire.unread.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
