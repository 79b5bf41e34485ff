//! Tells what a KME means when it turns a request down.
//!
//! The standard has three status codes and no signal for an empty store, and devices use more.
//! So the wording counts first, and the code decides when the wording says nothing. Where that
//! leaves it open whether the store is empty, the error is marked for the status route to settle.

use serde_json::Value;

use super::reply::without_bom;
use crate::error::{Refusal, quote};
use crate::redact::redact;
use crate::{Error, ErrorKind};

/// How much of a refusal's text is looked at, in characters.
const MAX_TEXT: usize = 2048;

const CREDENTIALS: &[&str] = &["certificate", "token", "authenticat"];
/// A parser's complaint about the request, in which a "token" is no credential.
const SYNTAX: &[&str] = &[
    "unexpected token",
    "unrecognized token",
    "json",
    "syntax",
    "at position",
    "at line",
];
const MISSING: &[&str] = &[
    "not found",
    "not be found",
    "not find",
    "unknown",
    "not known",
    "not exist",
    "n't exist",
    "no such",
    "not registered",
    "not configured",
    "invalid",
];
const GONE: &[&str] = &[
    "expired",
    "already",
    "consumed",
    "not available",
    "unavailable",
    "no key",
];
const EMPTY: &[&str] = &[
    "not enough",
    "insufficient",
    "out of key",
    "no key",
    "no more key",
    "no available key",
    "exhaust",
    "deplet",
    "is empty",
    "too few",
    "generated key count",
    "key unavailable",
    "keys unavailable",
    "key not available",
    "keys not available",
    "keys are not available",
    "key material",
];
const ROUTE: &[&str] = &["route", "url", "path", "endpoint"];
const BROKEN: &[&str] = &[
    "internal",
    "maintenance",
    "overload",
    "busy",
    "down",
    "database",
    "server error",
    "access error",
];
/// Words that make "out of keys" less likely, without proving a fault.
const DOUBTFUL: &[&str] = &["error", "fail", "cannot", "unable", "offline"];

/// The three routes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Call {
    /// `status`.
    Status,
    /// `enc_keys`.
    Draw,
    /// `dec_keys`.
    Collect,
}

impl Call {
    pub(super) fn route(self) -> &'static str {
        match self {
            Self::Status => "status",
            Self::Draw => "enc_keys",
            Self::Collect => "dec_keys",
        }
    }
}

/// What the body of a refusal says.
#[derive(Default)]
struct Said {
    message: String,
    details: String,
    /// Whether it is a web server's page rather than the KME's own words.
    html: bool,
}

/// The error for a reply with a status other than 2xx. `challenged` is whether it had a
/// `WWW-Authenticate` header.
pub fn refusal(call: Call, code: u16, challenged: bool, body: &[u8]) -> Error {
    refusal_of(call, "", code, challenged, body)
}

/// Like [`refusal`], where `asked` has the names and IDs in the request.
pub(super) fn refusal_of(
    call: Call,
    asked: &str,
    code: u16,
    challenged: bool,
    body: &[u8],
) -> Error {
    let said = Said::read(body);
    let kind = match challenged {
        true => ErrorKind::Refused,
        false => by_wording(call, code, &said).unwrap_or_else(|| by_code(call, code, &said)),
    };
    let (meaning, fix) = advice(kind, code);
    let words = match redact(&format!("{} {}", said.message, said.details), asked).trim() {
        "" => None,
        text if said.html => Some(quote(&Vec::from_iter(text.split_whitespace()).join(" "))),
        text => Some(quote(text)),
    };
    let cause = describe(meaning, call, code.into(), words.as_deref());
    // A server that fails halfway may already have taken the keys from its store.
    let spent = call != Call::Status && kind == ErrorKind::Server && !matches!(code, 501 | 503);
    let error = Error::new(kind, cause, fix).with_status(code).spent(spent);
    let says_empty = said.has(EMPTY) && !said.has(BROKEN) && !said.has(DOUBTFUL);
    let is_open = match kind {
        ErrorKind::OutOfKeys => code == 503,
        ErrorKind::Server => matches!(code, 500 | 503),
        ErrorKind::Rejected => !matches!(code, 405 | 429),
        _ => false,
    };
    error.with_refusal(Refusal {
        words: words.map(Into::into),
        is_ambiguous: call == Call::Draw && is_open && !says_empty,
    })
}

fn describe(meaning: &str, call: Call, code: u32, words: Option<&str>) -> String {
    let words = words.map(|it| format!(": {it}")).unwrap_or_default();
    format!("the KME {meaning} (HTTP {code} to {}{words})", call.route())
}

/// Rewords a refused draw as the `kind` that the status route has shown it to be.
pub(super) fn settled(error: &Error, kind: ErrorKind) -> Error {
    let (meaning, fix) = match kind {
        _ if kind == error.kind() => return error.clone(),
        ErrorKind::OutOfKeys => advice(kind, 503),
        _ => (
            "failed, and by its status it is not for lack of keys",
            "read its log, and try again later",
        ),
    };
    let code = error.status().unwrap_or_default();
    error.reworded(
        kind,
        describe(meaning, Call::Draw, code, error.kmes_words()),
        fix,
    )
}

/// Whether a refusal of the status shows that the KME is broken. A bare 503 does not, since an
/// empty KME may answer every route so.
pub(super) fn shows_fault(error: &Error) -> bool {
    error.kind() == ErrorKind::Server
        && match error.status() {
            Some(501) => false,
            Some(503) => error.kmes_words().is_some(),
            _ => true,
        }
}

fn by_wording(call: Call, code: u16, said: &Said) -> Option<ErrorKind> {
    let message = said.message.to_lowercase();
    let has = |words: &[&str]| said.has(words);
    let about_key = has(&["key"]) || said.details.to_lowercase().contains("key_id");
    let about_sae = has(&["sae", "slave", "master"]);
    let key_first = message
        .find("key")
        .is_some_and(|key| message.find("sae").is_none_or(|sae| key < sae));
    Some(match call {
        _ if !(400..600).contains(&code) || matches!(code, 405 | 429) => return None,
        _ if matches!(code, 400 | 415 | 422) && has(SYNTAX) => ErrorKind::Rejected,
        _ if code < 500 && has(CREDENTIALS) => ErrorKind::Refused,
        _ if said.html || has(&["extension"]) => return None,
        _ if code == 404 && has(ROUTE) => ErrorKind::Rejected,
        Call::Draw if has(EMPTY) => ErrorKind::OutOfKeys,
        _ if about_sae && has(MISSING) && (call == Call::Status || !key_first) => match code {
            401 | 403 if call != Call::Collect => ErrorKind::Refused,
            _ => ErrorKind::UnknownSae,
        },
        Call::Collect if about_key && (has(MISSING) || has(GONE)) => ErrorKind::KeyNotFound,
        _ => return None,
    })
}

fn by_code(call: Call, code: u16, said: &Said) -> ErrorKind {
    let broken = said.html || said.has(BROKEN);
    match (code, call) {
        // Proxies in front of a KME refuse a client certificate with a page.
        (400, _) if said.html => ErrorKind::Refused,
        (401 | 404 | 410, Call::Collect) if !said.html => ErrorKind::KeyNotFound,
        (401 | 403 | 495 | 496, _) => ErrorKind::Refused,
        (400..500, _) => ErrorKind::Rejected,
        (503, Call::Draw) if !broken => ErrorKind::OutOfKeys,
        (500..600, _) => ErrorKind::Server,
        _ => ErrorKind::BadReply,
    }
}

fn advice(kind: ErrorKind, code: u16) -> (&'static str, &'static str) {
    match (kind, code) {
        (ErrorKind::Refused, _) => (
            "refused our client certificate or token",
            "have this SAE's certificate registered there for this peer, and check the token if it needs one",
        ),
        (ErrorKind::OutOfKeys, _) => (
            "is out of keys",
            "wait for it to refill, draw fewer, or check its QKD link",
        ),
        (ErrorKind::KeyNotFound, 401) => (
            "has no such key for us, or does not accept us",
            "check that the peer drew it for this SAE, and that our certificate and token are registered there",
        ),
        (ErrorKind::KeyNotFound, _) => (
            "has no such key: it is unknown, used or expired",
            "check that both ends use linked KMEs and name each other's SAE ID, and that the end that draws has a `max_key_age` below the KMEs' expiry",
        ),
        (ErrorKind::UnknownSae, _) => (
            "does not know the peer",
            "spell the peer's SAE ID as the KME does",
        ),
        (ErrorKind::Server, _) => ("failed", "read its log, and try again later"),
        (_, 300..=399) => (
            "answered with a redirect, which is never followed",
            "use its final address",
        ),
        (_, 404) => (
            "has no such route or peer",
            "check the path in its address and the peer's SAE ID",
        ),
        (_, 429) => (
            "limits our rate of requests",
            "ask less often, or have the limit raised",
        ),
        _ => (
            "rejected the request",
            "check the peer's SAE ID, and the key sizes and options that it allows",
        ),
    }
}

impl Said {
    fn has(&self, words: &[&str]) -> bool {
        let message = self.message.to_lowercase();
        words.iter().any(|word| message.contains(word))
    }

    fn read(body: &[u8]) -> Self {
        let body = without_bom(body).trim_ascii();
        let bounded = |text: &str| text.chars().take(MAX_TEXT).collect::<String>();
        let text_of = |value: &Value| {
            value
                .as_str()
                .map_or_else(|| bounded(&value.to_string()), bounded)
        };
        if let Ok(Value::Object(fields)) = serde_json::from_slice(body) {
            let message = ["message", "detail", "error", "msg"]
                .iter()
                .find_map(|&name| fields.get(name));
            let details = fields.get("details").filter(|details| !details.is_null());
            return Self {
                message: message.map(text_of).unwrap_or_default(),
                details: details.map(text_of).unwrap_or_default().replace('"', ""),
                html: false,
            };
        }
        let text = bounded(&String::from_utf8_lossy(body));
        if !text.starts_with('<') {
            return Self {
                message: text,
                ..Self::default()
            };
        }
        let between_tags = text
            .split('<')
            .filter_map(|part| Some(part.split_once('>')?.1));
        // Line breaks stay, since they show where a key was folded.
        let words: Vec<_> = between_tags
            .map(str::trim)
            .filter(|it| !it.is_empty())
            .collect();
        Self {
            message: words.join(" "),
            html: true,
            ..Self::default()
        }
    }
}
