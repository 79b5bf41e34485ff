//! The base URL of a KME.

use std::fmt;
use std::str::FromStr;

use crate::Error;
use crate::error::quote;
use crate::link::Target;

const FORM: &str = "https://HOST[:PORT][/PREFIX]";
pub(super) const ROUTES: &str = "/api/v1/keys";

/// A KME's base URL, `https://HOST[:PORT][/PREFIX]`.
///
/// The scheme may be left out. A trailing slash makes no difference, nor does `/api/v1/keys`,
/// the start of it, or a whole route after it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Address(pub(super) Target);

impl FromStr for Address {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let (scheme, rest) = Target::split_scheme(text);
        if let Some(scheme) = scheme.filter(|scheme| scheme != "https") {
            let fix = match scheme.as_str() {
                "http" => "keys would travel in clear, so use https://",
                "tls" | "tcp" => "use https://, or choose the 004 API for this address",
                _ => "use https://",
            };
            let cause = format!("an ETSI 014 KME cannot have the scheme {}", quote(&scheme));
            return Err(Error::config(cause, fix));
        }
        let mut target = Target::parse(rest, true, 443, FORM)?;
        let path = &target.path;
        let prefix = format!("{path}/").rfind(&format!("{ROUTES}/")).or_else(|| {
            ["/api/v1", "/api"]
                .iter()
                .find_map(|start| path.strip_suffix(start))
                .map(str::len)
        });
        if let Some(len) = prefix {
            target.path = path[..len].trim_end_matches('/').to_owned();
        }
        Ok(Self(target))
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "https://{}{}", self.0, self.0.path)?;
        // Parsing strips a trailing `/api` or `/api/v1`, so such a prefix needs the full route
        // after it.
        let path = &self.0.path;
        match path.ends_with("/api") || path.contains("/api/v1") {
            true => f.write_str(ROUTES),
            false => Ok(()),
        }
    }
}
