//! The file that has strongSwan's daemon load the plugin.

use std::path::Path;

use anyhow::{Context, ensure};
use qkdkem_hybrid::Status;

use super::policy::{Choice, Policy};

pub(super) const FILE: &str = "qkdkem.conf";

pub(super) fn text(choice: &Choice, settings: &Path) -> anyhow::Result<Vec<u8>> {
    ensure!(
        choice.policy == Policy::Require,
        "strongSwan has only the policy \"require\"; give a peer without QKD a connection of its own",
    );
    ensure!(
        choice.group.status != Status::Research,
        "the strongSwan plugin lacks {}; choose a group with ML-KEM",
        choice.group.name,
    );
    let settings = settings
        .to_str()
        .context("the path of the settings is not UTF-8; choose another --dir")?
        .replace('\\', r"\\")
        .replace('"', r#"\""#);
    let text = format!(
        r#"# Written by `qkdkem init`, for /etc/strongswan.d.
charon {{
    # The QKD methods have private IDs, which the daemon otherwise ignores.
    accept_private_algs = yes
    plugins {{
        qkdkem {{
            load = yes
            config = "{settings}"
        }}
    }}
}}
"#
    );
    Ok(text.into_bytes())
}
