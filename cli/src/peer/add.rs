//! `qkdkem peer add`. The card gives a name and keys. All else comes from this site's own flags.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, bail, ensure};
use qkdkem_supply::Settings;
use qkdkem_supply::admission::{Card, PublicKey};
use qkdkem_supply::settings::DEFAULT_KME;
use toml_edit::Array;

use crate::edit::{self, Draft, KmeFlags, set};

/// List the site on a card as a peer, or update it, and reload the agent.
///
/// The card's admission keys replace those that the peer had. A new peer uses [kme], or the site's
/// only KME. For another that is listed, give --kme-section; for a new one, give --kme and its
/// credentials too.
#[derive(clap::Args)]
pub(super) struct Args {
    /// A file with what `qkdkem peer card` printed at the other site, or - for standard input
    card: PathBuf,
    /// This peer's own budget: how many keys a second it may cost
    #[arg(long, value_name = "RATE")]
    keys_per_second: Option<f64>,
    /// And how many at once [default: five seconds' worth]
    #[arg(long, value_name = "KEYS")]
    burst: Option<u32>,
    #[command(flatten)]
    kme: KmeFlags,
}

pub(super) fn run(args: &Args, path: &Path) -> anyhow::Result<()> {
    let card = read(&args.card)?;
    let mut old_keys = None;
    let settings = edit::change(path, |draft, settings| {
        let listed = settings.peers.find(&card.sae_id);
        old_keys = listed.map(|peer| peer.admission.clone());
        put(&card, args, draft, settings)
    })?;

    let (name, fingerprint) = (&card.sae_id, card.fingerprint());
    let verb = old_keys.as_ref().map_or("Added", |_| "Updated");
    println!("{verb} {name:?}, with the fingerprint {fingerprint}.");
    for key in old_keys.iter().flatten() {
        if !card.keys.contains(key) {
            println!("Its key {key} is no longer admitted.");
        }
    }
    eprintln!("If `qkdkem peer card` at that site shows another fingerprint, remove this peer.");
    let mut notes = edit::notes(&settings);
    if card.keys.is_empty() {
        notes.push(match settings.requires_admission {
            true => format!("the card has no admission key, so {name:?} cannot call this site"),
            false => format!("the card has no admission key, so anyone can call as {name:?}"),
        });
    }
    if card.keys.len() > 1 {
        notes.push("the card has two keys, so add it again once that site has switched".into());
    }
    for note in notes {
        eprintln!("Note: {note}.");
    }
    edit::apply(&settings)
}

fn read(path: &Path) -> anyhow::Result<Card> {
    if path == Path::new("-") {
        return Card::read(io::stdin()).map_err(|cause| anyhow!("the input {cause}"));
    }
    let file = File::open(path).with_context(|| format!("cannot read {}", path.display()))?;
    Card::read(file).map_err(|cause| anyhow!("{} {cause}", path.display()))
}

fn put(card: &Card, args: &Args, draft: &mut Draft, settings: &Settings) -> anyhow::Result<()> {
    let name = &card.sae_id;
    ensure!(
        *name != settings.sae_id,
        "this is the card of {name:?}, which is this site; add it at the other sites"
    );
    let position = settings.peers.position(name);
    let listed = position.map(|it| &settings.peers[it]);
    // Anyone can write a card, and one without keys would open the peer to all.
    ensure!(
        !card.keys.is_empty() || listed.is_none_or(|peer| peer.admission.is_empty()),
        "{name:?} has an admission key here, and this card has none; if that is meant, run \
         `qkdkem peer remove` first"
    );
    let kme = match (choose_kme(card, &args.kme, draft, settings)?, listed) {
        (None, None) => Some(usual_kme(settings)?),
        (named, _) => named,
    };

    let table = match position {
        Some(position) => draft.peers().get_mut(position).expect("the file lists it"),
        None => draft.add_peer(name),
    };
    let is_needed = |label: &String| label != DEFAULT_KME || table.contains_key("kme");
    let kme = kme.filter(is_needed);
    set(table, "kme", kme);
    set(table, "kme_sae_id", args.kme.peer_names(1)?[0]);
    let keys = Array::from_iter(card.keys.iter().map(PublicKey::to_string));
    set(table, "admission", Some(keys).filter(|it| !it.is_empty()));
    set(table, "keys_per_second", args.keys_per_second);
    set(table, "burst", args.burst.map(i64::from));
    Ok(())
}

/// The label of the KME that the flags describe, if they do. One that the file lacks is added.
fn choose_kme(
    card: &Card,
    flags: &KmeFlags,
    draft: &mut Draft,
    settings: &Settings,
) -> anyhow::Result<Option<String>> {
    let (table, section) = (flags.table(draft.dir())?, flags.kme_section.as_ref());
    if table.is_empty() {
        return Ok(section.cloned());
    }
    ensure!(
        !flags.kme.is_empty(),
        "those flags describe a new KME; give its address with --kme"
    );
    let mut labels = settings.kmes.iter().map(|kme| &kme.label);
    let is_named = |label: &String| section.is_none_or(|it| it == label);
    if let Some(label) = labels.find(|it| is_named(it) && draft.kme_has(it, &table)) {
        return Ok(Some(label.clone()));
    }
    let label = match section {
        Some(label) => label.clone(),
        None => edit::section_name(&card.sae_id)
            .map_err(|_| anyhow!("the new KME needs a name; give one with --kme-section"))?,
    };
    draft.add_kme(&label, table)?;
    Ok(Some(label))
}

fn usual_kme(settings: &Settings) -> anyhow::Result<String> {
    match &settings.kmes[..] {
        [only] => Ok(only.label.clone()),
        _ if settings.kme(DEFAULT_KME).is_some() => Ok(DEFAULT_KME.into()),
        kmes => bail!(
            "the site has several KMEs; give --kme-section with one of {}, or --kme for a new one",
            Vec::from_iter(kmes.iter().map(|kme| &*kme.label)).join(", ")
        ),
    }
}
