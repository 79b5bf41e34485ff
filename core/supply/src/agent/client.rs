//! The side of the agent's socket that providers and the command have.

use std::io::ErrorKind;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use etsi_client::KeyBytes;
use nix::errno::Errno;
use nix::sys::socket::{
    self, AddressFamily, MsgFlags, Shutdown, SockFlag, SockType, UnixAddr, sockopt,
};
use nix::unistd::Uid;
use qkdkem_hybrid::{Group, ShareDigest};
use zeroize::Zeroizing;

use super::protocol::{self, Reply, Request, Terms};
use crate::descriptor::Descriptor;
use crate::settings::AgentSettings;
use crate::sync::lock;
use crate::{Error, Host, PlainHost, Reason};

/// The agent keeps to the timeout itself. This lets its error arrive first.
const GRACE: Duration = Duration::from_millis(100);
/// Beyond this many handshakes at once in a process, some pay for a new thread in the agent.
const MAX_IDLE: usize = 256;
/// Enough for all but a status, or a reply that announces many keys.
const USUAL_REPLY: usize = 1024;
/// How long a reload may take beside its questions to the KMEs.
const RELOAD_TIME: Duration = Duration::from_secs(20);

/// Why an agent has not been seen to take its settings.
#[derive(Debug, thiserror::Error)]
pub enum ReloadError {
    /// Nothing listens on its socket.
    #[error(transparent)]
    NotRunning(Error),
    /// It has read them, and keeps the old ones.
    #[error("the reload is refused, and the old settings stay: {0}")]
    Refused(Error),
    /// It does not take the request, or does not answer it.
    #[error(transparent)]
    NotAsked(Error),
}

/// Has an agent reload. Returns what it says of that, and whether it has refused no credentials.
/// `timeout` is the longest of its KMEs'.
pub fn reload(agent: &AgentSettings, timeout: Duration) -> Result<(String, bool), ReloadError> {
    // It may have to wait for a trial of renewed credentials, before its own.
    let address = Address::new(agent, 2 * timeout + RELOAD_TIME, Arc::new(PlainHost));
    let client = Client::new(address, Terms::default());
    let call = client.send(Request::Reload, None).map_err(|error| {
        let is_denied = |it: std::io::Error| it.kind() == ErrorKind::PermissionDenied;
        match error.reason() {
            Reason::AgentDown if !agent.socket.metadata().is_err_and(is_denied) => {
                ReloadError::NotRunning(error)
            }
            _ => ReloadError::NotAsked(error),
        }
    })?;
    let reply = call.receive(|reply, _| match reply {
        Reply::Reloaded(text, is_whole) => Some((text.to_owned(), is_whole)),
        _ => None,
    });
    reply.map_err(|error| match error.reason() {
        // An agent of 0.2 says this of any request that it does not know.
        _ if error == protocol::malformed() => ReloadError::NotAsked(Error::new(
            Reason::AgentRefused,
            "the agent is from an earlier release, and cannot report on a reload; restart it",
        )),
        Reason::AgentDown | Reason::AgentRefused => ReloadError::NotAsked(error),
        _ => ReloadError::Refused(error),
    })
}

/// Where the agent is, and who it must be.
#[derive(Clone)]
pub(crate) struct Address {
    socket: PathBuf,
    user: Option<String>,
    /// The number of `user`, found before a chroot could hide it.
    uid: Option<Uid>,
    timeout: Duration,
    host: Arc<dyn Host>,
}

impl Address {
    pub(crate) fn new(settings: &AgentSettings, timeout: Duration, host: Arc<dyn Host>) -> Self {
        Self {
            socket: settings.socket.clone(),
            user: settings.user.clone(),
            uid: settings.user.as_deref().and_then(super::local_user_id),
            timeout,
            host,
        }
    }

    fn connect(&self) -> Result<Connection, Error> {
        let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
        let connected = socket::socket(AddressFamily::Unix, SockType::Stream, flags, None)
            .and_then(|fd| {
                socket::connect(fd.as_raw_fd(), &UnixAddr::new(&self.socket)?)?;
                Ok((socket::getsockopt(&fd, sockopt::PeerCredentials)?.uid(), fd))
            });
        let (uid, fd) = connected.map_err(|errno| match errno {
            Errno::ENOENT => self.down(
                "no such socket (in a chroot or container, mount its directory at this path)",
            ),
            _ => self.down(errno.desc()),
        })?;
        let uid = Uid::from_raw(uid);
        let named = || self.uid.or_else(|| super::user_id(self.user.as_deref()?));
        if !super::always_trusted(uid) && named() != Some(uid) {
            let fix =
                "if that is the agent's user, name it in agent.user (in a chroot, by its number)";
            let detail = format!(
                "{} belongs to uid {uid}, which is not trusted; {fix}",
                self.socket.display()
            );
            return Err(Error::new(Reason::AgentRefused, detail));
        }
        Ok(Connection(Descriptor::new(fd)))
    }

    fn wait(&self, fd: BorrowedFd<'_>, deadline: Instant) -> Result<(), Error> {
        if Instant::now() >= deadline {
            return Err(self.down("no reply within kme.timeout"));
        }
        self.host
            .wait_readable(fd, deadline)
            .map_err(|error| self.down(&error.to_string()))
    }

    fn down(&self, cause: &str) -> Error {
        let fix = "check that `qkdkem agent` runs, and that this user can reach agent.socket";
        Error::new(
            Reason::AgentDown,
            format!("{}: {cause}; {fix}", self.socket.display()),
        )
    }
}

pub(crate) struct Client {
    address: Address,
    terms: Terms,
    idle: Mutex<Vec<Connection>>,
    /// A status request, sent after a timeout. Until it is answered, calls fail at once.
    probe: Mutex<Option<Connection>>,
}

impl Client {
    pub(crate) fn new(address: Address, terms: Terms) -> Self {
        Self {
            address,
            terms,
            idle: Mutex::default(),
            probe: Mutex::default(),
        }
    }

    /// If the agent reserves keys for the hello, they belong to the connection that is returned.
    /// `meanwhile` runs while the agent works.
    pub(crate) fn start(
        &self,
        group: &'static Group,
        digest: &ShareDigest,
        meanwhile: impl FnOnce(),
    ) -> Result<(Vec<u8>, Option<Connection>), Error> {
        let request = Request::Start(group, *digest);
        let send = |terms: &Terms| self.send_frame(request.encode_on(terms), None);
        let started = |call: Call<'_>| {
            call.receive(|reply, connection| match reply {
                Reply::Started(suffix, holds) => {
                    Some((suffix.to_vec(), connection.take_if(|_| holds)))
                }
                _ => None,
            })
        };
        let call = send(&self.terms)?;
        meanwhile();
        match started(call) {
            // An agent of 0.2 knows no terms. Without this one, a hello only has a shorter life.
            Err(error) if self.terms.retransmits && error.reason() == Reason::AgentRefused => {
                started(send(&self.only_peers())?)
            }
            started => started,
        }
    }

    /// Sends a request, on the connection that `held` keys belong to if there is one. The caller can
    /// work while the agent does.
    pub(crate) fn send(
        &self,
        request: Request<'_>,
        held: Option<Connection>,
    ) -> Result<Call<'_>, Error> {
        self.send_frame(request.encode_on(&self.only_peers()), held)
    }

    /// The terms without the one that only the making of a hello needs.
    fn only_peers(&self) -> Terms {
        Terms {
            retransmits: false,
            ..self.terms.clone()
        }
    }

    fn send_frame(
        &self,
        request: Zeroizing<Vec<u8>>,
        held: Option<Connection>,
    ) -> Result<Call<'_>, Error> {
        self.check_probe()?;

        let deadline = Instant::now() + self.address.timeout + GRACE;
        let kept = held.or_else(|| lock(&self.idle).pop());
        let is_new = kept.is_none();
        let connection = kept.map_or_else(|| self.address.connect(), Ok)?;
        connection.send(&request);
        Ok(Call {
            client: self,
            connection,
            is_new,
            request,
            deadline,
        })
    }

    /// Closes the connections that no exchange is using.
    pub(crate) fn disconnect(&self) {
        lock(&self.idle).clear();
        lock(&self.probe).take();
    }

    fn start_probe(&self) {
        let probe = self.address.connect().ok();
        *lock(&self.probe) = probe.inspect(|probe| probe.send(&Request::Status.encode()));
    }

    fn check_probe(&self) -> Result<(), Error> {
        let mut probe = lock(&self.probe);
        probe.take_if(|probe| !probe.is_silent());
        match *probe {
            Some(_) => Err(self.address.down("it has hung, and has not answered since")),
            None => Ok(()),
        }
    }
}

/// A request that has been sent. Dropping it closes its connection.
pub(crate) struct Call<'a> {
    client: &'a Client,
    connection: Connection,
    is_new: bool,
    request: Zeroizing<Vec<u8>>,
    deadline: Instant,
}

impl Call<'_> {
    /// Waits for a key, and for a server the suffix of its reply.
    pub(crate) fn key(self) -> Result<(Vec<u8>, KeyBytes), Error> {
        self.receive(|reply, _| match reply {
            Reply::Key(key, suffix) => Some((suffix.to_vec(), KeyBytes::copy_from(key))),
            _ => None,
        })
    }

    /// Waits for the reply. `read` may take the connection; if not, it is kept for the next call.
    pub(super) fn receive<T>(
        mut self,
        read: impl FnOnce(Reply<'_>, &mut Option<Connection>) -> Option<T>,
    ) -> Result<T, Error> {
        let Client { address, idle, .. } = self.client;
        let reply = loop {
            let reply = self.connection.receive(address, self.deadline);
            // A handshake that the host has given up says nothing about the agent.
            if reply.is_err() && Instant::now() >= self.deadline {
                self.client.start_probe();
            }
            match reply? {
                Some(reply) => break reply,
                None if self.is_new => return Err(address.down("the agent closed the connection")),
                // The agent has restarted or needed the room, and the other kept ones are older.
                None => lock(idle).clear(),
            }
            (self.connection, self.is_new) = (address.connect()?, true);
            self.connection.send(&self.request);
        };

        let mut connection = Some(self.connection);
        let result = match Reply::decode(&reply[4..])? {
            Reply::Failed(reason, detail) => Err(Error::new(reason, detail)),
            reply => Ok(read(reply, &mut connection).ok_or_else(protocol::malformed)?),
        };
        let mut idle = lock(idle);
        if idle.len() < MAX_IDLE {
            idle.extend(connection);
        }
        result
    }
}

/// A connection to the agent. Closing it releases what the agent holds for it.
pub(crate) struct Connection(Descriptor);

impl Connection {
    /// A request is smaller than the socket's buffer, which is empty. If the agent has closed, it
    /// may have left its reason, so a failure is left for the read to find.
    fn send(&self, request: &[u8]) {
        if let Some(fd) = self.0.get() {
            let _ = socket::send(fd.as_raw_fd(), request, MsgFlags::MSG_NOSIGNAL);
        }
    }

    /// Whether the agent has neither replied nor gone.
    fn is_silent(&self) -> bool {
        let peek = |fd: BorrowedFd<'_>| socket::recv(fd.as_raw_fd(), &mut [0], MsgFlags::MSG_PEEK);
        self.0.get().map(peek) == Some(Err(Errno::EAGAIN))
    }

    /// The reply's frame, or `None` if the connection has gone.
    fn receive(
        &self,
        address: &Address,
        deadline: Instant,
    ) -> Result<Option<Zeroizing<Vec<u8>>>, Error> {
        let Some(fd) = self.0.get() else {
            return Ok(None);
        };
        let (mut frame, mut filled) = (Zeroizing::new(vec![0; USUAL_REPLY]), 0);
        loop {
            // The reply has often come while the KEM worked, so try before waiting.
            match socket::recv(fd.as_raw_fd(), &mut frame[filled..], MsgFlags::empty()) {
                Err(Errno::EAGAIN | Errno::EINTR) => address.wait(fd, deadline)?,
                Ok(0) | Err(_) => return Ok(None),
                Ok(count) => filled += count,
            }
            let Some(header) = frame[..filled].first_chunk() else {
                continue;
            };
            let len = 4 + protocol::payload_len(*header, protocol::MAX_REPLY)?;
            if filled >= len {
                frame.truncate(len);
                return Ok(Some(frame));
            }
            if len > frame.len() {
                let mut larger = Zeroizing::new(vec![0; len]);
                larger[..filled].copy_from_slice(&frame[..filled]);
                frame = larger;
            }
        }
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        // A forked child's copy of the descriptor would keep it open.
        if let Some(fd) = self.0.get() {
            let _ = socket::shutdown(fd.as_raw_fd(), Shutdown::Both);
        }
    }
}
