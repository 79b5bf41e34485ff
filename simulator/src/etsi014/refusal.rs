//! Why a request is refused, and how each kind of KME says so.

use hyper::StatusCode;
use serde_json::{Value, json};

use super::reply::{Reply, reply};
use crate::{Profile, kme::TurnedAway};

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
    Parameter {
        name: String,
        value: String,
        allowed: String,
    },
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

    pub(super) fn parameter(name: &str, value: impl ToString, allowed: impl Into<String>) -> Self {
        Self::Parameter {
            name: name.to_owned(),
            value: value.to_string(),
            allowed: allowed.into(),
        }
    }

    pub(crate) fn into_reply(self, profile: Profile) -> Reply {
        let qukaydee = profile == Profile::Qukaydee;
        let (status, message, detail) = match &self {
            Self::TurnedAway(TurnedAway::Kme) => (429, "too many requests", None),
            Self::TurnedAway(TurnedAway::BusyProxy) => {
                return proxy_page(
                    StatusCode::SERVICE_UNAVAILABLE,
                    "Service Temporarily Unavailable",
                );
            }
            Self::TurnedAway(TurnedAway::BrokenProxy) => {
                return proxy_page(StatusCode::BAD_GATEWAY, "Bad Gateway");
            }
            Self::Certificate => {
                return reply(StatusCode::BAD_REQUEST, "text/html", CERTIFICATE_PAGE);
            }
            Self::Unauthorized => return reply(StatusCode::UNAUTHORIZED, "text/plain", ""),
            Self::Unavailable => (503, "the QKD link is down", None),
            Self::NoSuchRoute => (404, "no such route", None),
            Self::NoSuchItem => (404, "item not found", None),
            Self::MethodNotAllowed => (405, "method not allowed", None),
            Self::BadRequest(message) => (400, message.as_str(), None),
            Self::Internal(message) => (500, message.as_str(), None),
            Self::Parameter {
                name,
                value,
                allowed,
            } => {
                let detail = json!({
                    "parameter_name": name,
                    "parameter_value": value,
                    "allowed_values": allowed,
                });
                (400, "Invalid parameter value", Some(detail))
            }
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
        let status = StatusCode::from_u16(status).expect("the codes above are valid");
        reply(status, "application/json", body.to_string())
    }
}

fn proxy_page(status: StatusCode, text: &str) -> Reply {
    let title = format!("{} {text}", status.as_u16());
    let page =
        format!("<html><head><title>{title}</title></head><body><h1>{title}</h1></body></html>");
    reply(status, "text/html", page)
}
