//! rustls against the OpenSSL provider, with keys counted at the KMEs.

mod downgrades;
mod ends;
mod interop;
mod lifecycle;
mod process;
mod proxy;
mod runtimes;
