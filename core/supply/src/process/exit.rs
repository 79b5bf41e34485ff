//! Cleaning up at exit, where OpenSSL 4 tears no provider down and Rust drops no `static`.

use std::panic::catch_unwind;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, Weak};

use nix::libc;

use super::fork::PerProcess;
use crate::sync::lock;

/// Something that must not simply vanish with its process.
pub(crate) trait ShutDown: Send + Sync {
    fn shut_down(&self);
}

static RUNNING: PerProcess<Mutex<Vec<Weak<dyn ShutDown>>>> = PerProcess::new();

/// Has `value` shut down if it is still there when this process exits.
pub(crate) fn register(value: Weak<dyn ShutDown>) {
    static HAS_HANDLER: AtomicBool = AtomicBool::new(false);
    if !HAS_HANDLER.swap(true, Ordering::Relaxed) {
        // SAFETY: the handler does not unwind. If it is in a library that gets unloaded, the C
        // library runs it then instead.
        unsafe { libc::atexit(shut_down_all) };
    }
    let mut running = lock(RUNNING.get(Mutex::default));
    running.retain(|it| it.strong_count() > 0);
    running.push(value);
}

extern "C" fn shut_down_all() {
    let _ = catch_unwind(|| {
        let running = std::mem::take(&mut *lock(RUNNING.get(Mutex::default)));
        let alive = running.iter().filter_map(Weak::upgrade);
        alive.for_each(|it| it.shut_down());
    });
}
