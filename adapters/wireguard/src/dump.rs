//! What `wg show INTERFACE dump` prints: a line for the interface, and one for each peer.

/// What `wg` prints for a value that is not set.
pub(crate) const NONE: &str = "(none)";

/// One peer of an interface, in the words that `wg set` takes.
#[derive(PartialEq, Eq)]
pub struct Dump<'a> {
    /// The interface's public key.
    pub own_key: &'a str,
    /// The peer's preshared key.
    pub preshared_key: &'a str,
    /// Its other settings, each after its name.
    pub settings: Vec<[&'a str; 2]>,
}

impl<'a> Dump<'a> {
    /// Finds the peer with this public key.
    pub fn find(text: &'a str, peer: &str) -> Option<Self> {
        let mut lines = text.lines().map(|line| Vec::from_iter(line.split('\t')));
        let own_key = *lines.next()?.get(1)?;
        let fields = lines.find(|fields| fields[0] == peer)?;
        let [_, preshared_key, endpoint, allowed, _, _, _, keepalive, ..] = fields[..] else {
            return None;
        };
        let mut settings = vec![
            ["endpoint", endpoint],
            ["allowed-ips", allowed],
            ["persistent-keepalive", keepalive],
        ];
        settings.retain(|[_, value]| *value != NONE);
        Some(Self {
            own_key,
            preshared_key,
            settings,
        })
    }
}
