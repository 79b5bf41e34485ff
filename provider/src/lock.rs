//! The lock, under which every TLS key exchange of the process fails unless it has a QKD key.
//!
//! - Other providers' groups are closed. libssl asks the providers for their groups in the order of
//!   their names, and the first entry for a code point wins. So `openssl.cnf` gives us a name that
//!   sorts first, and we describe each of their code points as fit for no version of TLS.
//! - Older TLS can do without a group, but not without the KDF `TLS1-PRF`. Ours always fails.
//! - The file activates no other cryptography, and demands a property that no algorithm has. We load
//!   OpenSSL's default provider and lift that demand, so a process without this module has no TLS.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ffi::{CStr, c_int, c_void};

use qkdkem_supply::{Error, Reason};

use crate::abi::{self, Core, OSSL_LIB_CTX, OSSL_PARAM, OSSL_PROVIDER, function, params};

pub(crate) struct Lock {
    library: *mut OSSL_LIB_CTX,
    default_provider: *mut OSSL_PROVIDER,
    unload: abi::OSSL_PROVIDER_unload_fn,
    do_all: abi::OSSL_PROVIDER_do_all_fn,
    get_capabilities: abi::OSSL_PROVIDER_get_capabilities_fn,
    get_context: abi::OSSL_PROVIDER_get0_provider_ctx_fn,
    get_name: abi::OSSL_PROVIDER_get0_name_fn,
}

// SAFETY: the pointers are only passed back to libcrypto, whose functions are thread-safe.
unsafe impl Send for Lock {}
// SAFETY: as above.
unsafe impl Sync for Lock {}

impl Lock {
    /// Loads OpenSSL's default provider, and lifts the property with which the file hides it.
    pub(crate) fn new(core: &Core) -> Result<Self, Error> {
        let libcrypto = core.libcrypto();
        let load = || {
            let (library, load) = (
                core.library_context()?,
                function!(libcrypto, OSSL_PROVIDER_load)?,
            );
            let set_properties = function!(libcrypto, EVP_set_default_properties)?;
            // SAFETY: the context is the one that is loading us, and the query is a C string.
            (unsafe { set_properties(library, c"?provider=qkdkem".as_ptr()) } == 1).then_some(())?;
            // SAFETY: the context is the one that is loading us, and the name is a C string.
            let default_provider = unsafe { load(library, c"default".as_ptr()) };
            (!default_provider.is_null()).then(|| Self {
                library,
                default_provider,
                unload: function!(libcrypto, OSSL_PROVIDER_unload),
                do_all: function!(libcrypto, OSSL_PROVIDER_do_all),
                get_capabilities: function!(libcrypto, OSSL_PROVIDER_get_capabilities),
                get_context: function!(libcrypto, OSSL_PROVIDER_get0_provider_ctx),
                get_name: function!(libcrypto, OSSL_PROVIDER_get0_name),
            })
        };
        load().ok_or_else(hidden_libcrypto)
    }

    /// The code points that other providers advertise. `provctx` tells us from them.
    ///
    /// Fails if libssl has heard of one before it has asked us. It then makes no TLS context.
    pub(crate) fn groups_to_close(&self, provctx: *mut c_void) -> Result<Vec<u32>, Error> {
        thread_local!(static IS_ASKING: Cell<bool> = const { Cell::new(false) });
        // A second lock in this library context would ask us in turn, and so on for ever.
        if IS_ASKING.replace(true) {
            return Ok(Vec::new());
        }
        let providers = self.providers(provctx);
        IS_ASKING.set(false);

        let providers = providers.ok_or_else(hidden_libcrypto)?;
        let mut earlier = providers.iter().take_while(|it| !it.is_this_one);
        if let Some(Provider { name, groups, .. }) = earlier.find(|it| !it.groups.is_empty()) {
            let groups = Vec::from_iter(groups.values().map(String::as_str)).join(", ");
            let detail = format!(
                "no TLS starts, since the provider {name:?} comes before the lock and leaves open \
                 {groups}; in openssl.cnf, give it a name that sorts after qkdkem's, and list `null` last"
            );
            return Err(Error::new(Reason::Settings, detail));
        }
        Ok(providers
            .into_iter()
            .flat_map(|it| it.groups.into_keys())
            .collect())
    }

    /// The active providers, in the order in which libssl asks them.
    fn providers(&self, provctx: *mut c_void) -> Option<Vec<Provider>> {
        let mut search = Search {
            lock: self,
            provctx,
            found: Vec::new(),
        };
        // SAFETY: the callback's argument has the type that it expects, and outlives the call.
        let is_done =
            unsafe { self.do_all?(self.library, Some(add_provider), (&raw mut search).cast()) };
        (is_done == 1).then_some(search.found)
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        // SAFETY: this gives back the one reference that `new` took.
        self.unload
            .map(|unload| unsafe { unload(self.default_provider) });
    }
}

struct Provider {
    name: String,
    is_this_one: bool,
    /// The names of its groups, by code point. Our own are left out.
    groups: BTreeMap<u32, String>,
}

struct Search<'a> {
    lock: &'a Lock,
    provctx: *mut c_void,
    found: Vec<Provider>,
}

unsafe extern "C" fn add_provider(provider: *mut OSSL_PROVIDER, search: *mut c_void) -> c_int {
    // SAFETY: the argument is the one from `providers`, and libcrypto keeps the provider active
    // during this call. `add_group` gets the map that it expects.
    let add = || unsafe {
        let Search {
            lock,
            provctx,
            found,
        } = &mut *search.cast();
        let (is_this_one, mut groups) = (lock.get_context?(provider) == *provctx, BTreeMap::new());
        if !is_this_one {
            // libssl will see a failure too, and then make no context.
            lock.get_capabilities?(
                provider,
                c"TLS-GROUP".as_ptr(),
                Some(add_group),
                (&raw mut groups).cast(),
            );
        }
        let name = CStr::from_ptr(lock.get_name?(provider))
            .to_string_lossy()
            .into();
        found.push(Provider {
            name,
            is_this_one,
            groups,
        });
        Some(())
    };
    abi::status(add)
}

unsafe extern "C" fn add_group(description: *const OSSL_PARAM, groups: *mut c_void) -> c_int {
    // SAFETY: a provider passes a group's description, and the map from `add_provider`.
    let add = || unsafe {
        let code_point = params::find_uint(description, abi::OSSL_CAPABILITY_TLS_GROUP_ID)?;
        let name = params::find(description, abi::OSSL_CAPABILITY_TLS_GROUP_NAME)??;
        let name = String::from_utf8_lossy(name)
            .trim_end_matches('\0')
            .to_owned();
        (*groups.cast::<BTreeMap<u32, String>>())
            .entry(code_point)
            .or_insert(name);
        Some(())
    };
    abi::status(add)
}

fn hidden_libcrypto() -> Error {
    let detail = "the lock cannot reach OpenSSL's other providers; link a program that contains \
                  libcrypto with -rdynamic, or use `qkdkem init --allow-other-tls`";
    Error::new(Reason::Settings, detail)
}
