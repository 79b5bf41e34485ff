//! Clients for the ETSI GS QKD 014 and 004 key delivery APIs.
