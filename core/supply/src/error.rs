use std::fmt;

use etsi_client::ErrorKind;
use qkdkem_engine::{Cause, Failure};

/// The most bytes in an error's detail.
const MAX_DETAIL: usize = 2048;

/// Why a handshake failed: a [`Reason`], and a line with the particulars and the fix.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{reason}: {detail}")]
pub struct Error {
    reason: Reason,
    detail: String,
}

impl Error {
    /// Makes an error. Control characters in `detail` are escaped, so it is always one line,
    /// and one that quotes too much input loses its middle.
    pub fn new(reason: Reason, detail: impl fmt::Display) -> Self {
        let mut line = String::new();
        for c in detail.to_string().chars() {
            match c.is_control() {
                true => line.extend(c.escape_default()),
                false => line.push(c),
            }
        }
        if line.len() > MAX_DETAIL {
            let keep = MAX_DETAIL / 2 - 2;
            let middle = line.floor_char_boundary(keep)..line.ceil_char_boundary(line.len() - keep);
            line.replace_range(middle, "...");
        }
        Self {
            reason,
            detail: line,
        }
    }

    /// A mistake in the settings.
    pub(crate) fn settings(detail: impl fmt::Display) -> Self {
        Self::new(Reason::Settings, detail)
    }

    /// The class of the failure.
    pub fn reason(&self) -> Reason {
        self.reason
    }

    /// What happened, and what to do about it.
    pub fn detail(&self) -> &str {
        &self.detail
    }
}

macro_rules! reasons {
    ($($code:literal $name:ident $label:literal $text:literal,)*) => {
        /// The classes of failure. Codes and labels are stable.
        ///
        /// curl shows a reason's text and nothing else, so each text points to a fix by itself.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[non_exhaustive]
        pub enum Reason {
            $(#[doc = $text] $name = $code,)*
        }

        impl Reason {
            /// Every reason, in the order of their codes.
            pub const ALL: &[Self] = &[$(Self::$name),*];

            /// The reason's name in metrics.
            pub fn label(self) -> &'static str {
                match self { $(Self::$name => $label,)* }
            }

            /// The reason string on OpenSSL's error queue.
            pub fn text(self) -> &'static str {
                match self { $(Self::$name => $text,)* }
            }
        }
    };
}

reasons! {
    1 Settings "settings" "qkdkem settings are missing or wrong (run qkdkem doctor)",
    2 Credentials "credentials" "KME credentials cannot be used (run qkdkem doctor)",
    3 KmeUnreachable "kme_unreachable" "KME is unreachable (check kme.url)",
    4 KmeTimeout "kme_timeout" "KME timed out (check it, or raise kme.timeout)",
    5 KmeUntrusted "kme_untrusted" "KME certificate is not trusted (check kme.ca)",
    6 KmeRefused "kme_refused" "KME refused our credentials (check kme.cert)",
    7 KmeEmpty "kme_empty" "KME is out of keys (wait, or make fewer handshakes)",
    8 KeyNotFound "key_not_found" "KME does not have the key that the peer named (check the SAE IDs)",
    9 KmeUnknownSae "kme_unknown_sae" "KME does not know the peer (check its sae_id)",
    10 KmeRejected "kme_rejected" "KME rejected the request (run qkdkem doctor)",
    11 KmeFailed "kme_failed" "KME reported a failure (see its log)",
    12 KmeBadReply "kme_bad_reply" "KME sent an invalid reply (check kme.url)",
    13 KmeDown "kme_down" "KME is down (service resumes when it answers)",
    14 KeyRepeated "key_repeated" "KME key was seen before (a replay, or a KME that repeats keys)",
    15 KeyMismatch "key_mismatch" "the two KMEs gave different keys (check the QKD link)",
    16 BadShare "bad_share" "the peer sent an invalid key share (check its version)",
    17 OtherRevision "other_revision" "the peer uses another revision of the KEM (use an ML-KEM group)",
    18 UnknownPeer "unknown_peer" "the peer is not in the qkdkem settings (add it as a peer)",
    19 Flow "flow" "the two ends disagree on the QKD flow (check flow and accept_flows)",
    20 Budget "budget" "KME key budget is spent (wait, or raise the budget)",
    21 Admission "admission" "the peer was not admitted (check its admission key and clock)",
    22 AgentDown "agent_down" "the qkdkem agent is not answering (start it)",
    23 AgentRefused "agent_refused" "the qkdkem agent connection was refused (check agent.users and agent.user)",
    24 Misuse "misuse" "a qkdkem key was used wrongly (make a new one for each exchange)",
    25 Internal "internal" "qkdkem failed internally (see its log)",
    26 Locked "locked" "this process is locked to QKD (for other TLS, use qkdkem init --allow-other-tls)",
    27 OtherPeer "other_peer" "the peer is not the one that is meant (check the address and --only-peer)",
    28 ClockJumped "clock_jumped" "the host was suspended or its clock was set (try again)",
}

impl Reason {
    /// The reason with this code.
    pub fn from_code(code: u8) -> Option<Self> {
        Self::ALL
            .iter()
            .copied()
            .find(|reason| *reason as u8 == code)
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // The detail that follows has a more exact fix than the one in brackets.
        f.write_str(self.text().split(" (").next().unwrap_or_default())
    }
}

impl From<etsi_client::Error> for Error {
    fn from(error: etsi_client::Error) -> Self {
        let reason = match error.kind() {
            ErrorKind::Config => Reason::Credentials,
            ErrorKind::Unreachable => Reason::KmeUnreachable,
            ErrorKind::Timeout => Reason::KmeTimeout,
            ErrorKind::Untrusted => Reason::KmeUntrusted,
            ErrorKind::Refused => Reason::KmeRefused,
            ErrorKind::OutOfKeys => Reason::KmeEmpty,
            ErrorKind::KeyNotFound => Reason::KeyNotFound,
            ErrorKind::UnknownSae => Reason::KmeUnknownSae,
            ErrorKind::Rejected => Reason::KmeRejected,
            ErrorKind::BadReply => Reason::KmeBadReply,
            _ => Reason::KmeFailed,
        };
        Self::new(reason, error)
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        let ours = failure.error.downcast_ref().cloned();
        ours.unwrap_or_else(|| Self::new(Reason::KmeFailed, failure))
    }
}

impl From<qkdkem_engine::Error> for Error {
    fn from(error: qkdkem_engine::Error) -> Self {
        use qkdkem_engine::Error::*;
        let reason = match &error {
            Kme(failure) => return failure.clone().into(),
            Down(Some(failure)) => {
                let last = Self::from(failure.clone());
                // Waiting cures no refusal, and curl shows only the reason.
                let reason = match failure.cause {
                    Cause::Rejected | Cause::RateLimited => last.reason,
                    _ => Reason::KmeDown,
                };
                return Self::new(reason, format!("{error}. The last: {}", last.detail));
            }
            Down(None) => {
                let detail = format!("{error}; see the log of another worker");
                return Self::new(Reason::KmeDown, detail);
            }
            ExpansionEnded(cause) => {
                let cause = Self::from((**cause).clone());
                return Self::new(cause.reason, format!("{error}: {}", cause.detail));
            }
            Trailer(error) => return qkdkem_hybrid::Error::from(error.clone()).into(),
            Timeout(_) | Stalled(_) => Reason::KmeTimeout,
            RepeatedKey(_) | RepeatedId(..) => Reason::KeyRepeated,
            NotAUuid(_) => Reason::KmeBadReply,
            KeyMismatch(..) => Reason::KeyMismatch,
            StreamGone(_) | LookupsPaused(_) => Reason::KeyNotFound,
            NotAStream(_) | ExpansionRefused(_) | PastLimits(..) => Reason::BadShare,
            UnknownPeer(_) | WrongRecipient(..) => Reason::UnknownPeer,
            OtherPeer(_) | OtherServer(_) => Reason::OtherPeer,
            FlowRefused(..) | StreamsNotKept(_) | NoKeyNamed | OtherKeyNamed => Reason::Flow,
            NotAdmitted(..) | NoAdmissionKey(_) => Reason::Admission,
            KeyBudget(_) | LookupBudget(_) => Reason::Budget,
            ClockJumped(_) => Reason::ClockJumped,
            ReservationGone => Reason::Misuse,
            Reconfigured(_) | OnlyPeerUnlisted(_) => Reason::Settings,
            ShutDown | Encoding(_) => Reason::Internal,
        };
        Self::new(reason, error)
    }
}

impl From<qkdkem_hybrid::Error> for Error {
    fn from(error: qkdkem_hybrid::Error) -> Self {
        use qkdkem_hybrid::Error as Hybrid;
        let reason = match error {
            Hybrid::ShareLength { .. } | Hybrid::InvalidShare(_) | Hybrid::Trailer(_) => {
                Reason::BadShare
            }
            Hybrid::OtherRevision { .. } => Reason::OtherRevision,
            _ => Reason::Internal,
        };
        Self::new(reason, error)
    }
}

/// The operating system refused a resource.
pub(crate) fn os_error(what: &str, error: impl fmt::Display) -> Error {
    Error::new(
        Reason::Internal,
        format!("cannot {what}: {error}; check the process's resource limits"),
    )
}
