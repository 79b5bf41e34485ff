//! HTTPS clients, a thread each. They send requests flat out, or connect by a timetable.

use std::collections::BTreeMap;
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};
use std::{iter, thread};

use anyhow::{Result, anyhow, ensure};
use openssl::ssl::{Ssl, SslContext, SslMethod, SslStream};
use qkdkem_libssl::Library;
use serde::{Deserialize, Serialize};

use super::tls;
use crate::programs::Certificate;
use crate::results::Sample;
use crate::schedule::{millis, side_by_side};

/// A client that has failed this often in one turn stops.
const MAX_ERRORS: usize = 10;
const MAX_REPLY: usize = 1024;
/// With this many connections of a timetable open, the next one is late.
const MAX_OPEN: usize = 256;

#[derive(Deserialize, Serialize)]
pub(crate) struct Target {
    pub(super) address: SocketAddr,
    pub(super) group: String,
    pub(super) settings: PathBuf,
    pub(super) certificate: Certificate,
}

#[derive(Clone, Copy, Deserialize, Serialize)]
pub(crate) struct Load {
    pub(crate) clients: usize,
    /// Whether a connection is kept, from turn to turn too, until the server closes it.
    pub(crate) reuse: bool,
    pub(crate) duration: Duration,
}

/// Bursts of new connections, each of which begins on time however long the earlier ones take.
#[derive(Clone, Copy, Deserialize, Serialize)]
pub(crate) struct Traffic {
    pub(crate) at_once: usize,
    pub(crate) period: Duration,
    pub(crate) bursts: usize,
}

#[derive(Default, Deserialize, Serialize)]
pub(crate) struct Served {
    pub(crate) requests: usize,
    /// The time of each request that had to connect first.
    pub(crate) first_requests: Vec<f64>,
    pub(crate) errors: Vec<String>,
    /// Until the last client had its last reply.
    pub(crate) elapsed: Duration,
}

type Connection = Option<SslStream<TcpStream>>;

pub(super) struct Clients {
    target: Target,
    context: SslContext,
    connections: Vec<Connection>,
}

impl Clients {
    pub(super) fn new(target: Target) -> Result<Self> {
        let builder =
            Library::new(Some(&target.settings), &[])?.tls13(SslMethod::tls(), &target.group)?;
        Ok(Self {
            context: tls::trusting(builder, &target.certificate)?,
            target,
            connections: Vec::new(),
        })
    }

    pub(super) fn run(&mut self, load: Load) -> Served {
        let mut connections = std::mem::take(&mut self.connections);
        connections.resize_with(load.clients, || None);
        let mut total = Served::default();
        for served in side_by_side(&mut connections, |it, start| self.client(it, load, start)) {
            total.requests += served.requests;
            total.first_requests.extend(served.first_requests);
            total.errors.extend(served.errors);
            total.elapsed = total.elapsed.max(served.elapsed);
        }
        self.connections = connections;
        total
    }

    pub(super) fn play(&self, traffic: Traffic) -> Vec<Sample> {
        let total = traffic.at_once * traffic.bursts;
        let turns = AtomicUsize::new(0);
        let client = |_, start: Instant| {
            let turns = iter::repeat_with(|| turns.fetch_add(1, Ordering::Relaxed));
            Vec::from_iter(turns.take_while(|turn| *turn < total).map(|turn| {
                let due = start + traffic.period * (turn / traffic.at_once) as u32;
                thread::sleep(due.saturating_duration_since(Instant::now()));
                (turn, self.visit().map_err(|error| format!("{error:#}")))
            }))
        };
        let times = side_by_side(0..total.min(MAX_OPEN), client).concat();
        BTreeMap::from_iter(times).into_values().collect()
    }

    /// Times a new connection's handshake, which counts only if a request on it is answered.
    fn visit(&self) -> Result<f64> {
        let started = Instant::now();
        let mut connection = Some(self.connect()?);
        let time = millis(started.elapsed());
        self.request(&mut connection, false)?;
        Ok(time)
    }

    fn client(&self, connection: &mut Connection, load: Load, start: Instant) -> Served {
        let mut served = Served::default();
        while served.elapsed < load.duration && served.errors.len() < MAX_ERRORS {
            let (is_first, started) = (connection.is_none(), Instant::now());
            match self.request(connection, load.reuse) {
                Ok(()) => {
                    served.requests += 1;
                    served
                        .first_requests
                        .extend(is_first.then(|| millis(started.elapsed())));
                }
                Err(error) => served.errors.push(format!("{error:#}")),
            }
            served.elapsed = start.elapsed();
        }
        served
    }

    fn request(&self, connection: &mut Connection, reuse: bool) -> Result<()> {
        let mut stream = connection.take().map_or_else(|| self.connect(), Ok)?;
        stream.write_all(match reuse {
            true => b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n",
            false => b"GET / HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n",
        })?;
        *connection = read_reply(&mut stream)?.then_some(stream);
        Ok(())
    }

    fn connect(&self) -> Result<SslStream<TcpStream>> {
        let socket = tls::connect(self.target.address)?;
        let stream = Ssl::new(&self.context)?.connect(socket);
        let stream = stream.map_err(|error| anyhow!("{error}"))?;
        tls::check(stream.ssl(), &self.target.group)?;
        Ok(stream)
    }
}

/// Reads one of nginx's replies, and returns whether the connection stays open.
fn read_reply(stream: &mut impl Read) -> Result<bool> {
    let (mut bytes, mut len) = ([0; MAX_REPLY], 0);
    loop {
        let count = stream.read(&mut bytes[len..])?;
        ensure!(count > 0, "nginx's reply is cut short or is not ours");
        len += count;
        let mut headers = [httparse::EMPTY_HEADER; 16];
        let mut reply = httparse::Response::new(&mut headers);
        // The body is one line.
        if let httparse::Status::Complete(head) = reply.parse(&bytes[..len])?
            && bytes[head..len].ends_with(b"\n")
        {
            ensure!(reply.code == Some(200), "nginx answered {:?}", reply.reason);
            return Ok(reply.headers.iter().any(|it| it.value == b"keep-alive"));
        }
    }
}
