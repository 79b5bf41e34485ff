//! A stack of our own. An OpenSSL async job has 32 KiB, and ML-KEM alone needs more. Having our
//! own also lets us wipe what the cryptography has left on it.

use std::cell::Cell;

use corosensei::stack::DefaultStack;
use zeroize::zeroize_stack;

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

thread_local! {
    static SPARE: Cell<Option<DefaultStack>> = const { Cell::new(None) };
}

/// Runs `body` on our stack. It may pause an async job, and so have other calls run meanwhile.
///
/// # Panics
///
/// If there is no memory for a stack.
pub(crate) fn run<T>(depth: Depth, body: impl FnOnce() -> T) -> T {
    let mut stack = swap_spare(None).unwrap_or_else(new_stack);
    let value = corosensei::on_stack(&mut stack, || {
        let value = in_its_own_frame(body);
        match depth {
            Depth::Usual => zeroize_stack::<{ FRAME_FACTOR * (96 << 10) }>(),
            Depth::Deep => zeroize_stack::<{ FRAME_FACTOR * (640 << 10) }>(),
        }
        value
    });
    swap_spare(Some(stack));
    value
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
