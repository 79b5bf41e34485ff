//! What was seen lately, in a fixed amount of memory that forked workers share.
//!
//! It is a hash table of small rings. An entry stays until its ring has taken fourteen newer
//! ones. There are no locks: of two that add the same entry at once, at least one sees the other.

use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use aws_lc_rs::digest;

/// Zeroed words, perhaps in a mapping that other processes share.
pub type Words = Box<dyn Deref<Target = [AtomicU64]> + Send + Sync>;

/// A ring's words: the count of its insertions, the greatest entry it has dropped, the entries.
const RING_WORDS: usize = 16;

/// Entries of different kinds never match.
#[derive(Clone, Copy)]
pub(crate) enum Kind {
    Key,
    /// A key with its ID, as this process drew it.
    OwnDraw,
    CollectedId,
    Hello,
}

#[derive(Clone)]
pub(crate) struct ReplayFilter {
    words: Arc<Words>,
    /// Keeps a stranger from choosing values that fill one ring, and from testing a guessed key
    /// against an entry.
    salt: [u8; 16],
}

impl ReplayFilter {
    /// The words that it takes to remember `window` keys, with two entries for each. The chance
    /// of forgetting one early is 3 in 10^8.
    pub(crate) fn len(window: usize) -> usize {
        window * RING_WORDS
    }

    pub(crate) fn new(words: Words, salt: [u8; 16]) -> Self {
        let words = Arc::new(words);
        Self { words, salt }
    }

    pub(crate) fn contains(&self, kind: Kind, value: &[u8]) -> bool {
        let (ring, fingerprint) = self.locate(kind, value);
        ring.count(fingerprint) > 0
    }

    /// Adds a value, and says whether it is new.
    pub(crate) fn insert(&self, kind: Kind, value: &[u8]) -> bool {
        let (ring, fingerprint) = self.locate(kind, value);
        ring.insert(fingerprint)
    }

    /// Adds a value that carries its own time, and says whether it is certainly new. If its ring
    /// has dropped an entry as recent as this one, it counts as a repeat. Do not mix this with
    /// `insert` in one table.
    pub(crate) fn insert_timed(&self, seconds: u64, value: &[u8]) -> bool {
        let (ring, fingerprint) = self.locate(Kind::Hello, value);
        let entry = seconds << 30 | fingerprint >> 34;
        ring.insert(entry) && entry > ring.dropped.load(SeqCst)
    }

    fn locate(&self, kind: Kind, value: &[u8]) -> (Ring<'_>, u64) {
        let hash = digest::digest(
            &digest::SHA256,
            &[&self.salt, &[kind as u8][..], value].concat(),
        );
        let word = |i: usize| u64::from_le_bytes(hash.as_ref().as_chunks().0[i]);
        let rings = self.words.len() / RING_WORDS;
        let words = &self.words[word(0) as usize % rings * RING_WORDS..][..RING_WORDS];
        let ring = Ring {
            insertions: &words[0],
            dropped: &words[1],
            entries: &words[2..],
        };
        // Zero marks an empty place.
        (ring, word(1) | 1)
    }
}

struct Ring<'a> {
    insertions: &'a AtomicU64,
    dropped: &'a AtomicU64,
    entries: &'a [AtomicU64],
}

impl Ring<'_> {
    fn count(&self, entry: u64) -> usize {
        let entries = self.entries.iter();
        entries.filter(|word| word.load(SeqCst) == entry).count()
    }

    fn insert(&self, entry: u64) -> bool {
        // Repeats must not push other entries out.
        if self.count(entry) > 0 {
            return false;
        }
        let place =
            &self.entries[self.insertions.fetch_add(1, SeqCst) as usize % self.entries.len()];
        self.dropped.fetch_max(place.load(SeqCst), SeqCst);
        place.store(entry, SeqCst);
        self.count(entry) == 1
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::shared::private_words;

    fn filter() -> ReplayFilter {
        ReplayFilter::new(private_words(ReplayFilter::len(32_768)), [7; 16])
    }

    #[test]
    fn remembers_the_stated_window_apart_for_each_kind() {
        let recent = filter();
        let keys = || (0..32_768u32).map(u32::to_le_bytes);
        assert!(keys().all(|key| recent.insert(Kind::Key, &key)));
        assert!(keys().all(|key| recent.insert(Kind::CollectedId, &key)));
        assert!(!keys().any(|key| recent.insert(Kind::Key, &key)));
    }

    #[test]
    fn of_threads_that_race_at_most_one_wins() {
        let recent = filter();
        let wins: Vec<AtomicU64> = (0..5000).map(|_| AtomicU64::new(0)).collect();
        std::thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| {
                    for (i, wins) in wins.iter().enumerate() {
                        wins.fetch_add(recent.insert(Kind::Key, &i.to_le_bytes()).into(), SeqCst);
                    }
                });
            }
        });
        assert_eq!(wins.iter().map(|wins| wins.load(SeqCst)).max(), Some(1));
    }

    #[test]
    fn a_timed_entry_stays_refused_after_it_is_dropped() {
        let recent = filter();
        assert!(recent.insert_timed(1000, b"hello"));
        let (ring, _) = recent.locate(Kind::Hello, b"hello");
        assert!((0..14).all(|later| ring.insert(1001 << 30 | later)));
        assert!(!recent.insert_timed(1000, b"hello"));
        assert!(recent.insert_timed(1002, b"hello"));
    }
}
