//! Functions of the libcrypto that has loaded us. They are looked up at run time, so that one
//! module serves every version.

use std::ffi::{c_char, c_void};
use std::mem::{self, MaybeUninit};

/// A handle for `dlsym`. Null, which is `RTLD_DEFAULT`, means that libcrypto is part of the program.
pub(crate) struct Libcrypto(*mut c_void);

impl Libcrypto {
    pub(super) fn containing(address: *const c_void) -> Self {
        let mut info = MaybeUninit::<libc::Dl_info>::uninit();
        let flags = libc::RTLD_LAZY | libc::RTLD_NOLOAD;
        // SAFETY: `dladdr` fills `info` when it succeeds. `RTLD_NOLOAD` runs no new code.
        Self(unsafe {
            match libc::dladdr(address, info.as_mut_ptr()) {
                0 => libc::RTLD_DEFAULT,
                _ => libc::dlopen(info.assume_init().dli_fname, flags),
            }
        })
    }

    /// # Safety
    ///
    /// `name` is a C string, and `F` is `Option` of that function's pointer type.
    pub(crate) unsafe fn symbol<F>(&self, name: *const c_char) -> F {
        const { assert!(size_of::<F>() == size_of::<*mut c_void>()) };
        // SAFETY: the caller's promise. A null pointer becomes `None`.
        unsafe { mem::transmute_copy(&libc::dlsym(self.0, name)) }
    }
}

impl Drop for Libcrypto {
    fn drop(&mut self) {
        if !self.0.is_null() {
            // SAFETY: the handle is ours. The library stays loaded, since it is calling us.
            unsafe { libc::dlclose(self.0) };
        }
    }
}

/// The function of this name, if libcrypto has it.
macro_rules! function {
    ($libcrypto:expr, $name:ident) => {
        pastey::paste! {{
            let name = concat!(stringify!($name), "\0").as_ptr().cast();
            // SAFETY: the name is terminated, and the type is bindgen's for that function.
            unsafe { $libcrypto.symbol::<$crate::abi::[<$name _fn>]>(name) }
        }}
    };
}
pub(crate) use function;
