//! Waiting inside an OpenSSL async job: pause it, and give the host's event loop a descriptor.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{io, mem, process, ptr};

use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use qkdkem_supply::{Host, PlainHost};

use crate::abi::{
    self, ASYNC_WAIT_CTX, ASYNC_WAIT_CTX_get_fd_fn, ASYNC_WAIT_CTX_set_wait_fd_fn,
    ASYNC_get_current_job_fn, ASYNC_get_wait_ctx_fn, ASYNC_pause_job_fn, Libcrypto, function,
};
use crate::deadlines::Deadline;

/// An agent that has a key ready answers within this time. Waiting for it spares the host a
/// descriptor, and a job that it might never resume.
const SHORT_WAIT: Duration = Duration::from_micros(250);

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
    pub(crate) fn find(libcrypto: &Libcrypto) -> Self {
        Self {
            get_current_job: function!(libcrypto, ASYNC_get_current_job),
            get_wait_ctx: function!(libcrypto, ASYNC_get_wait_ctx),
            pause_job: function!(libcrypto, ASYNC_pause_job),
            get_fd: function!(libcrypto, ASYNC_WAIT_CTX_get_fd),
            set_wait_fd: function!(libcrypto, ASYNC_WAIT_CTX_set_wait_fd),
        }
    }

    /// The job that is running on this thread, if there is one and it has a wait context.
    fn current(&self) -> Option<Job<'_>> {
        // SAFETY: libcrypto's functions are called as its manual says.
        let context = unsafe {
            let job = Some(self.get_current_job?()).filter(|job| !job.is_null())?;
            Some(self.get_wait_ctx?(job)).filter(|context| !context.is_null())?
        };
        Some(Job {
            jobs: self,
            context,
        })
    }
}

impl Host for AsyncJobs {
    fn wait_or_cancel(
        &self,
        fd: BorrowedFd<'_>,
        deadline: Instant,
        cancel: &mut dyn FnMut(),
    ) -> io::Result<()> {
        match self.pause_job.and_then(|_| self.current()) {
            Some(job) => job.pause_until_readable(fd, deadline, cancel),
            None => self.wait_readable(fd, deadline),
        }
    }
}

struct Job<'a> {
    jobs: &'a AsyncJobs,
    context: *mut ASYNC_WAIT_CTX,
}

impl Job<'_> {
    /// The host may resume the job sooner, for reasons of its own.
    ///
    /// It may also free the connection instead, as HAProxy does when the client has gone. Then
    /// this never returns, and `cancel` is called to release what the caller holds.
    fn pause_until_readable(
        &self,
        fd: BorrowedFd<'_>,
        deadline: Instant,
        cancel: &mut dyn FnMut(),
    ) -> io::Result<()> {
        let mut readable = [PollFd::new(fd, PollFlags::POLLIN)];
        if ppoll(&mut readable, Some(SHORT_WAIT.into()), None) == Ok(1) {
            return Ok(());
        }
        let (Some(pause), Some(Notifier { epoll, paused })) =
            (self.jobs.pause_job, self.notifier())
        else {
            return PlainHost.wait_readable(fd, deadline);
        };
        let deadline = Deadline::set(epoll, deadline)?;
        epoll.add(fd, EpollEvent::new(EpollFlags::EPOLLIN, 0))?;
        paused.set(Some(Paused {
            // SAFETY: only the lifetime changes. The pointer is taken back before this returns.
            cancel: unsafe { mem::transmute::<&mut dyn FnMut(), *mut dyn FnMut()>(cancel) },
            process: process::id(),
            _deadline: deadline,
        }));
        // SAFETY: a job is running on this thread, and our callers hold no lock.
        unsafe { pause() };
        // If the host has blocked pausing, or resumes without looking, this keeps us from spinning.
        let _ = epoll.wait(&mut [EpollEvent::empty()], 1u8);
        paused.set(None);
        Ok(epoll.delete(fd)?)
    }

    /// The context's notifier, which is made at its first pause.
    fn notifier(&self) -> Option<&Notifier> {
        let (mut fd, mut data) = (0, ptr::null_mut());
        let key = ptr::from_ref(&OUR_KEY).cast();
        // SAFETY: libcrypto's functions are called as its manual says. The context owns the
        // notifier, and a job runs only while its context lives.
        unsafe {
            if self.jobs.get_fd?(self.context, key, &mut fd, &mut data) == 0 {
                let (set_wait_fd, notifier) = (self.jobs.set_wait_fd?, Notifier::new().ok()?);
                (fd, data) = (notifier.epoll.0.as_raw_fd(), abi::into_c(notifier));
                if set_wait_fd(self.context, key, fd, data, Some(free_notifier)) == 0 {
                    abi::free::<Notifier>(data);
                    return None;
                }
            }
            Some(&*data.cast())
        }
    }
}

/// One descriptor that is readable when what we wait for is, or the deadline has come. It lasts as
/// long as the connection, since HAProxy goes on watching a descriptor once it has seen it.
struct Notifier {
    epoll: Arc<Epoll>,
    paused: Cell<Option<Paused>>,
}

struct Paused {
    cancel: *mut dyn FnMut(),
    process: u32,
    _deadline: Deadline,
}

impl Notifier {
    fn new() -> nix::Result<Self> {
        Ok(Self {
            epoll: Arc::new(Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?),
            paused: Cell::new(None),
        })
    }
}

impl Drop for Notifier {
    fn drop(&mut self) {
        match self.paused.take() {
            // SAFETY: the closure is on the stack of a job that is still paused. OpenSSL frees only
            // jobs that have ended, and cannot resume this one without its wait context.
            Some(paused) if paused.process == process::id() => unsafe { (*paused.cancel)() },
            // A forked child leaves its parent's handshake alone.
            inherited => mem::forget(inherited),
        }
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
