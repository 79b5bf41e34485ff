//! The supply, from outside the crate: endpoints against simulated KMEs over mutual TLS.

mod abuse;
mod environment;
mod flows;
mod lab;
mod lookahead;
mod pool;
mod settings;
