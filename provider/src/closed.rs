//! The algorithms that [the lock](crate::lock) puts in the place of other providers'. None works.

use std::ffi::{CStr, c_int, c_void};
use std::ptr;

use qkdkem_supply::{Error, Reason};

use crate::abi::{OSSL_DISPATCH, OSSL_PARAM, dispatch};
use crate::instance::Instance;

/// The name of every closed group, and of their key manager.
pub(crate) const GROUP: &CStr = c"locked_by_qkdkem";

/// The algorithms are offered under each of these, so that a program cannot pass them by with
/// a query for one of OpenSSL's own providers. Among equal matches, the first provider's wins.
pub(crate) const PROPERTIES: [&CStr; 3] = [
    c"provider=qkdkem",
    c"provider=default",
    c"provider=fips,fips=yes",
];

/// libssl ignores a group without a key manager, so the closed ones have one that makes no key.
pub(crate) const KEY_MANAGER: &[OSSL_DISPATCH] = dispatch! {
    keymgmt_new => no_key,
    keymgmt_free => free_nothing,
    keymgmt_has => has_nothing,
};

/// A `TLS1-PRF` that refuses.
pub(crate) const KDF: &[OSSL_DISPATCH] = dispatch! {
    kdf_newctx => new_kdf,
    kdf_freectx => free_nothing,
    kdf_derive => refuse_to_derive,
};

extern "C" fn no_key(_: *mut c_void) -> *mut c_void {
    ptr::null_mut()
}

extern "C" fn has_nothing(_: *const c_void, _: c_int) -> c_int {
    0
}

extern "C" fn free_nothing(_: *mut c_void) {}

/// A context needs nothing but the instance, for its log.
extern "C" fn new_kdf(provctx: *mut c_void) -> *mut c_void {
    provctx
}

unsafe extern "C" fn refuse_to_derive(
    provctx: *mut c_void,
    _: *mut u8,
    _: usize,
    _: *const OSSL_PARAM,
) -> c_int {
    let detail = "TLS 1.2 and older cannot carry a QKD key; allow TLS 1.3 at both ends, or if this \
                  process needs ordinary TLS too, use `qkdkem init --allow-other-tls`";
    let refuse = || Err::<(), _>(Error::new(Reason::Locked, detail));
    // SAFETY: OpenSSL passes what `new_kdf` has returned.
    unsafe { Instance::from_c(provctx) }.report(c"kdf_derive", "lock", refuse);
    0
}
