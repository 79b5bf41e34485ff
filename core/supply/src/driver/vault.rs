//! Where keys lie while they wait: memory that is locked where the limits allow, left out of core
//! dumps, and wiped in forked children.

use std::sync::{Arc, Mutex};

use aws_lc_rs::digest;
use etsi_client::KeyBytes;
use memmap2::{Advice, MmapMut};
use qkdkem_engine::{Handle, Key};
use qkdkem_hybrid::expansion::{self, Agreement, CLAIM_MAC_LEN, Claim};
use qkdkem_hybrid::trailer::{LOSS_PROOF_LEN, OFFER_MAC_LEN, TAG_LEN};
use qkdkem_hybrid::{QKD_KEY_LEN, ShareDigest};
use zeroize::Zeroize;

use crate::Error;
use crate::backend::{self, Delivery, Failure};
use crate::error::os_error;
use crate::process::memory::wipe_on_fork;
use crate::sync::lock;

const SLOTS_PER_MAP: usize = 512;

#[derive(Default)]
pub(super) struct Vault {
    slots: Mutex<Slots>,
}

#[derive(Default)]
struct Slots {
    maps: Vec<MmapMut>,
    free: Vec<usize>,
}

impl Vault {
    /// `key` has the length that was asked of the KME; its client checks that.
    pub(super) fn put(self: &Arc<Self>, key: KeyBytes) -> Result<Slot, Error> {
        let mut slots = lock(&self.slots);
        let index = match slots.free.pop() {
            Some(index) => index,
            None => slots.grow()?,
        };
        slots.bytes(index).copy_from_slice(key.expose());
        Ok(Slot {
            vault: self.clone(),
            index,
        })
    }
}

impl Slots {
    /// Adds a mapping and returns its first slot.
    fn grow(&mut self) -> Result<usize, Error> {
        let mut map = MmapMut::map_anon(SLOTS_PER_MAP * QKD_KEY_LEN)
            .map_err(|error| os_error("map memory", error))?;
        // A sandbox or RLIMIT_MEMLOCK may refuse these, which is no reason to fail a handshake.
        let _ = map.advise(Advice::DontDump);
        let _ = map.lock();
        wipe_on_fork(&mut map);
        let first = self.maps.len() * SLOTS_PER_MAP;
        self.maps.push(map);
        self.free.extend(first + 1..first + SLOTS_PER_MAP);
        Ok(first)
    }

    fn bytes(&mut self, index: usize) -> &mut [u8] {
        &mut self.maps[index / SLOTS_PER_MAP][index % SLOTS_PER_MAP * QKD_KEY_LEN..][..QKD_KEY_LEN]
    }
}

/// One key's place. Dropping it wipes the key.
pub(super) struct Slot {
    vault: Arc<Vault>,
    index: usize,
}

impl Slot {
    pub(super) fn read(&self) -> KeyBytes {
        KeyBytes::copy_from(lock(&self.vault.slots).bytes(self.index))
    }
}

impl Key for Slot {
    fn tag(&self, digest: &ShareDigest) -> [u8; TAG_LEN] {
        digest.key_tag(self.read().expose())
    }

    fn offer_mac(&self, digest: &ShareDigest) -> [u8; OFFER_MAC_LEN] {
        digest.offer_mac(self.read().expose())
    }

    fn loss_proof(&self, digest: &ShareDigest) -> [u8; LOSS_PROOF_LEN] {
        digest.loss_proof(self.read().expose())
    }

    fn claim_mac(
        &self,
        digest: &ShareDigest,
        claim: &Claim,
        hello: &Agreement,
    ) -> [u8; CLAIM_MAC_LEN] {
        digest.claim_mac(self.read().expose(), claim, hello)
    }

    fn derive(&self, info: &[u8]) -> Result<Handle, Failure> {
        let derived = KeyBytes::copy_from(&*expansion::derive(self.read().expose(), info));
        let local = |error| backend::local(Delivery::NotSent, error);
        Ok(Box::new(self.vault.put(derived).map_err(local)?))
    }

    fn fingerprint(&self) -> [u8; 32] {
        let hash = digest::digest(&digest::SHA256, self.read().expose());
        std::array::from_fn(|i| hash.as_ref()[i])
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        let mut slots = lock(&self.vault.slots);
        slots.bytes(self.index).zeroize();
        slots.free.push(self.index);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keeps_keys_apart_and_wipes_them() {
        let vault = Arc::<Vault>::default();
        let key = |i: usize| (i as u16 + 1).to_le_bytes().repeat(16);
        let slots: Vec<_> = (0..1200)
            .map(|i| vault.put(KeyBytes::copy_from(&key(i))).unwrap())
            .collect();
        assert!(
            slots
                .iter()
                .enumerate()
                .all(|(i, slot)| slot.read().expose() == key(i))
        );
        drop(slots);
        assert!(
            lock(&vault.slots)
                .maps
                .iter()
                .all(|map| map.iter().all(|byte| *byte == 0))
        );
    }
}
