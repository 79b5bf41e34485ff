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

use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::{UnixListener, UnixStream},
};

use crate::{Counts, Fault, Limit, Site, files};

pub(crate) const SOCKET: &str = "control.sock";
const MAX_COMMAND_BYTES: u64 = 4096;
const TIMEOUT: Duration = Duration::from_secs(10);

/// A change to the KME of one site.
#[derive(Clone, Debug, Deserialize, Serialize, clap::Subcommand)]
pub enum Change {
    /// Switch a fault on at a site's KME
    Inject {
        /// The site's SAE ID
        site: String,
        /// One of those that `qkdkem sim faults` lists
        fault: Fault,
        /// Switch it off again after it has struck so often
        #[arg(long, value_name = "N")]
        times: Option<u64>,
    },
    /// Switch a fault off
    Clear {
        /// The site's SAE ID
        site: String,
        /// [default: all]
        fault: Option<Fault>,
    },
    /// Restart a site's KME, which closes its connections and forgets drawn keys
    Restart {
        /// The site's SAE ID
        site: String,
    },
    /// Have a site's KME silently forget the keys that wait to be collected there
    Forget {
        /// The site's SAE ID
        site: String,
    },
    /// Limit what a site's KME takes on
    Limit {
        /// The site's SAE ID
        site: String,
        /// What is limited
        limit: Limit,
        /// The most that it takes [default: no limit]
        #[arg(value_name = "N")]
        most: Option<u32>,
    },
    /// Change a KME's delays
    Delay {
        /// The site's SAE ID
        site: String,
        /// The wait before each TLS handshake, such as 50ms
        #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
        connection: Option<Duration>,
        /// The wait before each reply
        #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
        #[arg(required_unless_present = "connection")]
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

/// Has the simulator that runs in `dir` make a change, if one is given, and returns its counts.
pub fn send(dir: &Path, change: Option<Change>) -> Result<Counts> {
    let exchange = || -> io::Result<Result<Counts, String>> {
        let mut stream = connect(dir)?;
        stream.set_read_timeout(Some(TIMEOUT))?;
        writeln!(stream, "{}", serde_json::to_string(&change)?)?;
        Ok(serde_json::from_reader(io::BufReader::new(stream))?)
    };
    let dir = dir.display();
    let cause = || format!("cannot reach a simulator in {dir} (is `qkdkem sim` running there?)");
    exchange().with_context(cause)?.map_err(anyhow::Error::msg)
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
    let reply = obey(&line, &sites).map_err(|error| error.to_string());
    let reply = serde_json::to_string(&reply)? + "\n";
    stream.write_all(reply.as_bytes()).await
}

fn obey(line: &str, sites: &[Site]) -> Result<Counts> {
    let find = |sae_id: String| {
        let known = Vec::from_iter(sites.iter().map(Site::sae_id)).join(", ");
        let found = sites.iter().find(|site| site.sae_id() == sae_id);
        found.with_context(|| format!("there is no site {sae_id:?}; the sites are {known}"))
    };
    match serde_json::from_str(line)? {
        None => {}
        Some(Change::Inject { site, fault, times }) => match (find(site)?, times) {
            (_, Some(_)) if fault.is_a_state() => {
                bail!("{fault} lasts until it is cleared, not a number of times")
            }
            (site, times) => site.set_fault(fault, times),
        },
        Some(Change::Clear { site, fault }) => match fault {
            Some(fault) => find(site)?.clear(fault),
            None => find(site)?.clear_all(),
        },
        Some(Change::Restart { site }) => find(site)?.restart(),
        Some(Change::Forget { site }) => find(site)?.forget_keys(),
        Some(Change::Limit { site, limit, most }) => find(site)?.set_limit(limit, most),
        Some(Change::Delay {
            site,
            connection,
            request,
        }) => {
            let site = find(site)?;
            connection.inspect(|&delay| site.set_connection_delay(delay));
            request.inspect(|&delay| site.set_request_delay(delay));
        }
    }
    Ok(sites[0].network.state().ledger.counts())
}

fn connect(dir: &Path) -> io::Result<net::UnixStream> {
    with_short_path(dir, net::UnixStream::connect)
}

/// A socket's path may have only 107 bytes, so reach the directory through a descriptor.
fn with_short_path<T>(dir: &Path, open: impl FnOnce(String) -> io::Result<T>) -> io::Result<T> {
    let dir = File::open(dir)?;
    open(format!("/proc/self/fd/{}/{SOCKET}", dir.as_raw_fd()))
}
