//! The two versions of qkdkem that must work together: this checkout's and the released one.

use std::path::PathBuf;
use std::process::Command;

use crate::{built, cache, have, module, process};

/// The module and the command of one version.
#[derive(Clone, Debug)]
pub struct Version {
    /// Its provider module.
    pub module: PathBuf,
    /// Its `qkdkem` command.
    pub program: PathBuf,
}

impl Version {
    /// The one under test.
    pub fn current() -> Self {
        Self {
            module: module(),
            program: built("qkdkem"),
        }
    }

    /// The release, which `scripts/compat.sh build` leaves in the cache.
    #[track_caller]
    pub fn released() -> Option<Self> {
        let commit = include_str!("../compat/released-commit").trim();
        let dir = cache().join(format!("released-{commit}"));
        have(dir.exists(), "the released build (make test-compat)").then(|| Self {
            module: dir.join("libqkdkem.so"),
            program: dir.join("qkdkem"),
        })
    }

    /// Its `qkdkem` command, about to run.
    pub fn qkdkem(&self) -> Command {
        process::command(&self.program)
    }
}
