//! State that a forked child must not touch.
//!
//! A child inherits the memory, but not the threads that were using it: locks may be held for
//! ever, and dropping a runtime would hang. So the child leaks what it finds and makes its own.

use std::marker::PhantomData;
use std::ptr;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicPtr, AtomicU64};

use super::memory::Mapping;

/// A value that each process makes for itself, on first use.
pub struct PerProcess<T> {
    current: AtomicPtr<Entry<T>>,
    owns: PhantomData<OnceLock<T>>,
}

struct Entry<T> {
    process: Process,
    value: OnceLock<T>,
}

impl<T> PerProcess<T> {
    /// Makes no value yet.
    #[allow(clippy::new_without_default, reason = "a `static` needs a `const fn`")]
    pub const fn new() -> Self {
        Self {
            current: AtomicPtr::new(ptr::null_mut()),
            owns: PhantomData,
        }
    }

    /// The value, if this process has made one.
    pub(crate) fn made(&self) -> Option<&T> {
        // SAFETY: an entry that was published is freed only by `drop`.
        let entry = unsafe { self.current.load(SeqCst).as_ref() }?;
        entry
            .value
            .get()
            .filter(|_| entry.process == Process::current())
    }

    /// Takes no lock that existed before the fork.
    pub fn get(&self, make: impl FnOnce() -> T) -> &T {
        let process = Process::current();
        loop {
            let found = self.current.load(SeqCst);
            // SAFETY: an entry that was published is freed only by `drop`.
            if let Some(entry) = unsafe { found.as_ref() }.filter(|entry| entry.process == process)
            {
                return entry.value.get_or_init(make);
            }
            let new = Box::into_raw(Box::new(Entry {
                process,
                value: OnceLock::new(),
            }));
            if self
                .current
                .compare_exchange(found, new, SeqCst, SeqCst)
                .is_err()
            {
                // SAFETY: another thread was first, so this one was never published.
                drop(unsafe { Box::from_raw(new) });
            }
        }
    }
}

impl<T> Drop for PerProcess<T> {
    fn drop(&mut self) {
        let entry = *self.current.get_mut();
        // SAFETY: the pointer is null or from a `Box`, and `&mut self` shows that nothing borrows it.
        unsafe {
            if entry
                .as_ref()
                .is_some_and(|entry| entry.process == Process::current())
            {
                drop(Box::from_raw(entry));
            }
        }
    }
}

/// Differs between a process and each of its descendants. The PID alone might not: PIDs are used
/// again, and a child in a new namespace can have its parent's.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Process {
    pid: u32,
    generation: u64,
}

impl Process {
    pub(crate) fn current() -> Self {
        /// A child inherits this count, and finds the marker wiped.
        static GENERATIONS: AtomicU64 = AtomicU64::new(1);
        let generation = marker().map_or(0, |marker| {
            if marker.load(SeqCst) == 0 {
                let _ =
                    marker.compare_exchange(0, GENERATIONS.fetch_add(1, SeqCst), SeqCst, SeqCst);
            }
            marker.load(SeqCst)
        });
        Self {
            pid: std::process::id(),
            generation,
        }
    }
}

/// A word that reads zero in a forked child.
fn marker() -> Option<&'static AtomicU64> {
    static MARKER: AtomicPtr<AtomicU64> = AtomicPtr::new(ptr::null_mut());
    if MARKER.load(SeqCst).is_null() {
        let page = Mapping::wiped_on_fork(1).ok()?;
        if MARKER
            .compare_exchange(ptr::null_mut(), page.as_ptr().cast_mut(), SeqCst, SeqCst)
            .is_ok()
        {
            std::mem::forget(page);
        }
    }
    // SAFETY: the page is never unmapped.
    unsafe { MARKER.load(SeqCst).as_ref() }
}
