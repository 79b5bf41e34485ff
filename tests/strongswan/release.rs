//! The two releases of strongSwan that `scripts/setup.sh` installs, and the plugin for each.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

use qkdkem_tests::*;

#[derive(Debug)]
pub(crate) struct Release {
    /// The name of its configured source in the cache.
    name: &'static str,
    /// What comes before a method in a proposal.
    pub(crate) prefix: &'static str,
    plugin: OnceLock<PathBuf>,
}

/// Debian 12's, where ours is the only key exchange.
pub(crate) static V5: Release = Release::new("system", "");
/// Here ours is an additional key exchange.
pub(crate) static V6: Release = Release::new("6.0", "x25519-ke1_");

/// Both, or none if they cannot run here.
pub(crate) fn releases() -> Vec<&'static Release> {
    Vec::from_iter(can_run().then_some([&V5, &V6]).into_iter().flatten())
}

pub(crate) fn can_run() -> bool {
    let is_there = |it: &Release| it.libraries().join("charon").exists() && it.source().exists();
    have(
        is_root() && Path::new("/dev/net/tun").exists(),
        "root and /dev/net/tun",
    ) && have(
        is_there(&V5) && is_there(&V6),
        "scripts/setup.sh test-strongswan",
    )
}

impl Release {
    const fn new(name: &'static str, prefix: &'static str) -> Self {
        Self {
            name,
            prefix,
            plugin: OnceLock::new(),
        }
    }

    pub(crate) fn source(&self) -> PathBuf {
        cache().join("strongswan").join(self.name)
    }

    /// Where `charon` and `plugins` are.
    pub(crate) fn libraries(&self) -> PathBuf {
        match self.name {
            "system" => "/usr/lib/ipsec".into(),
            _ => self.source().join("root/lib/ipsec"),
        }
    }

    pub(crate) fn plugin(&self) -> &Path {
        self.plugin.get_or_init(|| link(&self.source(), self.name))
    }
}

/// Makes a plugin as `make strongswan` does.
pub(crate) fn link(source: &Path, name: &str) -> PathBuf {
    let plugin = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("strongswan-{name}.so"));
    let rust = built("libqkdkem_strongswan.a");
    let mut link = Command::new(root().join("adapters/strongswan/link.sh"));
    let output = run(link.args([source, rust.parent().unwrap(), &plugin]));
    assert_eq!(output.succeeded().text, "", "the compiler has warned");
    plugin
}
