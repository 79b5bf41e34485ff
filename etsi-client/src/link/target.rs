//! The parts of an address, for both APIs.

use std::fmt;
use std::net::IpAddr;

use hyper::Uri;
use rustls::pki_types::ServerName;

use crate::Error;
use crate::error::quote;

/// The longest address, in bytes.
const MAX_LEN: usize = 2048;

/// Where a KME listens.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Target {
    pub(crate) tls: bool,
    pub(crate) host: ServerName<'static>,
    pub(crate) port: u16,
    /// Empty, or with a leading and no trailing slash.
    pub(crate) path: String,
}

impl Target {
    /// The scheme in lower case, if there is one, and the rest.
    pub(crate) fn split_scheme(text: &str) -> (Option<String>, &str) {
        let text = text.trim_start_matches('\u{feff}').trim();
        match text.split_once("://") {
            Some((scheme, rest)) => (Some(scheme.to_ascii_lowercase()), rest),
            None => (None, text),
        }
    }

    /// Reads `host[:port][/path]`. `form` shows the user what is expected.
    pub(crate) fn parse(
        text: &str,
        tls: bool,
        default_port: u16,
        form: &str,
    ) -> Result<Self, Error> {
        let fix = format!("write it as {form}");
        if text.contains('@') {
            // Not quoted, as it may hold a password.
            return Err(Error::config("the KME address holds a user name", fix));
        }
        let wrong =
            |flaw| Error::config(format_args!("the KME address {} {flaw}", quote(text)), &fix);
        if text.len() > MAX_LEN {
            return Err(wrong("is longer than 2048 bytes"));
        }
        if text.contains(['?', '#']) {
            return Err(wrong("has a query or a fragment"));
        }
        let uri: Uri = format!("kme://{text}")
            .parse()
            .map_err(|_| wrong("is malformed"))?;
        let authority = uri.authority().ok_or_else(|| wrong("has no host"))?;
        let port = match authority.as_str().strip_prefix(authority.host()) {
            Some("") => Some(default_port),
            _ => authority.port_u16().filter(|&port| port != 0),
        };
        let host = authority
            .host()
            .trim_matches(['[', ']'])
            .to_ascii_lowercase();
        Ok(Self {
            tls,
            host: host.try_into().map_err(|_| wrong("has no valid host"))?,
            port: port.ok_or_else(|| wrong("has no port from 1 to 65535"))?,
            path: uri.path().trim_end_matches('/').to_owned(),
        })
    }

    pub(crate) fn is_loopback(&self) -> bool {
        let host = self.host.to_str();
        host == "localhost" || host.parse().is_ok_and(is_loopback)
    }

    /// Without TLS, `localhost` stays on this machine, whatever a resolver says.
    pub(crate) fn may_be_at(&self, ip: IpAddr) -> bool {
        self.tls || !self.is_loopback() || is_loopback(ip)
    }
}

fn is_loopback(ip: IpAddr) -> bool {
    ip.to_canonical().is_loopback()
}

/// `host:port`.
impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.host.to_str() {
            host if host.contains(':') => write!(f, "[{host}]:{}", self.port),
            host => write!(f, "{host}:{}", self.port),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn localhost_without_tls_is_only_ever_on_loopback() {
        let may_be_at = |host, ip: &str| {
            Target::parse(host, false, 1, "")
                .unwrap()
                .may_be_at(ip.parse().unwrap())
        };
        assert!(may_be_at("localhost", "127.0.0.1") && may_be_at("localhost", "::1"));
        assert!(!may_be_at("localhost", "192.0.2.1"));
        assert!(may_be_at("kme.example", "192.0.2.1"));
    }
}
