//! An `openssl.cnf` that loads the provider. The guards in a service's file are `qkdkem init`'s.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::{Result, ensure};

/// Activates OpenSSL's default provider, and begins our section.
pub const PROVIDERS: &str = "
[provider_section]
default = default_section
qkdkem = qkdkem_section

[default_section]
activate = 1

[qkdkem_section]
";

/// Begins the section of TLS settings.
pub const SYSTEM_DEFAULT: &str = "
[ssl_section]
system_default = tls_section

[tls_section]
";

const PLAIN_HEAD: &str = "\
openssl_conf = openssl_init

[openssl_init]
providers = provider_section
";

/// An `openssl.cnf` that loads OpenSSL's default provider and ours.
#[derive(Clone, Copy)]
pub struct Cnf<'a> {
    /// Without it, the provider is linked in, or OpenSSL looks for it by name.
    pub module: Option<&'a Path>,
    /// Without them, the provider looks for its settings.
    pub settings: Option<&'a Path>,
}

impl Cnf<'_> {
    /// The text for TLS 1.3 in `groups`, with no safeguard that could hide a fault from a test.
    pub fn unguarded(self, groups: &str) -> Result<Vec<u8>> {
        self.between(
            &format!("{PLAIN_HEAD}ssl_conf = ssl_section\n{PROVIDERS}"),
            &[],
            &format!("{SYSTEM_DEFAULT}MinProtocol = TLSv1.3\nGroups = {groups}\n"),
        )
    }

    /// The text for a program that sets its own versions and groups.
    pub fn providers_only(self, only_peers: &[String]) -> Result<Vec<u8>> {
        self.between(&format!("{PLAIN_HEAD}{PROVIDERS}"), only_peers, "")
    }

    /// The rest of our provider's section, after a `head` that ends inside it.
    pub fn between(self, head: &str, only_peers: &[String], tail: &str) -> Result<Vec<u8>> {
        let mut text = head.as_bytes().to_vec();
        for (number, peer) in (1..).zip(only_peers) {
            // OpenSSL would put the section in the line's place, and so lift the limit.
            let header = format!("\n[{peer}]\n");
            ensure!(
                peer != "default" && !head.contains(&header) && !tail.contains(&header),
                "openssl.cnf cannot name the peer {peer:?}, as it has a section of that name; \
                 give the peer another `sae_id`, and keep this one as its `kme_sae_id`",
            );
            let name = format!("only_peer_{number} = ");
            text.extend([name.as_bytes(), &quote(peer.as_ref())?, b"\n"].concat());
        }
        for (name, path) in [("module", self.module), ("config", self.settings)] {
            if let Some(path) = path {
                text.extend([name.as_bytes(), b" = ", &quote(path.as_ref())?, b"\n"].concat());
            }
        }
        text.extend(format!("activate = 1\n{tail}").bytes());
        Ok(text)
    }
}

/// A value for `openssl.cnf`, in which `$`, `#`, quotes and backslashes would have meanings.
pub fn quote(text: &OsStr) -> Result<Vec<u8>> {
    let bytes = text.as_bytes();
    ensure!(
        !bytes.iter().any(u8::is_ascii_control),
        "OpenSSL cannot be given {text:?}, which has a control character; rename it",
    );
    let is_plain = |byte: &u8| byte.is_ascii_alphanumeric() || b"/._-+".contains(byte);
    if bytes.iter().all(is_plain) {
        return Ok(bytes.to_vec());
    }
    let mut quoted = vec![b'"'];
    for byte in bytes {
        if b"\"\\".contains(byte) {
            quoted.push(b'\\');
        }
        quoted.push(*byte);
    }
    quoted.push(b'"');
    Ok(quoted)
}
