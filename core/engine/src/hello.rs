//! The words in which the engine and its driver speak of a handshake.

use std::fmt;

use qkdkem_hybrid::{Group, ShareDigest};

/// Names one step of one handshake, and what a client's first step has reserved.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct HandshakeId(pub(crate) u64);

/// What the engine knows of a client's share.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Hello<'a> {
    /// The group.
    pub group: &'static Group,
    /// The digest of the share's base.
    pub digest: ShareDigest,
    /// The rest of the share.
    pub suffix: &'a [u8],
}

/// Which TLS end draws the key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flow {
    /// The server draws and the client collects.
    Server,
    /// The client draws and the server collects.
    Client,
}

impl Flow {
    /// The flow's name in settings and metrics.
    pub fn name(self) -> &'static str {
        match self {
            Self::Server => "server",
            Self::Client => "client",
        }
    }

    pub(crate) fn of(client_draws: bool) -> Self {
        match client_draws {
            true => Self::Client,
            false => Self::Server,
        }
    }
}

impl fmt::Display for Flow {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// What the other end's hello has shown of its sender. At a client, that hello is the server's reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    /// A client signed it with one of the peer's admission keys.
    Signed,
    /// It shows that its sender holds a QKD key of the link: a client's by the MAC of an offer or a
    /// claim, and a server's by the key tag.
    Proved,
    /// Anyone could have sent it. So it is in the paper's groups, which carry no proof, and with a
    /// hello that only names a key, since IDs travel in clear and those of a stream can be guessed.
    Anonymous,
}

impl Standing {
    /// Whether its sender is known to be the peer, so that no limit on strangers applies.
    pub(crate) fn is_known(self) -> bool {
        self != Self::Anonymous
    }

    /// Its name in the audit log and in metrics.
    pub fn name(self) -> &'static str {
        match self {
            Self::Signed => "signed",
            Self::Proved => "proved",
            Self::Anonymous => "anonymous",
        }
    }
}
