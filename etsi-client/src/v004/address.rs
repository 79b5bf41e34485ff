//! The address of a KME.

use std::fmt;
use std::str::FromStr;

use crate::Error;
use crate::error::quote;
use crate::link::Target;

const FORM: &str = "tls://HOST:PORT, or tcp://HOST:PORT for a lab without TLS";
const DEFAULT_PORT: u16 = 25575;

/// `tls://HOST:PORT`, or `tcp://HOST:PORT`, over which keys travel in clear. The default port is
/// QUBIP's, 25575.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Address(pub(super) Target);

impl Address {
    /// Whether the link uses mutual TLS.
    pub fn is_tls(&self) -> bool {
        self.0.tls
    }

    /// Whether the host is a loopback address or `localhost`. Any other name may lead anywhere.
    pub fn is_loopback(&self) -> bool {
        self.0.is_loopback()
    }
}

impl FromStr for Address {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let wrong = |flaw: &str| {
            Error::config(
                format_args!("the address of an ETSI 004 KME {flaw}"),
                format_args!("write it as {FORM}"),
            )
        };
        let (scheme, rest) = Target::split_scheme(text);
        let tls = match scheme.as_deref() {
            Some("tls") => true,
            Some("tcp") => false,
            Some(other) => return Err(wrong(&format!("cannot have the scheme {}", quote(other)))),
            None => return Err(wrong("needs a scheme")),
        };
        let target = Target::parse(rest, tls, DEFAULT_PORT, FORM)?;
        match target.path.is_empty() {
            true => Ok(Self(target)),
            false => Err(wrong("cannot have a path")),
        }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}://{}", if self.0.tls { "tls" } else { "tcp" }, self.0)
    }
}
