//! `qkdkem init --add`: another KME and its peers, at the end of a site's settings.

use std::fs;
use std::path::Path;

use anyhow::Context;
use qkdkem_supply::Settings;

use super::{files, program, site};

pub(super) fn run(site: &site::Args, dir: &Path) -> anyhow::Result<()> {
    let path = dir.join("qkdkem.toml");
    Settings::load(&path).context("--add needs a site's settings in --dir")?;
    let old = fs::read_to_string(&path)
        .with_context(|| format!("cannot add to {}; save it as UTF-8", path.display()))?;
    let text = format!("{}\n{}", old.trim_end(), site.kme_and_peers(dir)?);
    let settings = site::check(&text, &path)?;
    files::write_all(dir, &[(&path, text.into_bytes())], true)?;

    eprintln!("Wrote {}", path.display());
    for note in site::notes(&settings) {
        eprintln!("Note: {note}.");
    }
    let config = program::shell_word(&path)?;
    eprintln!("Check the site: qkdkem doctor --config {config}");
    Ok(())
}
