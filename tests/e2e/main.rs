//! End to end: real programs, real mutual TLS, and keys counted at the KMEs.

mod agent;
mod event_loop;
mod handshake;
mod workers;
