//! The keys that have been drawn ahead of need for one peer.

use std::collections::VecDeque;
use std::time::Duration;

use crate::Time;
use crate::bursts::Bursts;
use crate::demand::Conditions;
use crate::ledger::{Held, expire_old};

pub(crate) struct Pool<K> {
    ready: VecDeque<Held<K>>,
    /// Keys kept for the next burst that the peer's KME may have dropped by now. Using one directly
    /// could fail a handshake, so they are only announced.
    aged: VecDeque<Held<K>>,
}

impl<K> Pool<K> {
    pub(crate) fn new() -> Self {
        Self {
            ready: VecDeque::new(),
            aged: VecDeque::new(),
        }
    }

    pub(crate) fn ready(&self) -> usize {
        self.ready.len()
    }

    pub(crate) fn len(&self) -> usize {
        self.ready.len() + self.aged.len()
    }

    pub(crate) fn push(&mut self, key: Held<K>) {
        self.ready.push_back(key);
    }

    /// Takes the oldest key that is still young enough for a handshake to use directly.
    pub(crate) fn pop(&mut self) -> Option<Held<K>> {
        self.ready.pop_front()
    }

    /// Takes the oldest key of all, if its ID is shorter than `room`.
    pub(crate) fn pop_to_announce(&mut self, room: usize) -> Option<Held<K>> {
        let keys = match self.aged.is_empty() {
            true => &mut self.ready,
            false => &mut self.aged,
        };
        keys.pop_front_if(|key| key.id().len() < room)
    }

    /// Drops old keys, except that those drawn for the next burst are kept for their `lifetime`.
    pub(crate) fn expire(&mut self, at: Conditions, lifetime: Duration, bursts: &Bursts) {
        let is_old = |key: &mut Held<K>| key.age(at.now) > at.max_age;
        let burst = |now: Time| bursts.size(at.max_held_age, now);
        while let Some(key) = self.ready.pop_front_if(is_old) {
            match bursts.was_quiet_at(key.since) && self.aged.len() < burst(at.now) {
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
