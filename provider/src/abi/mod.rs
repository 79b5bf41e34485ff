//! OpenSSL's provider ABI, and the few conventions by which Rust values cross it.
//!
//! Every `unsafe extern "C" fn` in this crate has one safety contract: OpenSSL calls it as its
//! manual says. Above all, each context pointer is one that we gave out for that kind of object.

#[allow(dead_code, missing_docs, non_camel_case_types, unreachable_pub)]
mod bindings;
mod libcrypto;
pub(crate) mod params;
mod upcalls;

use std::ffi::{c_int, c_void};
use std::panic::{self, AssertUnwindSafe};

pub(crate) use self::bindings::*;
pub use self::bindings::{OSSL_CORE_HANDLE, OSSL_DISPATCH};
pub(crate) use self::libcrypto::{Libcrypto, function};
pub(crate) use self::upcalls::Core;

/// A dispatch table. An entry's name picks both its number and its C type, so a function with
/// another signature does not compile.
macro_rules! dispatch {
    ($($name:ident => $function:expr,)*) => {
        pastey::paste! {
            &[
                $($crate::abi::OSSL_DISPATCH {
                    function_id: $crate::abi::[<OSSL_FUNC_ $name:upper>] as std::ffi::c_int,
                    // SAFETY: OpenSSL casts the pointer back to this very type before calling it.
                    function: unsafe {
                        std::mem::transmute::<$crate::abi::[<OSSL_FUNC_ $name _fn>], Option<unsafe extern "C" fn()>>(
                            Some($function),
                        )
                    },
                },)*
                $crate::abi::OSSL_DISPATCH { function_id: 0, function: None },
            ]
        }
    };
}
pub(crate) use dispatch;

/// Runs `body`, and keeps a panic from unwinding into C.
pub(crate) fn catch<T>(body: impl FnOnce() -> Option<T>) -> Option<T> {
    panic::catch_unwind(AssertUnwindSafe(body)).ok().flatten()
}

/// Like [`catch`], for an entry that returns 1 or 0.
pub(crate) fn status<T>(body: impl FnOnce() -> Option<T>) -> c_int {
    catch(body).is_some().into()
}

/// Gives OpenSSL a value to hold as an opaque pointer, until [`free`].
pub(crate) fn into_c<T>(value: T) -> *mut c_void {
    Box::into_raw(Box::new(value)).cast()
}

/// The `free` entry for the pointers that [`into_c`] has made of a `T`.
pub(crate) unsafe extern "C" fn free<T>(pointer: *mut c_void) {
    // SAFETY: OpenSSL frees each pointer once, through the table that made it.
    catch(|| (!pointer.is_null()).then(|| drop(unsafe { Box::from_raw(pointer.cast::<T>()) })));
}

/// A table of C structs that nothing ever writes to.
pub(crate) struct Frozen<T>(pub(crate) T);

// SAFETY: used only for tables whose pointers lead to constants, or to data that the table's owner
// keeps unchanged for as long as the table lives.
unsafe impl<T> Sync for Frozen<T> {}
// SAFETY: as above.
unsafe impl<T> Send for Frozen<T> {}
