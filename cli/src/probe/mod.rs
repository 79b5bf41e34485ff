//! `qkdkem probe`: one handshake that must use QKD, and on request the ways around it.

pub(crate) mod downgrades;
mod handshake;
mod listen;
mod offer;
mod report;
pub(crate) mod socket;
mod starttls;
pub(crate) mod target;
mod wire;

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use self::handshake::Client;
use self::report::{Comparison, Format, KeyKind, Report};
use self::starttls::StartTls;
use self::target::Target;

const CLASSICAL_GROUPS: &str = "X25519:P-256:P-384";
const MAX_TIMEOUT: Duration = Duration::from_secs(3600);

/// Make one handshake with a server, and exit with 0 only if it used QKD.
///
/// Offers one group alone and verifies the server's certificate. Each run spends one QKD key, or
/// shares one under expansion.
#[derive(clap::Args)]
pub(crate) struct Args {
    /// The server; an https:// URL will do, and the port defaults to 443
    #[arg(value_name = "HOST:PORT")]
    target: Target,
    /// This site's settings [default: as the provider finds them]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// The group to offer
    #[arg(long, value_name = "NAME", default_value = "qkd_x25519mlkem768")]
    group: String,
    /// The CAs that may sign the server's certificate [default: the system's]
    #[arg(long, value_name = "FILE")]
    cafile: Option<PathBuf>,
    /// The name to ask for and to verify [default: HOST]
    #[arg(long, value_name = "NAME", value_parser = target::host)]
    servername: Option<String>,
    /// Also fail unless the server refuses classical clients, TLS 1.2 and resumption without a key
    #[arg(long)]
    strict: bool,
    /// Also fail if the key was expanded, and so may serve other handshakes too
    #[arg(long, conflicts_with = "listen")]
    fresh: bool,
    /// Also time a classical handshake, with this server or with another
    #[arg(long, value_name = "HOST:PORT", require_equals = true)]
    compare: Option<Option<Target>>,
    /// The longest that each connection may take
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = timeout)]
    timeout: Duration,
    /// How to print the result
    #[arg(long, value_enum, default_value_t)]
    format: Format,
    /// The same as --format json
    #[arg(long, conflicts_with = "format")]
    json: bool,
    /// Ask for TLS in this protocol first; --strict then also tries to go on in plaintext
    #[arg(long, value_name = "PROTOCOL", value_enum)]
    starttls: Option<StartTls>,
    #[command(flatten)]
    listen: listen::Args,
}

pub(crate) fn run(args: Args) -> anyhow::Result<ExitCode> {
    if args.listen.listen {
        return listen::run(&args);
    }
    let mut report = Report::new(&args.target, &args.group);
    // A monitor wants its document whatever has gone wrong.
    if let Err(error) = examine(&args, &mut report) {
        report.error = Some(format!("{error:#}"));
    }
    report.ok = report.error.is_none();
    let format = if args.json { Format::Json } else { args.format };
    io::stdout().write_all(report.render(format)?.as_bytes())?;
    Ok(match report.ok {
        true => ExitCode::SUCCESS,
        false => ExitCode::FAILURE,
    })
}

fn examine(args: &Args, report: &mut Report) -> anyhow::Result<()> {
    let client = Client::new(args)?;
    let mut connection = client.connect(&args.target, &args.group, None)?;
    let handshake = report.handshake.insert(connection.summary()?);
    report.qkd = handshake.key_id.is_some();
    anyhow::ensure!(
        report.qkd,
        "the handshake used {}, which takes no QKD key; `qkdkem groups` lists those that do",
        handshake.group,
    );
    anyhow::ensure!(
        !args.fresh || handshake.key == Some(KeyKind::Fresh),
        "the key was expanded, since both ends agree to that; for a fresh one, probe with \
         settings that have no [expansion] and no agent that has it",
    );
    let ticket = args.strict.then(|| connection.ticket()).flatten();
    // A server such as s_server takes one connection at a time.
    drop(connection);

    if let Some(other) = &args.compare {
        let target = other.as_ref().unwrap_or(&args.target);
        let classical = client.connect(target, CLASSICAL_GROUPS, None);
        report.classical = Some(match classical.and_then(|it| it.summary()) {
            Ok(handshake) => Comparison::Made(handshake),
            Err(error) => Comparison::Failed {
                error: format!("{error:#}"),
            },
        });
    }
    if args.strict {
        report.downgrades = downgrades::try_all(&client, &args.target, ticket.as_ref());
        anyhow::ensure!(
            report.downgrades.iter().all(|check| check.refused),
            "the server uses QKD, but was not shown to insist on it",
        );
    }
    Ok(())
}

fn timeout(text: &str) -> Result<Duration, &'static str> {
    let duration =
        humantime::parse_duration(text).or_else(|_| humantime::parse_duration(&format!("{text}s")));
    duration
        .ok()
        .filter(|duration| !duration.is_zero() && *duration <= MAX_TIMEOUT)
        .ok_or("write a time of up to an hour, like 500ms or 10s")
}
