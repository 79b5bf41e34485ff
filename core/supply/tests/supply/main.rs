//! The supply, from outside the crate: endpoints against simulated KMEs over mutual TLS.

mod driver;
mod environment;
mod flows;
mod kmes;
mod lab;
mod parsing;
mod settings;
