//! A service's `openssl.cnf`, which fails closed, and by default locks.

use qkdkem_harness::cnf::{Cnf, PROVIDERS, SYSTEM_DEFAULT};

/// Our provider's name in a file that locks. It has to sort before every other provider's.
pub(crate) const LOCKED_NAME: &str = "00-qkdkem";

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
";

const MODULES: &str = "\
providers = provider_section
ssl_conf = ssl_section
random = random_section
";

const LOCKED_FIRST: &str = "\
# Keep this line first. Default properties of your own go in an `alg_section` after the others.
alg_section.lock = until_qkdkem_loads
";

const FAIL_CLOSED_TLS: &str = "\
# Keep the order. Programs that lower the minimum often leave the second line in force.
MinProtocol = TLSv1.3
Protocol = -ALL,TLSv1.3
# If the provider does not load, OpenSSL drops the last line without a word. This group then
# stays in force, and TLS 1.3 cannot use it, so that every handshake fails.
0.Groups = brainpoolP256r1
";

const LOCKED_PROVIDERS: &str = "
[until_qkdkem_loads]
# No algorithm has this property, whichever provider a program loads. qkdkem lifts it.
default_properties = needs=qkdkem

[provider_section]
# qkdkem loads OpenSSL's default provider itself, so that without it there is no cryptography.
# Its name has to sort first. `null` has to come last, since loading it makes OpenSSL sort them.
00-qkdkem = qkdkem_section
null = null_section

[null_section]
activate = 1

[qkdkem_section]
# The lock: in this process, a TLS key exchange uses QKD or fails, whatever the program asks for.
# If it needs ordinary TLS too, write this file with `qkdkem init --allow-other-tls`.
lock = 1
";

/// What a service's TLS may do.
#[derive(Clone, Copy)]
pub(crate) struct Rules<'a> {
    /// The groups that it uses unless the program names others.
    pub(crate) groups: &'a str,
    /// Whether every key exchange without QKD fails, even if the program asks for it.
    pub(crate) is_locked: bool,
    /// If there are any, it takes keys shared with these peers alone.
    pub(crate) only_peers: &'a [String],
}

impl Rules<'_> {
    /// The file's text: TLS 1.3 by these rules, and no TLS at all if the provider is missing.
    pub(crate) fn text(self, provider: Cnf<'_>) -> anyhow::Result<Vec<u8>> {
        let (first, providers) = match self.is_locked {
            true => (LOCKED_FIRST, LOCKED_PROVIDERS),
            false => ("", PROVIDERS),
        };
        let tls = format!(
            "{SYSTEM_DEFAULT}{FAIL_CLOSED_TLS}1.Groups = {}\n",
            self.groups
        );
        provider.between(
            &format!("{FAIL_CLOSED_HEAD}{first}{MODULES}{providers}"),
            self.only_peers,
            &tls,
        )
    }
}
