//! An OpenSSL provider that puts QKD keys into TLS 1.3.
//!
//! This crate is the C boundary. It translates between OpenSSL's provider ABI and
//! [`qkdkem_supply::Endpoint`], and pauses the async jobs of a host's event loop.
//! It links no libcrypto, so one file serves every OpenSSL from 3.0.

#![allow(unsafe_code)]

mod abi;
mod async_job;
mod capabilities;
mod closed;
mod deadlines;
mod instance;
mod kem;
mod keymgmt;
mod lock;
mod provider;

use std::ffi::{c_int, c_void};

pub use abi::{OSSL_CORE_HANDLE, OSSL_DISPATCH};
pub use instance::only_peers;

/// rustls copies each KME reply into memory that it frees unwiped. In the module this serves only
/// our own code, not the host's.
#[cfg(feature = "wiping-allocator")]
#[global_allocator]
static ALLOCATOR: zeroizing_alloc::ZeroAlloc<std::alloc::System> =
    zeroizing_alloc::ZeroAlloc(std::alloc::System);

/// The entry point that OpenSSL looks for in a module. A program that links the provider in
/// passes it to `OSSL_PROVIDER_add_builtin` under the name `qkdkem`.
///
/// # Safety
///
/// Only OpenSSL's core may call it, as provider-base(7) describes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn OSSL_provider_init(
    handle: *const OSSL_CORE_HANDLE,
    upcalls: *const OSSL_DISPATCH,
    functions: *mut *const OSSL_DISPATCH,
    provctx: *mut *mut c_void,
) -> c_int {
    let init = || {
        // SAFETY: the core passes its handle and table, which outlive the provider.
        let instance = instance::Instance::new(unsafe { abi::Core::new(handle, upcalls) }?)?;
        // SAFETY: the core passes two writable pointers.
        unsafe {
            *functions = provider::FUNCTIONS.as_ptr();
            *provctx = abi::into_c(instance);
        }
        Some(())
    };
    abi::status(init)
}

const _: abi::OSSL_provider_init_fn = Some(OSSL_provider_init);
