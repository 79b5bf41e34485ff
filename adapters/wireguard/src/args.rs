//! The command line.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use clap::ArgGroup;

use crate::hand_over::{Exec, KeyFile};
use crate::interface::Interface;
use crate::keeper::{Limits, Target};
use crate::key::PublicKey;

const USUAL_INTERVAL: Duration = Duration::from_secs(120);

/// Keep a WireGuard peer's preshared key renewed with QKD keys, and end its traffic without one.
///
/// Run it at both sites, once for each peer: one end listens and the other connects, outside the
/// tunnel. The sites need each other's cards. In place of an interface, --key-file and --exec hand
/// each key to another program, as a line of base64.
#[derive(clap::Args)]
#[command(group = ArgGroup::new("target").required(true).args(["interface", "key_file", "exec"]))]
#[command(group = ArgGroup::new("role").required(true).args(["listen", "connect"]))]
pub struct Args {
    /// The WireGuard interface, such as wg0
    #[arg(requires = "public_key", value_parser = interface_name)]
    interface: Option<String>,
    /// The other site's SAE ID
    #[arg(long, value_name = "ID")]
    pub(crate) peer: String,
    /// Its WireGuard public key
    #[arg(long, value_name = "KEY", conflicts_with_all = ["key_file", "exec"])]
    public_key: Option<PublicKey>,
    /// Wait for the other site on this TCP address, such as 0.0.0.0:51821
    #[arg(long, value_name = "ADDRESS")]
    pub(crate) listen: Option<SocketAddr>,
    /// Call the other site there, such as hub.example:51821
    #[arg(long, value_name = "ADDRESS", value_parser = host_and_port)]
    pub(crate) connect: Option<(String, u16)>,
    /// How often to renew the key, from 1s; the end with the shorter time decides [default: 2m, or
    /// half of --max-age if that is less]
    #[arg(long, value_name = "TIME", value_parser = time)]
    every: Option<Duration>,
    /// When traffic ends for want of a new key
    #[arg(long, value_name = "TIME", default_value = "10m", value_parser = time)]
    max_age: Duration,
    /// Keep the key in this private file, which is deleted while there is none
    #[arg(long, value_name = "PATH")]
    key_file: Option<PathBuf>,
    /// Run this shell command with each key on its standard input; it has 30 s, and its output is
    /// discarded
    #[arg(long, value_name = "COMMAND")]
    exec: Option<String>,
    /// Only withdraw the key that a killed process has left, and exit
    #[arg(long)]
    pub(crate) close: bool,
    /// The settings file [default: $QKDKEM_CONFIG, or /etc/qkdkem/qkdkem.toml]
    #[arg(long, value_name = "FILE")]
    pub(crate) config: Option<PathBuf>,
}

impl Args {
    /// Where the keys go, after its name in the log and the metrics. A command may hold secrets, so it
    /// is no name.
    pub(crate) fn target(&self) -> Result<(String, Box<dyn Target>)> {
        Ok(match (&self.interface, &self.key_file, &self.exec) {
            (Some(name), ..) if let Some(peer) = &self.public_key => {
                (name.clone(), Box::new(Interface::open(name, peer)?))
            }
            (_, Some(path), _) => (path.display().to_string(), Box::new(KeyFile::open(path)?)),
            (.., Some(command)) if !command.trim().is_empty() => {
                let address = self.listen.map(|it| it.to_string());
                let called = self
                    .connect
                    .as_ref()
                    .map(|(host, port)| format!("{host}:{port}"));
                let address = address.or(called).unwrap_or_default();
                (format!("exec {address}"), Box::new(Exec(command.clone())))
            }
            _ => bail!("--exec is empty; give the command that is to get each key"),
        })
    }

    pub(crate) fn limits(&self) -> Result<Limits> {
        let max_age = self.max_age;
        let every = self.every.unwrap_or(USUAL_INTERVAL.min(max_age / 2));
        ensure!(
            every < max_age,
            "each key would end before its renewal; make --max-age longer than --every"
        );
        Ok(Limits { every, max_age })
    }
}

/// Takes the names that `wg-quick` does, but for those that `wg` would read as its own words.
pub fn interface_name(text: &str) -> Result<String, &'static str> {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "_=+.-".contains(c);
    let is_name = (1..=15).contains(&text.len())
        && text.chars().all(is_plain)
        && !text.starts_with(['-', '.'])
        && !["all", "interfaces", "help"].contains(&text);
    let mistake = "write an interface's name, such as wg0, of up to 15 letters, digits and _=+.-";
    is_name.then(|| text.to_owned()).ok_or(mistake)
}

fn host_and_port(text: &str) -> Result<(String, u16), &'static str> {
    let (host, port) = text.rsplit_once(':').unwrap_or_default();
    let is_name = |c: char| c.is_ascii_alphanumeric() || "-._".contains(c);
    let has_host =
        text.parse::<SocketAddr>().is_ok() || !host.is_empty() && host.chars().all(is_name);
    let port = port.parse().ok().filter(|port| has_host && *port != 0);
    let mistake = "write it like hub.example:51821, 192.0.2.1:51821 or [2001:db8::1]:51821";
    port.map(|port| (host.into(), port)).ok_or(mistake)
}

fn time(text: &str) -> Result<Duration, &'static str> {
    let time = humantime::parse_duration(text).ok();
    let range = Duration::from_secs(1)..=Duration::from_secs(30 * 86_400);
    // A capital M is a month, which is beyond the range.
    time.filter(|time| range.contains(time))
        .ok_or("write a time from 1s to 30d, like 90s or 2m")
}
