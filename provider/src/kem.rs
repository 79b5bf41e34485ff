//! The KEM: a server encapsulates to the client's share, and the client decapsulates the reply.
//!
//! Each operation is called first without buffers, for their sizes. That call must spend no key.

use std::ffi::{c_int, c_uchar, c_void};
use std::{ptr, slice};

use qkdkem_hybrid::Side;
use qkdkem_supply::{Error, Reason};

use crate::abi::{self, OSSL_DISPATCH, OSSL_PARAM, dispatch};
use crate::keymgmt::{Content, Key};

pub(crate) const FUNCTIONS: &[OSSL_DISPATCH] = dispatch! {
    kem_newctx => new_context,
    kem_dupctx => duplicate_context,
    kem_freectx => abi::free::<Context>,
    kem_encapsulate_init => init,
    kem_encapsulate => encapsulate,
    kem_decapsulate_init => init,
    kem_decapsulate => decapsulate,
};

type Context = Option<Key>;

extern "C" fn new_context(_: *mut c_void) -> *mut c_void {
    abi::into_c::<Context>(None)
}

unsafe extern "C" fn duplicate_context(context: *mut c_void) -> *mut c_void {
    // SAFETY: OpenSSL passes one of our contexts.
    unsafe { context.cast::<Context>().as_ref() }
        .cloned()
        .map_or(ptr::null_mut(), abi::into_c)
}

unsafe extern "C" fn init(context: *mut c_void, key: *mut c_void, _: *const OSSL_PARAM) -> c_int {
    let (context, key) = (context.cast::<Context>(), key.cast::<Key>());
    // SAFETY: OpenSSL passes one of our contexts, which nothing else uses meanwhile, and one of our keys.
    abi::status(|| unsafe { Some(context.as_mut()?.insert(key.as_ref()?.clone())) })
}

unsafe extern "C" fn encapsulate(
    context: *mut c_void,
    share: *mut c_uchar,
    share_len: *mut usize,
    secret: *mut c_uchar,
    secret_len: *mut usize,
) -> c_int {
    // SAFETY: OpenSSL passes one of our contexts, and two buffers with their lengths.
    let (context, share, secret) = unsafe {
        (
            context.cast::<Context>().as_ref(),
            Output::new(share, share_len),
            Output::new(secret, secret_len),
        )
    };
    let Some(Some(key)) = context else { return 0 };
    let (instance, group) = (key.instance, key.group);
    let operation = || {
        if share.is_size_query() {
            share.set_len(group.max_share_len(Side::Server));
            secret.set_len(group.secret_len());
            return Ok(());
        }
        let client_share = key
            .share()
            .ok_or_else(|| misuse("the key is empty; set the peer's share first"))?;
        share.check(group.base_len(Side::Server) + group.layout.suffix_len().start())?;
        secret.check(group.secret_len())?;
        let (server_share, shared) = instance.endpoint.answer(group, client_share)?;
        share.write(&server_share)?;
        secret.write(shared.expose())
    };
    instance.status(c"encapsulate", group.name, operation)
}

unsafe extern "C" fn decapsulate(
    context: *mut c_void,
    secret: *mut c_uchar,
    secret_len: *mut usize,
    share: *const c_uchar,
    share_len: usize,
) -> c_int {
    // SAFETY: OpenSSL passes one of our contexts, and two buffers with their lengths.
    let (context, secret, share) = unsafe {
        let share = if share.is_null() {
            &[]
        } else {
            slice::from_raw_parts(share, share_len)
        };
        (
            context.cast::<Context>().as_ref(),
            Output::new(secret, secret_len),
            share,
        )
    };
    let Some(Some(key)) = context else { return 0 };
    let (instance, group) = (key.instance, key.group);
    let operation = || {
        if secret.is_size_query() {
            secret.set_len(group.secret_len());
            return Ok(());
        }
        let Content::Pair(exchange) = &key.content else {
            return Err(misuse(
                "the key has no private half; decapsulate with the key that was generated",
            ));
        };
        secret.check(group.secret_len())?;
        secret.write(instance.endpoint.finish(exchange, share)?.expose())
    };
    instance.status(c"decapsulate", group.name, operation)
}

/// A caller's buffer. Its length is its capacity on the way in, and what was written on the way out.
struct Output {
    data: *mut c_uchar,
    len: *mut usize,
}

impl Output {
    /// # Safety
    ///
    /// While the result lives, `len` is null or writable. If neither is null, so are `*len` bytes at `data`.
    unsafe fn new(data: *mut c_uchar, len: *mut usize) -> Self {
        Self { data, len }
    }

    fn is_size_query(&self) -> bool {
        self.data.is_null()
    }

    fn set_len(&self, len: usize) {
        if !self.len.is_null() {
            // SAFETY: the promise of `new`.
            unsafe { self.len.write(len) };
        }
    }

    fn check(&self, needed: usize) -> Result<(), Error> {
        // SAFETY: the promise of `new`.
        if self.data.is_null() || self.len.is_null() || unsafe { *self.len } < needed {
            return Err(misuse(&format!(
                "an output buffer has less than the {needed} bytes needed; ask for its size first"
            )));
        }
        Ok(())
    }

    fn write(&self, bytes: &[u8]) -> Result<(), Error> {
        self.check(bytes.len())?;
        // SAFETY: the buffer was just found to be large enough, and is not ours.
        unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), self.data, bytes.len()) };
        self.set_len(bytes.len());
        Ok(())
    }
}

fn misuse(detail: &str) -> Error {
    Error::new(Reason::Misuse, detail)
}
