//! The functions that OpenSSL's core lends to a provider.

use std::ffi::{CStr, CString, c_char};
use std::{mem, ptr};

use super::params::Param;
use super::{
    Libcrypto, OSSL_CORE_HANDLE, OSSL_DISPATCH, OSSL_FUNC_CORE_VSET_ERROR,
    OSSL_FUNC_core_get_libctx_fn, OSSL_FUNC_core_get_params_fn, OSSL_FUNC_core_new_error_fn,
    OSSL_FUNC_core_set_error_debug_fn, OSSL_LIB_CTX,
};

type Untyped = unsafe extern "C" fn();

unsafe extern "C" {
    fn qkdkem_set_error(
        vset_error: Untyped,
        handle: *const OSSL_CORE_HANDLE,
        reason: u32,
        format: *const c_char,
        ...
    );
}

pub(crate) struct Core {
    handle: *const OSSL_CORE_HANDLE,
    get_params: OSSL_FUNC_core_get_params_fn,
    get_libctx: OSSL_FUNC_core_get_libctx_fn,
    new_error: OSSL_FUNC_core_new_error_fn,
    set_error_debug: OSSL_FUNC_core_set_error_debug_fn,
    vset_error: Untyped,
}

// SAFETY: the handle is only ever passed back to the core, whose functions are thread-safe.
unsafe impl Send for Core {}
// SAFETY: as above.
unsafe impl Sync for Core {}

impl Core {
    /// # Safety
    ///
    /// The arguments are those of `OSSL_provider_init`, and the result is not used after teardown.
    pub(crate) unsafe fn new(
        handle: *const OSSL_CORE_HANDLE,
        table: *const OSSL_DISPATCH,
    ) -> Option<Self> {
        let find = |id: u32| {
            // SAFETY: the table goes on up to an entry numbered zero.
            let entries = (0..).map(|index| unsafe { &*table.add(index) });
            entries
                .take_while(|entry| entry.function_id != 0)
                .find(|entry| entry.function_id as u32 == id)?
                .function
        };
        // As in `dispatch!`, the name picks both the number and the type.
        macro_rules! upcall {
            ($name:ident) => {
                pastey::paste! {{
                    let function = find(super::[<OSSL_FUNC_ $name:upper>]);
                    // SAFETY: each number stands for the function type of the same name.
                    unsafe { mem::transmute::<Option<Untyped>, [<OSSL_FUNC_ $name _fn>]>(function) }
                }}
            };
        }
        Some(Self {
            handle,
            get_params: upcall!(core_get_params),
            get_libctx: upcall!(core_get_libctx),
            new_error: upcall!(core_new_error),
            set_error_debug: upcall!(core_set_error_debug),
            vset_error: find(OSSL_FUNC_CORE_VSET_ERROR)?,
        })
    }

    /// The value of a line in our section of `openssl.cnf`, unless it is absent or empty.
    pub(crate) fn setting(&self, name: &str) -> Option<&CStr> {
        let (name, mut value) = (CString::new(name).ok()?, ptr::null());
        let mut request = [Param::text_request(&name, &mut value), Param::END];
        // SAFETY: the array is terminated and writable.
        unsafe { self.get_params?(self.handle, request.as_mut_ptr().cast()) };
        // SAFETY: if the core has set the pointer, it is to a C string that the core keeps.
        let value = (!value.is_null()).then(|| unsafe { CStr::from_ptr(value) });
        value.filter(|it| !it.is_empty())
    }

    /// The library context that is loading us. OpenSSL promises this cast only to a provider that
    /// is linked in, so the tests try the lock on every version.
    pub(crate) fn library_context(&self) -> Option<*mut OSSL_LIB_CTX> {
        // SAFETY: the handle is the one that came with this function.
        Some(unsafe { self.get_libctx?(self.handle) }.cast())
    }

    /// Puts an error on the calling thread's queue.
    pub(crate) fn raise(&self, function: &CStr, reason: u32, detail: &str) {
        let (Some(new_error), Some(set_error_debug)) = (self.new_error, self.set_error_debug)
        else {
            return;
        };
        let detail = CString::new(detail).unwrap_or_default();
        // SAFETY: all strings are terminated, and the core copies them. The format takes one string.
        unsafe {
            new_error(self.handle);
            set_error_debug(self.handle, c"qkdkem".as_ptr(), 0, function.as_ptr());
            qkdkem_set_error(
                self.vset_error,
                self.handle,
                reason,
                c"%s".as_ptr(),
                detail.as_ptr(),
            );
        }
    }

    pub(crate) fn libcrypto(&self) -> Libcrypto {
        Libcrypto::containing(self.vset_error as *const _)
    }
}
