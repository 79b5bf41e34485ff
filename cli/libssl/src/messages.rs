//! A record of a connection's handshake messages.

use std::ffi::{c_int, c_void};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::{mem, slice};

use foreign_types::ForeignTypeRef;
use openssl::error::ErrorStack;
use openssl::ex_data::Index;
use openssl::ssl::{Ssl, SslRef};

use crate::ffi;

/// A handshake has at most a dozen; a peer may follow it with tickets without end.
const MAX_MESSAGES: usize = 32;

static INDEX: OnceLock<Index<Ssl, Recorder>> = OnceLock::new();

/// Keeps the first handshake messages that a connection sends and receives.
#[derive(Clone, Default)]
pub struct Recorder(Arc<Mutex<Vec<Vec<u8>>>>);

impl Recorder {
    /// Starts to record on `ssl`.
    pub fn attach(ssl: &mut SslRef) -> Result<Self, ErrorStack> {
        let index = match INDEX.get() {
            Some(index) => *index,
            None => Ssl::new_ex_index().map(|index| *INDEX.get_or_init(|| index))?,
        };
        let recorder = Self::default();
        ssl.set_ex_data(index, recorder.clone());
        // SAFETY: we have the connection to ourselves, and the callback has libssl's signature.
        unsafe { ffi::SSL_set_msg_callback(ssl.as_ptr(), record) };
        Ok(recorder)
    }

    /// The messages so far, in order, each from its type byte on.
    pub fn take(&self) -> Vec<Vec<u8>> {
        mem::take(&mut self.0.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

unsafe extern "C" fn record(
    _is_sent: c_int,
    _version: c_int,
    content_type: c_int,
    bytes: *const c_void,
    len: usize,
    ssl: *mut openssl_sys::SSL,
    _argument: *mut c_void,
) {
    if content_type != ffi::HANDSHAKE_RECORD || bytes.is_null() {
        return;
    }
    // SAFETY: libssl passes its connection and `len` bytes, which last for this call.
    let (ssl, bytes) = unsafe {
        (
            SslRef::from_ptr(ssl),
            slice::from_raw_parts(bytes.cast(), len),
        )
    };
    if let Some(recorder) = INDEX.get().and_then(|index| ssl.ex_data(*index)) {
        let mut messages = recorder.0.lock().unwrap_or_else(PoisonError::into_inner);
        if messages.len() < MAX_MESSAGES {
            messages.push(bytes.to_vec());
        }
    }
}
