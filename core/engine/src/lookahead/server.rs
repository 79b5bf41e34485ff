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

    /// How many keys a hello may be given, out of the peer's `limit`. Those that proved a key share
    /// half of it, and those that anyone could have sent a third.
    pub(crate) fn allowance(&self, limit: usize, is_proven: bool) -> usize {
        match is_proven {
            true => MAX_ANNOUNCED.min(limit.div_ceil(2).saturating_sub(self.proven.len())),
            false => usize::from(self.unproven.len() < limit.div_ceil(3)),
        }
        .min(limit.saturating_sub(self.len()))
    }

    /// Drops the oldest key of this kind if it is older than `age`, and says whether it was. Its client
    /// may have gone, and must not keep others out for as long as keys are held.
    pub(crate) fn drop_older(&mut self, age: Duration, is_proven: bool, now: Time) -> bool {
        let keys = if is_proven {
            &mut self.proven
        } else {
            &mut self.unproven
        };
        let oldest = keys
            .values()
            .max_by_key(|key| key.age(now))
            .filter(|key| key.age(now) > age);
        let id = oldest.map(|key| key.id().clone());
        id.and_then(|id| keys.remove(&id))
            .map(Held::expire)
            .is_some()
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
