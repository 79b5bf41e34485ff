//! End to end: real programs, real mutual TLS, and keys counted at the KMEs.

mod admission;
mod agent;
mod bad_input;
mod bench;
mod downgrades;
mod drain;
mod event_loop;
mod evp;
mod false_server;
mod handshake;
mod host_trouble;
mod init;
mod kme;
mod lifecycle;
mod limits;
mod openssl_conf;
mod outages;
mod probe;
mod programs;
mod recipes;
mod recovery;
mod secrets;
mod simulator;
mod sites;
mod valgrind;
mod workers;
