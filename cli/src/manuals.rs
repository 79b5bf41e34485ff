//! Man pages and shell completions, made from the command's own definition.

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Context;
use clap_complete::Shell;

/// Print the completion script for a shell.
#[derive(clap::Args)]
pub(crate) struct Completions {
    /// The shell that will read it
    shell: Shell,
}

/// Write a man page for each command.
#[derive(clap::Args)]
pub(crate) struct ManPages {
    /// An existing directory, such as /usr/local/share/man/man1
    dir: PathBuf,
}

pub(crate) fn completions(
    args: Completions,
    mut command: clap::Command,
) -> anyhow::Result<ExitCode> {
    // The generator panics if it cannot write.
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut command, "qkdkem", &mut script);
    io::stdout().write_all(&script)?;
    Ok(ExitCode::SUCCESS)
}

pub(crate) fn man_pages(args: ManPages, command: clap::Command) -> anyhow::Result<ExitCode> {
    clap_mangen::generate_to(command, &args.dir)
        .with_context(|| format!("cannot write to {}", args.dir.display()))?;
    Ok(ExitCode::SUCCESS)
}
