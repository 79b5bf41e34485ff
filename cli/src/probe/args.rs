//! The probe's command line.

use std::path::PathBuf;
use std::time::Duration;

use super::report::Format;
use super::starttls::StartTls;
use super::target::{self, Target};

const MAX_TIMEOUT: Duration = Duration::from_secs(3600);

/// Make one handshake with a server, and exit with 0 only if it used QKD.
///
/// Offers one group alone and verifies the server's certificate. Each run spends one QKD key, or
/// shares one under expansion.
#[derive(clap::Args)]
pub(crate) struct Args {
    /// The server; an https:// URL will do, and the port defaults to 443
    #[arg(value_name = "HOST:PORT")]
    pub(super) target: Target,
    /// This site's settings [default: as the provider finds them]
    #[arg(long, value_name = "FILE")]
    pub(super) config: Option<PathBuf>,
    /// Take a key shared with this peer alone [default: any listed peer; in the client flow, the first]
    #[arg(long, value_name = "ID")]
    pub(super) only_peer: Option<String>,
    /// The group to offer
    #[arg(long, value_name = "NAME", default_value = "qkd_x25519mlkem768")]
    pub(super) group: String,
    /// The CAs that may sign the server's certificate [default: the system's]
    #[arg(long, value_name = "FILE")]
    pub(super) cafile: Option<PathBuf>,
    /// The name to ask for and to verify [default: HOST]
    #[arg(long, value_name = "NAME", value_parser = target::host)]
    pub(super) servername: Option<String>,
    /// Also fail unless the server refuses classical clients, TLS 1.2 and resumption without a key
    #[arg(long)]
    pub(super) strict: bool,
    /// Also fail if the key was expanded, and so may serve other handshakes too
    #[arg(long, conflicts_with = "listen")]
    pub(super) fresh: bool,
    /// Also time a classical handshake, with this server or with another
    #[arg(long, value_name = "HOST:PORT", require_equals = true)]
    pub(super) compare: Option<Option<Target>>,
    /// The longest that each connection may take
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = timeout)]
    pub(super) timeout: Duration,
    /// How to print the result
    #[arg(long, value_enum, default_value_t)]
    pub(super) format: Format,
    /// The same as --format json
    #[arg(long, conflicts_with = "format")]
    pub(super) json: bool,
    /// Ask for TLS in this protocol first; --strict then also tries to go on in plaintext
    #[arg(long, value_name = "PROTOCOL", value_enum)]
    pub(super) starttls: Option<StartTls>,
    #[command(flatten)]
    pub(super) listen: Listening,
}

#[derive(clap::Args)]
#[group(id = "listening")]
#[command(next_help_heading = "Probing a client")]
pub(super) struct Listening {
    /// Listen on HOST:PORT for a client, and exit with 0 only if it accepts nothing but QKD
    #[arg(long, conflicts_with_all = ["config", "only_peer", "group", "cafile", "servername", "compare"])]
    pub(super) listen: bool,
    /// How long to wait for the client
    #[arg(long, value_name = "TIME", default_value = "60s", value_parser = timeout, requires = "listen")]
    pub(super) wait: Duration,
    /// How long to wait for it to try again, once it has been refused
    #[arg(long, value_name = "TIME", default_value = "3s", value_parser = timeout, requires = "listen")]
    pub(super) retry_wait: Duration,
}

fn timeout(text: &str) -> Result<Duration, &'static str> {
    let duration =
        humantime::parse_duration(text).or_else(|_| humantime::parse_duration(&format!("{text}s")));
    duration
        .ok()
        .filter(|duration| !duration.is_zero() && *duration <= MAX_TIMEOUT)
        .ok_or("write a time of up to an hour, like 500ms or 10s")
}
