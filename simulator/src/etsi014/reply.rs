//! Replies: why a request is refused, and how each kind of KME says so.

use http_body_util::Full;
use hyper::Response;
use hyper::body::Bytes;
use hyper::header::CONTENT_TYPE;
use serde_json::{Value, json};

use crate::{Profile, kme::TurnedAway};

/// An HTTP reply with its whole body.
pub(crate) type Reply = Response<Full<Bytes>>;

const CERTIFICATE_PAGE: &str = "<html><head><title>400 The SSL certificate error</title></head>\
                                <body><h1>400 Bad Request</h1></body></html>";

pub(crate) enum Refusal {
    TurnedAway(TurnedAway),
    Certificate,
    Unauthorized,
    Unavailable,
    NoSuchRoute,
    NoSuchItem,
    MethodNotAllowed,
    BadRequest(String),
    /// With the details that say which, and why.
    Parameter(Value),
    UnknownSae(String),
    UnknownExtension(Value),
    OutOfKeys {
        requested: u64,
        available: u64,
    },
    NotFound(String),
    Expired(String),
    Internal(String),
}

impl Refusal {
    pub(crate) fn bad_request(message: &str) -> Self {
        Self::BadRequest(message.to_owned())
    }

    pub(super) fn parameter(name: &str, value: impl ToString, allowed: &str) -> Self {
        Self::Parameter(json!({
            "parameter_name": name,
            "parameter_value": value.to_string(),
            "allowed_values": allowed,
        }))
    }

    pub(super) fn out_of_range(name: &str, value: u64, least: u64, most: u64) -> Self {
        Self::parameter(name, value, &format!("Integer, between {least} and {most}"))
    }

    pub(crate) fn into_reply(self, profile: Profile) -> Reply {
        let qukaydee = profile == Profile::Qukaydee;
        let (status, message, detail) = match &self {
            Self::TurnedAway(TurnedAway::Kme) => (429, "too many requests", None),
            Self::TurnedAway(TurnedAway::BusyProxy) => {
                return proxy_page(503, "Service Temporarily Unavailable");
            }
            Self::TurnedAway(TurnedAway::BrokenProxy) => return proxy_page(502, "Bad Gateway"),
            Self::Certificate => return reply(400, "text/html", CERTIFICATE_PAGE),
            Self::Unauthorized => return reply(401, "text/plain", ""),
            Self::Unavailable => (503, "the QKD link is down", None),
            Self::NoSuchRoute => (404, "no such route", None),
            Self::NoSuchItem => (404, "item not found", None),
            Self::MethodNotAllowed => (405, "method not allowed", None),
            Self::BadRequest(message) => (400, message.as_str(), None),
            Self::Internal(message) => (500, message.as_str(), None),
            Self::Parameter(detail) => (400, "Invalid parameter value", Some(detail.clone())),
            Self::UnknownSae(id) => (
                if qukaydee { 404 } else { 400 },
                "unknown SAE",
                Some(json!({ "SAE_ID": id })),
            ),
            Self::UnknownExtension(item) => {
                let message = match qukaydee {
                    true => "Unknown mandatory extension",
                    false => "not all extension_mandatory parameters are supported",
                };
                (400, message, Some(json!({ "extension_item": item })))
            }
            Self::OutOfKeys {
                requested,
                available,
            } if qukaydee => {
                let detail =
                    json!({ "key_bits_requested": requested, "key_bits_available": available });
                (400, "Not enough key material available", Some(detail))
            }
            Self::OutOfKeys { .. } => (503, "not enough keys available", None),
            Self::NotFound(id) if qukaydee => (404, "Key not found", Some(json!({ "key_ID": id }))),
            Self::Expired(_) if qukaydee => (403, "Key expired", None),
            Self::NotFound(id) | Self::Expired(id) => {
                let message = "one or more keys specified are not found on KME";
                (400, message, Some(json!({ "key_ID": id })))
            }
        };
        let body = match detail {
            Some(detail) => json!({ "message": message, "details": [detail] }),
            None => json!({ "message": message }),
        };
        reply(status, "application/json", body.to_string())
    }
}

pub(crate) fn reply(status: u16, content_type: &str, body: impl Into<Bytes>) -> Reply {
    let head = Response::builder()
        .status(status)
        .header(CONTENT_TYPE, content_type);
    head.body(Full::new(body.into()))
        .expect("our statuses and types are valid")
}

fn proxy_page(status: u16, text: &str) -> Reply {
    let title = format!("{status} {text}");
    let page =
        format!("<html><head><title>{title}</title></head><body><h1>{title}</h1></body></html>");
    reply(status, "text/html", page)
}
