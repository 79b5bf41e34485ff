//! The lines for each program: its recipe, with the chosen groups.

use std::path::Path;

use anyhow::{Result, ensure};
use qkdkem_hybrid::Group;

use super::policy::{Choice, Policy, RECIPE_GROUP, Release};
use crate::edit::shell_word;

/// The recipes' group with its code point, as nginx's maps the one to the other.
const RECIPE_MAP: &str = "0xfed0  qkd_x25519mlkem768";
/// That code point in the Python recipe's list.
const RECIPE_LIST: &str = "[0xFED0]";
/// Where the recipes that name `openssl.cnf` themselves expect it.
const RECIPE_CNF: &str = "/etc/qkdkem/openssl.cnf";
/// Where the recipe for ssh, which runs in any directory, expects the CA.
const RECIPE_CA: &str = "/etc/qkdkem/ca.pem";

/// A piece of a recipe, and what takes its place.
pub(super) type Edit = (&'static str, String);

#[derive(Clone, Copy, Default, PartialEq, Eq, clap::ValueEnum)]
pub(super) enum Program {
    /// A reverse proxy before a plain HTTP origin
    #[default]
    Nginx,
    /// An nginx that carries plain HTTP to another site
    NginxClient,
    /// A reverse proxy that waits for keys without blocking
    Haproxy,
    /// One request
    Curl,
    /// A client with the ssl module
    Python,
    /// OpenSSL's test server
    #[value(name = "s_server")]
    SServer,
    /// OpenSSL's test client
    #[value(name = "s_client")]
    SClient,
    /// A HAProxy that carries plain HTTP to another site, for Go, Java and Envoy
    HaproxyClient,
    /// A site of Apache httpd before a plain HTTP origin
    Apache,
    /// An HTTPS server in Node.js
    Node,
    /// An HTTPS client in Node.js
    NodeClient,
    /// A stunnel before any TCP service
    Stunnel,
    /// A stunnel that carries any TCP connection to another site
    StunnelClient,
    /// ssh, scp, sftp and git, to another site
    Ssh,
    /// A stunnel before that site's sshd
    Sshd,
    /// The server, from version 18
    Postgresql,
    /// That server's pg_hba.conf
    #[value(name = "pg_hba")]
    PgHba,
    /// A stunnel before PostgreSQL 17 or earlier
    PostgresqlStunnel,
    /// A client of either
    Psql,
    /// The waiting end of a tunnel, which takes a new key at each renegotiation
    Openvpn,
    /// The calling end of that tunnel
    OpenvpnClient,
    /// A port for mail from another site
    Postfix,
    /// A transport for mail to another site
    PostfixClient,
    /// A Redis server
    Redis,
    /// One Redis command
    RedisCli,
    /// An MQTT broker
    Mosquitto,
    /// One MQTT message
    #[value(name = "mosquitto_pub")]
    MosquittoPub,
    /// A port for logs from another site
    Rsyslog,
    /// A forwarder of logs to another site
    RsyslogClient,
    /// Either end of an IPsec tunnel; writes the plugin's qkdkem.conf in place of openssl.cnf
    Strongswan,
    /// Either end of a WireGuard tunnel; writes the interface's file, and prints its public key
    Wireguard,
}

/// How a recipe is put to work.
pub(super) enum Start {
    /// It is a shell script.
    Itself,
    /// The program reads it whenever it runs.
    Unaided,
    /// By this command, under `OPENSSL_CONF`.
    Command(&'static str),
    /// Likewise, but only if that file loads the provider. The program cannot name our group, and
    /// so would not notice.
    Checked(&'static str),
    /// By this command, which needs no variable.
    Reload(&'static str),
}

impl Program {
    pub(super) fn is_client(self) -> bool {
        use Program::*;
        matches!(
            self,
            NginxClient
                | Curl
                | Python
                | SClient
                | HaproxyClient
                | NodeClient
                | StunnelClient
                | Ssh
                | Psql
                | OpenvpnClient
                | PostfixClient
                | RedisCli
                | MosquittoPub
                | RsyslogClient
        )
    }

    pub(super) fn is_tunnel(self) -> bool {
        matches!(self, Self::Openvpn | Self::OpenvpnClient | Self::Strongswan)
    }

    /// The recipe with `edits`, the chosen groups and the real `openssl.cnf`.
    pub(super) fn lines(self, choice: &Choice, cnf: &Path, mut edits: Vec<Edit>) -> Result<String> {
        let variable = format!("OPENSSL_CONF={}", shell_word(cnf)?);
        if self == Self::Ssh {
            // ssh expands `%`, and then gives the line to a shell.
            let word = |path: &Path| shell_word(path).map(|it| it.replace('%', "%%"));
            edits.push((RECIPE_CNF, word(cnf)?));
            edits.push((RECIPE_CA, word(&cnf.with_file_name("ca.pem"))?));
        }
        let cnf = cnf.to_string_lossy();
        if matches!(self, Self::Postfix | Self::PostfixClient) {
            ensure!(
                !cnf.contains(['$', '{', '}']),
                "Postfix would read a `$` or a brace in {cnf:?} as its own; choose another --dir",
            );
            ensure!(
                choice.is_locked || choice.policy == Policy::Prefer,
                "some versions of Postfix drop QKD silently unless they are locked. Leave out \
                 --allow-other-tls: only the service in this recipe reads the file",
            );
        }
        let (recipe, start) = self.recipe();
        let code_points = choice.code_points().map(|it| format!("{it:#06X}"));
        let Group {
            code_point, name, ..
        } = choice.group;
        edits.extend([
            (RECIPE_MAP, format!("{code_point:#06x}  {name}")),
            (RECIPE_GROUP, choice.groups()),
            (
                RECIPE_LIST,
                format!("[{}]", Vec::from_iter(code_points).join(", ")),
            ),
            (RECIPE_CNF, cnf.into()),
        ]);
        let recipe = replace(recipe, &edits);
        let command = match start {
            Start::Itself => {
                return Ok(recipe.replacen('\n', &format!("\nexport {variable}\n"), 1));
            }
            Start::Unaided => return Ok(recipe),
            Start::Command(command) => format!("{variable} {command}"),
            Start::Checked(command) => {
                format!(
                    "{variable} sh -c 'openssl list -providers | grep qkdkem && exec {command}'"
                )
            }
            Start::Reload(command) => command.to_owned(),
        };
        let mark = match self {
            Self::Node | Self::NodeClient => "//",
            _ => "#",
        };
        Ok(format!(
            "{mark} Check the addresses and certificates, then run:\n{mark}   {command}\n{recipe}"
        ))
    }

    /// What a choice rules out, or cannot promise.
    pub(super) fn notes(self, choice: &Choice) -> Vec<String> {
        let mut notes = Vec::new();
        if choice.is_locked && !matches!(self, Self::Strongswan | Self::Wireguard) {
            notes.push(
                "under this openssl.cnf, all of the program's TLS uses QKD or fails. If it needs \
                 ordinary TLS too, add --allow-other-tls"
                    .to_owned(),
            );
        }
        if choice.policy == Policy::Require {
            return notes;
        }
        let Release(major, minor) = choice.release;
        if choice.release < Release::RANKS_GROUPS {
            notes.push(format!(
                "OpenSSL {major}.{minor} cannot promise QKD whenever both ends have it: a server takes the \
                 client's first share, so a client that lists X25519 first gets X25519. It also lacks \
                 X25519MLKEM768. OpenSSL 3.5 mends both (see --openssl-version)"
            ));
        }
        if self != Self::Nginx {
            notes.push(
                "this recipe cannot log the group of each connection. With `level = \"info\"` under [log], \
                 qkdkem logs each QKD key; a connection without such a line had none"
                    .to_owned(),
            );
        }
        notes
    }

    /// The flags with which `probe` checks a choice.
    pub(super) fn probe_flags(self, choice: &Choice) -> String {
        use Program::*;
        let mut flags = String::from(match self {
            Postgresql | PgHba | PostgresqlStunnel | Psql => " --starttls postgres",
            Postfix | PostfixClient => " --starttls smtp",
            _ => "",
        });
        if choice.group.name != RECIPE_GROUP {
            flags += &format!(" --group {}", choice.group.name);
        }
        if choice.policy == Policy::Require {
            flags += " --strict";
        }
        flags
    }

    pub(super) fn recipe(self) -> (&'static str, Start) {
        use Start::{Checked, Command, Itself, Reload, Unaided};
        const NGINX: Start = Command(r#"nginx -p "$PWD" -c nginx.conf -e error.log"#);
        const STUNNEL: Start = Command("stunnel stunnel.conf");
        const OPENVPN: Start = Command("openvpn openvpn.conf");
        const RSYSLOG: Start = Checked("rsyslogd -C -n -iNONE -f rsyslog.conf");
        macro_rules! text {
            ($name:literal) => {
                include_str!(concat!("../../recipes/", $name))
            };
        }
        match self {
            Self::Nginx => (text!("nginx.conf"), NGINX),
            Self::NginxClient => (text!("nginx-client.conf"), NGINX),
            Self::Haproxy => (text!("haproxy.cfg"), Command("haproxy -f haproxy.cfg")),
            Self::HaproxyClient => (
                text!("haproxy-client.cfg"),
                Command("haproxy -f haproxy.cfg"),
            ),
            Self::Python => (text!("client.py"), Command("python3 client.py")),
            Self::Curl => (text!("curl.sh"), Itself),
            Self::SServer => (text!("s_server.sh"), Itself),
            Self::SClient => (text!("s_client.sh"), Itself),
            Self::Apache => (text!("apache.conf"), Command("apache2ctl start")),
            Self::Node => (text!("server.mjs"), Command("node server.mjs")),
            Self::NodeClient => (text!("client.mjs"), Command("node client.mjs")),
            Self::Stunnel => (text!("stunnel.conf"), STUNNEL),
            Self::StunnelClient => (text!("stunnel-client.conf"), STUNNEL),
            Self::Ssh => (text!("ssh_config"), Unaided),
            Self::Sshd => (text!("sshd-stunnel.conf"), STUNNEL),
            Self::Postgresql => (text!("postgresql.conf"), Command("pg_ctl start")),
            Self::PgHba => (text!("pg_hba.conf"), Reload("pg_ctl reload")),
            Self::PostgresqlStunnel => (text!("postgresql-stunnel.conf"), STUNNEL),
            Self::Psql => (text!("psql.sh"), Itself),
            Self::Openvpn => (text!("openvpn.conf"), OPENVPN),
            Self::OpenvpnClient => (text!("openvpn-client.conf"), OPENVPN),
            Self::Postfix => (text!("postfix.cf"), Reload("postfix reload")),
            Self::PostfixClient => (text!("postfix-client.cf"), Reload("postfix reload")),
            Self::Redis => (text!("redis.conf"), Checked("redis-server redis.conf")),
            Self::RedisCli => (text!("redis-cli.sh"), Itself),
            Self::Mosquitto => (
                text!("mosquitto.conf"),
                Checked("mosquitto -c mosquitto.conf"),
            ),
            Self::MosquittoPub => (text!("mosquitto_pub.sh"), Itself),
            Self::Rsyslog => (text!("rsyslog.conf"), RSYSLOG),
            Self::RsyslogClient => (text!("rsyslog-client.conf"), RSYSLOG),
            Self::Strongswan => (text!("swanctl.conf"), Reload("swanctl --load-all")),
            Self::Wireguard => (text!("wireguard.conf"), Unaided),
        }
    }
}

/// Makes all edits in one pass, so that none reads what another has written. The first that fits wins.
pub(super) fn replace(mut text: &str, edits: &[Edit]) -> String {
    let mut result = String::new();
    while let Some((at, (old, new))) = edits
        .iter()
        .filter_map(|edit| Some((text.find(edit.0)?, edit)))
        .min_by_key(|(at, _)| *at)
    {
        result.extend([&text[..at], new]);
        text = &text[at + old.len()..];
    }
    result + text
}
