//! ETSI GS QKD 004: its messages and its key streams. Nothing here does I/O.

pub(crate) mod frame;
pub(crate) mod streams;
