//! Why the simulator could not do what it was asked.

use std::io;

/// A failure to describe, start or control a simulated network.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The description of the network, or a request to change it, is wrong.
    #[error("{0}")]
    Invalid(String),
    /// A file or socket could not be used.
    #[error("cannot {action}: {cause}")]
    Io {
        /// What was being done.
        action: String,
        /// What the system said.
        cause: io::Error,
    },
    /// A certificate could not be made.
    #[error("cannot make a certificate: {0}")]
    Certificate(#[from] rcgen::Error),
    /// TLS could not be set up.
    #[error("cannot set up TLS: {0}")]
    Tls(#[from] rustls::Error),
}

impl Error {
    pub(crate) fn io(action: impl Into<String>) -> impl FnOnce(io::Error) -> Self {
        |cause| Self::Io {
            action: action.into(),
            cause,
        }
    }
}
