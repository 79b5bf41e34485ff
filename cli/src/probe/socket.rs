//! A TCP connection with one deadline for everything, which counts its bytes.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpStream, ToSocketAddrs};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::anyhow;

use super::target::Target;

pub(crate) struct Socket {
    stream: TcpStream,
    deadline: Instant,
    pub(super) sent: usize,
    pub(super) received: usize,
}

impl Socket {
    pub(super) fn new(stream: TcpStream, deadline: Instant) -> io::Result<Self> {
        stream.set_nodelay(true)?;
        Ok(Self {
            stream,
            deadline,
            sent: 0,
            received: 0,
        })
    }

    pub(crate) fn connect(target: &Target, timeout: Duration) -> anyhow::Result<Self> {
        let deadline = Instant::now() + timeout;
        let addresses = resolve(target, timeout)
            .map_err(|error| anyhow!("cannot look up {}: {error}; check the name", target.host))?;
        let mut failure = io::Error::from(ErrorKind::AddrNotAvailable);
        for (tried, address) in addresses.iter().enumerate() {
            // Each address gets a share of the time, so that a silent one cannot use it all.
            let share = left(deadline).map(|left| left / (addresses.len() - tried) as u32);
            match share.and_then(|share| TcpStream::connect_timeout(address, share)) {
                Ok(stream) => return Ok(Self::new(stream, deadline)?),
                Err(error) => failure = error,
            }
        }
        Err(anyhow!(
            "cannot connect to {target}: {failure}; check the address, and that the server runs"
        ))
    }

    pub(super) fn array<const N: usize>(&mut self) -> io::Result<[u8; N]> {
        let mut bytes = [0; N];
        self.read_exact(&mut bytes).map(|()| bytes)
    }
}

/// What was read, or `None` if the other end has closed the connection.
pub(super) fn unless_closed<T>(read: io::Result<T>) -> io::Result<Option<T>> {
    match read {
        Err(error)
            if matches!(
                error.kind(),
                ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset
            ) =>
        {
            Ok(None)
        }
        read => read.map(Some),
    }
}

impl Read for Socket {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.stream.set_read_timeout(Some(left(self.deadline)?))?;
        let len = self.stream.read(buffer).map_err(as_timeout)?;
        self.received += len;
        Ok(len)
    }
}

impl Write for Socket {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.stream.set_write_timeout(Some(left(self.deadline)?))?;
        let len = self.stream.write(bytes).map_err(as_timeout)?;
        self.sent += len;
        Ok(len)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// The resolver has no deadline of its own.
fn resolve(target: &Target, timeout: Duration) -> io::Result<Vec<SocketAddr>> {
    let (sender, receiver) = mpsc::channel();
    let address = (target.host.clone(), target.port);
    thread::Builder::new().spawn(move || {
        sender
            .send(address.to_socket_addrs().map(Vec::from_iter))
            .is_ok()
    })?;
    receiver
        .recv_timeout(timeout)
        .or(Err(ErrorKind::TimedOut))?
}

fn left(deadline: Instant) -> io::Result<Duration> {
    let left = deadline.checked_duration_since(Instant::now());
    left.filter(|left| !left.is_zero())
        .ok_or(ErrorKind::TimedOut.into())
}

/// A socket that times out reports "would block", which libssl takes as "try again".
fn as_timeout(error: io::Error) -> io::Error {
    match error.kind() {
        ErrorKind::WouldBlock => ErrorKind::TimedOut.into(),
        _ => error,
    }
}
