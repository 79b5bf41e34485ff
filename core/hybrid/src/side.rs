//! The two ends of a key exchange.

use std::fmt;

/// A TLS end. The client generates and decapsulates; the server encapsulates.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    /// Its share is a public key.
    Client,
    /// Its share is a ciphertext.
    Server,
}

impl Side {
    /// Its name in logs and metrics.
    pub fn name(self) -> &'static str {
        match self {
            Self::Client => "client",
            Self::Server => "server",
        }
    }
}

impl fmt::Display for Side {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}
