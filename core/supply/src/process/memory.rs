//! Memory that a forked child shares, and memory that it finds wiped.

use std::ffi::c_int;
use std::ops::Deref;
use std::sync::atomic::AtomicU64;
use std::{io, ptr, slice};

use memmap2::MmapMut;
use nix::libc;

/// Has forked children see zeros in this mapping.
pub(crate) fn wipe_on_fork(map: &mut MmapMut) {
    // SAFETY: this process's view does not change, and in a child any bytes are valid bytes.
    // Kernels before 4.14 refuse; a child then leaves the pages alone, but has a copy.
    unsafe { libc::madvise(map.as_mut_ptr().cast(), map.len(), libc::MADV_WIPEONFORK) };
}

/// Zeroed words in an anonymous mapping.
pub(crate) struct Mapping {
    words: *mut AtomicU64,
    len: usize,
}

// SAFETY: it owns its memory, and gives access only through atomics.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Words that this process shares with those it forks later.
    pub(crate) fn shared(len: usize) -> io::Result<Self> {
        Self::new(len, libc::MAP_SHARED)
    }

    pub(super) fn wiped_on_fork(len: usize) -> io::Result<Self> {
        let mapping = Self::new(len, libc::MAP_PRIVATE)?;
        // SAFETY: the range is this mapping, and zero is a valid word.
        unsafe { libc::madvise(mapping.words.cast(), mapping.size(), libc::MADV_WIPEONFORK) };
        Ok(mapping)
    }

    fn new(len: usize, sharing: c_int) -> io::Result<Self> {
        let (size, access) = (
            len.max(1) * size_of::<AtomicU64>(),
            libc::PROT_READ | libc::PROT_WRITE,
        );
        // SAFETY: a new anonymous mapping overlaps nothing.
        match unsafe {
            libc::mmap(
                ptr::null_mut(),
                size,
                access,
                sharing | libc::MAP_ANONYMOUS,
                -1,
                0,
            )
        } {
            libc::MAP_FAILED => Err(io::Error::last_os_error()),
            address => Ok(Self {
                words: address.cast(),
                len: len.max(1),
            }),
        }
    }

    fn size(&self) -> usize {
        size_of_val(&**self)
    }
}

impl Deref for Mapping {
    type Target = [AtomicU64];

    fn deref(&self) -> &[AtomicU64] {
        // SAFETY: the mapping is aligned, zeroed and this long. Other processes use it as atomics too.
        unsafe { slice::from_raw_parts(self.words, self.len) }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: nothing borrows it any more. Other processes keep their own mappings.
        unsafe { libc::munmap(self.words.cast(), self.size()) };
    }
}
