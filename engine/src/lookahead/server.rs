//! Lookahead at the server: keys set aside for a peer, until one of its hellos offers them.

use std::collections::BTreeMap;
use std::time::Duration;

use aws_lc_rs::constant_time::verify_slices_are_equal;
use qkdkem_hybrid::ShareDigest;
use qkdkem_hybrid::trailer::{MAX_ANNOUNCED, Offer};

use crate::ledger::Held;
use crate::{Key, KeyId, Time};

pub(crate) struct Server<K> {
    /// The keys announced to hellos that proved a key, and to those that anyone could have sent.
    proven: BTreeMap<KeyId, Held<K>>,
    unproven: BTreeMap<KeyId, Held<K>>,
}

impl<K> Default for Server<K> {
    fn default() -> Self {
        Self {
            proven: BTreeMap::new(),
            unproven: BTreeMap::new(),
        }
    }
}

impl<K: Key> Server<K> {
    pub(crate) fn len(&self) -> usize {
        self.proven.len() + self.unproven.len()
    }

    /// How many keys a hello may be given. Half of the peer's `limit` stays for the pool, and
    /// strangers can fill only half of the rest.
    pub(crate) fn allowance(&self, limit: usize, is_proven: bool) -> usize {
        let limit = limit.div_ceil(2);
        let most = match is_proven {
            true => MAX_ANNOUNCED,
            false => usize::from(self.unproven.len() < limit.div_ceil(2)),
        };
        most.min(limit.saturating_sub(self.len()))
    }

    /// If a faulty KME has used the ID before, the older key is lost.
    pub(crate) fn set_aside(&mut self, key: Held<K>, is_proven: bool) {
        match is_proven {
            true => self.proven.insert(key.id().clone(), key),
            false => self.unproven.insert(key.id().clone(), key),
        };
    }

    /// The offered key, if it is still here and the client has proved that it holds it too. A wrong
    /// MAC leaves the key where it is, since anyone can read an announced ID.
    pub(crate) fn redeem(&mut self, offer: &Offer<'_>, digest: &ShareDigest) -> Option<Held<K>> {
        self.both().into_iter().find_map(|keys| {
            let mac = keys.get(offer.key_id)?.key.offer_mac(digest);
            verify_slices_are_equal(&mac, &offer.mac).ok()?;
            keys.remove(offer.key_id)
        })
    }

    pub(crate) fn expire(&mut self, max_age: Duration, now: Time) {
        for keys in self.both() {
            let old = keys.extract_if(.., |_, key| key.age(now) > max_age);
            old.for_each(|(_, key)| key.expire());
        }
    }

    /// Drops keys until at most `limit` are left.
    pub(crate) fn truncate(&mut self, limit: usize) {
        for _ in limit..self.len() {
            self.unproven.pop_last().or_else(|| self.proven.pop_last());
        }
    }

    fn both(&mut self) -> [&mut BTreeMap<KeyId, Held<K>>; 2] {
        [&mut self.proven, &mut self.unproven]
    }
}
