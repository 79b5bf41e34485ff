//! The key that signs a host's hellos: making it, and `qkdkem admission-key`, which also rotates it.
//!
//! The next key waits beside the one in use, and the site's card lists both. So a peer can learn it
//! before it signs anything, and the switch is one rename.

use std::fs::{self, Permissions};
use std::io::Write;
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::{self, Path, PathBuf};

use anyhow::{Context, ensure};
use qkdkem_supply::Settings;
use qkdkem_supply::admission::{Card, PublicKey, SigningKey};
use tempfile::NamedTempFile;

use crate::edit::{self, shell_word};

/// Its name beside a new site's settings.
pub(crate) const FILE: &str = "admission.pem";

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("what").required(true).args(["file", "next", "switch"]))]
pub(crate) struct Args {
    /// Where to write a private key, for a site that has none. An existing file is never replaced
    file: Option<PathBuf>,
    /// Print the public half of the key in FILE instead
    #[arg(long, conflicts_with_all = ["next", "switch"])]
    show: bool,
    /// Make the key that is to follow this site's, and put it on the site's card
    #[arg(long)]
    next: bool,
    /// Once every peer has that card: sign with the next key, and delete the old one
    #[arg(long)]
    switch: bool,
    /// The settings file [default: $QKDKEM_CONFIG, or /etc/qkdkem/qkdkem.toml]
    #[arg(long, value_name = "FILE", conflicts_with = "file")]
    config: Option<PathBuf>,
}

pub(crate) fn run(args: Args) -> anyhow::Result<()> {
    match args.file {
        Some(file) if args.show => println!("{}", public_key(&file)?),
        Some(file) => make_alone(&file)?,
        None => rotate(args.config.as_deref(), args.switch)?,
    }
    Ok(())
}

/// Only the public key goes to standard output, so that a script can take it.
fn make_alone(file: &Path) -> anyhow::Result<()> {
    let path = path::absolute(file)?;
    let text = path
        .to_str()
        .with_context(|| format!("{path:?} is not UTF-8, which TOML needs; choose another name"))?;
    ensure!(
        !path.exists(),
        "cannot create {}, which exists; choose a new name, or use --show",
        file.display()
    );
    println!("{}", create(&path, None)?);
    eprintln!(
        "\nIn this host's settings:\n\n    [admission]\n    key = {}\n\n\
         Then at each server, give `qkdkem peer add` what `qkdkem peer card` prints here.",
        toml::Value::from(text)
    );
    Ok(())
}

fn rotate(config: Option<&Path>, switches: bool) -> anyhow::Result<()> {
    let (path, settings) = edit::find(config)?;
    let key = settings.admission_key.as_deref();
    let key =
        key.context("this site has no admission key; make one with `qkdkem admission-key FILE`")?;
    let (next, config) = (next_to(key), shell_word(&path)?);
    if switches {
        ensure!(
            next.exists(),
            "there is no next key; make it with --next, and have every peer add the new card"
        );
        let public = public_key(&next)?;
        fs::rename(&next, key).with_context(|| format!("cannot replace {}", key.display()))?;
        eprintln!("The site's key is now {public}.");
        edit::apply(&settings)?;
        eprintln!("To have the old key refused, have every peer add the card once more:");
    } else {
        // One that has waited may have been stolen with the key beside it.
        ensure!(
            !next.exists(),
            "a next key already waits; finish with --switch, or delete {} to start anew",
            next.display()
        );
        eprintln!("The next key is {}.", create(&next, Some(key))?);
        eprintln!("Have every peer add the new card, and then run this with --switch:");
    }
    eprintln!("  qkdkem peer card --config {config} >this-site.card");
    Ok(())
}

/// Makes the key that `settings` name, unless it exists. Returns its path if it is new.
pub(crate) fn provide(settings: &Settings) -> anyhow::Result<Option<&Path>> {
    let missing = settings.admission_key.as_deref().filter(|it| !it.exists());
    // Without an agent, each program that reads the KME's key has to read this one too.
    let kme = settings.kmes.first().filter(|_| settings.agent.is_none());
    let like = kme.and_then(|kme| kme.key.as_deref().or(kme.cert.as_deref()));
    missing
        .map(|path| create(path, like).map(|_| path))
        .transpose()
}

/// The card of the site with these settings.
pub(crate) fn card(settings: &Settings) -> anyhow::Result<Card> {
    let paths = [settings.admission_key.clone(), waiting(settings)];
    let keys = paths.iter().flatten().map(|it| public_key(it));
    Ok(Card {
        sae_id: settings.sae_id.clone(),
        keys: keys.collect::<Result<_, _>>()?,
    })
}

/// The next key's file, while a rotation is under way.
pub(crate) fn waiting(settings: &Settings) -> Option<PathBuf> {
    Some(next_to(settings.admission_key.as_ref()?)).filter(|it| it.exists())
}

/// Writes a new key, which those can read who can read the secret in `like`, or else only this user.
pub(crate) fn create(path: &Path, like: Option<&Path>) -> anyhow::Result<PublicKey> {
    let key = SigningKey::generate()?;
    let write = || {
        let mut draft = NamedTempFile::new_in(path.parent().unwrap_or(path))?;
        draft.write_all(key.to_pem().as_bytes())?;
        let (file, model) = (draft.as_file(), like.and_then(|it| it.metadata().ok()));
        // A file that anyone can read is no model, and only root may give a file away.
        if let Some(model) = model.filter(|it| it.mode() & 0o004 == 0)
            && fchown(file, Some(model.uid()), Some(model.gid())).is_ok()
        {
            file.set_permissions(Permissions::from_mode(0o600 | model.mode() & 0o040))?;
        }
        file.sync_all()?;
        draft.persist_noclobber(path).map_err(|it| it.error)
    };
    write().with_context(|| format!("cannot create {}", path.display()))?;
    Ok(key.public_key()?)
}

fn public_key(path: &Path) -> anyhow::Result<PublicKey> {
    Ok(SigningKey::load(path)?.public_key()?)
}

fn next_to(key: &Path) -> PathBuf {
    key.with_added_extension("next")
}
