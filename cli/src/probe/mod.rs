//! `qkdkem probe`: one handshake that must use QKD, and on request the ways around it.

mod args;
pub(crate) mod downgrades;
mod handshake;
mod listen;
mod offer;
mod report;
pub(crate) mod socket;
mod starttls;
pub(crate) mod target;
mod wire;

use std::process::ExitCode;

pub(crate) use self::args::Args;
use self::downgrades::CLASSICAL_GROUPS;
use self::handshake::Client;
use self::report::{Comparison, Format, KeyKind, Report};

pub(crate) fn run(mut args: Args) -> anyhow::Result<ExitCode> {
    if args.json {
        args.format = Format::Json;
    }
    if args.listen.listen {
        return listen::run(&args);
    }
    let mut report = Report::new(&args.target, &args.group);
    // Print the report even after an error, since a monitor needs one from every run.
    if let Err(error) = examine(&args, &mut report) {
        report.error = Some(format!("{error:#}"));
    }
    report.ok = report.error.is_none();
    print!("{}", report.render(args.format)?);
    Ok(ExitCode::from(u8::from(!report.ok)))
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
