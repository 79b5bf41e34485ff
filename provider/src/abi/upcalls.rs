//! The functions that OpenSSL's core lends to a provider.

use std::ffi::{CStr, CString, OsStr, c_char, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::{mem, ptr};

use super::params::Param;
use super::{
    OSSL_CORE_HANDLE, OSSL_DISPATCH, OSSL_FUNC_CORE_GET_PARAMS, OSSL_FUNC_CORE_NEW_ERROR,
    OSSL_FUNC_CORE_SET_ERROR_DEBUG, OSSL_FUNC_CORE_VSET_ERROR, OSSL_FUNC_core_get_params_fn,
    OSSL_FUNC_core_new_error_fn, OSSL_FUNC_core_set_error_debug_fn,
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
        // SAFETY: each number stands for the function type of the same name.
        unsafe {
            Some(Self {
                handle,
                get_params: mem::transmute::<Option<Untyped>, OSSL_FUNC_core_get_params_fn>(find(
                    OSSL_FUNC_CORE_GET_PARAMS,
                )),
                new_error: mem::transmute::<Option<Untyped>, OSSL_FUNC_core_new_error_fn>(find(
                    OSSL_FUNC_CORE_NEW_ERROR,
                )),
                set_error_debug: mem::transmute::<Option<Untyped>, OSSL_FUNC_core_set_error_debug_fn>(
                    find(OSSL_FUNC_CORE_SET_ERROR_DEBUG),
                ),
                vset_error: find(OSSL_FUNC_CORE_VSET_ERROR)?,
            })
        }
    }

    /// The `config` line of our section in `openssl.cnf`.
    pub(crate) fn config_path(&self) -> Option<PathBuf> {
        let mut value = ptr::null();
        let mut request = [Param::text_request(b"config\0", &mut value), Param::END];
        // SAFETY: the array is terminated and writable.
        unsafe { self.get_params?(self.handle, request.as_mut_ptr().cast()) };
        // SAFETY: if the core has set the pointer, it is to a C string that the core keeps.
        let path = (!value.is_null()).then(|| unsafe { CStr::from_ptr(value) })?;
        (!path.is_empty()).then(|| OsStr::from_bytes(path.to_bytes()).into())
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

    /// An address inside the libcrypto that has loaded us.
    pub(crate) fn libcrypto_address(&self) -> *const c_void {
        self.vset_error as *const c_void
    }
}
