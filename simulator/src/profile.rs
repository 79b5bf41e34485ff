//! The kinds of KME that the simulator models.
//!
//! | | `standard` | `cerberis-xgr` | `qukaydee` |
//! |---|---|---|---|
//! | The KME's certificate | names loopback | only `CN=QKDServer` | names loopback |
//! | Out of keys | 503 | 503 | 400 |
//! | Used or unknown key ID | 400 | 400 | 404 |
//! | Expired key | 400 | 400 | 403 |
//! | Unknown SAE | 400 | 400 | 404 |
//! | Untrusted client | TLS alert | TLS alert | 400, after the handshake |
//! | Additional SAEs | 16 | 0 | 9 |

use std::{fmt, time::Duration};

use serde::{Deserialize, Serialize};

/// A kind of KME. The two named after products are models built from public reports: they have
/// never been compared with the real thing.
#[derive(Clone, Copy, Debug, Default, Deserialize, Eq, PartialEq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Profile {
    /// The standard to the letter, with no delay and keys to spare.
    #[default]
    Standard,
    /// A model of the ID Quantique Cerberis XGR: a small, slow store, one key a request, and a
    /// certificate that names only `CN=QKDServer`.
    CerberisXgr,
    /// A model of the hosted QuKayDee simulator: distant, with status codes of its own.
    Qukaydee,
}

impl Profile {
    /// The only name in the KME's certificate, when that is not its address.
    pub fn certificate_name(self) -> Option<&'static str> {
        (self == Self::CerberisXgr).then_some("QKDServer")
    }

    pub(crate) fn model(self) -> Model {
        let standard = Model {
            profile: self,
            store: 1_000_000,
            keys_per_second: 1_000_000.0,
            key_lifetime: Duration::from_secs(600),
            key_bits: 256,
            min_key_bits: 64,
            max_key_bits: 8192,
            max_keys_per_request: 128,
            max_additional_saes: 16,
            connection_delay: Duration::ZERO,
            request_delay: Duration::ZERO,
        };
        match self {
            Self::Standard => standard,
            Self::CerberisXgr => Model {
                store: 100,
                keys_per_second: 4.0,
                min_key_bits: 128,
                max_key_bits: 256,
                max_keys_per_request: 1,
                max_additional_saes: 0,
                request_delay: Duration::from_millis(100),
                ..standard
            },
            // Its key rate is a user's setting there, so ours is arbitrary.
            Self::Qukaydee => Model {
                store: 1953,
                keys_per_second: 100.0,
                key_bits: 512,
                min_key_bits: 1,
                max_key_bits: 100_000,
                max_keys_per_request: 100,
                max_additional_saes: 9,
                connection_delay: Duration::from_millis(241),
                request_delay: Duration::from_millis(407),
                ..standard
            },
        }
    }
}

/// The name used in files and on the command line.
impl fmt::Display for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// A profile's figures, after the network's own have been laid over them.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Model {
    pub(crate) profile: Profile,
    /// In keys of `key_bits`, per link.
    pub(crate) store: u64,
    pub(crate) keys_per_second: f64,
    pub(crate) key_lifetime: Duration,
    pub(crate) key_bits: u64,
    pub(crate) min_key_bits: u64,
    pub(crate) max_key_bits: u64,
    pub(crate) max_keys_per_request: u64,
    pub(crate) max_additional_saes: usize,
    pub(crate) connection_delay: Duration,
    pub(crate) request_delay: Duration,
}
