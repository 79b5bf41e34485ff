//! The supply of QKD keys between a TLS handshake and a key manager.
