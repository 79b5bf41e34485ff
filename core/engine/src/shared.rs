//! The state that forked workers have in common. It is all atomics, so a worker that dies cannot
//! leave it locked or half written.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crate::Time;
use crate::replay::{ReplayFilter, Words};

/// The words set aside for the host as a whole, for each KME and for each peer.
const BLOCK: usize = 10;

/// Memory for the engines of one host, made once before it forks. Clones refer to the same.
#[derive(Clone)]
pub struct Shared {
    words: Arc<Words>,
    kmes: usize,
    pub(crate) keys: ReplayFilter,
    pub(crate) hellos: ReplayFilter,
    pub(crate) salt: [u8; 16],
}

impl Shared {
    /// Makes room for the KMEs and peers that the engines start with, and to remember the last
    /// `window` keys. `salt` must be secret.
    pub fn new<E>(
        kmes: usize,
        peers: usize,
        window: usize,
        salt: [u8; 16],
        allocate: impl Fn(usize) -> Result<Words, E>,
    ) -> Result<Self, E> {
        let filter = || allocate(ReplayFilter::len(window)).map(|it| ReplayFilter::new(it, salt));
        Ok(Self {
            words: Arc::new(allocate((1 + kmes + peers) * BLOCK)?),
            kmes,
            keys: filter()?,
            hellos: filter()?,
            salt,
        })
    }

    pub(crate) fn host(&self) -> Block {
        self.block(0)
    }

    pub(crate) fn kme(&self, position: usize) -> Block {
        self.block(1 + position)
    }

    pub(crate) fn peer(&self, position: usize) -> Block {
        self.block(1 + self.kmes + position)
    }

    fn block(&self, index: usize) -> Block {
        Block {
            words: self.words.clone(),
            free: index * BLOCK..(index + 1) * BLOCK,
        }
    }
}

/// Hands out a few words. Each process asks in the same order, and so gets the same ones.
pub(crate) struct Block {
    words: Arc<Words>,
    free: std::ops::Range<usize>,
}

impl Block {
    /// A block that no other process sees.
    pub(crate) fn private() -> Self {
        Self {
            words: Arc::new(private_words(BLOCK)),
            free: 0..BLOCK,
        }
    }

    pub(crate) fn word(&mut self) -> Word {
        Word {
            words: self.words.clone(),
            index: self.free.next().expect("BLOCK covers all of its users"),
        }
    }
}

pub(crate) fn private_words(len: usize) -> Words {
    Box::new((0..len).map(|_| AtomicU64::new(0)).collect::<Vec<_>>())
}

pub(crate) struct Word {
    words: Arc<Words>,
    index: usize,
}

impl Word {
    pub(crate) fn get(&self) -> u64 {
        self.words[self.index].load(Relaxed)
    }

    /// Returns the value before.
    pub(crate) fn update(&self, change: impl Fn(u64) -> u64) -> u64 {
        let updated = self.words[self.index].fetch_update(Relaxed, Relaxed, |it| Some(change(it)));
        updated.unwrap_or_else(|before| before)
    }
}

/// A flag that clears itself at a set time.
pub(crate) struct Until(pub(crate) Word);

impl Until {
    pub(crate) fn is_set(&self, now: Time) -> bool {
        now.0 < self.0.get()
    }

    pub(crate) fn set(&self, until: Time) {
        self.0.update(|before| before.max(until.0));
    }
}
