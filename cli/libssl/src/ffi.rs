//! What `openssl-sys` does not declare.

use std::ffi::{c_char, c_int, c_long, c_ulong, c_void};

use openssl_sys::{BIO, CONF, OSSL_LIB_CTX, SSL, SSL_CTX, SSL_METHOD};
use qkdkem::{OSSL_CORE_HANDLE, OSSL_DISPATCH};

pub(crate) const NO_LOAD_CONFIG: u64 = 0x80;
pub(crate) const NO_ATEXIT: u64 = 0x8_0000;
pub(crate) const GET_NEGOTIATED_GROUP: c_int = 134;
pub(crate) const HANDSHAKE_RECORD: c_int = 22;

type ProviderInit = unsafe extern "C" fn(
    *const OSSL_CORE_HANDLE,
    *const OSSL_DISPATCH,
    *mut *const OSSL_DISPATCH,
    *mut *mut c_void,
) -> c_int;

type MessageCallback =
    unsafe extern "C" fn(c_int, c_int, c_int, *const c_void, usize, *mut SSL, *mut c_void);

unsafe extern "C" {
    pub(crate) fn OSSL_PROVIDER_add_builtin(
        library: *mut OSSL_LIB_CTX,
        name: *const c_char,
        init: ProviderInit,
    ) -> c_int;
    pub(crate) fn OSSL_PROVIDER_available(library: *mut OSSL_LIB_CTX, name: *const c_char)
    -> c_int;
    pub(crate) fn NCONF_new_ex(library: *mut OSSL_LIB_CTX, method: *mut c_void) -> *mut CONF;
    pub(crate) fn NCONF_load_bio(conf: *mut CONF, text: *mut BIO, bad_line: *mut c_long) -> c_int;
    pub(crate) fn NCONF_load(conf: *mut CONF, path: *const c_char, bad_line: *mut c_long) -> c_int;
    pub(crate) fn NCONF_get_string(
        conf: *const CONF,
        section: *const c_char,
        name: *const c_char,
    ) -> *const c_char;
    pub(crate) fn CONF_modules_load(
        conf: *const CONF,
        application: *const c_char,
        flags: c_ulong,
    ) -> c_int;
    pub(crate) fn SSL_CTX_new_ex(
        library: *mut OSSL_LIB_CTX,
        properties: *const c_char,
        method: *const SSL_METHOD,
    ) -> *mut SSL_CTX;
    pub(crate) fn SSL_group_to_name(ssl: *mut SSL, id: c_int) -> *const c_char;
    pub(crate) fn SSL_set_msg_callback(ssl: *mut SSL, callback: MessageCallback);
}
