//! What an SAE may ask.

use form_urlencoded::Parse;
use hyper::{Method, header::CONTENT_TYPE, http::request::Parts};
use percent_encoding::percent_decode_str;
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Map, Value};

use super::reply::Refusal;

type Object = Map<String, Value>;

#[derive(Clone, Copy, Eq, PartialEq)]
pub(crate) enum Route {
    Status,
    EncKeys,
    DecKeys,
}

/// A request's path: the route, and the SAE at the other end.
pub(crate) struct Target {
    pub(crate) route: Route,
    pub(crate) peer: String,
}

impl Target {
    pub(crate) fn parse(path: &str, prefix: &str) -> Option<Self> {
        let rest = path.strip_prefix(prefix)?.strip_prefix("/api/v1/keys/")?;
        let (peer, route) = rest.split_once('/')?;
        let route = match route {
            "status" => Route::Status,
            "enc_keys" => Route::EncKeys,
            "dec_keys" => Route::DecKeys,
            _ => return None,
        };
        Some(Self {
            route,
            peer: percent_decode_str(peer).decode_utf8_lossy().into(),
        })
    }
}

/// The standard's "Key request".
#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct KeyRequest {
    pub(super) number: Option<u64>,
    pub(super) size: Option<u64>,
    #[serde(rename = "additional_slave_SAE_IDs")]
    pub(super) additional_saes: Vec<String>,
    pub(super) extension_mandatory: Vec<Object>,
    pub(super) extension_optional: Vec<Object>,
}

impl KeyRequest {
    pub(super) fn parse(head: &Parts, body: &[u8]) -> Result<Self, Refusal> {
        if head.method == Method::POST {
            return if body.is_empty() {
                Ok(Self::default())
            } else {
                json(head, body)
            };
        }
        let mut request = Self::default();
        for (name, value) in query(head) {
            let field = match &*name {
                "number" => &mut request.number,
                "size" => &mut request.size,
                _ => return Err(Refusal::bad_request("GET takes only number and size")),
            };
            let invalid = |_| Refusal::parameter(&name, &value, "a whole number");
            *field = Some(value.parse().map_err(invalid)?);
        }
        Ok(request)
    }
}

/// The IDs in the standard's "Key IDs", or the one in a query.
pub(super) fn key_ids(head: &Parts, body: &[u8]) -> Result<Vec<String>, Refusal> {
    #[derive(Deserialize)]
    struct KeyIds {
        #[serde(rename = "key_IDs")]
        ids: Vec<Object>,
    }

    if head.method == Method::POST {
        let KeyIds { ids } = json(head, body)?;
        let ids = ids
            .iter()
            .map(|entry| Some(entry.get("key_ID")?.as_str()?.to_owned()));
        let ids: Option<_> = ids.collect();
        return ids.ok_or_else(|| Refusal::bad_request("each of key_IDs needs a key_ID string"));
    }
    match query(head).collect::<Vec<_>>().as_slice() {
        [(name, id)] if name == "key_ID" => Ok(vec![id.to_string()]),
        _ => Err(Refusal::bad_request("GET takes exactly one key_ID")),
    }
}

fn json<T: DeserializeOwned>(head: &Parts, body: &[u8]) -> Result<T, Refusal> {
    let content_type = head.headers.get(CONTENT_TYPE).map(|value| value.as_bytes());
    if !content_type.is_some_and(|value| value.starts_with(b"application/json")) {
        return Err(Refusal::bad_request(
            "Content-Type shall be application/json",
        ));
    }
    let invalid = |error| Refusal::BadRequest(format!("invalid request: {error}"));
    let object: Object = serde_json::from_slice(body).map_err(invalid)?;
    if let Some((name, _)) = object.iter().find(|(_, value)| value.is_null()) {
        return Err(Refusal::parameter(
            name,
            "null",
            "a value, or no such field",
        ));
    }
    serde_json::from_value(object.into()).map_err(invalid)
}

fn query(head: &Parts) -> Parse<'_> {
    form_urlencoded::parse(head.uri.query().unwrap_or_default().as_bytes())
}
