//! Lookahead at the server: keys set aside for a peer, until one of its hellos offers them.

use std::collections::BTreeMap;
use std::time::Duration;

use aws_lc_rs::constant_time::verify_slices_are_equal;
use qkdkem_hybrid::ShareDigest;
use qkdkem_hybrid::trailer::{MAX_ANNOUNCED, Offer};

use crate::ledger::Held;
use crate::{KeyId, Standing, Time};

/// The keys announced to hellos that anyone could have sent, and to signed or proved ones.
#[derive(Default)]
pub(crate) struct Server([BTreeMap<KeyId, Held>; 2]);

impl Server {
    pub(crate) fn len(&self) -> usize {
        self.0[0].len() + self.for_known()
    }

    pub(crate) fn for_known(&self) -> usize {
        self.0[1].len()
    }

    /// Says how many of the `wanted` keys a hello may be given. Of the peer's `limit`, known hellos
    /// share half, and anonymous ones a third. Keys older than `abandoned` make way, since their
    /// client may have gone.
    pub(crate) fn make_room(
        &mut self,
        wanted: usize,
        standing: Standing,
        limit: usize,
        (abandoned, now): (Duration, Time),
    ) -> usize {
        let (wanted, share) = match standing.is_known() {
            true => (wanted.min(MAX_ANNOUNCED), limit.div_ceil(2)),
            false => (1, limit.div_ceil(3)),
        };
        let (all, keys) = (self.len(), self.of(standing));
        let share = share.min(limit.saturating_sub(all - keys.len()));
        while keys.len() + wanted > share
            && let Some(oldest) = keys.values().max_by_key(|key| key.age(now))
            && oldest.age(now) > abandoned
            && let Some(key) = keys.remove(&oldest.id().clone())
        {
            key.expire();
        }
        wanted.min(share.saturating_sub(keys.len()))
    }

    /// If a faulty KME has used the ID before, the older key is lost.
    pub(crate) fn set_aside(&mut self, key: Held, standing: Standing) {
        self.of(standing).insert(key.id().clone(), key);
    }

    /// The offered key, if it is still here and the client has proved that it holds it too. A wrong
    /// MAC leaves the key where it is, since anyone can read an announced ID.
    pub(crate) fn redeem(&mut self, offer: &Offer<'_>, digest: &ShareDigest) -> Option<Held> {
        self.0.iter_mut().find_map(|keys| {
            let mac = keys.get(offer.key_id)?.key.offer_mac(digest);
            verify_slices_are_equal(&mac, &offer.mac).ok()?;
            keys.remove(offer.key_id)
        })
    }

    pub(crate) fn expire(&mut self, max_age: Duration, now: Time) {
        for keys in &mut self.0 {
            let old = keys.extract_if(.., |_, key| key.age(now) > max_age);
            old.for_each(|(_, key)| key.expire());
        }
    }

    /// Drops keys until at most `limit` are left.
    pub(crate) fn truncate(&mut self, limit: usize) {
        for _ in limit..self.len() {
            self.0.iter_mut().find_map(BTreeMap::pop_last);
        }
    }

    fn of(&mut self, standing: Standing) -> &mut BTreeMap<KeyId, Held> {
        &mut self.0[usize::from(standing.is_known())]
    }
}
