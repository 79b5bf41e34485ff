//! Parses successful replies, and wipes the copies of keys that it makes.

use std::borrow::Cow;
use std::collections::HashSet;
use std::fmt;

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use serde::de::value::{MapAccessDeserializer, SeqAccessDeserializer};
use serde::de::{MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::Value;
use zeroize::Zeroizing;

use super::{DeliveredKey, Extension, KeyContainer, Status};
use crate::{Error, Key, KeyBytes, KeyId};

#[derive(Deserialize)]
struct WireContainer<'a> {
    // One table of the standard spells it with a capital K.
    #[serde(borrow, alias = "Keys")]
    keys: WireKeys<'a>,
    key_container_extension: Option<Value>,
}

/// A list of keys. Some KMEs write a list of one as its only element.
struct WireKeys<'a>(Vec<WireKey<'a>>);

// By hand, since an untagged enum would leave a copy of each key unwiped.
impl<'de: 'a, 'a> Deserialize<'de> for WireKeys<'a> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(OneOrMany).map(Self)
    }
}

struct OneOrMany;

impl<'de> Visitor<'de> for OneOrMany {
    type Value = Vec<WireKey<'de>>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a key or a list of keys")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, many: A) -> Result<Self::Value, A::Error> {
        Vec::deserialize(SeqAccessDeserializer::new(many))
    }

    fn visit_map<A: MapAccess<'de>>(self, one: A) -> Result<Self::Value, A::Error> {
        Ok(vec![WireKey::deserialize(MapAccessDeserializer::new(one))?])
    }
}

#[derive(Deserialize)]
struct WireKey<'a> {
    #[serde(rename = "key_ID", alias = "key_id")]
    id: String,
    // It is borrowed from the reply unless it has escapes.
    #[serde(borrow)]
    key: Cow<'a, str>,
    #[serde(rename = "key_ID_extension")]
    id_extension: Option<Value>,
    key_extension: Option<Value>,
}

/// Parses the body of a reply to `status`.
pub fn status(body: &[u8]) -> Result<Status, Error> {
    let fields: Extension = json(body, "a status").map_err(|e| e.spent(false))?;
    let field = |name: &str| {
        let found = fields
            .iter()
            .find(|(key, _)| key.eq_ignore_ascii_case(name));
        found
            .map(|(_, value)| value)
            .filter(|value| !value.is_null())
    };
    let text = |name| Some(field(name)?.as_str()?.to_owned());
    let number = |name| field(name).and_then(|v| v.as_u64().or_else(|| v.as_str()?.parse().ok()));
    let status = Status {
        source_kme_id: text("source_KME_ID"),
        target_kme_id: text("target_KME_ID"),
        master_sae_id: text("master_SAE_ID"),
        slave_sae_id: text("slave_SAE_ID"),
        key_size: number("key_size"),
        stored_key_count: number("stored_key_count"),
        max_key_count: number("max_key_count"),
        max_key_per_request: number("max_key_per_request"),
        max_key_size: number("max_key_size"),
        min_key_size: number("min_key_size"),
        max_sae_id_count: number("max_SAE_ID_count"),
        extension: field("status_extension").cloned(),
    };
    match status == Status::default() {
        true => Err(Error::bad_reply("has none of the fields of a status").spent(false)),
        false => Ok(status),
    }
}

/// Parses the body of a reply to `enc_keys` or `dec_keys`.
pub fn key_container(body: &[u8]) -> Result<KeyContainer, Error> {
    const WHAT: &str = "a key container";
    // Some KMEs leave the container out.
    let bare = || {
        json(body, WHAT).map(|keys| WireContainer {
            keys,
            key_container_extension: None,
        })
    };
    let container = match without_bom(body).trim_ascii_start().first() {
        Some(b'[') => bare()?,
        _ => json(body, WHAT).or_else(|error| bare().or(Err(error)))?,
    };
    let mut seen = HashSet::new();
    let keys = container.keys.0.into_iter().map(|wire| {
        let id = KeyId::new(&wire.id)
            .map_err(|_| Error::bad_reply("has a key ID that is empty or longer than 255 bytes"))?;
        if !seen.insert(wire.id.to_ascii_lowercase()) {
            return Err(Error::bad_reply("has the same key ID twice"));
        }
        let bytes = decode(Zeroizing::new(wire.key.into_owned().into_bytes()))
            .ok_or_else(|| Error::bad_reply("has a key that is not base64"))?;
        bytes.check_not_blank()?;
        if spells(&wire.id, bytes.expose()) {
            return Err(Error::bad_reply("has a key ID that gives the key away"));
        }
        Ok(DeliveredKey {
            key: Key { id, bytes },
            id_extension: wire.id_extension,
            key_extension: wire.key_extension,
        })
    });
    Ok(KeyContainer {
        keys: keys.collect::<Result<_, _>>()?,
        extension: container.key_container_extension,
    })
}

/// Whether an ID has the start of its key in base64 or hex. IDs are logged, and sent in clear.
fn spells(id: &str, key: &[u8]) -> bool {
    key.first_chunk::<12>().is_some_and(|start| {
        let [base64, hex] = [STANDARD_NO_PAD.encode(start), hex::encode(start)].map(Zeroizing::new);
        id.replace('-', "+").replace('_', "/").contains(&*base64)
            || id.replace('-', "").to_ascii_lowercase().contains(&*hex)
    })
}

pub(super) fn without_bom(body: &[u8]) -> &[u8] {
    body.strip_prefix(b"\xef\xbb\xbf").unwrap_or(body)
}

fn json<'a, T: Deserialize<'a>>(body: &'a [u8], what: &str) -> Result<T, Error> {
    // serde's own message may quote the input, and so a key.
    serde_json::from_slice(without_bom(body)).map_err(|e| {
        let flaw = if e.is_data() { what } else { "JSON" };
        let (len, line, column) = (body.len(), e.line(), e.column());
        Error::bad_reply(format_args!(
            "is not {flaw} ({len} bytes, wrong at line {line}, column {column})"
        ))
    })
}

/// Decodes base64 in either alphabet, padded or not, and with or without line breaks.
fn decode(mut text: Zeroizing<Vec<u8>>) -> Option<KeyBytes> {
    text.retain_mut(|byte| {
        match byte {
            b'-' => *byte = b'+',
            b'_' => *byte = b'/',
            _ => {}
        }
        !matches!(byte, b'\r' | b'\n')
    });
    let unpadded = text.strip_suffix(b"==").or(text.strip_suffix(b"="));
    let mut key = Zeroizing::new(vec![0; text.len()]);
    let len = STANDARD_NO_PAD.decode_slice(unpadded.unwrap_or(&text), &mut key);
    Some(KeyBytes::copy_from(&key[..len.ok()?]))
}
