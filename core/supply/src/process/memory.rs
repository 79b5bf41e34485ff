//! Memory that a forked child shares, and memory that it finds wiped.

use std::ffi::c_void;
use std::num::NonZero;
use std::ops::Deref;
use std::ptr::NonNull;
use std::sync::atomic::AtomicU64;
use std::{io, slice};

use memmap2::MmapMut;
use nix::libc;
use nix::sys::mman::{self, MapFlags, MmapAdvise, ProtFlags};

/// Has forked children see zeros in this mapping.
pub(crate) fn wipe_on_fork(map: &mut MmapMut) {
    // SAFETY: this process's view does not change, and in a child any bytes are valid bytes.
    // Kernels before 4.14 refuse; a child then leaves the pages alone, but has a copy.
    unsafe { libc::madvise(map.as_mut_ptr().cast(), map.len(), libc::MADV_WIPEONFORK) };
}

/// Zeroed words in an anonymous mapping.
pub(crate) struct Mapping {
    start: NonNull<c_void>,
    len: usize,
}

// SAFETY: it owns its memory, and gives access only through atomics.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Words that this process shares with those it forks later.
    pub(crate) fn shared(len: usize) -> io::Result<Self> {
        Self::new(len, MapFlags::MAP_SHARED)
    }

    /// Words whose pages are all there, so that no later access waits for one.
    pub(crate) fn resident(len: usize) -> io::Result<Self> {
        Self::new(len, MapFlags::MAP_PRIVATE | MapFlags::MAP_POPULATE)
    }

    pub(super) fn wiped_on_fork(len: usize) -> io::Result<Self> {
        let mapping = Self::new(len, MapFlags::MAP_PRIVATE)?;
        // SAFETY: the range is this mapping, and zero is a valid word.
        let _ =
            unsafe { mman::madvise(mapping.start, mapping.size(), MmapAdvise::MADV_WIPEONFORK) };
        Ok(mapping)
    }

    fn new(len: usize, sharing: MapFlags) -> io::Result<Self> {
        let len = len.max(1);
        let size = NonZero::new(len * size_of::<AtomicU64>()).ok_or(io::ErrorKind::InvalidInput)?;
        let access = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
        // SAFETY: a new anonymous mapping overlaps nothing.
        let start = unsafe { mman::mmap_anonymous(None, size, access, sharing) }?;
        Ok(Self { start, len })
    }

    fn size(&self) -> usize {
        size_of_val(&**self)
    }
}

impl Deref for Mapping {
    type Target = [AtomicU64];

    fn deref(&self) -> &[AtomicU64] {
        // SAFETY: the mapping is aligned, zeroed and this long. Other processes use it as atomics too.
        unsafe { slice::from_raw_parts(self.start.as_ptr().cast(), self.len) }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: nothing borrows it any more. Other processes keep their own mappings.
        let _ = unsafe { mman::munmap(self.start, self.size()) };
    }
}
