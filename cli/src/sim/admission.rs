//! Introduces the simulated sites to each other, as `init` and `peer add` would.

use std::collections::BTreeMap;
use std::fs;
use std::path::{self, Path};

use anyhow::{Context, Result};
use qkdkem_supply::admission::SigningKey;
use toml_edit::Array;

use crate::admission_key;
use crate::edit::{Draft, set};

/// `sites` has each one's name and directory.
pub(super) fn introduce(sites: &BTreeMap<&str, &Path>) -> Result<()> {
    let mut keys = BTreeMap::new();
    for (name, dir) in sites {
        let path = path::absolute(dir.join(admission_key::FILE))?;
        if !path.exists() {
            admission_key::create(&path, None)?;
        }
        keys.insert(*name, SigningKey::load(&path)?.public_key()?.to_string());
    }
    for dir in sites.values() {
        let path = dir.join("qkdkem.toml");
        let mut draft = Draft::new(&fs::read_to_string(&path)?, &path)?;
        for peer in draft.peers().iter_mut() {
            let key = peer["sae_id"].as_str().and_then(|name| keys.get(name));
            set(peer, "admission", key.map(|key| Array::from_iter([key])));
        }
        let admission = draft.section("admission");
        set(admission, "key", Some(admission_key::FILE));
        set(admission, "required", Some(true));
        // One file serves whichever group a command names.
        set(admission, "danger_allow_paper_groups", Some(true));
        fs::write(&path, draft.to_string())
            .with_context(|| format!("cannot write {}", path.display()))?;
    }
    Ok(())
}
