//! A server's address, as people type or paste it.

use std::fmt;
use std::net::Ipv6Addr;
use std::str::FromStr;

const MAX_HOST_LEN: usize = 253;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Target {
    pub(crate) host: String,
    pub(super) port: u16,
}

impl FromStr for Target {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let authority = match text.trim().split_once("://") {
            None => text.trim(),
            Some((scheme, rest)) if scheme.eq_ignore_ascii_case("https") => rest,
            Some(_) => return Err("only https:// has a TLS handshake; write HOST:PORT"),
        };
        let authority = authority.split(['/', '?', '#']).next().unwrap_or_default();
        let has_port = !authority.ends_with(']') && authority.parse::<Ipv6Addr>().is_err();
        let (name, port) = match authority.rsplit_once(':').filter(|_| has_port) {
            Some((name, port)) => (name, port.parse().ok().filter(|port| *port != 0)),
            None => (authority, Some(443)),
        };
        Ok(Self {
            host: host(name.trim_start_matches('[').trim_end_matches(']'))?,
            port: port.ok_or("the port must be a number from 1 to 65535")?,
        })
    }
}

/// Checks a host name or an IP address.
pub(super) fn host(text: &str) -> Result<String, &'static str> {
    let is_name = (1..=MAX_HOST_LEN).contains(&text.len())
        && (text.bytes()).all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte));
    match is_name || text.parse::<Ipv6Addr>().is_ok() {
        true => Ok(text.to_owned()),
        false => Err("the host must be an IP address or an ASCII name of up to 253 characters"),
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.host.contains(':') {
            true => write!(f, "[{}]:{}", self.host, self.port),
            false => write!(f, "{}:{}", self.host, self.port),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn takes_addresses_and_urls() {
        for (text, meant) in [
            ("example.org:8443", "example.org:8443"),
            (" example.org\r\n", "example.org:443"),
            ("HTTPS://example.org:8443/a:b?c", "example.org:8443"),
            ("[::1]:8443", "[::1]:8443"),
            ("[::1]", "[::1]:443"),
            ("::1", "[::1]:443"),
        ] {
            assert_eq!(text.parse::<Target>().unwrap().to_string(), meant);
        }
    }

    #[test]
    fn refuses_what_is_neither() {
        let long = "a".repeat(254);
        for text in [
            "", ":1", "a:", "a:0", "a:65536", "http://a", "a b:1", "a\"b", &long,
        ] {
            assert!(text.parse::<Target>().is_err(), "{text}");
        }
    }
}
