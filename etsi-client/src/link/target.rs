//! The parts of an address, for both APIs.

use std::fmt;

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
