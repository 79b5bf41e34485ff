//! An `openssl.cnf` as OpenSSL parses it. Nothing in it is applied to this process.

use std::ffi::{CStr, CString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::ptr;

use anyhow::{bail, ensure};
use openssl::error::ErrorStack;

use crate::ffi;

/// A parsed file.
pub struct Conf(*mut openssl_sys::CONF);

impl Conf {
    /// Reads a file and those that it includes.
    pub fn load(path: &Path) -> anyhow::Result<Self> {
        let path = CString::new(path.as_os_str().as_bytes())?;
        // SAFETY: null stands for the default library context and syntax.
        let conf = Self(unsafe { ffi::NCONF_new_ex(ptr::null_mut(), ptr::null_mut()) });
        ensure!(!conf.0.is_null(), "out of memory");
        let mut line = 0;
        // SAFETY: the three pointers are valid for this call.
        if unsafe { ffi::NCONF_load(conf.0, path.as_ptr(), &mut line) } != 1 {
            let queue = ErrorStack::get();
            let reason = queue.errors().last().and_then(|entry| entry.reason());
            bail!("{} in line {line}", reason.unwrap_or("a mistake"));
        }
        Ok(conf)
    }

    /// Follows names from the top of the file: each value but the last names the next section.
    pub fn follow(&self, names: &[&CStr]) -> Option<&CStr> {
        names
            .iter()
            .try_fold(c"default", |section, name| self.get(section, name))
    }

    /// The value of `name` in `section`.
    pub fn get(&self, section: &CStr, name: &CStr) -> Option<&CStr> {
        // SAFETY: the arguments are valid, and the value lasts as long as `self`.
        unsafe {
            let value = ffi::NCONF_get_string(self.0, section.as_ptr(), name.as_ptr());
            (!value.is_null()).then(|| CStr::from_ptr(value))
        }
    }
}

impl Drop for Conf {
    fn drop(&mut self) {
        // SAFETY: the pointer is ours alone, and may be null.
        unsafe { openssl_sys::NCONF_free(self.0) }
    }
}
