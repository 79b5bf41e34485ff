//! Lookahead at the server: keys set aside for a peer, until one of its hellos offers them.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use qkdkem_hybrid::ShareDigest;
use qkdkem_hybrid::trailer::{MAX_ANNOUNCED, Offer};

use super::ledger::Held;
use super::{Active, Peer};
use crate::Origin;
use crate::sync::lock;

/// The bytes of a trailer that announcements may fill.
const ROOM: usize = 6 << 10;

#[derive(Default)]
pub(super) struct Aside {
    keys: HashMap<String, Announced>,
    /// How many of them were announced to hellos that proved no key.
    unproven: usize,
}

struct Announced {
    key: Held,
    proven: bool,
}

impl Aside {
    pub(super) fn len(&self) -> usize {
        self.keys.len()
    }

    pub(super) fn prune(&mut self, max_age: Duration) {
        self.keys
            .retain(|_, announced| announced.key.is_fresh(max_age));
        self.unproven = self
            .keys
            .values()
            .filter(|announced| !announced.proven)
            .count();
    }
}

impl Peer {
    /// The offered key, if it is still here and the client has proved that it holds it too.
    pub(super) fn redeem(
        &self,
        active: &Active,
        offer: &Offer<'_>,
        digest: &ShareDigest,
    ) -> Option<Held> {
        let aside = &mut lock(&self.pool).aside;
        // A wrong MAC leaves the key where it is: anyone can read an announced ID.
        if !aside
            .keys
            .get(offer.key_id)?
            .key
            .with(|key| digest.verify_offer(key, &offer.mac))
        {
            return None;
        }
        let Announced { mut key, proven } = aside.keys.remove(offer.key_id)?;
        aside.unproven -= usize::from(!proven);
        key.is_fresh(active.site.settings.max_key_age)
            .then_some(key)
    }

    /// Moves up to `wanted` ready keys aside, and returns their IDs. Never waits for the KME.
    pub(super) fn announce(
        self: &Arc<Self>,
        active: &Arc<Active>,
        wanted: usize,
        proven: bool,
    ) -> Vec<String> {
        let Ok(link) = active.link(Origin::Drawn) else {
            return Vec::new();
        };
        let mut pool = lock(&self.pool);
        // Half of the limit stays for the pool, and strangers cannot fill the other half.
        let limit = pool.limit(active).div_ceil(2);
        let mut allowed = wanted
            .min(MAX_ANNOUNCED)
            .min(limit.saturating_sub(pool.aside.len()));
        if !proven {
            allowed = allowed
                .min(1)
                .min(limit.div_ceil(2).saturating_sub(pool.aside.unproven));
        }
        // During an outage, the KMEs may be forgetting the very keys that would be announced.
        if allowed == 0 || link.in_outage() {
            return Vec::new();
        }

        pool.prune(active, link);
        let (mut ids, mut room) = (Vec::new(), ROOM);
        while ids.len() < allowed
            && let Some(key) = pool
                .ready
                .pop_front_if(|key| key.id().as_str().len() < room)
        {
            let id = key.id().as_str().to_owned();
            room -= 1 + id.len();
            // A faulty KME may use an ID twice. The older key is then lost.
            let older = pool
                .aside
                .keys
                .insert(id.clone(), Announced { key, proven });
            pool.aside.unproven += usize::from(!proven);
            pool.aside.unproven -= usize::from(older.is_some_and(|older| !older.proven));
            ids.push(id);
        }
        pool.record(ids.len(), ids.len() < allowed, active, link);
        self.order(&mut pool, active, link);
        ids
    }
}
