//! A strongSwan plugin that puts QKD keys into IKEv2.
//!
//! This crate maps the calls of a key exchange method to those of [`qkdkem_supply::Endpoint`]. It
//! knows none of strongSwan's structures: the files in `c/` fill those in, and are compiled
//! against the headers of the daemon's version.

mod exchange;
#[allow(unsafe_code)]
mod ffi;
mod method;

/// rustls copies each KME reply into memory that it frees unwiped. This serves only our own code.
#[global_allocator]
static ALLOCATOR: zeroizing_alloc::ZeroAlloc<std::alloc::System> =
    zeroizing_alloc::ZeroAlloc(std::alloc::System);
