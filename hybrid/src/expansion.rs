//! Expansion: one QKD key for several handshakes. `docs/protocol.md` specifies it.

use std::time::Duration;

/// The most peers that a hello can exempt.
pub const MAX_EXEMPT: usize = 256;

/// How far one key may be stretched. On the wire, times are whole milliseconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    /// How long a key serves, from its first use.
    pub max_age: Duration,
    /// How soon the next key takes over, if there is one.
    pub renew_after: Duration,
    /// How many handshakes a key serves.
    pub max_handshakes: u32,
}
