//! `OSSL_PARAM` arrays, without libcrypto's helpers.

use std::ffi::{CStr, c_char, c_uint, c_void};
use std::marker::PhantomData;
use std::{ptr, slice};

use super::{
    OSSL_CALLBACK, OSSL_PARAM, OSSL_PARAM_INTEGER, OSSL_PARAM_OCTET_STRING,
    OSSL_PARAM_UNSIGNED_INTEGER, OSSL_PARAM_UTF8_PTR, OSSL_PARAM_UTF8_STRING,
};

/// A parameter's name as bindgen gives it, with its NUL.
pub(crate) type Name = &'static [u8];

/// A parameter that we pass to OpenSSL, borrowing its value.
#[repr(transparent)]
pub(crate) struct Param<'a>(OSSL_PARAM, PhantomData<&'a ()>);

impl<'a> Param<'a> {
    /// Ends an array.
    pub(crate) const END: Self = Self::raw(ptr::null(), 0, ptr::null::<c_void>(), 0);

    /// An entry in a list of what can be got or set.
    pub(crate) const fn describe(name: Name, data_type: c_uint) -> Self {
        Self::raw(name.as_ptr(), data_type, ptr::null::<c_void>(), 0)
    }

    pub(crate) fn text(name: Name, value: &'a CStr) -> Self {
        let (text, len) = (value.as_ptr(), value.count_bytes());
        Self::raw(name.as_ptr(), OSSL_PARAM_UTF8_STRING, text, len)
    }

    pub(crate) fn bytes(name: Name, value: &'a [u8]) -> Self {
        Self::value(name, OSSL_PARAM_OCTET_STRING, value)
    }

    pub(crate) fn int(name: Name, value: &'a i32) -> Self {
        Self::value(name, OSSL_PARAM_INTEGER, value)
    }

    pub(crate) fn uint(name: Name, value: &'a u32) -> Self {
        Self::value(name, OSSL_PARAM_UNSIGNED_INTEGER, value)
    }

    /// Asks OpenSSL to point `value` at a string of its own.
    pub(crate) fn text_request(name: &'a CStr, value: &'a mut *const c_char) -> Self {
        Self::raw(
            name.as_ptr().cast(),
            OSSL_PARAM_UTF8_PTR,
            ptr::from_mut(value),
            0,
        )
    }

    fn value<T: ?Sized>(name: Name, data_type: c_uint, value: &'a T) -> Self {
        Self::raw(name.as_ptr(), data_type, value, size_of_val(value))
    }

    const fn raw<T: ?Sized>(
        key: *const u8,
        data_type: c_uint,
        data: *const T,
        data_size: usize,
    ) -> Self {
        let unmodified = usize::MAX;
        let param = OSSL_PARAM {
            key: key.cast(),
            data_type,
            data: data.cast_mut().cast(),
            data_size,
            return_size: unmodified,
        };
        Self(param, PhantomData)
    }
}

/// A pointer to a constant list of parameters' names and types.
macro_rules! describe {
    ($($name:ident: $data_type:ident),* $(,)?) => {{
        use $crate::abi::params::Param;
        const LIST: &[Param<'static>] = &[$(Param::describe($crate::abi::$name, $crate::abi::$data_type),)* Param::END];
        LIST.as_ptr().cast::<$crate::abi::OSSL_PARAM>()
    }};
}
pub(crate) use describe;

/// Hands `params`, which end with [`Param::END`], to one of OpenSSL's callbacks.
///
/// # Safety
///
/// `callback` and `argument` came together from OpenSSL, in the call under way.
pub(crate) unsafe fn pass(
    params: &[Param<'_>],
    callback: OSSL_CALLBACK,
    argument: *mut c_void,
) -> Option<()> {
    assert!(params.last()?.0.key.is_null());
    // SAFETY: the array is terminated, its values outlive the call, and the callback only reads.
    (unsafe { callback?(params.as_ptr().cast(), argument) } != 0).then_some(())
}

/// The entries of an array.
///
/// # Safety
///
/// `array` is null, or a terminated array that stays valid while the iterator is used.
unsafe fn entries(
    array: *const OSSL_PARAM,
) -> impl Iterator<Item = (*const OSSL_PARAM, &'static [u8])> {
    (0..).map_while(move |index| {
        // SAFETY: no entry before this one was the terminator, and a key is a C string.
        unsafe {
            let entry = (!array.is_null()).then(|| array.add(index))?;
            (!(*entry).key.is_null())
                .then(|| (entry, CStr::from_ptr((*entry).key).to_bytes_with_nul()))
        }
    })
}

/// The bytes of a string parameter. `Some(None)` means that it is there with another type.
///
/// # Safety
///
/// `array` is null, or a terminated array whose values are valid for `'a`.
pub(crate) unsafe fn find<'a>(array: *const OSSL_PARAM, name: Name) -> Option<Option<&'a [u8]>> {
    // SAFETY: the caller's promise.
    let param = unsafe { &*entries(array).find(|(_, key)| *key == name)?.0 };
    let is_string = matches!(
        param.data_type,
        OSSL_PARAM_OCTET_STRING | OSSL_PARAM_UTF8_STRING
    );
    // SAFETY: a string parameter's data is `data_size` bytes.
    Some(
        (is_string && !param.data.is_null())
            .then(|| unsafe { slice::from_raw_parts(param.data.cast(), param.data_size) }),
    )
}

/// The value of a parameter that is a C `unsigned int`.
///
/// # Safety
///
/// `array` is null, or a terminated array whose values are valid.
pub(crate) unsafe fn find_uint(array: *const OSSL_PARAM, name: Name) -> Option<c_uint> {
    // SAFETY: the caller's promise.
    let param = unsafe { &*entries(array).find(|(_, key)| *key == name)?.0 };
    let is_number = matches!(
        param.data_type,
        OSSL_PARAM_INTEGER | OSSL_PARAM_UNSIGNED_INTEGER
    );
    // SAFETY: the data has the size that is read.
    (is_number && param.data_size == size_of::<c_uint>() && !param.data.is_null())
        .then(|| unsafe { param.data.cast::<c_uint>().read_unaligned() })
}

/// An answer to one parameter of a request.
pub(crate) enum Value<'a> {
    Number(usize),
    Bytes(&'a [u8]),
    Text(&'static CStr),
}

/// Fills in each parameter for which `answer` has a value. Fails if one does not fit.
///
/// # Safety
///
/// `array` is null, or a terminated array that is writable, as are its buffers.
pub(crate) unsafe fn fill<'a>(
    array: *mut OSSL_PARAM,
    answer: impl Fn(&[u8]) -> Option<Value<'a>>,
) -> Option<()> {
    // SAFETY: the caller's promise.
    for (entry, name) in unsafe { entries(array) } {
        let Some(value) = answer(name) else { continue };
        // SAFETY: the array is writable, and no other reference to this entry exists.
        let param = unsafe { &mut *entry.cast_mut() };
        let mut number = [0; 8];
        let bytes = match (value, param.data_type) {
            (Value::Bytes(bytes), OSSL_PARAM_OCTET_STRING) => bytes,
            (Value::Number(value), OSSL_PARAM_INTEGER | OSSL_PARAM_UNSIGNED_INTEGER) => {
                let value = i32::try_from(value).ok()?;
                let width = if param.data_size == 8 { 8 } else { 4 };
                match width {
                    8 => number = i64::from(value).to_ne_bytes(),
                    _ => number[..4].copy_from_slice(&value.to_ne_bytes()),
                }
                &number[..width]
            }
            (Value::Text(text), OSSL_PARAM_UTF8_PTR) => {
                param.return_size = text.count_bytes();
                if !param.data.is_null() {
                    let place = param.data.cast::<*const c_char>();
                    // SAFETY: this type's data is a place for one pointer.
                    unsafe { place.write_unaligned(text.as_ptr()) };
                }
                continue;
            }
            _ => return None,
        };
        param.return_size = bytes.len();
        // Without a buffer, only the size is asked for.
        if !param.data.is_null() {
            (bytes.len() <= param.data_size).then_some(())?;
            // SAFETY: the buffer has `data_size` bytes, and is not ours.
            unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), param.data.cast(), bytes.len()) };
        }
    }
    Some(())
}
