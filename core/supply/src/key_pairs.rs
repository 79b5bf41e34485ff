//! The KEMs' key pairs for a busy client's next hellos, made while it waits for its agent.
//!
//! Each serves once. They are part of what a process makes for itself, so a forked child has none.

use std::time::Duration;

use qkdkem_hybrid::{Group, KeyPair};

use crate::clocks::Clocks;

/// A snapshot or a reader of memory finds a future hello's pair only within this long of the last.
const LIFETIME: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(crate) struct KeyPairs {
    /// The oldest is first. A hello takes one before it adds one, so there are no more of a group
    /// than hellos were made at once.
    ready: Vec<(&'static Group, KeyPair, Clocks)>,
    last_hello: Option<Clocks>,
}

impl KeyPairs {
    /// A pair for this hello if one is ready, and whether hellos come often enough to make another.
    pub(crate) fn take(&mut self, group: &Group, now: Clocks) -> (Option<KeyPair>, bool) {
        let is_recent =
            |then: &Clocks| now.jump_since(then).is_none() && now.time() - then.time() < LIFETIME;
        self.ready.retain(|(.., made)| is_recent(made));
        let place = self.ready.iter().position(|it| it.0 == group);
        (
            place.map(|place| self.ready.remove(place).1),
            self.last_hello
                .replace(now)
                .is_some_and(|it| is_recent(&it)),
        )
    }

    /// `began` was read before the pair was made.
    pub(crate) fn put(&mut self, group: &'static Group, pair: KeyPair, began: Clocks) {
        self.ready.push((group, pair, began));
    }
}

#[cfg(test)]
mod tests {
    use qkdkem_hybrid::OsRandom;

    use super::*;
    use crate::clocks::tests::reading;

    #[test]
    fn a_pair_serves_once_in_its_group_and_not_after_a_second_or_a_jump() {
        let [group, other] = ["qkd_mlkem512", "qkd_mlkem768"].map(|it| Group::named(it).unwrap());
        for (moved, serves) in [
            ([999; 3], true),
            ([1000; 3], false),
            ([10, 10, 2000], false),
            ([10, 10, -2000], false),
            ([-10; 3], false),
        ] {
            let (mut pairs, then, now) =
                (KeyPairs::default(), reading([0; 3], 0), reading(moved, 0));
            assert!(matches!(pairs.take(group, then), (None, false)));
            pairs.put(group, group.generate(&mut OsRandom).unwrap(), then);
            assert!(matches!(pairs.take(other, then), (None, true)));
            let (pair, is_busy) = pairs.take(group, now);
            assert_eq!((pair.is_some(), is_busy), (serves, serves), "{moved:?}");
            assert!(pairs.ready.is_empty());
        }
    }
}
