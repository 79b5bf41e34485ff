//! The provider's own dispatch table: its name, algorithms and error strings.

use std::ffi::{CStr, CString, c_int, c_uint, c_void};
use std::ptr;
use std::sync::OnceLock;

use qkdkem_hybrid::GROUPS;
use qkdkem_supply::Reason;

use crate::abi::params::{self, Value, describe};
use crate::abi::{self, Frozen, OSSL_ALGORITHM, OSSL_DISPATCH, OSSL_ITEM, OSSL_PARAM, dispatch};
use crate::instance::Instance;
use crate::{capabilities, closed, kem, keymgmt};

pub(crate) const FUNCTIONS: &[OSSL_DISPATCH] = dispatch! {
    provider_teardown => abi::free::<Instance>,
    provider_gettable_params => gettable_params,
    provider_get_params => get_params,
    provider_query_operation => query_operation,
    provider_get_reason_strings => get_reason_strings,
    provider_get_capabilities => capabilities::get,
};

const VERSION: &CStr =
    match CStr::from_bytes_with_nul(concat!(env!("CARGO_PKG_VERSION"), "\0").as_bytes()) {
        Ok(version) => version,
        Err(_) => unreachable!(),
    };
const BUILD: &CStr = if cfg!(feature = "research") {
    c"with research groups"
} else {
    c"production groups only"
};

/// The tables that OpenSSL keeps pointers to. It first asks for them while it loads us.
fn tables(instance: &Instance) -> &'static Tables {
    static TABLES: [OnceLock<Tables>; 2] = [const { OnceLock::new() }; 2];
    let is_locked = instance.lock.is_some();
    TABLES[usize::from(is_locked)].get_or_init(|| Tables::new(is_locked))
}

struct Tables {
    key_managers: Frozen<Vec<OSSL_ALGORITHM>>,
    kems: Frozen<Vec<OSSL_ALGORITHM>>,
    kdfs: Frozen<Vec<OSSL_ALGORITHM>>,
    reasons: Frozen<Vec<OSSL_ITEM>>,
    /// What the tables point to.
    _strings: [Vec<CString>; 2],
}

impl Tables {
    fn new(is_locked: bool) -> Self {
        let c_string = |text: &str| CString::new(text).unwrap_or_default();
        let names: Vec<_> = GROUPS.iter().map(|group| c_string(group.name)).collect();
        let texts: Vec<_> = Reason::ALL
            .iter()
            .map(|reason| c_string(reason.text()))
            .collect();

        let for_groups = |functions: fn(usize) -> &'static [OSSL_DISPATCH]| {
            let (built_in, names) = (
                (0..GROUPS.len()).filter(|row| GROUPS[*row].is_built_in()),
                &names,
            );
            built_in.map(move |row| algorithm(&names[row], c"provider=qkdkem", functions(row)))
        };
        let for_lock = |name, functions| {
            let properties = closed::PROPERTIES.iter().filter(move |_| is_locked);
            properties.map(move |properties| algorithm(name, properties, functions))
        };
        let codes = Reason::ALL.iter().map(|reason| *reason as c_uint);
        let reasons = codes.zip(texts.iter().map(|text| text.as_ptr()));
        let reasons = reasons.chain([(0, ptr::null())]).map(|(id, text)| {
            let ptr = text.cast_mut().cast();
            OSSL_ITEM { id, ptr }
        });
        Self {
            key_managers: table(
                for_groups(|row| keymgmt::FUNCTIONS[row])
                    .chain(for_lock(closed::GROUP, closed::KEY_MANAGER)),
            ),
            kems: table(for_groups(|_| kem::FUNCTIONS)),
            kdfs: table(for_lock(c"TLS1-PRF", closed::KDF)),
            reasons: Frozen(reasons.collect()),
            _strings: [names, texts],
        }
    }
}

fn algorithm(name: &CStr, properties: &CStr, functions: &[OSSL_DISPATCH]) -> OSSL_ALGORITHM {
    OSSL_ALGORITHM {
        algorithm_names: name.as_ptr(),
        property_definition: properties.as_ptr(),
        implementation: functions.as_ptr(),
        algorithm_description: ptr::null(),
    }
}

fn table(algorithms: impl Iterator<Item = OSSL_ALGORITHM>) -> Frozen<Vec<OSSL_ALGORITHM>> {
    let end = OSSL_ALGORITHM {
        algorithm_names: ptr::null(),
        ..algorithm(c"", c"", &[])
    };
    Frozen(algorithms.chain([end]).collect())
}

extern "C" fn gettable_params(_: *mut c_void) -> *const OSSL_PARAM {
    describe! {
        OSSL_PROV_PARAM_NAME: OSSL_PARAM_UTF8_PTR,
        OSSL_PROV_PARAM_VERSION: OSSL_PARAM_UTF8_PTR,
        OSSL_PROV_PARAM_BUILDINFO: OSSL_PARAM_UTF8_PTR,
        OSSL_PROV_PARAM_STATUS: OSSL_PARAM_INTEGER,
    }
}

unsafe extern "C" fn get_params(_: *mut c_void, request: *mut OSSL_PARAM) -> c_int {
    let answer = |name: &[u8]| match name {
        _ if name == abi::OSSL_PROV_PARAM_NAME => Some(Value::Text(c"qkdkem")),
        _ if name == abi::OSSL_PROV_PARAM_VERSION => Some(Value::Text(VERSION)),
        _ if name == abi::OSSL_PROV_PARAM_BUILDINFO => Some(Value::Text(BUILD)),
        _ if name == abi::OSSL_PROV_PARAM_STATUS => Some(Value::Number(1)),
        _ => None,
    };
    // SAFETY: OpenSSL passes a request to fill in.
    abi::status(|| unsafe { params::fill(request, answer) })
}

unsafe extern "C" fn query_operation(
    provctx: *mut c_void,
    operation: c_int,
    no_store: *mut c_int,
) -> *const OSSL_ALGORITHM {
    // SAFETY: OpenSSL passes our context, and a flag to write or null.
    let (instance, no_store) = unsafe { (Instance::from_c(provctx), no_store.as_mut()) };
    if let Some(no_store) = no_store {
        *no_store = 0;
    }
    match operation as u32 {
        abi::OSSL_OP_KEYMGMT => tables(instance).key_managers.0.as_ptr(),
        abi::OSSL_OP_KEM => tables(instance).kems.0.as_ptr(),
        abi::OSSL_OP_KDF => tables(instance).kdfs.0.as_ptr(),
        _ => ptr::null(),
    }
}

unsafe extern "C" fn get_reason_strings(provctx: *mut c_void) -> *const OSSL_ITEM {
    // SAFETY: OpenSSL passes our context.
    let instance = unsafe { Instance::from_c(provctx) };
    tables(instance).reasons.0.as_ptr()
}
