use std::time::Duration;

use qkdkem_hybrid::trailer::TrailerError;

use crate::{Failure, Flow, Jump, KeyId, Name};

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a handshake gets no key. Each message says what happened and what to do about it.
#[derive(Clone, Debug, thiserror::Error)]
#[allow(missing_docs, reason = "the messages describe the variants")]
pub enum Error {
    // Caused by the KME.
    #[error("{0}")]
    Kme(Failure),
    /// The breaker is open. This holds the last failure, unless only another process saw it.
    #[error("calls in a row have failed, and it is probed every second")]
    Down(Option<Failure>),
    #[error(
        "the KME gave no key within {0:?}; check it with `qkdkem doctor`, or raise kme.timeout"
    )]
    Timeout(Duration),
    #[error(
        "calls for the keys of {0:?} keep hanging, so no handshake waits for them just now; check \
         the KME with `qkdkem doctor`"
    )]
    Stalled(Name),
    #[error(
        "the KME gave the key {0:?} with the same bytes as an earlier one; repair the KME. QUBIP's \
         test server does this for every stream: in a lab, set kme.danger_allow_repeated_keys"
    )]
    RepeatedKey(KeyId),
    #[error("the KME's key ID {0:?} is not a UUID, which this group needs; use qkd_x25519mlkem768")]
    NotAUuid(KeyId),
    #[error(
        "the key {1:?} differs between our KME and that of {0:?}; compare them with `qkdkem doctor`"
    )]
    KeyMismatch(Name, KeyId),

    #[error(
        "the expanded key has reached expansion.max_age or max_handshakes, and there is no new one"
    )]
    ExpansionEnded(#[source] Box<Error>),
    #[error(
        "no key stream that is kept with {0:?} has this key: an end has restarted, or the ID is a \
         stranger's; the next handshake opens a new stream"
    )]
    StreamGone(Name),

    // Caused by the peer, or by someone who uses its name.
    #[error(transparent)]
    Trailer(#[from] TrailerError),
    #[error("{0:?} is not a stream ID; check that both sites use ETSI 004 in the same way")]
    NotAStream(KeyId),
    #[error("the SAE {0:?} is not listed; if it should be, give its card to `qkdkem peer add`")]
    UnknownPeer(Name),
    #[error(
        "{0:?} is not among this service's only-peers; check which host was called, or add it with \
         `qkdkem init --only-peer`"
    )]
    OtherPeer(Name),
    #[error(
        "a hello as {0:?} is meant for another site; check the client's address and its only-peers"
    )]
    OtherServer(Name),
    #[error(
        "{0:?} drew its key for {1:?}, and this is {2:?}; in the client flow a client \
         reaches only its first only-peer, or else its first [[peer]]; use the server flow"
    )]
    WrongRecipient(Name, Name, Name),
    #[error(
        "{0:?} uses the {1} flow, which accept_flows or the KME's API rules out here (ETSI 004 \
         has only the client flow, unless both ends set streams = \"kept\"); set flow = \"{other}\" at the client",
        other = Flow::of(*.1 == Flow::Server)
    )]
    FlowRefused(Name, Flow),
    #[error(
        "{0:?} keeps its ETSI 004 streams, and this end does not; set streams = \"kept\" under [kme] \
         here too"
    )]
    StreamsNotKept(Name),
    #[error(
        "{0:?} expanded a key without our consent; check [expansion] at both ends, and try again"
    )]
    ExpansionRefused(Name),
    #[error(
        "{0:?} used the key {1:?} beyond the limits of [expansion], or its reply was slow; a new \
         handshake gets a new key"
    )]
    PastLimits(Name, KeyId),
    #[error("the server named no key, so it expects the client to; set flow = \"client\"")]
    NoKeyNamed,
    #[error(
        "the server answered with another key than the client drew for it; if it runs only the \
         server flow, set flow = \"server\""
    )]
    OtherKeyNamed,
    #[error("a hello as {0:?} {1}")]
    NotAdmitted(Name, String),
    #[error(
        "{0:?} has no admission key here, and admission.required is set; run `qkdkem peer card` at \
         that site, and give the card to `qkdkem peer add` here"
    )]
    NoAdmissionKey(Name),
    #[error(
        "the key {1:?} of {0:?} was collected before; the share is a replay, or the peer's KME \
         repeats IDs; a new handshake gets a new key"
    )]
    RepeatedId(Name, KeyId),

    // Caused by one of our limits.
    #[error(
        "no more keys may be drawn for {0:?} just now; if strangers use its name, admission keeps them \
         out and lets new clients in (see `qkdkem peer card`); if this is real demand and the link \
         can bear it, raise budget.keys_per_second"
    )]
    KeyBudget(Name),
    #[error(
        "too many key IDs sent as {0:?} were unknown to the KME; find who sends them, or raise \
         budget.unknown_ids_per_second"
    )]
    LookupBudget(Name),
    #[error(
        "the KME did not have the last keys that hellos named, so one as {0:?} is not waited for just \
         now; if no KME has restarted, strangers send them: set up admission (see `qkdkem peer card`)"
    )]
    LookupsPaused(Name),

    // Caused by this host.
    #[error("the only-peer {0:?} is not listed; correct it, or give its card to `qkdkem peer add`")]
    OnlyPeerUnlisted(Name),
    #[error(
        "this share's QKD key is gone: it was used already, it grew too old, the process forked, \
         or the agent restarted; start a new exchange"
    )]
    ReservationGone,
    #[error("{0}, so the keys that it held may be overdue or used; a new handshake gets a new key")]
    ClockJumped(Jump),
    #[error("the settings for {0:?} changed during the handshake; try again")]
    Reconfigured(Name),
    #[error("the key supply is shutting down")]
    ShutDown,
    #[error("our own trailer {0}")]
    Encoding(TrailerError),
}

impl Error {
    /// Whether a limit of ours refused the handshake.
    pub fn is_over_budget(&self) -> bool {
        match self {
            Self::ExpansionEnded(cause) => cause.is_over_budget(),
            Self::KeyBudget(_) | Self::LookupBudget(_) | Self::LookupsPaused(_) => true,
            _ => false,
        }
    }
}
