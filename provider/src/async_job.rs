//! Waiting inside an OpenSSL async job: pause it, and give the host's event loop a descriptor.

use std::ffi::{CStr, c_int, c_void};
use std::mem::{self, MaybeUninit};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::time::{Duration, Instant};
use std::{io, ptr};

use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};

use crate::abi::{
    self, ASYNC_WAIT_CTX, ASYNC_WAIT_CTX_get_fd_fn, ASYNC_WAIT_CTX_set_wait_fd_fn,
    ASYNC_get_current_job_fn, ASYNC_get_wait_ctx_fn, ASYNC_pause_job_fn,
};

/// Its address is the key of our descriptor in a wait context.
static OUR_KEY: u8 = 0;

/// libcrypto's functions for async jobs.
pub(crate) struct AsyncJobs {
    get_current_job: ASYNC_get_current_job_fn,
    get_wait_ctx: ASYNC_get_wait_ctx_fn,
    pause_job: ASYNC_pause_job_fn,
    get_fd: ASYNC_WAIT_CTX_get_fd_fn,
    set_wait_fd: ASYNC_WAIT_CTX_set_wait_fd_fn,
}

impl AsyncJobs {
    /// Looks them up in the library that contains `address`, or else in the program itself.
    pub(crate) fn find(address: *const c_void) -> Option<Self> {
        let mut info = MaybeUninit::<libc::Dl_info>::uninit();
        // SAFETY: `dladdr` fills `info` when it succeeds. `RTLD_NOLOAD` runs no new code.
        let library = unsafe {
            match libc::dladdr(address, info.as_mut_ptr()) {
                0 => ptr::null_mut(),
                _ => libc::dlopen(
                    info.assume_init().dli_fname,
                    libc::RTLD_LAZY | libc::RTLD_NOLOAD,
                ),
            }
        };
        let scope = if library.is_null() {
            libc::RTLD_DEFAULT
        } else {
            library
        };
        // SAFETY: each field's type is bindgen's for the function of that name. The library stays
        // loaded after `dlclose`, since it is the one that is calling us.
        let jobs = unsafe {
            let jobs = Self {
                get_current_job: symbol(scope, c"ASYNC_get_current_job"),
                get_wait_ctx: symbol(scope, c"ASYNC_get_wait_ctx"),
                pause_job: symbol(scope, c"ASYNC_pause_job"),
                get_fd: symbol(scope, c"ASYNC_WAIT_CTX_get_fd"),
                set_wait_fd: symbol(scope, c"ASYNC_WAIT_CTX_set_wait_fd"),
            };
            if !library.is_null() {
                libc::dlclose(library);
            }
            jobs
        };
        jobs.pause_job.and(Some(jobs))
    }

    /// The job that is running on this thread, if there is one and it can be waited for.
    pub(crate) fn current(&self) -> Option<Job<'_>> {
        let (mut fd, mut data) = (0, ptr::null_mut());
        let key = ptr::from_ref(&OUR_KEY).cast();
        // SAFETY: libcrypto's functions are called as its manual says. The context owns the
        // notifier, and outlives the job that is running in it.
        unsafe {
            let job = Some(self.get_current_job?()).filter(|job| !job.is_null())?;
            let context = Some(self.get_wait_ctx?(job)).filter(|context| !context.is_null())?;
            if self.get_fd?(context, key, &mut fd, &mut data) == 0 {
                let (set_wait_fd, notifier) = (self.set_wait_fd?, Notifier::new().ok()?);
                (fd, data) = (notifier.epoll.0.as_raw_fd(), abi::into_c(notifier));
                if set_wait_fd(context, key, fd, data, Some(free_notifier)) == 0 {
                    abi::free::<Notifier>(data);
                    return None;
                }
            }
            Some(Job {
                pause: self.pause_job?,
                notifier: &*data.cast(),
            })
        }
    }
}

/// # Safety
///
/// `F` is `Option` of the C function's pointer type, and `scope` is valid for `dlsym`.
unsafe fn symbol<F>(scope: *mut c_void, name: &CStr) -> F {
    const { assert!(size_of::<F>() == size_of::<*mut c_void>()) };
    // SAFETY: the caller's promise. A null pointer becomes `None`.
    unsafe { mem::transmute_copy(&libc::dlsym(scope, name.as_ptr())) }
}

pub(crate) struct Job<'a> {
    pause: unsafe extern "C" fn() -> c_int,
    notifier: &'a Notifier,
}

impl Job<'_> {
    /// The host may resume the job sooner, for reasons of its own.
    pub(crate) fn pause_until_readable(
        &self,
        fd: BorrowedFd<'_>,
        deadline: Instant,
    ) -> io::Result<()> {
        let Notifier { epoll, timer } = self.notifier;
        // A time of zero would disarm the timer.
        let left = deadline
            .saturating_duration_since(Instant::now())
            .max(Duration::from_micros(1));
        timer.set(Expiration::OneShot(left.into()), TimerSetTimeFlags::empty())?;
        epoll.add(fd, EpollEvent::new(EpollFlags::EPOLLIN, 0))?;
        // SAFETY: a job is running on this thread, and our callers hold no lock.
        unsafe { (self.pause)() };
        // If the host has blocked pausing, or resumes without looking, this keeps us from spinning.
        let _ = epoll.wait(&mut [EpollEvent::empty()], 1u8);
        epoll.delete(fd)?;
        Ok(timer.unset()?)
    }
}

/// One descriptor that is readable when what we wait for is, or the deadline has come. It lasts as
/// long as the connection, since HAProxy goes on watching a descriptor once it has seen it.
struct Notifier {
    epoll: Epoll,
    timer: TimerFd,
}

impl Notifier {
    fn new() -> nix::Result<Self> {
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        let timer = TimerFd::new(
            ClockId::CLOCK_MONOTONIC,
            TimerFlags::TFD_CLOEXEC | TimerFlags::TFD_NONBLOCK,
        )?;
        epoll.add(&timer, EpollEvent::new(EpollFlags::EPOLLIN, 0))?;
        Ok(Self { epoll, timer })
    }
}

unsafe extern "C" fn free_notifier(
    _: *mut ASYNC_WAIT_CTX,
    _: *const c_void,
    _: c_int,
    notifier: *mut c_void,
) {
    // SAFETY: OpenSSL calls this once, with the data that it was registered with.
    unsafe { abi::free::<Notifier>(notifier) }
}
