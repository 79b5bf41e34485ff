//! The addresses and names in a recipe, from flags. A recipe runs as it is, on loopback, so each flag
//! replaces some of its text.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;

use anyhow::{Result, ensure};

use super::program::{Edit, Program, replace};

const MAX_NAME_LEN: usize = 253;

#[derive(clap::Args)]
#[group(id = "addresses", conflicts_with = "add")]
#[command(next_help_heading = "The recipe's addresses [default: its examples]")]
pub(super) struct Args {
    /// Where this end listens; for a tunnel, its address on the network between the two
    #[arg(long, value_name = "IP[:PORT]", value_parser = numeric)]
    pub(super) local_address: Option<Address>,
    /// The other site's server, or a tunnel's other end
    #[arg(long, value_name = "HOST[:PORT]")]
    pub(super) remote_address: Option<Address>,
    /// The plain service behind this proxy
    #[arg(long, value_name = "HOST[:PORT]")]
    origin: Option<Address>,
    /// The name in this end's certificate, where the recipe needs it
    #[arg(long, value_name = "NAME", value_parser = name)]
    local_name: Option<String>,
    /// The name in the other end's certificate [default: the one in --remote-address]
    #[arg(long, value_name = "NAME", value_parser = name)]
    remote_name: Option<String>,
}

/// Nothing in it means anything to a shell or in a recipe's language.
#[derive(Clone)]
pub(super) struct Address {
    host: String,
    port: Option<u16>,
}

impl Address {
    pub(super) fn ip(&self) -> Option<IpAddr> {
        self.host.parse().ok()
    }
}

/// The host, as a URL has it.
impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.ip() {
            Some(IpAddr::V6(ip)) => write!(f, "[{ip}]"),
            _ => f.write_str(&self.host),
        }
    }
}

impl FromStr for Address {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim();
        let (host, port) = if let Ok(ip) = text.trim_matches(['[', ']']).parse::<IpAddr>() {
            (ip.to_string(), None)
        } else if let Ok(address) = text.parse::<SocketAddr>() {
            (address.ip().to_string(), Some(address.port()))
        } else {
            let (host, port) = text.split_once(':').unzip();
            let mistake = "write it like site.example:8443, 192.0.2.1 or [2001:db8::1]:8443";
            let port = port.map(str::parse).transpose().map_err(|_| mistake)?;
            (name(host.unwrap_or(text)).map_err(|_| mistake)?, port)
        };
        match port {
            Some(0) => Err("a port is from 1 to 65535"),
            _ => Ok(Self { host, port }),
        }
    }
}

fn numeric(text: &str) -> Result<Address, &'static str> {
    let address: Address = text.parse()?;
    let mistake = "give one of this host's IP addresses, or 0.0.0.0 for all";
    address.ip().map(|_| address).ok_or(mistake)
}

fn name(text: &str) -> Result<String, &'static str> {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || matches!(c, '-' | '.' | '_');
    let is_name = text.len() <= MAX_NAME_LEN
        && text.starts_with(|c: char| c.is_ascii_alphanumeric())
        && text.chars().all(is_plain);
    let mistake = "write a host name of up to 253 letters, digits, dots, - and _";
    is_name.then(|| text.to_owned()).ok_or(mistake)
}

/// Pieces of a recipe, each with what takes its place. There `HOST` is the host, `[HOST]` the same with
/// brackets around an IPv6 address, `NET` the network of that host alone, and `PORT` the port.
type Places = &'static [(&'static str, &'static str)];

/// Where a recipe has an address, and its port there.
#[derive(Clone, Copy, Default)]
struct Slot(Places, u16);

#[derive(Default)]
struct Slots {
    local: Slot,
    remote: Slot,
    origin: Slot,
    local_name: Places,
    remote_name: Places,
}

impl Args {
    pub(super) fn edits(&self, program: Program) -> Result<Vec<Edit>> {
        let slots = slots(program);
        let named = |name: &String| Address {
            host: name.clone(),
            port: None,
        };
        let mut remote_name = self.remote_name.as_ref().map(named);
        if let Some(remote) = &self.remote_address
            && remote_name.is_none()
            && !slots.remote_name.is_empty()
        {
            ensure!(
                program.is_tunnel() || remote.ip().is_none_or(|ip| ip.is_loopback()),
                "the recipe checks the name in the other end's certificate; give it with \
                 --remote-name, or as --remote-address"
            );
            remote_name = remote.ip().is_none().then(|| named(&remote.host));
        }

        let mut edits = Vec::new();
        let local_name = self.local_name.as_ref().map(named);
        for (flag, address, Slot(places, usual_port)) in [
            ("--local-address", &self.local_address, slots.local),
            ("--remote-address", &self.remote_address, slots.remote),
            ("--origin", &self.origin, slots.origin),
            ("--local-name", &local_name, Slot(slots.local_name, 0)),
            ("--remote-name", &remote_name, Slot(slots.remote_name, 0)),
        ] {
            let Some(address) = address else { continue };
            ensure!(
                !places.is_empty(),
                "this --program's recipe has no place for {flag}; leave it out"
            );
            ensure!(
                address.port.is_none() || places.iter().any(|it| it.1.contains("PORT")),
                "this --program's recipe has no place for a port in {flag}; leave the port out"
            );
            let net = address.ip().map(|ip| ipnet::IpNet::from(ip).to_string());
            let values = [
                ("[HOST]", address.to_string()),
                ("HOST", address.host.clone()),
                ("NET", net.unwrap_or_else(|| address.host.clone())),
                ("PORT", address.port.unwrap_or(usual_port).to_string()),
            ];
            edits.extend(
                places
                    .iter()
                    .map(|(old, new)| (*old, replace(new, &values))),
            );
        }
        Ok(edits)
    }
}

fn slots(program: Program) -> Slots {
    use Program::*;
    const TLS: Slot = Slot(&[("127.0.0.1:8443", "[HOST]:PORT")], 8443);
    const URL: Slot = Slot(&[("localhost:8443", "[HOST]:PORT")], 8443);
    const ORIGIN: Slot = Slot(&[("127.0.0.1:8080", "[HOST]:PORT")], 8080);
    const NAME: Places = &[("localhost", "HOST")];
    let none = Slot::default();
    let of = |local, remote, origin, remote_name| Slots {
        local,
        remote,
        origin,
        remote_name,
        local_name: &[],
    };
    let server = |local| of(local, none, none, &[]);
    let client = |remote| of(none, remote, none, &[]);
    let proxy = |local, origin| of(local, none, origin, &[]);
    // stunnel takes what follows the last colon for the port, and knows no brackets.
    const STUNNEL_TLS: Slot = Slot(&[("127.0.0.1:8443", "HOST:PORT")], 8443);
    const OPENVPN_PORT: u16 = 1194;

    match program {
        Nginx | Haproxy => proxy(TLS, ORIGIN),
        Apache => Slots {
            local_name: NAME,
            ..proxy(TLS, ORIGIN)
        },
        NginxClient => of(
            Slot(&[("127.0.0.1:8081", "[HOST]:PORT")], 8081),
            TLS,
            none,
            NAME,
        ),
        HaproxyClient => {
            let places = &[
                ("127.0.0.1:8081", "[HOST]:PORT"),
                ("qkdkem:8081", "qkdkem:PORT"),
            ];
            of(Slot(places, 8081), TLS, none, NAME)
        }
        Curl | Python | NodeClient => client(URL),
        SServer => server(TLS),
        SClient => of(none, TLS, none, NAME),
        Node => server(Slot(&[("8443, \"127.0.0.1\"", "PORT, \"HOST\"")], 8443)),
        Stunnel => proxy(STUNNEL_TLS, Slot(&[("127.0.0.1:8080", "HOST:PORT")], 8080)),
        StunnelClient => of(
            Slot(&[("127.0.0.1:8081", "HOST:PORT")], 8081),
            STUNNEL_TLS,
            none,
            NAME,
        ),
        Ssh => {
            let places = &[
                ("Host 127.0.0.1", "Host HOST"),
                ("127.0.0.1:2222", "[HOST]:PORT"),
            ];
            of(none, Slot(places, 2222), none, NAME)
        }
        Sshd => proxy(
            Slot(&[("127.0.0.1:2222", "HOST:PORT")], 2222),
            Slot(&[("connect = 127.0.0.1:22", "connect = HOST:PORT")], 22),
        ),
        Postgresql => server(Slot(&[("127.0.0.1", "HOST"), ("5432", "PORT")], 5432)),
        PgHba => client(Slot(&[("127.0.0.1/32", "NET")], 0)),
        PostgresqlStunnel => proxy(
            Slot(&[("127.0.0.1:6432", "HOST:PORT")], 6432),
            Slot(&[("127.0.0.1:5432", "HOST:PORT")], 5432),
        ),
        Psql => client(Slot(&[("localhost", "HOST"), ("5432", "PORT")], 5432)),
        Postfix => server(Slot(&[("127.0.0.1:2525", "[HOST]:PORT")], 2525)),
        PostfixClient => client(Slot(&[("localhost", "HOST"), ("2525", "PORT")], 2525)),
        Redis => server(Slot(&[("127.0.0.1", "HOST"), ("6380", "PORT")], 6380)),
        RedisCli => client(Slot(&[("localhost", "HOST"), ("6380", "PORT")], 6380)),
        Mosquitto => server(Slot(&[("8883 127.0.0.1", "PORT HOST")], 8883)),
        MosquittoPub => client(Slot(&[("localhost", "HOST"), ("8883", "PORT")], 8883)),
        Rsyslog => of(
            Slot(&[("127.0.0.1", "HOST"), ("6514", "PORT")], 6514),
            none,
            none,
            NAME,
        ),
        RsyslogClient => of(
            none,
            Slot(&[("127.0.0.1", "HOST"), ("6514", "PORT")], 6514),
            none,
            NAME,
        ),
        // A tunnel's guard needs both addresses, even where the recipe names one.
        Openvpn => of(
            Slot(&[("127.0.0.1", "HOST"), ("1194", "PORT")], OPENVPN_PORT),
            Slot(&[("tls-server", "tls-server")], 0),
            none,
            NAME,
        ),
        OpenvpnClient => of(
            Slot(&[("nobind", "nobind")], 0),
            Slot(&[("127.0.0.1 1194", "HOST PORT")], OPENVPN_PORT),
            none,
            NAME,
        ),
        Wireguard => of(
            Slot(&[("ListenPort = 51820", "ListenPort = PORT")], 51820),
            Slot(&[("192.0.2.2:51820", "[HOST]:PORT")], 51820),
            none,
            &[],
        ),
        Strongswan => Slots {
            local: Slot(&[("192.0.2.1", "HOST")], 0),
            remote: Slot(&[("192.0.2.2", "HOST")], 0),
            origin: none,
            local_name: &[("alice.example", "HOST")],
            remote_name: &[("bob.example", "HOST")],
        },
    }
}

#[cfg(test)]
mod tests {
    use clap::ValueEnum;

    use super::*;

    #[test]
    fn the_flags_reach_every_address_and_name_of_every_recipe() {
        for &program in Program::value_variants() {
            let (slots, recipe) = (slots(program), program.recipe().0);
            let places = [
                slots.local.0,
                slots.remote.0,
                slots.origin.0,
                slots.local_name,
                slots.remote_name,
            ];
            let edits = Vec::from_iter(places.concat().iter().map(|it| (it.0, String::new())));
            for (old, _) in &edits {
                assert!(recipe.contains(old), "{old} is not in\n{recipe}");
            }
            let rest = replace(recipe, &edits);
            for line in rest.lines().filter(|it| !it.trim().starts_with('#')) {
                let has = |example| line.contains(example);
                assert!(
                    !["127.0.0.1", "localhost", "192.0.2.", ".example"]
                        .iter()
                        .any(has),
                    "{line}"
                );
            }
        }
    }
}
