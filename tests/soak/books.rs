//! Every key that the KMEs gave out, held against the audit logs and the wire.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::ops::Range;
use std::time::Instant;

use qkdkem_tests::{Host, Lab};

use crate::MAX_EXPANDED_AGE;

const EXPANDED: &str = "expanded for finished handshakes";

/// A time in which keys can vanish without a line in an audit log, and how many at most.
pub(crate) struct Gap {
    pub(crate) cause: &'static str,
    pub(crate) time: Range<Instant>,
    pub(crate) room: usize,
}

/// The cause of a gap that has room for a key drawn at `time`.
fn take_room(gaps: &mut [Gap], time: Instant) -> Option<&'static str> {
    let gap = gaps
        .iter_mut()
        .find(|gap| gap.time.contains(&time) && gap.room > 0)?;
    gap.room -= 1;
    Some(gap.cause)
}

#[derive(Default)]
pub(crate) struct Books {
    /// When each key was first seen to be drawn.
    drawn: HashMap<String, Instant>,
    pub(crate) gaps: Vec<Gap>,
}

impl Books {
    /// The simulator lists only its latest keys, so this must be called often.
    pub(crate) fn follow(&mut self, lab: &Lab) {
        let (ids, now) = (lab.key_ids(), Instant::now());
        let known = ids.iter().rposition(|id| self.drawn.contains_key(id));
        let new = ids.into_iter().skip(known.map_or(0, |last| last + 1));
        self.drawn.extend(new.map(|id| (id, now)));
    }

    /// Checks the books, and returns how many drawn keys met each fate.
    pub(crate) fn close(
        mut self,
        lab: &Lab,
        server: &Host,
        clients: &[Host],
        finished: &[String],
    ) -> BTreeMap<String, usize> {
        self.follow(lab);
        assert_eq!(
            self.drawn.len() as u64,
            lab.keys().0,
            "the test has missed keys"
        );

        // Whether the server or a client used a key, and what became of it where it was drawn.
        let (mut used, mut fates) = (HashSet::new(), HashMap::new());
        // The numbers of each expanded key's uses, at the server and at the client.
        let mut uses = HashMap::<_, HashSet<_>>::new();
        for (host, is_server) in clients.iter().map(|it| (it, false)).chain([(server, true)]) {
            for line in host.final_audit() {
                let [id, result, origin] =
                    ["key_id", "result", "origin"].map(|it| line[it].as_str().unwrap().to_owned());
                assert!(self.drawn.contains_key(&id), "no KME has drawn {line}");
                if let Some(number) = line["key_use"].as_u64() {
                    let age = u128::from(line["key_age_ms"].as_u64().unwrap());
                    assert!(age <= MAX_EXPANDED_AGE.as_millis(), "too old: {line}");
                    let numbers = uses.entry((id.clone(), is_server)).or_default();
                    assert!(numbers.insert(number), "the same use twice: {line}");
                }
                if result == "expanded" {
                    continue;
                }
                assert!(
                    result != "used" || used.insert((id.clone(), is_server)),
                    "used twice: {line}"
                );
                assert!(
                    origin != "drawn" || fates.insert(id, result).is_none(),
                    "drawn twice: {line}"
                );
            }
        }
        let mut handshakes = HashMap::<_, usize>::new();
        for id in finished {
            *handshakes.entry(id).or_default() += 1;
        }
        for (id, count) in handshakes {
            let is_at_both_ends = [true, false].map(|end| used.contains(&(id.clone(), end)));
            assert_eq!(is_at_both_ends, [true; 2], "an end has not logged {id}");
            let (fate, most) = match [true, false].map(|end| uses.get(&(id.clone(), end))) {
                [None, None] => ("in a finished handshake", 1),
                [Some(server), Some(client)] => (EXPANDED, server.intersection(client).count()),
                _ => panic!("only one end has expanded {id}"),
            };
            assert!(
                count <= most,
                "{id} served {count} handshakes, and {most} are logged"
            );
            let first = fates.insert(id.clone(), fate.into());
            assert_eq!(
                first.as_deref(),
                Some("used"),
                "{id} was dropped, yet served"
            );
        }

        let mut drawn: Vec<_> = self.drawn.iter().collect();
        drawn.sort_by_key(|(_, time)| **time);
        let mut counts = BTreeMap::new();
        for (id, time) in drawn {
            let fate = match fates.remove(id) {
                Some(fate) if fate == "used" => "in a handshake that then failed".into(),
                Some(fate) => fate,
                None => take_room(&mut self.gaps, *time)
                    .unwrap_or_else(|| panic!("the key {id} is unaccounted for"))
                    .into(),
            };
            *counts.entry(fate).or_default() += 1;
        }
        assert!(counts.contains_key(EXPANDED), "no key was expanded");
        counts
    }
}
