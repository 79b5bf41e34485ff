//! Writing an `openssl.cnf`.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::{Result, ensure};

const PROVIDERS: &str = "
[provider_section]
default = default_section
qkdkem = qkdkem_section

[default_section]
activate = 1

[qkdkem_section]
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

[openssl_init]
providers = provider_section
ssl_conf = ssl_section
random = random_section

[random_section]
# A mandatory property such as fips=yes hides our groups, and OpenSSL 3.0 would then use its own.
# With this line it hides the random generator too, so that no TLS starts.
properties = provider=default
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

impl Cnf<'_> {
    /// The text for a service: TLS 1.3 in `groups`, and no TLS at all if the provider is missing.
    pub fn fail_closed(self, groups: &str) -> Result<Vec<u8>> {
        let tail = format!("{SYSTEM_DEFAULT}{FAIL_CLOSED_TLS}1.Groups = {groups}\n");
        self.between(FAIL_CLOSED_HEAD, &tail)
    }

    /// The text for TLS 1.3 in `groups`, with no safeguard that could hide a fault from a test.
    pub fn unguarded(self, groups: &str) -> Result<Vec<u8>> {
        self.between(
            &format!("{PLAIN_HEAD}ssl_conf = ssl_section\n"),
            &format!("{SYSTEM_DEFAULT}MinProtocol = TLSv1.3\nGroups = {groups}\n"),
        )
    }

    /// The text for a program that sets its own versions and groups.
    pub fn providers_only(self) -> Result<Vec<u8>> {
        self.between(PLAIN_HEAD, "")
    }

    fn between(self, head: &str, tail: &str) -> Result<Vec<u8>> {
        let mut text = format!("{head}{PROVIDERS}").into_bytes();
        for (name, path) in [("module", self.module), ("config", self.settings)] {
            if let Some(path) = path {
                text.extend([name.as_bytes(), b" = ", &quote(path)?, b"\n"].concat());
            }
        }
        text.extend(format!("activate = 1\n{tail}").bytes());
        Ok(text)
    }
}

/// A path as a value, in which `$`, `#`, quotes and backslashes would have meanings.
fn quote(path: &Path) -> Result<Vec<u8>> {
    let bytes = path.as_os_str().as_bytes();
    ensure!(
        !bytes.iter().any(u8::is_ascii_control),
        "OpenSSL cannot be given {path:?}, which has a control character; rename it",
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
