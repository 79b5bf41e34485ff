//! What every check needs to call a KME: names, credentials, the key size and a deadline.

use std::time::{Duration, Instant};

use etsi_client::tls::Credentials;
use qkdkem_supply::Settings;
use qkdkem_supply::settings::KmeSettings;

pub(super) const KEY_BITS: u32 = 8 * qkdkem_hybrid::QKD_KEY_LEN as u32;
/// We wait at least this long, to tell a slow KME from a dead one.
const PATIENCE: Duration = Duration::from_secs(5);

/// What it takes to call a KME.
pub(super) struct Access<'a> {
    pub(super) site: &'a Settings,
    pub(super) settings: &'a KmeSettings,
    /// This host's SAE ID at the KME. `None` with the reference's environment variables, which name
    /// only roles.
    pub(super) sae_id: Option<&'a str>,
    /// The SAE IDs to ask it about. Never empty.
    pub(super) peers: Vec<&'a str>,
    pub(super) credentials: Option<&'a Credentials>,
    pub(super) token: Option<&'a str>,
}

pub(super) fn deadline(settings: &KmeSettings) -> Instant {
    Instant::now() + settings.timeout.max(PATIENCE)
}
