//! A key in service, at either end.

use std::time::Duration;

use qkdkem_hybrid::ShareDigest;
use qkdkem_hybrid::expansion::{Grant, Limits};

use super::window::Window;
use crate::ledger::{Held, Input};
use crate::{Error, Expanded, Handle, Result, Time};

/// A key that has begun to serve.
pub(super) struct InService {
    pub(super) held: Held,
    /// The lowest limits that have applied to it.
    pub(super) limits: Limits,
    first_use: Time,
    pub(super) last_use: Time,
    pub(super) uses: u32,
    /// At a client, the numbers of the grants that it has served.
    pub(super) grants: Window,
}

/// The gauges of the keys in service with one peer.
#[derive(Clone, Copy, Debug, Default)]
pub struct Service {
    /// The keys that are held for expansion, in service or not.
    pub keys: usize,
    /// The age of the oldest that the next handshake could get.
    pub age: Duration,
    /// How far that key was past its renewal when it last served: 0 at `renew_after`, and 1 at
    /// `max_age`.
    pub overdue: f64,
}

impl InService {
    pub(super) fn new(held: Held, limits: Limits, first_use: Time) -> Self {
        Self {
            held,
            limits,
            first_use,
            last_use: first_use,
            uses: 0,
            grants: Window::default(),
        }
    }

    pub(super) fn age(&self, now: Time) -> Duration {
        now - self.first_use
    }

    pub(super) fn may_serve(&self, now: Time) -> bool {
        self.age(now) <= self.limits.max_age && self.uses < self.limits.max_handshakes
    }

    /// Counts a handshake that gets `key` as its input.
    pub(super) fn serve(&mut self, key: Handle, grant: &Grant, now: Time) -> Input {
        (self.uses, self.last_use) = (self.uses + 1, now);
        let expanded = Expanded {
            is_first: self.uses == 1,
            number: grant.number,
            age: grant.age,
        };
        let source = self.held.mark_used(Some(expanded));
        Input { key, source }
    }
}

impl Service {
    pub(super) fn add(&mut self, key: &InService, now: Time) {
        let late = key.age(key.last_use).saturating_sub(key.limits.renew_after);
        let latest = key.limits.max_age.saturating_sub(key.limits.renew_after);
        if !late.is_zero() {
            self.overdue = self.overdue.max(late.div_duration_f64(late.max(latest)));
        }
        self.age = self.age.max(key.age(now));
    }
}

/// Derives one handshake's QKD input from `key`. Client and server get the same.
pub(super) fn derive(
    key: &Held,
    (client, server): (&str, &str),
    digest: &ShareDigest,
    grant: &Grant,
) -> Result<Handle> {
    let info = grant.input_info(client, server, key.id(), digest);
    key.key.derive(&info).map_err(Error::Kme)
}
