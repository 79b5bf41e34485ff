//! The standard's data formats.

use serde::{Serialize, Serializer};
use serde_json::Value;

use crate::{Key, KeyId};

/// Vendor-defined names and values.
pub type Extension = serde_json::Map<String, Value>;

/// How a key request travels.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Method {
    /// As a JSON body, which can say everything.
    #[default]
    Post,
    /// As a query, which can carry only `number` and `size`, or one key ID.
    Get,
}

impl Method {
    pub(super) fn other(self) -> Self {
        match self {
            Self::Post => Self::Get,
            Self::Get => Self::Post,
        }
    }
}

/// What a KME says of its link to one peer.
///
/// The standard requires every field but the last, yet devices leave some out, and some report
/// every limit as 0.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Status {
    /// This KME.
    pub source_kme_id: Option<String>,
    /// The peer's KME.
    pub target_kme_id: Option<String>,
    /// The caller, as the KME knows it.
    pub master_sae_id: Option<String>,
    /// The peer.
    pub slave_sae_id: Option<String>,
    /// The default key size, in bits.
    pub key_size: Option<u64>,
    /// How many keys can be delivered now.
    pub stored_key_count: Option<u64>,
    /// How many keys the store can hold.
    pub max_key_count: Option<u64>,
    /// The most keys in one request.
    pub max_key_per_request: Option<u64>,
    /// The largest key, in bits.
    pub max_key_size: Option<u64>,
    /// The smallest key, in bits.
    pub min_key_size: Option<u64>,
    /// The most additional peers for one key.
    pub max_sae_id_count: Option<u64>,
    /// The vendor's additions.
    pub extension: Option<Value>,
}

/// A request for new keys. What is left empty is not sent.
#[derive(Clone, Debug, Default, Serialize)]
pub struct KeyRequest {
    /// How many keys; by default one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub number: Option<usize>,
    /// The size of each, in bits; by default [`Status::key_size`].
    #[serde(skip_serializing_if = "Option::is_none")]
    pub size: Option<u32>,
    /// More SAEs that may collect the same keys.
    #[serde(
        rename = "additional_slave_SAE_IDs",
        skip_serializing_if = "Vec::is_empty"
    )]
    pub additional_slave_sae_ids: Vec<String>,
    /// Options that the KME must honour, or else fail.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub extension_mandatory: Vec<Extension>,
    /// Options that the KME may ignore.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub extension_optional: Vec<Extension>,
}

/// A request for keys that the peer drew.
#[derive(Clone, Debug, Default, Serialize)]
pub struct KeyIds {
    /// The keys.
    #[serde(rename = "key_IDs")]
    pub keys: Vec<WantedKey>,
    /// The vendor's additions.
    #[serde(rename = "key_IDs_extension", skip_serializing_if = "Option::is_none")]
    pub extension: Option<Extension>,
}

impl FromIterator<KeyId> for KeyIds {
    fn from_iter<I: IntoIterator<Item = KeyId>>(ids: I) -> Self {
        let keys = ids
            .into_iter()
            .map(|id| WantedKey {
                id,
                extension: None,
            })
            .collect();
        Self {
            keys,
            extension: None,
        }
    }
}

/// One entry of [`KeyIds`].
#[derive(Clone, Debug, Serialize)]
pub struct WantedKey {
    /// The key's ID.
    #[serde(rename = "key_ID", serialize_with = "id_as_text")]
    pub id: KeyId,
    /// The vendor's additions.
    #[serde(rename = "key_ID_extension", skip_serializing_if = "Option::is_none")]
    pub extension: Option<Extension>,
}

/// The keys in a reply.
#[derive(Debug)]
pub struct KeyContainer {
    /// The keys, in the KME's order.
    pub keys: Vec<DeliveredKey>,
    /// The vendor's additions.
    pub extension: Option<Value>,
}

/// One entry of a [`KeyContainer`].
#[derive(Debug)]
pub struct DeliveredKey {
    /// The key and its ID.
    pub key: Key,
    /// The vendor's additions to the ID.
    pub id_extension: Option<Value>,
    /// The vendor's additions to the key.
    pub key_extension: Option<Value>,
}

fn id_as_text<S: Serializer>(id: &KeyId, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(id.as_str())
}
