//! The keys that have been drawn ahead of need for one peer.

use std::collections::VecDeque;
use std::time::Duration;

use crate::bursts::Bursts;
use crate::demand::Conditions;
use crate::ledger::{Held, expire_old};

#[derive(Default)]
pub(crate) struct Pool {
    ready: VecDeque<Held>,
    /// Keys kept for the next burst that the peer's KME may have dropped by now. Using one directly
    /// could fail a handshake, so they are only announced.
    aged: VecDeque<Held>,
}

impl Pool {
    pub(crate) fn ready(&self) -> usize {
        self.ready.len()
    }

    pub(crate) fn len(&self) -> usize {
        self.ready.len() + self.aged.len()
    }

    pub(crate) fn push(&mut self, key: Held) {
        self.ready.push_back(key);
    }

    /// Takes the oldest key that is still young enough for a handshake to use directly.
    pub(crate) fn pop(&mut self) -> Option<Held> {
        self.ready.pop_front()
    }

    /// Takes the oldest key of all, if its ID is shorter than `room`.
    pub(crate) fn pop_to_announce(&mut self, room: usize) -> Option<Held> {
        let fits = |key: &mut Held| key.id().len() < room;
        let aged = self.aged.pop_front_if(fits);
        aged.or_else(|| self.ready.pop_front_if(fits))
    }

    /// Drops old keys, except that those drawn for the next burst are kept for their `lifetime`.
    pub(crate) fn expire(&mut self, at: Conditions, lifetime: Duration, bursts: &Bursts) {
        let is_old = |key: &mut Held| key.age(at.now) > at.max_age;
        let burst = || bursts.size(at.max_held_age, at.now);
        while let Some(key) = self.ready.pop_front_if(is_old) {
            match bursts.was_quiet_at(key.since) && self.aged.len() < burst() {
                true => self.aged.push_back(key),
                false => key.expire(),
            }
        }
        expire_old(&mut self.aged, lifetime, at.now);
    }

    /// Drops the oldest keys until at most `limit` are left.
    pub(crate) fn truncate(&mut self, limit: usize) {
        self.ready.drain(..self.ready.len().saturating_sub(limit));
        self.aged.truncate(limit - self.ready.len());
    }

    pub(crate) fn clear(&mut self) {
        self.truncate(0);
    }
}
