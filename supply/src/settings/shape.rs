//! The settings file as TOML: its tables and keys, with the place of each value.

use std::collections::BTreeMap;
use std::fmt;
use std::marker::PhantomData;

use etsi_client::v004::Qos;
use serde::de::value::{MapAccessDeserializer, SeqAccessDeserializer, StrDeserializer};
use serde::{Deserialize, Deserializer, de};
use toml::Spanned;

pub(super) type Text = Spanned<String>;
pub(super) type List = Spanned<OneOrMany<String>>;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Top {
    pub(super) sae_id: Option<Text>,
    pub(super) flow: Option<Text>,
    pub(super) accept_flows: Option<List>,
    pub(super) kme: Option<Kme>,
    #[serde(default)]
    pub(super) kmes: BTreeMap<Text, Kme>,
    pub(super) peer: Option<OneOrMany<Peer>>,
    pub(super) budget: Option<Budget>,
    pub(super) pool: Option<Pool>,
    pub(super) expansion: Option<Expansion>,
    pub(super) agent: Option<Agent>,
    pub(super) admission: Option<Admission>,
    pub(super) log: Option<Log>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Kme {
    pub(super) api: Option<Text>,
    pub(super) url: Option<List>,
    pub(super) ca: Option<Text>,
    pub(super) crl: Option<Text>,
    pub(super) name: Option<Text>,
    pub(super) pin: Option<List>,
    pub(super) cert: Option<Text>,
    pub(super) key: Option<Text>,
    pub(super) password_file: Option<Text>,
    pub(super) token_file: Option<Text>,
    pub(super) timeout: Option<Text>,
    pub(super) max_key_age: Option<Text>,
    pub(super) streams: Option<Text>,
    pub(super) sae_id: Option<Text>,
    #[serde(default)]
    pub(super) danger_allow_repeated_keys: bool,
    #[serde(default)]
    pub(super) danger_allow_plaintext: bool,
    #[serde(default)]
    pub(super) qos: QosTable,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct QosTable {
    pub(super) max_bps: Option<u32>,
    pub(super) min_bps: Option<u32>,
    pub(super) jitter: Option<u32>,
    pub(super) priority: Option<u32>,
    pub(super) timeout_ms: Option<u32>,
    pub(super) ttl_s: Option<u32>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Peer {
    pub(super) sae_id: Text,
    pub(super) kme: Option<Text>,
    pub(super) kme_sae_id: Option<Text>,
    pub(super) admission: Option<List>,
    pub(super) expansion: Option<Spanned<bool>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Budget {
    pub(super) keys_per_second: Spanned<f64>,
    pub(super) burst: Option<Spanned<u32>>,
    pub(super) unknown_ids_per_second: Option<Spanned<f64>>,
    pub(super) unknown_ids_burst: Option<Spanned<u32>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Pool {
    pub(super) max_keys: Option<Spanned<usize>>,
    pub(super) min_keys: Option<Spanned<usize>>,
    pub(super) max_held_age: Option<Text>,
    pub(super) lookahead: Option<bool>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Expansion {
    pub(super) max_age: Text,
    pub(super) renew_after: Option<Text>,
    pub(super) max_handshakes: Option<Spanned<u32>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Agent {
    pub(super) socket: Text,
    pub(super) users: Option<OneOrMany<String>>,
    pub(super) user: Option<String>,
    pub(super) metrics: Option<Text>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Admission {
    pub(super) key: Text,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Log {
    pub(super) file: Option<Text>,
    pub(super) level: Option<Text>,
    pub(super) audit: Option<Text>,
}

impl QosTable {
    pub(super) fn complete(&self) -> Qos {
        let default = Qos::default();
        Qos {
            max_bps: self.max_bps.unwrap_or(default.max_bps),
            min_bps: self.min_bps.unwrap_or(default.min_bps),
            jitter: self.jitter.unwrap_or(default.jitter),
            priority: self.priority.unwrap_or(default.priority),
            timeout_ms: self.timeout_ms.unwrap_or(default.timeout_ms),
            ttl_s: self.ttl_s.unwrap_or(default.ttl_s),
            ..default
        }
    }
}

/// A list, or its only entry without the brackets. Unlike an untagged enum, it keeps the line
/// and the text of an error inside.
pub(super) struct OneOrMany<T>(pub(super) Vec<T>);

impl<'de, T: Deserialize<'de>> Deserialize<'de> for OneOrMany<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Visitor<T>(PhantomData<T>);

        impl<'de, T: Deserialize<'de>> de::Visitor<'de> for Visitor<T> {
            type Value = Vec<T>;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("one value or a list")
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<Vec<T>, E> {
                T::deserialize(StrDeserializer::new(text)).map(|one| vec![one])
            }

            fn visit_map<A: de::MapAccess<'de>>(self, map: A) -> Result<Vec<T>, A::Error> {
                T::deserialize(MapAccessDeserializer::new(map)).map(|one| vec![one])
            }

            fn visit_seq<A: de::SeqAccess<'de>>(self, seq: A) -> Result<Vec<T>, A::Error> {
                Vec::deserialize(SeqAccessDeserializer::new(seq))
            }
        }

        deserializer.deserialize_any(Visitor(PhantomData)).map(Self)
    }
}
