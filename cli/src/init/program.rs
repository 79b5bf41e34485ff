//! The lines for each program: its recipe, with the chosen groups.

use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::policy::{Choice, Policy, RECIPE_GROUP, Release};

/// The code point of the recipes' group.
const RECIPE_CODE_POINT: &str = "0xfed0";
/// The same code point in the Python recipe's list.
const RECIPE_LIST: &str = "[0xFED0]";
/// Where the recipes that name `openssl.cnf` themselves expect it.
const RECIPE_CNF: &str = "/etc/qkdkem/openssl.cnf";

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
}

/// How a recipe is put to work.
enum Start {
    /// It is a shell script.
    Itself,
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
                | Psql
                | OpenvpnClient
                | PostfixClient
                | RedisCli
                | MosquittoPub
                | RsyslogClient
        )
    }

    pub(super) fn lines(self, choice: &Choice, cnf: &Path) -> Result<String> {
        let variable = format!("OPENSSL_CONF={}", shell_word(cnf)?);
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
        let lines = recipe.split_inclusive('\n');
        let recipe = String::from_iter(lines.map(|line| adapt(line, choice, &cnf)));
        let command = match start {
            Start::Itself => {
                return Ok(recipe.replacen('\n', &format!("\nexport {variable}\n"), 1));
            }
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
            "{mark} Adjust the addresses and certificates, then run:\n{mark}   {command}\n{recipe}"
        ))
    }

    /// What a choice rules out, or cannot promise.
    pub(super) fn notes(self, choice: &Choice) -> Vec<String> {
        let mut notes = Vec::new();
        if choice.is_locked && self != Self::Strongswan {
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

    fn recipe(self) -> (&'static str, Start) {
        use Start::{Checked, Command, Itself, Reload};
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
        }
    }
}

/// A recipe's line, with the chosen groups and the real `openssl.cnf`.
fn adapt(line: &str, choice: &Choice, cnf: &str) -> String {
    if line.contains(RECIPE_CODE_POINT) {
        // This names one group, where all other lines take a list.
        let code_point = format!("{:#06x}", choice.group.code_point);
        let line = line.replace(RECIPE_GROUP, choice.group.name);
        return line.replace(RECIPE_CODE_POINT, &code_point);
    }
    let code_points = choice.code_points().map(|it| format!("{it:#06X}"));
    let list = format!("[{}]", Vec::from_iter(code_points).join(", "));
    line.replace(RECIPE_GROUP, &choice.groups())
        .replace(RECIPE_LIST, &list)
        .replace(RECIPE_CNF, cnf)
}

/// A path for a shell command. That may stand in a comment, so the path must not end the line.
pub(super) fn shell_word(path: &Path) -> Result<String> {
    let ends_a_line = |c: char| c.is_control() || matches!(c, '\u{2028}' | '\u{2029}');
    let text = path.to_str().filter(|text| !text.contains(ends_a_line));
    let text = text.with_context(|| {
        format!(
            "{path:?} has a control character or is not UTF-8; rename it, or choose another --dir"
        )
    })?;
    Ok(shlex::try_quote(text)?.into())
}
