//! The crate's one error type.

use std::fmt;
use std::sync::Arc;

use crate::tls::CertificateInfo;

/// The most characters of foreign text that a message quotes.
const MAX_QUOTED: usize = 200;

/// What went wrong, as far as a caller can act on it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An address, a credential or an argument is wrong.
    Config,
    /// No connection could be made, or it broke.
    Unreachable,
    /// The deadline passed.
    Timeout,
    /// We refuse the KME's certificate.
    Untrusted,
    /// The KME refuses our certificate or token, in TLS or in HTTP.
    Refused,
    /// The KME has too few keys.
    OutOfKeys,
    /// The key or stream is unknown, used or expired.
    KeyNotFound,
    /// The KME does not know the peer.
    UnknownSae,
    /// The KME turned the request down for another reason.
    Rejected,
    /// The KME reports a failure of its own.
    Server,
    /// The reply is malformed, too large, or not what was asked for.
    BadReply,
}

/// A failure. It displays as one line with the cause and the fix, and never holds key bytes.
#[derive(Clone, Debug)]
pub struct Error {
    kind: ErrorKind,
    problem: Arc<str>,
    fix: Arc<str>,
    spent: bool,
    sent: bool,
    kept_connection: bool,
    /// Present if the KME has turned an ETSI 014 request down.
    pub(crate) refusal: Option<Refusal>,
    status: Option<u32>,
    certificate: Option<Arc<CertificateInfo>>,
}

/// What is known of an ETSI 014 refusal beside its status.
#[derive(Clone, Debug)]
pub(crate) struct Refusal {
    /// The KME's own words, redacted and quoted, if it gave any.
    pub(crate) words: Option<Arc<str>>,
    /// Whether it refuses a draw in words that an empty store and a fault could both explain.
    pub(crate) is_ambiguous: bool,
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, cause: impl fmt::Display, fix: impl fmt::Display) -> Self {
        Self {
            kind,
            problem: cause.to_string().into(),
            fix: fix.to_string().into(),
            spent: false,
            sent: false,
            kept_connection: false,
            refusal: None,
            status: None,
            certificate: None,
        }
    }

    pub(crate) fn config(cause: impl fmt::Display, fix: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Config, cause, fix)
    }

    /// `flaw` completes the sentence "the KME's reply ...".
    pub(crate) fn bad_reply(flaw: impl fmt::Display) -> Self {
        Self::new(
            ErrorKind::BadReply,
            format_args!("the KME's reply {flaw}"),
            "check that the address and the API are those of its key delivery service, \
             and read the KME's log",
        )
        .spent(true)
    }

    /// The same failure, with another kind and message.
    pub(crate) fn reworded(
        &self,
        kind: ErrorKind,
        cause: impl fmt::Display,
        fix: impl fmt::Display,
    ) -> Self {
        Self {
            kind,
            problem: cause.to_string().into(),
            fix: fix.to_string().into(),
            ..self.clone()
        }
    }

    pub(crate) fn spent(self, spent: bool) -> Self {
        let sent = self.sent || spent;
        Self {
            spent,
            sent,
            ..self
        }
    }

    pub(crate) fn with_refusal(mut self, refusal: Refusal) -> Self {
        self.refusal = Some(refusal);
        self
    }

    pub(crate) fn on_kept_connection(mut self) -> Self {
        self.kept_connection = true;
        self
    }

    pub(crate) fn with_status(mut self, status: impl Into<u32>) -> Self {
        self.status = Some(status.into());
        self
    }

    pub(crate) fn with_certificate(mut self, certificate: CertificateInfo) -> Self {
        self.certificate = Some(Arc::new(certificate));
        self
    }

    pub(crate) fn is_ambiguous(&self) -> bool {
        self.refusal.as_ref().is_some_and(|it| it.is_ambiguous)
    }

    pub(crate) fn kmes_words(&self) -> Option<&str> {
        self.refusal.as_ref()?.words.as_deref()
    }

    /// The class of the failure.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// The first half of the message: what happened.
    pub fn problem(&self) -> &str {
        &self.problem
    }

    /// The second half of the message: what to do about it.
    pub fn fix(&self) -> &str {
        &self.fix
    }

    /// Whether the request may have reached the KME although no usable reply came.
    pub fn may_have_spent_keys(&self) -> bool {
        self.spent
    }

    /// Whether a request had left when the call failed. For a call that spends no key, this tells
    /// a KME that does not answer from one that cannot be reached.
    pub fn was_sent(&self) -> bool {
        self.sent || self.status.is_some()
    }

    /// Whether a kept connection broke under a request that is not repeated by itself. Most likely
    /// the KME had closed it and served nothing, and a second try, on a new one, will succeed.
    pub fn broke_kept_connection(&self) -> bool {
        self.kept_connection
    }

    /// The HTTP status (014) or status value (004) with which the KME turned the request down.
    pub fn status(&self) -> Option<u32> {
        self.status
    }

    /// The certificate that we refused, for [`ErrorKind::Untrusted`].
    pub fn certificate(&self) -> Option<&CertificateInfo> {
        self.certificate.as_deref()
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}; {}", self.problem, self.fix)
    }
}

impl std::error::Error for Error {}

/// Foreign text made fit for a log line: in quotes, escaped and bounded.
pub(crate) fn quote(text: &str) -> String {
    let mut quoted = String::from('"');
    for c in text.chars() {
        if quoted.len() > MAX_QUOTED {
            quoted.push_str("...");
            break;
        }
        match c {
            '\'' => quoted.push(c),
            _ => quoted.extend(c.escape_debug()),
        }
    }
    quoted.push('"');
    quoted
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quoted_text_is_one_short_line() {
        assert_eq!(quote("a\n\x1b[0m\"b'"), r#""a\n\u{1b}[0m\"b'""#);
        assert!(quote(&"\u{202e}".repeat(10_000)).len() < 2 * MAX_QUOTED);
    }
}
