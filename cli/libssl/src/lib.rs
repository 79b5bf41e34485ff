//! TLS through the system's libssl, with the provider linked in, so that no module file and no
//! `openssl.cnf` is needed. All of the command's `unsafe` is here.
//!
//! The command and the benchmarks share this crate.

#![allow(unsafe_code)]

mod conf;
mod ffi;
mod messages;
mod ticket;

use std::ffi::{CStr, c_int};
use std::path::{self, Path};
use std::ptr;

use anyhow::{Context, ensure};
use foreign_types::ForeignTypeRef;
use openssl::error::ErrorStack;
use openssl::ssl::{SslContextBuilder, SslMethod, SslRef, SslVersion};
use qkdkem_harness::Cnf;

pub use self::conf::Conf;
pub use self::messages::Recorder;
pub use self::ticket::Ticket;

/// An OpenSSL library context with the default provider and an instance of ours: one SAE.
///
/// It lasts until the process exits, since anything that libssl makes may point into it. The
/// provider's exit handler then closes its streams and accounts for its unused keys.
#[derive(Clone, Copy)]
pub struct Library(*mut openssl_sys::OSSL_LIB_CTX);

// SAFETY: OpenSSL's library contexts are made to be shared between threads.
unsafe impl Send for Library {}
// SAFETY: as above.
unsafe impl Sync for Library {}

impl Library {
    /// Loads the provider with these settings, or with those that it finds by itself.
    ///
    /// As in any host, faulty settings fail the first QKD handshake and not this call.
    pub fn new(settings: Option<&Path>, only_peers: &[String]) -> anyhow::Result<Self> {
        let settings = settings.map(path::absolute).transpose();
        let settings = settings.context("the settings file has no name")?;
        // Before OpenSSL 3.5, configuration text is the only way to give a provider a parameter.
        let configuration = Cnf {
            module: None,
            settings: settings.as_deref(),
        }
        .providers_only(only_peers)?;
        let len = c_int::try_from(configuration.len()).context("the path is too long")?;
        start_without_cnf();
        // SAFETY: the calls follow their manual pages. The BIO borrows `configuration` and is freed
        // before it. Null is checked for before use, and both free functions accept it.
        let library = unsafe {
            let library = openssl_sys::OSSL_LIB_CTX_new();
            let conf = ffi::NCONF_new_ex(library, ptr::null_mut());
            let text = openssl_sys::BIO_new_mem_buf(configuration.as_ptr().cast(), len);
            let name = c"qkdkem".as_ptr();
            let loaded = !(library.is_null() || conf.is_null() || text.is_null())
                && ffi::OSSL_PROVIDER_add_builtin(library, name, qkdkem::OSSL_provider_init) == 1
                && ffi::NCONF_load_bio(conf, text, &mut 0) == 1
                && ffi::CONF_modules_load(conf, ptr::null(), 0) == 1
                && ffi::OSSL_PROVIDER_available(library, name) == 1;
            openssl_sys::BIO_free_all(text);
            openssl_sys::NCONF_free(conf);
            loaded.then_some(Self(library))
        };
        let library = library.ok_or_else(ErrorStack::get);
        library.context("OpenSSL did not load the built-in provider")
    }

    /// A builder with OpenSSL's defaults: classical groups, and no certificate check.
    pub fn builder(self, method: SslMethod) -> Result<SslContextBuilder, ErrorStack> {
        // SAFETY: the library context is never freed, and the builder takes over the new context.
        unsafe {
            let context = ffi::SSL_CTX_new_ex(self.0, ptr::null(), method.as_ptr());
            match context.is_null() {
                true => Err(ErrorStack::get()),
                false => Ok(SslContextBuilder::from_ptr(context)),
            }
        }
    }

    /// A builder for TLS 1.3 alone, in `groups` alone: names with colons between them.
    pub fn tls13(self, method: SslMethod, groups: &str) -> anyhow::Result<SslContextBuilder> {
        let mut builder = self.builder(method)?;
        builder.set_min_proto_version(Some(SslVersion::TLS1_3))?;
        ensure!(
            !groups.contains('\0') && builder.set_groups_list(groups).is_ok(),
            "neither qkdkem nor {} has the group {groups:?}; `qkdkem groups` lists ours",
            openssl::version::version(),
        );
        Ok(builder)
    }
}

/// Starts OpenSSL, whose `openssl.cnf` would otherwise set groups and versions behind our back.
pub fn start_without_cnf() {
    // SAFETY: the settings may be null, and the call may be repeated.
    unsafe { openssl_sys::OPENSSL_init_ssl(ffi::NO_LOAD_CONFIG | ffi::NO_ATEXIT, ptr::null()) };
    openssl::init();
}

/// The name of the group that a finished handshake used, as libssl spells it (`x25519`).
pub fn negotiated_group(ssl: &SslRef) -> Option<String> {
    // Before a handshake libssl would follow a null session pointer.
    ssl.session()?;
    // SAFETY: both calls only read the connection. The name belongs to its context.
    unsafe {
        let id = openssl_sys::SSL_ctrl(ssl.as_ptr(), ffi::GET_NEGOTIATED_GROUP, 0, ptr::null_mut());
        let name = ffi::SSL_group_to_name(ssl.as_ptr(), id.try_into().ok()?);
        (!name.is_null()).then(|| CStr::from_ptr(name).to_string_lossy().into_owned())
    }
}
