//! Where a run keeps its files.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use anyhow::{Context, Result};
use tempfile::TempDir;

/// Temporary files. Each has a directory of its own.
pub(crate) struct Scratch(TempDir);

impl Scratch {
    pub(crate) fn new() -> Result<Self> {
        Ok(Self(TempDir::with_prefix("qkdkem-bench-")?))
    }

    pub(crate) fn dir(&self) -> Result<PathBuf> {
        Ok(TempDir::with_prefix_in("", &self.0)?.keep())
    }

    pub(crate) fn file(&self, name: &str, text: impl AsRef<[u8]>) -> Result<PathBuf> {
        let path = self.dir()?.join(name);
        fs::write(&path, text).with_context(|| format!("cannot write {}", path.display()))?;
        // Some hold keys.
        fs::set_permissions(&path, Permissions::from_mode(0o600))?;
        Ok(path)
    }
}
