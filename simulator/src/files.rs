//! The files that a network leaves for its users.

use std::{
    fs::{self, OpenOptions},
    io::{self, Write},
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::json;

use crate::{
    Api, Site,
    pki::{Authority, Identity},
};

/// Lists the sites for other programs, and marks a directory as ours to overwrite.
pub(crate) const INDEX: &str = "network.json";
/// The directory in which each of several systems has its own.
pub(crate) const SYSTEMS: &str = "systems";
const PUBLIC: u32 = 0o644;
const PRIVATE: u32 = 0o600;

/// A directory named after an SAE, whatever characters its ID has.
pub(crate) fn site_dir(dir: &Path, sae_id: &str) -> PathBuf {
    const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_');
    dir.join(utf8_percent_encode(sae_id, ESCAPED).to_string())
}

pub(crate) fn write_authority(dir: &Path, ca: &Authority) -> Result<()> {
    write(&dir.join("ca.pem"), &ca.certificate().pem(), PUBLIC)?;
    write(&dir.join("ca.key"), &ca.key().serialize_pem(), PRIVATE)
}

pub(crate) fn write_site(site: &Site, ca: &Authority) -> Result<()> {
    let spec = &site.network.spec;
    write_host(site.dir(), &site.settings(spec.api), ca)?;
    write_identity(site.dir(), "sae", &ca.client(site.sae_id())?)?;
    let token = |token| {
        write(
            &site.dir().join("token.txt"),
            &format!("{token}\n"),
            PRIVATE,
        )
    };
    spec.token.iter().try_for_each(token)
}

/// Writes what a TLS client or server needs.
pub(crate) fn write_host(dir: &Path, settings: &str, ca: &Authority) -> Result<()> {
    fs::create_dir_all(dir).with_context(|| format!("cannot create {}", dir.display()))?;
    write(&dir.join("ca.pem"), &ca.certificate().pem(), PUBLIC)?;
    write_identity(dir, "server", &ca.server("localhost")?)?;
    write(&dir.join("qkdkem.toml"), settings, PUBLIC)
}

fn write_identity(dir: &Path, stem: &str, identity: &Identity) -> Result<()> {
    let [cert, key] = ["pem", "key"].map(|ending| dir.join(stem).with_extension(ending));
    write(&cert, &identity.certificate.pem(), PUBLIC)?;
    write(&key, &identity.key.serialize_pem(), PRIVATE)
}

pub(crate) fn write_index(dir: &Path, sites: &[Site]) -> Result<()> {
    let sites = sites.iter().map(|site| {
        json!({
            "sae_id": site.sae_id(),
            "dir": site.dir().to_string_lossy(),
            "pin": site.pin(),
            "014": site.urls(Api::Etsi014),
            "004": site.url(Api::Etsi004),
            "004-tcp": site.url(Api::Etsi004Tcp),
        })
    });
    let index = json!({ "sites": sites.collect::<Vec<_>>() });
    write(&dir.join(INDEX), &format!("{index:#}\n"), PUBLIC)
}

/// Replaces the file rather than write into it, so that it has `mode` whatever was there.
fn write(path: &Path, text: &str, mode: u32) -> Result<()> {
    let mut options = OpenOptions::new();
    remove(path)
        .and_then(|()| options.write(true).create_new(true).mode(mode).open(path))
        .and_then(|mut file| file.write_all(text.as_bytes()))
        .with_context(|| format!("cannot write {}", path.display()))
}

/// Removes a file if it exists.
pub(crate) fn remove(path: &Path) -> io::Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
        _ => Ok(()),
    }
}
