use std::ops::RangeInclusive;

use crate::trailer;

/// The length of the key ID that ends a share in the paper's groups: a UUID's bytes.
pub const PAPER_ID_LEN: usize = 16;

/// How a group's shares name the QKD key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layout {
    /// The bytes of the key's UUID, or zeros for none.
    Paper,
    /// A [`Trailer`](crate::Trailer).
    Trailer,
}

impl Layout {
    /// The lengths that a suffix can have.
    pub fn suffix_len(self) -> RangeInclusive<usize> {
        match self {
            Self::Paper => PAPER_ID_LEN..=PAPER_ID_LEN,
            Self::Trailer => 1..=trailer::MAX_LEN,
        }
    }
}
