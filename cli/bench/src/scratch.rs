//! Where a run keeps its files.

use std::cell::Cell;
use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};
use tempfile::TempDir;

/// Temporary files. Each has a directory of its own.
pub(crate) struct Scratch {
    root: TempDir,
    count: Cell<usize>,
}

impl Scratch {
    pub(crate) fn new() -> Result<Self> {
        Ok(Self {
            root: TempDir::with_prefix("qkdkem-bench-")?,
            count: Cell::new(0),
        })
    }

    pub(crate) fn dir(&self) -> Result<PathBuf> {
        self.count.update(|count| count + 1);
        let dir = self.root.path().join(self.count.get().to_string());
        fs::create_dir(&dir).with_context(|| format!("cannot create {}", dir.display()))?;
        Ok(dir)
    }

    pub(crate) fn file(&self, name: &str, text: impl AsRef<[u8]>) -> Result<PathBuf> {
        let path = self.dir()?.join(name);
        fs::write(&path, text).with_context(|| format!("cannot write {}", path.display()))?;
        Ok(path)
    }
}
