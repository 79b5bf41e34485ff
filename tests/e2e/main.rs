//! End to end: real programs, real mutual TLS, and keys counted at the KMEs.

mod agent;
mod downgrades;
mod event_loop;
mod handshake;
mod init;
mod kme;
mod probe;
mod recipes;
mod simulator;
mod workers;
