//! Reading and changing a running network from another process, through a Unix socket in its
//! directory. A connection carries one line of JSON each way.

use std::{
    collections::BTreeMap,
    fs::File,
    io::{self, Write},
    os::{fd::AsRawFd, unix::net},
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use serde::{Deserialize, Serialize};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::{UnixListener, UnixStream},
};

use crate::{Counts, Error, Fault, Limit, Site, files};

pub(crate) const SOCKET: &str = "control.sock";
const MAX_COMMAND_BYTES: u64 = 4096;
const TIMEOUT: Duration = Duration::from_secs(10);

/// What to ask of a running network. Each is answered with its counts.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Command {
    /// Change nothing.
    Counts,
    /// Change the KME of the SAE with this ID.
    Change(String, Change),
}

/// A change to one KME.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Change {
    /// Switch a fault on, for good or for so many times.
    Inject(Fault, Option<u64>),
    /// Switch one fault off, or all.
    Clear(Option<Fault>),
    /// See [`Site::restart`].
    Restart,
    /// See [`Site::forget_keys`].
    ForgetKeys,
    /// See [`Site::set_limit`].
    Limit(Limit, Option<u32>),
    /// Set either delay or both.
    Delay {
        /// The wait before each TLS handshake.
        connection: Option<Duration>,
        /// The wait before each reply.
        request: Option<Duration>,
    },
}

/// The directory of each of the [`Systems`](crate::Systems) that run in `dir`, by name.
pub fn systems(dir: &Path) -> BTreeMap<String, PathBuf> {
    let entries = dir.join(files::SYSTEMS).read_dir().into_iter().flatten();
    entries
        .flatten()
        .map(|entry| (entry.file_name().to_string_lossy().into(), entry.path()))
        .filter(|(_, dir)| is_served(dir))
        .collect()
}

/// Sends `command` to the simulator that runs in `dir`.
pub fn send(dir: &Path, command: &Command) -> Result<Counts, Error> {
    let exchange = || -> io::Result<Result<Counts, String>> {
        let mut stream = connect(dir)?;
        stream.set_read_timeout(Some(TIMEOUT))?;
        writeln!(stream, "{}", serde_json::to_string(command)?)?;
        Ok(serde_json::from_reader(io::BufReader::new(stream))?)
    };
    let action = format!(
        "reach a simulator in {} (is `qkdkem sim` running there?)",
        dir.display()
    );
    exchange()
        .map_err(Error::io(action))?
        .map_err(Error::Invalid)
}

pub(crate) fn is_served(dir: &Path) -> bool {
    connect(dir).is_ok()
}

/// Must be called inside the runtime.
pub(crate) fn bind(dir: &Path) -> io::Result<UnixListener> {
    files::remove(&dir.join(SOCKET))?;
    with_short_path(dir, UnixListener::bind)
}

pub(crate) async fn serve(listener: UnixListener, sites: Arc<[Site]>) {
    loop {
        match listener.accept().await {
            Ok((stream, _)) => {
                tokio::spawn(tokio::time::timeout(TIMEOUT, answer(stream, sites.clone())));
            }
            Err(_) => tokio::time::sleep(Duration::from_millis(10)).await,
        }
    }
}

async fn answer(mut stream: UnixStream, sites: Arc<[Site]>) -> io::Result<()> {
    let mut line = String::new();
    BufReader::new((&mut stream).take(MAX_COMMAND_BYTES))
        .read_line(&mut line)
        .await?;
    let command = serde_json::from_str(&line).map_err(|error| error.to_string());
    let reply = command.and_then(|command| apply(command, &sites));
    stream
        .write_all(format!("{}\n", serde_json::to_string(&reply)?).as_bytes())
        .await
}

fn apply(command: Command, sites: &[Site]) -> Result<Counts, String> {
    if let Command::Change(sae_id, what) = command {
        change(find(sites, &sae_id)?, what)?;
    }
    Ok(sites[0].network.state().ledger.counts())
}

fn find<'a>(sites: &'a [Site], sae_id: &str) -> Result<&'a Site, String> {
    let found = sites.iter().find(|site| site.sae_id() == sae_id);
    found.ok_or_else(|| {
        let known: Vec<_> = sites.iter().map(Site::sae_id).collect();
        format!(
            "there is no site {sae_id:?}; the sites are {}",
            known.join(", ")
        )
    })
}

fn change(site: &Site, change: Change) -> Result<(), String> {
    match change {
        Change::Inject(fault, Some(_)) if fault.is_a_state() => {
            return Err(format!(
                "{fault} lasts until it is cleared, not a number of times"
            ));
        }
        Change::Inject(fault, Some(times)) => site.inject_times(fault, times),
        Change::Inject(fault, None) => site.inject(fault),
        Change::Clear(Some(fault)) => site.clear(fault),
        Change::Clear(None) => site.clear_all(),
        Change::Restart => site.restart(),
        Change::ForgetKeys => site.forget_keys(),
        Change::Limit(limit, most) => site.set_limit(limit, most),
        Change::Delay {
            connection,
            request,
        } => {
            connection.inspect(|&delay| site.set_connection_delay(delay));
            request.inspect(|&delay| site.set_request_delay(delay));
        }
    }
    Ok(())
}

fn connect(dir: &Path) -> io::Result<net::UnixStream> {
    with_short_path(dir, net::UnixStream::connect)
}

/// A socket's path may have only 107 bytes, so reach the directory through a descriptor.
fn with_short_path<T>(dir: &Path, open: impl FnOnce(String) -> io::Result<T>) -> io::Result<T> {
    let dir = File::open(dir)?;
    open(format!("/proc/self/fd/{}/{SOCKET}", dir.as_raw_fd()))
}
