//! A stack of our own. An OpenSSL async job has 32 KiB, and ML-KEM alone needs more. Having our
//! own also lets us wipe what the cryptography has left on it, and end a step whose job the host
//! has given up.

use std::cell::Cell;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::time::Instant;
use std::{io, ptr};

use corosensei::stack::DefaultStack;
use corosensei::{Coroutine, CoroutineResult};
use zeroize::zeroize_stack;

use crate::{Host, PlainHost};

/// Address space. Only the pages that are used take memory.
const SIZE: usize = 4 << 20;
/// Unoptimised code has larger frames.
const FRAME_FACTOR: usize = if cfg!(debug_assertions) { 3 } else { 1 };

/// How much stack a step uses.
pub(crate) enum Depth {
    /// ML-KEM-1024 takes 80 KiB.
    Usual,
    /// BIKE-L5 takes 474 KiB.
    Deep,
}

/// A step leaves its stack with a descriptor and a deadline, and comes back with how the wait went.
type Step<T> = Coroutine<io::Result<()>, (RawFd, Instant), T>;
type Yielder = corosensei::Yielder<io::Result<()>, (RawFd, Instant)>;

thread_local! {
    static SPARE: Cell<Option<DefaultStack>> = const { Cell::new(None) };
    /// That of the step which is running on this thread, or null.
    static YIELDER: Cell<*const Yielder> = const { Cell::new(ptr::null()) };
}

/// Runs `body` on our stack. When it waits through [`StepHost`], `host` does so on the caller's
/// stack, where it may pause an async job.
///
/// # Panics
///
/// If there is no memory for a stack.
pub(crate) fn run<T>(depth: Depth, host: &dyn Host, body: impl FnOnce() -> T) -> T {
    let stack = swap_spare(None).unwrap_or_else(new_stack);
    let start = |yielder: &Yielder, _| {
        swap_yielder(yielder);
        let value = in_its_own_frame(body);
        match depth {
            Depth::Usual => zeroize_stack::<{ FRAME_FACTOR * (96 << 10) }>(),
            Depth::Deep => zeroize_stack::<{ FRAME_FACTOR * (640 << 10) }>(),
        }
        value
    };
    // SAFETY: the coroutine ends before this function does, so it outlives nothing that it borrows.
    let mut step = Some(unsafe { Step::with_stack_unchecked(stack, start) });
    let mut waited = Ok(());
    loop {
        let (fd, deadline) = match resume(&mut step, waited) {
            CoroutineResult::Yield(request) => request,
            CoroutineResult::Return(value) => return value,
        };
        let mut cancel = || {
            while step.is_some() {
                resume(&mut step, Err(io::ErrorKind::ConnectionAborted.into()));
            }
        };
        // SAFETY: `wait_readable` borrows the descriptor until the step is resumed.
        let fd = unsafe { BorrowedFd::borrow_raw(fd) };
        waited = host.wait_or_cancel(fd, deadline, &mut cancel);
    }
}

/// Runs a step until it waits or ends. One that has ended becomes `None`, and gives back its stack.
fn resume<T>(
    step: &mut Option<Step<T>>,
    waited: io::Result<()>,
) -> CoroutineResult<(RawFd, Instant), T> {
    /// Also runs after a panic.
    struct Leave;
    impl Drop for Leave {
        fn drop(&mut self) {
            swap_yielder(ptr::null());
        }
    }
    let _leave = Leave;
    let result = step.as_mut().expect("a step to resume").resume(waited);
    if let Some(ended) = step.take_if(|it| it.done()) {
        swap_spare(Some(ended.into_stack()));
    }
    result
}

/// Leaves the step's stack, and has the host that was given to [`run`] wait.
pub(crate) struct StepHost;

impl Host for StepHost {
    fn wait_readable(&self, fd: BorrowedFd<'_>, deadline: Instant) -> io::Result<()> {
        // SAFETY: the pointer is set only while its step runs, so we are on that step's stack.
        let Some(yielder) = (unsafe { swap_yielder(ptr::null()).as_ref() }) else {
            return PlainHost.wait_readable(fd, deadline);
        };
        let waited = yielder.suspend((fd.as_raw_fd(), deadline));
        swap_yielder(yielder);
        waited
    }
}

/// Runs `body` on a stack that is then unmapped. For a single call that is cheaper than wiping,
/// which faults in pages that `body` never reached.
///
/// # Panics
///
/// If there is no memory for a stack.
pub(crate) fn run_once<T>(body: impl FnOnce() -> T) -> T {
    corosensei::on_stack(new_stack(), body)
}

fn new_stack() -> DefaultStack {
    DefaultStack::new(SIZE).expect("memory for a stack")
}

#[inline(never)]
fn in_its_own_frame<T>(body: impl FnOnce() -> T) -> T {
    body()
}

/// Not inlined, since a paused job may resume on another thread, where `SPARE` has another address.
#[inline(never)]
fn swap_spare(stack: Option<DefaultStack>) -> Option<DefaultStack> {
    SPARE.try_with(|spare| spare.replace(stack)).ok().flatten()
}

/// Not inlined, for the same reason.
#[inline(never)]
fn swap_yielder(yielder: *const Yielder) -> *const Yielder {
    YIELDER.replace(yielder)
}
