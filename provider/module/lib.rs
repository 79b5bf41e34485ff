//! `libqkdkem.so` and `libqkdkem.a`. They are a crate apart from the provider, because cargo skips
//! link-time optimisation for a crate that is also a Rust library.

pub use provider::OSSL_provider_init;
