//! Where the provider module may be.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

/// The module that was named, or else the first in the usual places, if there is one.
pub fn find(named: Option<&Path>) -> Result<Option<PathBuf>> {
    let usual = || usual_places().into_iter().find(|path| path.is_file());
    let Some(path) = named.map(Path::to_owned).or_else(usual) else {
        return Ok(None);
    };
    let found = path.canonicalize().map(Some);
    found.with_context(|| format!("there is no module at {}; check --module", path.display()))
}

/// Beside this program, under its prefix, and in OpenSSL's directory of modules.
pub fn usual_places() -> Vec<PathBuf> {
    let program = env::current_exe().unwrap_or_default();
    let mut places =
        Vec::from(["libqkdkem.so", "qkdkem.so"].map(|name| program.with_file_name(name)));
    let prefix = program.ancestors().nth(2).unwrap_or(Path::new("/"));
    let system = env::var_os("OPENSSL_MODULES")
        .map(PathBuf::from)
        .or_else(system_directory);
    // A package that was unpacked elsewhere has the system's layout under its own root.
    let unpacked = system
        .as_ref()
        .and_then(|dir| Some(prefix.join(dir.strip_prefix("/usr").ok()?)));
    let own = [Some(prefix.join("lib/ossl-modules")), unpacked]
        .into_iter()
        .flatten();
    for dir in own.filter(|dir| dir.is_dir()).chain(system) {
        places.push(dir.join("qkdkem.so"));
    }
    places.dedup();
    places
}

fn system_directory() -> Option<PathBuf> {
    let mut openssl = Command::new("openssl");
    let output = openssl
        .args(["version", "-m"])
        .env("OPENSSL_CONF", "/dev/null")
        .output()
        .ok()?;
    // It prints `MODULESDIR: "/path"`.
    Some(
        str::from_utf8(&output.stdout)
            .ok()?
            .split('"')
            .nth(1)?
            .into(),
    )
}
