//! One loaded provider. All state belongs to it, so two library contexts can be two SAEs.

use std::ffi::{CStr, OsStr, OsString, c_void};
use std::io;
use std::os::fd::BorrowedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::Instant;

use qkdkem_hybrid::{Group, Status};
use qkdkem_supply::{Endpoint, Error, Host, PlainHost, Reason, Setup};

use crate::abi::{self, Core};
use crate::async_job::AsyncJobs;
use crate::fork::PerProcess;
use crate::host::OpenSslHost;
use crate::lock::Lock;
use crate::provider::Tables;
use crate::stack::{self, Depth};

pub(crate) struct Instance {
    pub(crate) setup: Arc<Setup>,
    pub(crate) tables: Tables,
    pub(crate) lock: Option<Lock>,
    core: Core,
    jobs: Option<AsyncJobs>,
    endpoint: PerProcess<Arc<Endpoint>>,
}

impl Instance {
    /// Reads the settings and credentials now: nginx's workers have neither the environment nor
    /// the privileges to do it later.
    pub(crate) fn new(core: Core) -> Option<Self> {
        let path = core.setting("config");
        let path = path.map(|it| Path::new(OsStr::from_bytes(it.to_bytes())));
        let host = Arc::new(OpenSslHost);
        let setup = stack::run_once(|| Setup::load(path, &environment, host));
        let lock = core.setting("lock").map(|_| Lock::new(&core)).transpose();
        let lock = lock
            .inspect_err(|error| setup.log_error("lock", error))
            .ok()?;
        Some(Self {
            setup: Arc::new(setup),
            tables: Tables::new(lock.is_some()),
            lock,
            jobs: AsyncJobs::find(&core.libcrypto()),
            core,
            endpoint: PerProcess::new(),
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

    /// Runs a step of a key exchange, on a stack of our own.
    pub(crate) fn exchange<T>(
        &self,
        group: &Group,
        step: impl FnOnce(&Endpoint) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let depth = if group.status == Status::Research {
            Depth::Deep
        } else {
            Depth::Usual
        };
        let endpoint = || register(Endpoint::new(self.setup.clone()));
        stack::run(
            depth,
            || step(self.endpoint.get(endpoint)),
            |fd, deadline, cancel| self.wait(fd, deadline, cancel),
        )
    }

    fn wait(
        &self,
        fd: BorrowedFd<'_>,
        deadline: Instant,
        cancel: &mut dyn FnMut(),
    ) -> io::Result<()> {
        match self.jobs.as_ref().and_then(AsyncJobs::current) {
            Some(job) => job.pause_until_readable(fd, deadline, cancel),
            None => PlainHost.wait_readable(fd, deadline),
        }
    }

    /// Runs the body of a dispatch entry. An error or a panic goes to the queue and the log.
    pub(crate) fn report<T>(
        &self,
        function: &CStr,
        context: &str,
        body: impl FnOnce() -> Result<T, Error>,
    ) -> Option<T> {
        let panicked = || {
            Err(Error::new(
                Reason::Internal,
                "a panic, whose message is on standard error; please report it",
            ))
        };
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

/// A set-user-ID program must not let its caller choose the KME.
fn environment(name: &str) -> Option<OsString> {
    // SAFETY: `getauxval` has no preconditions.
    let is_privileged = unsafe { libc::getauxval(libc::AT_SECURE) } != 0;
    std::env::var_os(name).filter(|_| !is_privileged)
}

/// The endpoints to shut down at exit, where OpenSSL 4 does not tear providers down. Without
/// that, key streams would stay open and pooled keys would be missing from the audit log.
static RUNNING: PerProcess<Mutex<Vec<Weak<Endpoint>>>> = PerProcess::new();

fn register(endpoint: Endpoint) -> Arc<Endpoint> {
    static HAS_EXIT_HANDLER: AtomicBool = AtomicBool::new(false);
    if !HAS_EXIT_HANDLER.swap(true, Ordering::Relaxed) {
        // SAFETY: the module is never unmapped, so the handler stays valid.
        unsafe { libc::atexit(shut_down_all) };
    }
    let endpoint = Arc::new(endpoint);
    let mut running = RUNNING
        .get(Mutex::default)
        .lock()
        .unwrap_or_else(PoisonError::into_inner);
    running.retain(|endpoint| endpoint.strong_count() > 0);
    running.push(Arc::downgrade(&endpoint));
    endpoint
}

extern "C" fn shut_down_all() {
    abi::catch(|| {
        let running = std::mem::take(&mut *RUNNING.get(Mutex::default).lock().ok()?);
        running
            .iter()
            .filter_map(Weak::upgrade)
            .for_each(|endpoint| endpoint.shut_down());
        Some(())
    });
}
