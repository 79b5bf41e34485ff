//! The agent's side of its socket: a thread for each connection, on one shared engine.

use std::fs::{self, Permissions};
use std::io::{self, BufReader, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use etsi_client::KeyBytes;
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{getsockopt, sockopt};
use nix::unistd::Uid;
use zeroize::Zeroizing;

use super::credentials;
use super::idle::{Idle, room_for_connections};
use super::protocol::{self, Reply, Request, Terms};
use super::reload::{Reloader, Remarks};
use super::tunnel::TunnelReport;
use crate::caller::Caller;
use crate::config::Config;
use crate::driver::{Driver, Reservation};
use crate::error::os_error;
use crate::log::Log;
use crate::process::memory::Mapping;
use crate::settings::AgentSettings;
use crate::sync::lock;
use crate::{Error, PlainHost, Reason, Settings};

/// How long a connection may take over the rest of a message that it has begun, or over reading one.
const MESSAGE_TIMEOUT: Duration = Duration::from_secs(5);
/// Deeper than a request goes with a key in hand.
const STACK_TO_WIPE: usize = if cfg!(debug_assertions) {
    48 << 10
} else {
    12 << 10
};

/// A running agent.
pub struct Agent {
    pub(super) driver: Arc<Driver>,
    listener: UnixListener,
    listening: AgentSettings,
    users: Mutex<Vec<Uid>>,
    /// Each connection holds a clone.
    connections: Arc<()>,
    idle: Idle,
    reloader: Reloader,
}

impl Agent {
    /// The most connections at once. One more takes the place of an idle one, or is refused.
    pub const MAX_CONNECTIONS: usize = 1024;

    /// Loads the credentials and binds the socket.
    pub fn bind(settings: Settings) -> Result<Arc<Self>, Error> {
        let (listening, users) = admitted(&settings)?;
        let versions = credentials::versions(&settings);
        let config = load(settings)?;
        // An agent never forks, and lives to touch every page.
        let shared = config.share(Mapping::resident)?;
        let driver = Driver::start_up(config, shared, Arc::new(PlainHost))?;
        let listener = listen(&listening.socket).map_err(|error| {
            let socket = listening.socket.display();
            Error::settings(format!("agent.socket: cannot listen on {socket}: {error}"))
        })?;
        driver.become_agent();
        Ok(Arc::new(Self {
            reloader: Reloader::new(driver.clone(), versions),
            driver,
            listener,
            listening,
            users: Mutex::new(users),
            connections: Arc::default(),
            idle: Idle::default(),
        }))
    }

    /// Fails if a start would refuse these settings or the files that they name.
    pub fn check(settings: Settings) -> Result<(), Error> {
        admitted(&settings)?;
        load(settings)?.instantiate().map(drop)
    }

    /// The socket and the metrics address in use.
    pub fn listening(&self) -> &AgentSettings {
        &self.listening
    }

    /// Accepts connections for as long as the process lives.
    pub fn serve(self: &Arc<Self>) {
        for connection in self.listener.incoming() {
            if let Err(error) = connection.and_then(|stream| self.accept(stream)) {
                self.log_error(&os_error("accept a connection", error));
                // Out of descriptors or threads, most likely.
                self.idle.close_oldest();
                thread::sleep(Duration::from_millis(50));
            }
        }
    }

    /// Takes new settings and credentials and reopens the logs. On failure, the old ones stay. The
    /// log and the metrics have the outcome.
    pub fn reload(&self, settings: Result<Settings, Error>) {
        let _ = self.try_reload(|| settings);
    }

    /// Takes up renewed credential files for as long as the process lives.
    pub fn watch_credentials(&self) {
        self.reloader.watch();
    }

    fn try_reload(
        &self,
        settings: impl FnOnce() -> Result<Settings, Error>,
    ) -> Result<Remarks, Error> {
        let load = || settings().and_then(|it| admitted(&it).map(|agent| (it, agent)));
        self.reloader.reload(load, |(new, users)| {
            *lock(&self.users) = users;
            let note = "agent.socket and agent.metrics stay as they were; restart the agent to \
                        change them";
            let old = &self.listening;
            ((&new.socket, new.metrics) != (&old.socket, old.metrics)).then(|| note.into())
        })
    }

    /// Only those who could send SIGHUP may ask. A reload would let any other user apply a file
    /// that is half edited, and clear the report of lost audit lines.
    fn reload_for(&self, caller: &Caller) -> Result<Zeroizing<Vec<u8>>, Error> {
        if !super::always_trusted(Uid::from_raw(caller.uid)) {
            let detail = "only root and the agent's own user may reload it; use sudo";
            return Err(Error::new(Reason::AgentRefused, detail));
        }
        let path = self.driver.config().settings.path.clone();
        let path = path.unwrap_or_default();
        Ok(match self.try_reload(|| Settings::load(&path)) {
            Ok(Remarks { refusals, notes }) => {
                let is_whole = refusals.is_empty();
                let head = vec![format!("The agent has reloaded {}.", path.display())];
                Reply::Reloaded(&[head, refusals, notes].concat().join("\nBut "), is_whole).encode()
            }
            // The log has it already.
            Err(error) => Reply::Failed(error.reason(), error.detail()).encode(),
        })
    }

    /// Removes the socket, closes key streams and wipes all keys.
    pub fn shut_down(&self) {
        let _ = fs::remove_file(&self.listening.socket);
        self.driver.shut_down();
    }

    fn accept(self: &Arc<Self>, stream: UnixStream) -> io::Result<()> {
        let credentials = getsockopt(&stream, sockopt::PeerCredentials)?;
        let uid = Uid::from_raw(credentials.uid());
        stream.set_write_timeout(Some(MESSAGE_TIMEOUT))?;
        stream.set_read_timeout(Some(MESSAGE_TIMEOUT))?;
        if let Err(error) = self.check_user(uid).and_then(|()| self.check_room()) {
            let _ = (&stream).write_all(&self.refuse(&error));
            return Ok(());
        }
        let (agent, counted) = (self.clone(), self.connections.clone());
        let converse = move || {
            // However it ends, the other side finds the connection closed.
            let _ = agent.converse(&Arc::new(stream), &Caller::of_peer(credentials));
            drop(counted);
        };
        thread::Builder::new()
            .stack_size(512 << 10)
            .spawn(converse)
            .map(drop)
    }

    fn check_user(&self, uid: Uid) -> Result<(), Error> {
        match lock(&self.users).contains(&uid) || super::always_trusted(uid) {
            true => Ok(()),
            false => Err(Error::new(
                Reason::AgentRefused,
                format!("uid {uid} may not use the agent; add it to agent.users"),
            )),
        }
    }

    fn check_room(&self) -> Result<(), Error> {
        let room = room_for_connections(self.driver.config().kmes.len());
        let (most, fix) = match room < Self::MAX_CONNECTIONS {
            true => (room, "raise its limit on open files"),
            false => (Self::MAX_CONNECTIONS, "make fewer handshakes at once"),
        };
        if Arc::strong_count(&self.connections) > most && !self.idle.close_oldest() {
            let detail = format!("the agent has its limit of {most} connections; {fix}");
            return Err(Error::new(Reason::AgentRefused, detail));
        }
        Ok(())
    }

    fn converse(&self, connection: &Arc<UnixStream>, caller: &Caller) -> io::Result<()> {
        let (mut stream, uid) = (&**connection, Uid::from_raw(caller.uid));
        let (mut reader, mut payload) = (BufReader::with_capacity(2048, stream), Vec::new());
        // What the last hello has reserved. It ends with the connection, so also with its process.
        let mut reservation = None;
        loop {
            if reader.buffer().is_empty() {
                let wait = || wait_for_request(stream);
                match reservation {
                    Some(_) => wait()?,
                    None => self
                        .idle
                        .during(connection, wait)
                        .ok_or(io::ErrorKind::ConnectionAborted)??,
                }
            }
            let mut header = [0; 4];
            reader.read_exact(&mut header)?;
            // A reload may have taken the user off the list.
            match self
                .check_user(uid)
                .and_then(|()| protocol::payload_len(header, protocol::MAX_REQUEST))
            {
                Ok(len) => payload.resize(len, 0),
                Err(error) => return stream.write_all(&self.refuse(&error)),
            }
            reader.read_exact(&mut payload)?;
            let reply = Request::decode(&payload).and_then(|(request, terms)| {
                self.handle(request, &terms, &mut reservation, caller)
            });
            stream.write_all(&reply.unwrap_or_else(|error| self.refuse(&error)))?;
            zeroize::zeroize_stack::<STACK_TO_WIPE>();
        }
    }

    #[inline(never)] // Its frame must lie in the stack that is wiped.
    fn handle(
        &self,
        request: Request<'_>,
        terms: &Terms,
        reservation: &mut Option<Reservation>,
        caller: &Caller,
    ) -> Result<Zeroizing<Vec<u8>>, Error> {
        let with_key = |key: KeyBytes, suffix: &[u8]| {
            let key = key.expose().try_into().map_err(|_| protocol::malformed())?;
            Ok(Reply::Key(key, suffix).encode())
        };
        let held = reservation.take();
        match request {
            Request::Start(group, digest) => {
                let suffix;
                (suffix, *reservation) = self.driver.start(group, &digest, terms, caller)?;
                Ok(Reply::Started(&suffix, reservation.is_some()).encode())
            }
            Request::Answer(hello) => self
                .driver
                .answer(hello, terms, caller)
                .and_then(|(suffix, key)| with_key(key, &suffix)),
            Request::Finish(hello, reply) => {
                with_key(self.driver.finish(hello, held, reply, terms, caller)?, &[])
            }
            Request::Status => {
                let json = serde_json::to_vec(&self.status())
                    .map_err(|error| os_error("write the status", error))?;
                Ok(Reply::Status(&json).encode())
            }
            Request::Reload => self.reload_for(caller),
            Request::Tunnel(json) => {
                let is_trusted = super::always_trusted(Uid::from_raw(caller.uid));
                TunnelReport::note(json, is_trusted, self.driver.metrics())?;
                Ok(Reply::Noted.encode())
            }
        }
    }

    fn refuse(&self, error: &Error) -> Zeroizing<Vec<u8>> {
        self.log_error(error);
        Reply::Failed(error.reason(), error.detail()).encode()
    }

    fn log_error(&self, error: &Error) {
        self.driver
            .write_later(self.driver.config().log.error("agent", error));
    }
}

/// A thread that blocks in `read` instead is also woken, for nothing, when its reply is taken.
fn wait_for_request(stream: &UnixStream) -> io::Result<()> {
    let mut socket = [PollFd::new(stream.as_fd(), PollFlags::POLLIN)];
    loop {
        match poll(&mut socket, PollTimeout::NONE) {
            Err(Errno::EINTR) => {}
            result => return Ok(result.map(drop)?),
        }
    }
}

/// The agent's section, and the users that it admits.
fn admitted(settings: &Settings) -> Result<(AgentSettings, Vec<Uid>), Error> {
    let missing = || Error::settings("there is no [agent] section; add one with `socket`");
    let agent = settings.agent.clone().ok_or_else(missing)?;
    let user_id = |user: &String| {
        let unknown = format!("agent.users: there is no user {user:?}; correct the name");
        super::user_id(user).ok_or_else(|| Error::settings(unknown))
    };
    let users = agent.users.iter().map(user_id).collect::<Result<_, _>>()?;
    Ok((agent, users))
}

fn load(settings: Settings) -> Result<Arc<Config>, Error> {
    let log = Log::open(&settings.log);
    Config::load(settings, log)
}

fn listen(path: &Path) -> io::Result<UnixListener> {
    match fs::symlink_metadata(path) {
        Ok(found) if !found.file_type().is_socket() => {
            return Err(io::Error::other("a file is in the way; move it"));
        }
        Ok(_) if UnixStream::connect(path).is_ok() => {
            return Err(io::Error::other("another agent is there; stop it first"));
        }
        // Left by an agent that was killed.
        Ok(_) => fs::remove_file(path)?,
        Err(_) => fs::create_dir_all(path.parent().unwrap_or(path))?,
    }
    let listener = UnixListener::bind(path)?;
    // Anyone may connect. Who is served is decided by their credentials on the socket.
    fs::set_permissions(path, Permissions::from_mode(0o666))?;
    Ok(listener)
}
