//! TLS groups that join a KEM's secret with a QKD key.
