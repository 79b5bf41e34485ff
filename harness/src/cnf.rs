//! Writing an `openssl.cnf`.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::{Result, ensure};

/// Our provider's name in a file that locks. It has to sort before every other provider's.
pub const LOCKED_NAME: &str = "00-qkdkem";

const PROVIDERS: &str = "
[provider_section]
default = default_section
qkdkem = qkdkem_section

[default_section]
activate = 1

[qkdkem_section]
";

const LOCKED_PROVIDERS: &str = "\
alg_section = algorithm_section

[algorithm_section]
default_properties = ?provider=qkdkem

[provider_section]
# qkdkem loads OpenSSL's default provider itself, so that without it there is no cryptography.
# Its name has to sort first. `null` has to come last, since loading it makes OpenSSL sort them.
00-qkdkem = qkdkem_section
null = null_section

[null_section]
activate = 1

[qkdkem_section]
# The lock: in this process, TLS uses QKD or fails, whatever the program asks for.
# If it needs ordinary TLS too, write this file with `qkdkem init --allow-other-tls`.
lock = 1
";

const SYSTEM_DEFAULT: &str = "
[ssl_section]
system_default = tls_section

[tls_section]
";

const FAIL_CLOSED_HEAD: &str = "\
# For one service: name this file in its OPENSSL_CONF. As the system's own, it would break other TLS.
config_diagnostics = 1
openssl_conf = openssl_init
nodejs_conf = openssl_init

[random_section]
# A mandatory property such as fips=yes hides our groups, and OpenSSL 3.0 would then use its own.
# With this line it hides the random generator too, so that no TLS starts.
properties = provider=default

[openssl_init]
providers = provider_section
ssl_conf = ssl_section
random = random_section
";

const FAIL_CLOSED_TLS: &str = "\
# Keep the order. Programs that lower the minimum often leave the second line in force.
MinProtocol = TLSv1.3
Protocol = -ALL,TLSv1.3
# If the provider does not load, OpenSSL drops the last line without a word. This group then
# stays in force, and TLS 1.3 cannot use it, so that every handshake fails.
0.Groups = brainpoolP256r1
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

/// What a service's TLS may do.
#[derive(Clone, Copy)]
pub struct Rules<'a> {
    /// The groups that it uses unless the program names others.
    pub groups: &'a str,
    /// Whether every key exchange without QKD fails, even if the program asks for it.
    pub is_locked: bool,
    /// If there are any, it takes keys shared with these peers alone.
    pub only_peers: &'a [String],
}

impl Cnf<'_> {
    /// The text for a service: TLS 1.3 by these rules, and no TLS at all if the provider is missing.
    pub fn for_service(self, rules: Rules<'_>) -> Result<Vec<u8>> {
        let providers = match rules.is_locked {
            true => LOCKED_PROVIDERS,
            false => PROVIDERS,
        };
        let head = format!("{FAIL_CLOSED_HEAD}{providers}");
        let tail = format!(
            "{SYSTEM_DEFAULT}{FAIL_CLOSED_TLS}1.Groups = {}\n",
            rules.groups
        );
        self.between(&head, rules.only_peers, &tail)
    }

    /// The same without the lock, for any peer.
    pub fn fail_closed(self, groups: &str) -> Result<Vec<u8>> {
        self.for_service(Rules {
            groups,
            is_locked: false,
            only_peers: &[],
        })
    }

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

    /// `head` ends in our provider's section.
    fn between(self, head: &str, only_peers: &[String], tail: &str) -> Result<Vec<u8>> {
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
