//! What the demonstration asks of its two ways to make handshakes.

use std::time::Duration;

use anyhow::Result;
use qkdkem_simulator::Site;

/// A way to make handshakes between two sites whose `qkdkem.toml` files are ready.
pub(super) trait Runner {
    /// What makes them, in a few words.
    fn describe(&self) -> String;

    /// Makes one, and leaves nothing running.
    fn handshake(&self, client: &Site, server: &Site) -> Result<Outcome>;
}

pub(super) enum Outcome {
    Completed(Duration),
    /// With the client's reason.
    Failed(String),
}
