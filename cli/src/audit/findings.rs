//! What an audit has to say beside its figures, and where.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use serde::Serialize;

use super::files::{Logs, Place};
use super::scope::{Scope, Time};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Kind {
    UsedTwice,
    PastLimits,
    Mismatch,
    Altered,
    Missing,
    Repeated,
    Unreadable,
    UncleanStop,
    // From here on they are notes, and the audit still passes.
    Torn,
    Unchained,
    Unfinished,
    Uncovered,
}

impl Kind {
    pub(super) fn is_failure(self) -> bool {
        self < Self::Torn
    }

    /// How many are listed. The rest are counted.
    fn most_listed(self) -> usize {
        if self <= Self::Torn { 100 } else { 1 }
    }
}

/// All findings of one kind.
#[derive(Serialize)]
pub(super) struct Group {
    pub(super) kind: Kind,
    pub(super) count: u64,
    pub(super) first: Vec<Finding>,
}

#[derive(Serialize)]
pub(super) struct Finding {
    pub(super) file: String,
    pub(super) line: u32,
    pub(super) message: String,
}

pub(super) struct Findings<'a> {
    logs: &'a Logs,
    pub(super) scope: &'a Scope,
    groups: BTreeMap<Kind, Group>,
}

impl<'a> Findings<'a> {
    pub(super) fn new(logs: &'a Logs, scope: &'a Scope) -> Self {
        let groups = BTreeMap::new();
        Self {
            logs,
            scope,
            groups,
        }
    }

    /// Adds one that concerns the time `span`, unless the audit is about another time.
    pub(super) fn add(
        &mut self,
        kind: Kind,
        place: Place,
        span: RangeInclusive<Time>,
        message: impl FnOnce() -> String,
    ) {
        if !self.scope.overlaps(span) {
            return;
        }
        let (count, first) = (0, Vec::new());
        let group = self.groups.entry(kind);
        let group = group.or_insert(Group { kind, count, first });
        group.count += 1;
        if group.first.len() < kind.most_listed() {
            group.first.push(Finding {
                file: self.logs.path(place.file).display().to_string(),
                line: place.line,
                message: message(),
            });
        }
    }

    /// Like [`add`](Self::add), for a message that names another place.
    pub(super) fn add_pair(
        &mut self,
        kind: Kind,
        [place, other]: [Place; 2],
        [one_time, other_time]: [Time; 2],
        message: impl FnOnce(String) -> String,
    ) {
        let (file, line) = (self.logs.path(other.file).display(), other.line);
        let span = one_time.min(other_time)..=one_time.max(other_time);
        self.add(kind, place, span, || message(format!("{file}:{line}")));
    }

    pub(super) fn into_groups(self) -> impl Iterator<Item = Group> {
        self.groups.into_values()
    }
}
