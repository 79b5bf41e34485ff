//! ETSI GS QKD 014: its requests, its replies and the keys that wait. Nothing here does I/O.

pub(crate) mod keys;
pub(crate) mod reply;
pub(crate) mod request;
pub(crate) mod routes;
