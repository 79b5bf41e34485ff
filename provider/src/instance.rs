//! One loaded provider. All state belongs to it, so two library contexts can be two SAEs.

use std::borrow::Cow;
use std::ffi::{CStr, OsStr, OsString, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;

use qkdkem_hybrid::trailer::MAX_SERVERS;
use qkdkem_supply::{Endpoint, Error, Reason, Setup};

use crate::abi::{self, Core};
use crate::async_job::AsyncJobs;
use crate::lock::Lock;

pub(crate) struct Instance {
    pub(crate) setup: Arc<Setup>,
    pub(crate) lock: Option<Lock>,
    core: Core,
    pub(crate) endpoint: Endpoint,
}

impl Instance {
    /// Reads the settings and credentials now: nginx's workers have neither the environment nor
    /// the privileges to do it later.
    pub(crate) fn new(core: Core) -> Option<Self> {
        let path = core.setting("config");
        let path = path.map(|it| Path::new(OsStr::from_bytes(it.to_bytes())));
        let host = Arc::new(AsyncJobs::find(&core.libcrypto()));
        let peers = only_peers(|name| core.setting(name));
        let setup = Arc::new(Setup::load(path, &environment, host).only_peers(peers));
        let lock = core.setting("lock").map(|_| Lock::new(&core)).transpose();
        let lock = lock
            .inspect_err(|error| setup.log_error("lock", error))
            .ok()?;
        Some(Self {
            endpoint: Endpoint::new(setup.clone()),
            setup,
            lock,
            core,
        })
    }

    /// # Safety
    ///
    /// `provctx` is from `OSSL_provider_init`. OpenSSL keeps a provider loaded while any key or
    /// context made from it lives, so those may keep the reference.
    pub(crate) unsafe fn from_c(provctx: *mut c_void) -> &'static Self {
        // SAFETY: the caller's promise.
        unsafe { &*provctx.cast() }
    }

    /// Like [`report`](Self::report), for an entry that returns 1 or 0.
    pub(crate) fn status(
        &self,
        function: &CStr,
        context: &str,
        body: impl FnOnce() -> Result<(), Error>,
    ) -> c_int {
        self.report(function, context, body).is_some().into()
    }

    /// Runs the body of a dispatch entry. An error or a panic goes to the queue and the log.
    pub(crate) fn report<T>(
        &self,
        function: &CStr,
        context: &str,
        body: impl FnOnce() -> Result<T, Error>,
    ) -> Option<T> {
        let panic = "a panic, whose message is on standard error; please report it";
        let panicked = || Err(Error::new(Reason::Internal, panic));
        let error = match abi::catch(|| Some(body())).unwrap_or_else(panicked) {
            Ok(value) => return Some(value),
            Err(error) => error,
        };
        abi::catch(|| {
            self.core
                .raise(function, error.reason() as u32, error.detail());
            self.setup.log_error(context, &error);
            None
        })
    }
}

/// The settings `only_peer_1`, `only_peer_2` and so on, until one is absent. A list whose first lines
/// were deleted still counts, since no list would mean any peer. `setting` gives a line's value.
pub fn only_peers<'a>(
    setting: impl Fn(&str) -> Option<&'a CStr>,
) -> impl Iterator<Item = Cow<'a, str>> {
    // One more than the limit, so that a longer list is refused and not cut short.
    let lines = (1..=MAX_SERVERS + 1).map(move |n| setting(&format!("only_peer_{n}")));
    lines
        .skip_while(Option::is_none)
        .map_while(|id| Some(id?.to_string_lossy()))
}

/// A set-user-ID program must not let its caller choose the KME.
fn environment(name: &str) -> Option<OsString> {
    // SAFETY: `getauxval` has no preconditions.
    let is_privileged = unsafe { libc::getauxval(libc::AT_SECURE) } != 0;
    std::env::var_os(name).filter(|_| !is_privileged)
}
