//! An `openssl.cnf` that fails closed.

use std::path::Path;

use crate::libssl::cnf_value;

const HEAD: &str = "\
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

[provider_section]
default = default_section
qkdkem = qkdkem_section

[default_section]
activate = 1

[qkdkem_section]
";

const TAIL: &str = "\
activate = 1

[ssl_section]
system_default = tls_section

[tls_section]
# Keep the order. Programs that lower the minimum often leave the second line in force.
MinProtocol = TLSv1.3
Protocol = -ALL,TLSv1.3
# If the provider does not load, OpenSSL drops the last line without a word. This group then
# stays in force, and TLS 1.3 cannot use it, so that every handshake fails.
0.Groups = brainpoolP256r1
1.Groups = ";

pub(crate) fn text(
    groups: &str,
    module: Option<&Path>,
    settings: &Path,
) -> anyhow::Result<Vec<u8>> {
    let mut text = Vec::from(HEAD);
    for (name, path) in [("module", module), ("config", Some(settings))] {
        if let Some(path) = path {
            text.extend([name.as_bytes(), b" = ", &cnf_value(path)?, b"\n"].concat());
        }
    }
    text.extend(format!("{TAIL}{groups}\n").bytes());
    Ok(text)
}
