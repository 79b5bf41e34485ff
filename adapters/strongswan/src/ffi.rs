//! The functions that `c/rust.h` declares. Its pointers are the references and boxes here.

use std::ffi::{CStr, CString, OsStr, c_char};
use std::os::unix::ffi::OsStrExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::sync::Arc;
use std::{env, slice};

use qkdkem_supply::{Endpoint, Error, PlainHost, Reason, Setup};

use crate::exchange::{Exchange, NO_KEY};
use crate::method::{KEYWORDS, Method};

/// Writes a line to the daemon's log.
type Log = unsafe extern "C" fn(line: *const c_char);

/// The loaded plugin, which all of the daemon's threads share.
struct Plugin {
    setup: Arc<Setup>,
    endpoint: Endpoint,
    log: Log,
}

/// C's share in the plugin. Each exchange has its own, and so may outlive this one.
struct Loaded(Arc<Plugin>);

/// An exchange, with all that its calls need.
struct Handle {
    plugin: Arc<Plugin>,
    method: Method,
    exchange: Exchange,
}

/// Bytes that are lent until the next call on their exchange.
#[repr(C)]
struct Bytes {
    ptr: *const u8,
    len: usize,
}

impl Bytes {
    fn of(bytes: &[u8]) -> Self {
        Self {
            ptr: bytes.as_ptr(),
            len: bytes.len(),
        }
    }
}

impl Handle {
    /// Runs a step. An error or a panic goes to the daemon's log and to ours.
    fn run(
        &mut self,
        step: impl FnOnce(&mut Exchange, &Endpoint, Method) -> Result<(), Error>,
    ) -> bool {
        let result = catch(|| step(&mut self.exchange, &self.plugin.endpoint, self.method));
        let panicked = "a panic, whose message is on standard error; please report it";
        let Err(error) = result.unwrap_or_else(|| Err(Error::new(Reason::Internal, panicked)))
        else {
            return true;
        };
        catch(|| {
            self.log(&error.to_string());
            self.plugin.setup.log_error(self.method.0.name, &error);
        });
        false
    }

    fn log(&self, message: &str) {
        let line = CString::new(format!("{}: {message}", self.method.0.name)).unwrap_or_default();
        // SAFETY: `qkdkem_open` was promised a function that only reads a C string.
        unsafe { (self.plugin.log)(line.as_ptr()) };
    }
}

/// Keeps a panic from unwinding into C.
fn catch<T>(body: impl FnOnce() -> T) -> Option<T> {
    catch_unwind(AssertUnwindSafe(body)).ok()
}

#[unsafe(no_mangle)]
extern "C" fn qkdkem_keyword(index: usize, name: &mut *const c_char, id: &mut u16) -> bool {
    let keyword = KEYWORDS.get(index);
    keyword
        .map(|it| (*name, *id) = (it.0.as_ptr(), it.1))
        .is_some()
}

/// # Safety
///
/// `config` is null or a C string. `only_peers` points to `count` C strings. `log` only reads the C
/// string that it is given, on any thread.
#[unsafe(no_mangle)]
unsafe extern "C" fn qkdkem_open(
    config: *const c_char,
    only_peers: *const *const c_char,
    count: usize,
    log: Log,
) -> Option<Box<Loaded>> {
    // SAFETY: the caller's promise.
    let config = (!config.is_null()).then(|| unsafe { CStr::from_ptr(config) });
    let path = config.map(|it| Path::new(OsStr::from_bytes(it.to_bytes())));
    // SAFETY: the caller's promise.
    let peer = |index| unsafe { CStr::from_ptr(*only_peers.add(index)) }.to_string_lossy();
    catch(|| {
        let setup = Setup::load(path, &|it| env::var_os(it), Arc::new(PlainHost));
        let setup = Arc::new(setup.retransmitting().only_peers((0..count).map(peer)));
        Box::new(Loaded(Arc::new(Plugin {
            endpoint: Endpoint::new(setup.clone()),
            setup,
            log,
        })))
    })
}

#[unsafe(no_mangle)]
extern "C" fn qkdkem_close(plugin: Box<Loaded>) {
    catch(move || plugin.0.endpoint.shut_down());
}

#[unsafe(no_mangle)]
extern "C" fn qkdkem_exchange_new(plugin: &Loaded, id: u16) -> Option<Box<Handle>> {
    Some(Box::new(Handle {
        plugin: plugin.0.clone(),
        method: Method::with_id(id)?,
        exchange: Exchange::default(),
    }))
}

#[unsafe(no_mangle)]
extern "C" fn qkdkem_exchange_payload(handle: &mut Handle) -> Bytes {
    let mut out = Bytes::of(NO_KEY);
    handle.run(|exchange, endpoint, method| {
        out = Bytes::of(exchange.payload(endpoint, method)?);
        Ok(())
    });
    out
}

/// # Safety
///
/// `payload` is empty, or points to as many readable bytes as it says.
#[unsafe(no_mangle)]
unsafe extern "C" fn qkdkem_exchange_receive(handle: &mut Handle, payload: Bytes) -> bool {
    let payload = match payload.len {
        0 => &[],
        // SAFETY: the caller's promise.
        len => unsafe { slice::from_raw_parts(payload.ptr, len) },
    };
    let is_done =
        handle.run(|exchange, endpoint, method| exchange.receive(endpoint, method, payload));
    if is_done {
        // The daemon knows the method only by its number.
        catch(|| handle.log("derived a secret with a QKD key"));
    }
    is_done
}

#[unsafe(no_mangle)]
extern "C" fn qkdkem_exchange_secret(handle: &mut Handle, out: &mut Bytes) -> bool {
    handle.run(|exchange, _, _| exchange.secret().map(|it| *out = Bytes::of(it)))
}

#[unsafe(no_mangle)]
extern "C" fn qkdkem_exchange_free(handle: Box<Handle>) {
    catch(move || drop(handle));
}
