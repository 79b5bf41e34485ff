//! `qkdkem peer`: introduces sites to each other by their cards.

mod add;
mod list;

use std::path::{Path, PathBuf};

use anyhow::Context;

use crate::{admission_key, edit};

/// Introduce sites to each other, list them, and retire them
#[derive(clap::Args)]
pub(crate) struct Args {
    /// The settings file [default: $QKDKEM_CONFIG, or /etc/qkdkem/qkdkem.toml]
    #[arg(long, global = true, value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Print what another site needs to know of this one. Nothing in it is secret
    Card,
    Add(Box<add::Args>),
    /// Take a peer out of the settings, and reload the agent
    Remove {
        /// The peer's SAE ID
        id: String,
    },
    /// Show each peer's KME, budget and admission keys, and which key signed last
    List,
}

pub(crate) fn run(args: Args) -> anyhow::Result<()> {
    let (path, settings) = edit::find(args.config.as_deref())?;
    match args.command {
        Command::Card => {
            let card = admission_key::card(&settings)?;
            print!("{card}");
            if card.keys.is_empty() {
                eprintln!(
                    "Note: this site has no admission key, so a server that requires one refuses it; \
                     make one with `qkdkem admission-key FILE`."
                );
            }
            eprintln!(
                "At the other site, `qkdkem peer add` must show the fingerprint {}.",
                card.fingerprint()
            );
        }
        Command::Add(args) => add::run(&args, &path)?,
        Command::Remove { id } => remove(&id, &path)?,
        Command::List => print!("{}", list::text(&settings)),
    }
    Ok(())
}

fn remove(id: &str, path: &Path) -> anyhow::Result<()> {
    let mut label = String::new();
    let settings = edit::change(path, |draft, settings| {
        let position = settings.peers.position(id.trim());
        let position = position
            .with_context(|| format!("{id:?} is not a peer; `qkdkem peer list` shows them"))?;
        label.clone_from(&settings.peers[position].kme);
        draft.remove_peer(position);
        Ok(())
    })?;
    println!("Removed {id:?}.");
    if let Some(kme) = settings.kme(&label)
        && settings.peers_at(kme).next().is_none()
    {
        eprintln!(
            "Note: [{}] stays in the file, and is not called until a peer uses it again.",
            kme.section()
        );
    }
    edit::apply(&settings)
}
