use crate::Side;
use crate::trailer::TrailerError;

/// Why a key exchange failed, short of the QKD key.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// The peer's share is too long or too short for its group.
    #[error(
        "the {side}'s {group} share has the wrong length: {found} bytes, expected {expected}; \
         check that both ends mean the same group by this code point"
    )]
    ShareLength {
        /// The group's name.
        group: &'static str,
        /// Who sent the share.
        side: Side,
        /// The length received.
        found: usize,
        /// The length of a valid share, or the least length if it has a trailer.
        expected: usize,
    },
    /// The peer's share has the length of another revision of the KEM.
    #[error(
        "the peer's {group} share is from another revision: it sent {theirs}, and this group is \
         {ours}; build the peer with that revision, or use an ML-KEM group"
    )]
    OtherRevision {
        /// The group's name.
        group: &'static str,
        /// The revision that the peer appears to use.
        theirs: &'static str,
        /// The revision that this group uses.
        ours: &'static str,
    },
    /// The peer's public key or ciphertext is not valid.
    #[error("the peer's share holds {0}; the peer is faulty, or the share was changed on its way")]
    InvalidShare(&'static str),
    /// The peer's trailer is malformed.
    #[error("the peer's trailer {0}; check that it runs a compatible qkdkem")]
    Trailer(#[from] TrailerError),
    /// The group is behind a Cargo feature that this build lacks.
    #[error("{0} is not in this build; rebuild with `--features research`")]
    NotBuiltIn(&'static str),
    /// The random number generator or a cryptographic library failed.
    #[error("{0} failed; check that the process may call getrandom and has memory left")]
    Crypto(&'static str),
}
