//! What one service asks of its handshakes. Many services share one engine, and so one `Config`.

use std::sync::Arc;

use crate::{Config, Error, Name, Result};

/// The terms of a handshake. The default takes keys shared with any listed peer.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Terms {
    /// If there are any, it takes keys shared with these peers alone.
    pub only_peers: Arc<[Name]>,
    /// Whether a hello is sent again unchanged until it is answered, as in IKE.
    pub retransmits: bool,
    /// Whether each handshake takes a key of its own, and has none fetched ahead.
    pub is_fresh: bool,
}

impl Terms {
    /// Fails if none of the only-peers is listed. Retiring one must not cut off the others.
    pub fn check(&self, is_listed: impl Fn(&str) -> bool) -> Result<()> {
        match self.only_peers.first() {
            Some(first) if !self.only_peers.iter().any(|it| is_listed(it)) => {
                Err(Error::OnlyPeerUnlisted(first.clone()))
            }
            _ => Ok(()),
        }
    }

    pub(crate) fn allow(&self, peer: &Name) -> bool {
        self.only_peers.is_empty() || self.only_peers.contains(peer)
    }

    /// The peer that a client draws for, and that is meant when a share does not name one.
    pub(crate) fn first_peer(&self, config: &Config) -> Name {
        let first = self.only_peers.first();
        first.unwrap_or(&config.first_peer).clone()
    }
}
