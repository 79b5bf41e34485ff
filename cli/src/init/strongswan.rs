//! The file that has strongSwan's daemon load the plugin.

use std::path::Path;

use anyhow::{Context, ensure};
use qkdkem_hybrid::Status;

use super::policy::{Choice, Policy};

pub(super) const FILE: &str = "qkdkem.conf";

pub(super) fn text(
    choice: &Choice,
    settings: &Path,
    only_peers: &[String],
) -> anyhow::Result<Vec<u8>> {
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
        .context("the path of the settings is not UTF-8; choose another --dir")?;
    let mut lines = vec![format!("config = {}", quoted(settings)?)];
    if !only_peers.is_empty() {
        lines.push("only_peers {".into());
        for (number, id) in (1..).zip(only_peers) {
            lines.push(format!("    {number} = {}", quoted(id)?));
        }
        lines.push("}".into());
    }
    let lines = lines.join("\n            ");
    let text = format!(
        r#"# Written by `qkdkem init`, for /etc/strongswan.d.
charon {{
    # The QKD methods have private IDs, which the daemon otherwise ignores.
    accept_private_algs = yes
    plugins {{
        qkdkem {{
            load = yes
            {lines}
        }}
    }}
}}
"#
    );
    Ok(text.into_bytes())
}

/// A value of `strongswan.conf`. Between quotes, only a quote and a backslash have a meaning.
fn quoted(text: &str) -> anyhow::Result<String> {
    ensure!(
        !text.contains(char::is_control),
        "{text:?} has a control character, which {FILE} cannot hold; choose another name",
    );
    let escaped = text.replace('\\', r"\\").replace('"', r#"\""#);
    Ok(format!("\"{escaped}\""))
}
