//! Key management. A key is a client's share: our own, with its private half, or the peer's.

use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::Arc;

use qkdkem_hybrid::{GROUPS, Group, Side};
use qkdkem_supply::{ClientExchange, Error, Reason};

use crate::abi::params::{self, Name, Param, Value, describe};
use crate::abi::{self, OSSL_CALLBACK, OSSL_DISPATCH, OSSL_PARAM, dispatch};
use crate::instance::Instance;

const PRIVATE: c_int = abi::OSSL_KEYMGMT_SELECT_PRIVATE_KEY as c_int;
const PUBLIC: c_int = abi::OSSL_KEYMGMT_SELECT_PUBLIC_KEY as c_int;
const KEY_PAIR: c_int = abi::OSSL_KEYMGMT_SELECT_KEYPAIR as c_int;

/// libssl knows a share by the first name, and `EVP_PKEY_fromdata` by the second.
const SHARE_NAMES: [Name; 2] = [
    abi::OSSL_PKEY_PARAM_ENCODED_PUBLIC_KEY,
    abi::OSSL_PKEY_PARAM_PUB_KEY,
];

/// OpenSSL does not tell a constructor which algorithm it serves, so each row of `GROUPS` needs a
/// table of its own. There are some to spare.
macro_rules! tables {
    ($($row:literal)*) => { &[$(table::<$row>()),*] };
}
pub(crate) const FUNCTIONS: &[&[OSSL_DISPATCH]] =
    tables!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23 24 25 26 27 28 29 30 31);
const _: () = assert!(GROUPS.len() <= FUNCTIONS.len());

const fn table<const ROW: usize>() -> &'static [OSSL_DISPATCH] {
    const {
        dispatch! {
            keymgmt_new => new::<ROW>,
            keymgmt_dup => dup,
            keymgmt_free => abi::free::<Key>,
            keymgmt_gen_init => gen_init::<ROW>,
            keymgmt_gen_set_template => gen_set_template,
            keymgmt_gen_settable_params => gen_settable_params,
            keymgmt_gen_set_params => gen_set_params,
            keymgmt_gen => generate,
            keymgmt_gen_cleanup => abi::free::<Generator>,
            keymgmt_gettable_params => gettable_params,
            keymgmt_get_params => get_params,
            keymgmt_settable_params => settable_params,
            keymgmt_set_params => set_params,
            keymgmt_has => has,
            keymgmt_match => matches,
            keymgmt_import_types => exchanged_types,
            keymgmt_import => import,
            keymgmt_export_types => exchanged_types,
            keymgmt_export => export,
        }
    }
}

#[derive(Clone)]
pub(crate) struct Key {
    pub(crate) instance: &'static Instance,
    pub(crate) group: &'static Group,
    pub(crate) content: Content,
}

/// Copies of a key share its exchange, so its QKD key can still be used only once.
#[derive(Clone)]
pub(crate) enum Content {
    Empty,
    Public(Arc<[u8]>),
    Pair(Arc<ClientExchange>),
}

impl Key {
    /// # Safety
    ///
    /// `provctx` is our provider context.
    unsafe fn empty(provctx: *mut c_void, row: usize) -> Option<Self> {
        Some(Self {
            // SAFETY: the caller's promise.
            instance: unsafe { Instance::from_c(provctx) },
            group: GROUPS.get(row)?,
            content: Content::Empty,
        })
    }

    pub(crate) fn share(&self) -> Option<&[u8]> {
        match &self.content {
            Content::Empty => None,
            Content::Public(share) => Some(share),
            Content::Pair(exchange) => Some(exchange.share()),
        }
    }

    /// Takes the peer's share from `array`, if it is there. The KME is not involved: after a
    /// HelloRetryRequest a server reads a share twice and answers it once.
    ///
    /// # Safety
    ///
    /// `array` is null or a valid parameter array.
    unsafe fn take_share(&mut self, array: *const OSSL_PARAM) -> c_int {
        self.instance.status(c"set_params", self.group.name, || {
            // SAFETY: the caller's promise.
            let find = |name| unsafe { params::find(array, name) };
            if let Some(share) = SHARE_NAMES.into_iter().find_map(find) {
                let share = share.unwrap_or_default();
                self.group.split(Side::Client, share)?;
                self.content = Content::Public(share.into());
            }
            Ok(())
        })
    }
}

struct Generator {
    key: Key,
    /// A TLS server generates "parameters", an empty key, through the same entry.
    makes_pair: bool,
}

unsafe extern "C" fn new<const ROW: usize>(provctx: *mut c_void) -> *mut c_void {
    // SAFETY: OpenSSL passes our context.
    unsafe { Key::empty(provctx, ROW) }.map_or(ptr::null_mut(), abi::into_c)
}

unsafe extern "C" fn dup(key: *const c_void, selection: c_int) -> *mut c_void {
    // SAFETY: OpenSSL passes one of our keys.
    let Some(key) = (unsafe { key.cast::<Key>().as_ref() }) else {
        return ptr::null_mut();
    };
    let content = match key.share() {
        _ if selection & PRIVATE != 0 => key.content.clone(),
        Some(share) if selection & PUBLIC != 0 => Content::Public(share.into()),
        _ => Content::Empty,
    };
    abi::into_c(Key { content, ..*key })
}

unsafe extern "C" fn gen_init<const ROW: usize>(
    provctx: *mut c_void,
    selection: c_int,
    _: *const OSSL_PARAM,
) -> *mut c_void {
    // SAFETY: OpenSSL passes our context.
    let key = unsafe { Key::empty(provctx, ROW) };
    let makes_pair = selection & KEY_PAIR != 0;
    let generator = key.map(|key| Generator { key, makes_pair });
    generator.map_or(ptr::null_mut(), abi::into_c)
}

/// A template has nothing to add to the algorithm's name.
extern "C" fn gen_set_template(_: *mut c_void, _: *mut c_void) -> c_int {
    1
}

extern "C" fn gen_settable_params(_: *mut c_void, _: *mut c_void) -> *const OSSL_PARAM {
    describe! { OSSL_PKEY_PARAM_GROUP_NAME: OSSL_PARAM_UTF8_STRING }
}

unsafe extern "C" fn gen_set_params(generator: *mut c_void, array: *const OSSL_PARAM) -> c_int {
    // SAFETY: OpenSSL passes one of our generators.
    let Some(Generator { key, .. }) = (unsafe { generator.cast::<Generator>().as_ref() }) else {
        return 0;
    };
    // SAFETY: OpenSSL passes a parameter array or null.
    let check = || match unsafe { params::find(array, abi::OSSL_PKEY_PARAM_GROUP_NAME) } {
        Some(Some(name)) if !name.eq_ignore_ascii_case(key.group.name.as_bytes()) => {
            Err(Error::new(
                Reason::Misuse,
                "the group parameter names another algorithm; leave it out",
            ))
        }
        _ => Ok(()),
    };
    key.instance
        .status(c"gen_set_params", key.group.name, check)
}

unsafe extern "C" fn generate(
    generator: *mut c_void,
    _: OSSL_CALLBACK,
    _: *mut c_void,
) -> *mut c_void {
    // SAFETY: OpenSSL passes one of our generators.
    let Some(Generator { key, makes_pair }) = (unsafe { generator.cast::<Generator>().as_ref() })
    else {
        return ptr::null_mut();
    };
    let (instance, group) = (key.instance, key.group);
    let content = instance.report(c"keygen", group.name, || match makes_pair {
        true => Ok(Content::Pair(Arc::new(instance.endpoint.start(group)?))),
        false => Ok(Content::Empty),
    });
    let key = content.map(|content| Key { content, ..*key });
    key.map_or(ptr::null_mut(), abi::into_c)
}

extern "C" fn gettable_params(_: *mut c_void) -> *const OSSL_PARAM {
    describe! {
        OSSL_PKEY_PARAM_BITS: OSSL_PARAM_INTEGER,
        OSSL_PKEY_PARAM_SECURITY_BITS: OSSL_PARAM_INTEGER,
        OSSL_PKEY_PARAM_MAX_SIZE: OSSL_PARAM_INTEGER,
        OSSL_PKEY_PARAM_ENCODED_PUBLIC_KEY: OSSL_PARAM_OCTET_STRING,
        OSSL_PKEY_PARAM_PUB_KEY: OSSL_PARAM_OCTET_STRING,
    }
}

unsafe extern "C" fn get_params(key: *mut c_void, request: *mut OSSL_PARAM) -> c_int {
    // SAFETY: OpenSSL passes one of our keys.
    let Some(key) = (unsafe { key.cast::<Key>().as_ref() }) else {
        return 0;
    };
    let answer = |name: &[u8]| match name {
        _ if name == abi::OSSL_PKEY_PARAM_BITS => {
            Some(Value::Number(8 * key.group.base_len(Side::Client)))
        }
        _ if name == abi::OSSL_PKEY_PARAM_SECURITY_BITS => {
            Some(Value::Number(key.group.security_bits.into()))
        }
        _ if name == abi::OSSL_PKEY_PARAM_MAX_SIZE => {
            Some(Value::Number(key.group.max_share_len(Side::Server)))
        }
        _ if SHARE_NAMES.contains(&name) => key.share().map(Value::Bytes),
        _ => None,
    };
    // SAFETY: OpenSSL passes a request to fill in.
    abi::status(|| unsafe { params::fill(request, answer) })
}

extern "C" fn settable_params(_: *mut c_void) -> *const OSSL_PARAM {
    exchanged_types(PUBLIC)
}

unsafe extern "C" fn set_params(key: *mut c_void, array: *const OSSL_PARAM) -> c_int {
    // SAFETY: OpenSSL passes one of our keys, which nothing else uses meanwhile, and an array.
    unsafe {
        key.cast::<Key>()
            .as_mut()
            .map_or(0, |it| it.take_share(array))
    }
}

unsafe extern "C" fn has(key: *const c_void, selection: c_int) -> c_int {
    // SAFETY: OpenSSL passes one of our keys, or null.
    let missing = match unsafe { key.cast::<Key>().as_ref() }.map(|key| &key.content) {
        None => return 0,
        Some(Content::Empty) => KEY_PAIR,
        Some(Content::Public(_)) => PRIVATE,
        Some(Content::Pair(_)) => 0,
    };
    (selection & missing == 0).into()
}

unsafe extern "C" fn matches(one: *const c_void, other: *const c_void, selection: c_int) -> c_int {
    // SAFETY: OpenSSL passes two of our keys.
    let keys = unsafe { one.cast::<Key>().as_ref().zip(other.cast::<Key>().as_ref()) };
    let same_share = |one: &Key, other: &Key| one.share().is_some() && one.share() == other.share();
    keys.is_some_and(|(one, other)| {
        one.group == other.group && (selection & KEY_PAIR == 0 || same_share(one, other))
    })
    .into()
}

extern "C" fn exchanged_types(selection: c_int) -> *const OSSL_PARAM {
    match selection & PUBLIC {
        0 => describe! {},
        _ => describe! {
            OSSL_PKEY_PARAM_ENCODED_PUBLIC_KEY: OSSL_PARAM_OCTET_STRING,
            OSSL_PKEY_PARAM_PUB_KEY: OSSL_PARAM_OCTET_STRING,
        },
    }
}

unsafe extern "C" fn import(key: *mut c_void, selection: c_int, array: *const OSSL_PARAM) -> c_int {
    // SAFETY: OpenSSL passes a new key of ours and an array.
    let imported = || unsafe { set_params(key, array) == 1 && has(key, PUBLIC) == 1 };
    (selection & KEY_PAIR == 0 || imported()).into()
}

/// The private half never leaves: it is tied to a QKD key, which has one use.
unsafe extern "C" fn export(
    key: *mut c_void,
    selection: c_int,
    callback: OSSL_CALLBACK,
    argument: *mut c_void,
) -> c_int {
    // SAFETY: OpenSSL passes one of our keys.
    let Some(key) = (unsafe { key.cast::<Key>().as_ref() }) else {
        return 0;
    };
    let exported = match key.share() {
        _ if selection & KEY_PAIR == PRIVATE => return 0,
        Some(share) if selection & PUBLIC != 0 => [
            Param::bytes(abi::OSSL_PKEY_PARAM_PUB_KEY, share),
            Param::END,
        ],
        _ => [Param::END, Param::END],
    };
    // SAFETY: OpenSSL passed the callback with its argument.
    abi::status(|| unsafe { params::pass(&exported, callback, argument) })
}
