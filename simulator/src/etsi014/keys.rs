//! Keys that have been drawn and wait to be collected.

use std::{
    collections::{BTreeMap, HashMap, HashSet, VecDeque},
    time::Instant,
};

use super::reply::Refusal;
use crate::{
    Fault,
    ledger::{Ledger, Loss, SiteIndex, random_uuid},
};

/// Beyond this many waiting keys the oldest expire early, which bounds our memory.
const MAX_WAITING: usize = 100_000;
/// How many expired IDs can still be told from unknown ones.
const MAX_EXPIRED: usize = 1024;

#[derive(Default)]
pub(crate) struct Keys {
    /// By serial number, which is also the order of expiry.
    waiting: BTreeMap<u64, Key>,
    /// Serial numbers by lower-case ID.
    serials: HashMap<String, u64>,
    next_serial: u64,
    expired: VecDeque<String>,
    last_drawn: HashMap<SiteIndex, (String, Vec<u8>)>,
}

struct Key {
    id: String,
    bytes: Vec<u8>,
    drawn_at: Instant,
    master: SiteIndex,
    receivers: Vec<Receiver>,
}

struct Receiver {
    site: SiteIndex,
    claim: Claim,
}

#[derive(Clone, Copy, Eq, PartialEq)]
enum Claim {
    Open,
    /// Collected, from a KME that will serve it again.
    Kept,
    Spent,
}

impl Keys {
    /// Makes a key for `receivers` and returns it with its ID.
    pub(super) fn draw(
        &mut self,
        ledger: &mut Ledger,
        site: SiteIndex,
        receivers: &[SiteIndex],
        len: usize,
    ) -> (String, Vec<u8>) {
        let (id, bytes) = match self.last_drawn.get(&site) {
            Some(last) if ledger.strikes(site, Fault::RepeatedIds) => last.clone(),
            _ => (new_id(ledger, site), ledger.make_key(site, len, 0)),
        };
        self.last_drawn.insert(site, (id.clone(), bytes.clone()));
        ledger.record_drawn(site, receivers, &id, &bytes);

        let folded = id.to_ascii_lowercase();
        if let Some(&earlier) = self.serials.get(&folded) {
            self.remove(ledger, earlier, Loss::Forgotten);
        }
        let key = Key {
            id: id.clone(),
            bytes: bytes.clone(),
            drawn_at: Instant::now(),
            master: site,
            receivers: receivers
                .iter()
                .map(|&site| Receiver {
                    site,
                    claim: Claim::Open,
                })
                .collect(),
        };
        self.serials.insert(folded, self.next_serial);
        self.waiting.insert(self.next_serial, key);
        self.next_serial += 1;
        (id, bytes)
    }

    /// Delivers all of `ids`, or none.
    pub(super) fn collect(
        &mut self,
        ledger: &mut Ledger,
        site: SiteIndex,
        master: SiteIndex,
        ids: &[String],
    ) -> Result<Vec<(String, Vec<u8>)>, Refusal> {
        let mut seen = HashSet::new();
        let mut claims = Vec::new();
        for id in ids {
            let (serial, receiver) = self.find(ledger, site, master, id)?;
            if !seen.insert(serial) {
                return Err(Refusal::NotFound(id.clone()));
            }
            claims.push((serial, receiver));
        }

        let after = if ledger.strikes(site, Fault::KeepsKeys) {
            Claim::Kept
        } else {
            Claim::Spent
        };
        let delivered = claims.into_iter().filter_map(|(serial, receiver)| {
            let key = self.waiting.get_mut(&serial)?;
            let before = std::mem::replace(&mut key.receivers[receiver].claim, after);
            ledger.record_collected(master, site, before == Claim::Open);
            let delivered = (key.id.clone(), key.bytes.clone());
            if key
                .receivers
                .iter()
                .all(|receiver| receiver.claim == Claim::Spent)
            {
                self.remove(ledger, serial, Loss::Expired);
            }
            Some(delivered)
        });
        Ok(delivered.collect())
    }

    pub(crate) fn expire(&mut self, ledger: &mut Ledger) {
        while let Some((&serial, key)) = self.waiting.first_key_value()
            && (self.waiting.len() > MAX_WAITING
                || key.drawn_at.elapsed() >= ledger.model.key_lifetime)
        {
            if self.expired.len() == MAX_EXPIRED {
                self.expired.pop_front();
            }
            self.expired.push_back(key.id.to_ascii_lowercase());
            self.remove(ledger, serial, Loss::Expired);
        }
    }

    /// Drops every key that `site` drew or could collect.
    pub(crate) fn forget(&mut self, ledger: &mut Ledger, site: SiteIndex) {
        let known = self.waiting.iter().filter(|(_, key)| {
            key.master == site || key.receivers.iter().any(|receiver| receiver.site == site)
        });
        for serial in known.map(|(&serial, _)| serial).collect::<Vec<_>>() {
            self.remove(ledger, serial, Loss::Forgotten);
        }
    }

    /// Drops the keys that `site` could collect. Other receivers can still collect theirs.
    pub(crate) fn forget_incoming(&mut self, ledger: &mut Ledger, site: SiteIndex) {
        let mut done = Vec::new();
        for (&serial, key) in &mut self.waiting {
            for receiver in key.receivers.iter_mut().filter(|it| it.site == site) {
                if std::mem::replace(&mut receiver.claim, Claim::Spent) == Claim::Open {
                    ledger.record_lost(key.master, site, Loss::Forgotten);
                }
            }
            if key.receivers.iter().all(|it| it.claim == Claim::Spent) {
                done.push(serial);
            }
        }
        for serial in done {
            self.remove(ledger, serial, Loss::Forgotten);
        }
    }

    /// The serial number of a key that `site` may collect now, and its place among the receivers.
    fn find(
        &self,
        ledger: &mut Ledger,
        site: SiteIndex,
        master: SiteIndex,
        id: &str,
    ) -> Result<(u64, usize), Refusal> {
        let folded = id.to_ascii_lowercase();
        let Some(&serial) = self.serials.get(&folded) else {
            return Err(match self.expired.contains(&folded) {
                true => Refusal::Expired(id.to_owned()),
                false => Refusal::NotFound(id.to_owned()),
            });
        };
        let key = &self.waiting[&serial];
        let receiver = key
            .receivers
            .iter()
            .position(|receiver| receiver.site == site);
        let receiver = receiver.ok_or(Refusal::Unauthorized)?;
        if key.master != master
            || key.receivers[receiver].claim == Claim::Spent
            || (key.id != id && ledger.strikes(site, Fault::CaseSensitiveIds))
            || ledger.is_late(site, key.drawn_at)
        {
            return Err(Refusal::NotFound(id.to_owned()));
        }
        Ok((serial, receiver))
    }

    /// Drops a key, and counts a `loss` for each receiver that never had it.
    fn remove(&mut self, ledger: &mut Ledger, serial: u64, loss: Loss) {
        let Some(key) = self.waiting.remove(&serial) else {
            return;
        };
        self.serials.remove(&key.id.to_ascii_lowercase());
        for receiver in key
            .receivers
            .iter()
            .filter(|receiver| receiver.claim == Claim::Open)
        {
            ledger.record_lost(key.master, receiver.site, loss);
        }
    }
}

fn new_id(ledger: &mut Ledger, site: SiteIndex) -> String {
    let mut uuid = random_uuid().into_bytes();
    if ledger.strikes(site, Fault::NonV4Ids) {
        uuid[6] |= 0xf0;
        uuid[8] &= 0x3f;
    }
    let uuid = uuid::Uuid::from_bytes(uuid);
    let mut id = match ledger.strikes(site, Fault::NonUuidIds) {
        // With characters that a URL must escape.
        true => format!("Key/{}+{site}=", uuid.simple()),
        false => uuid.to_string(),
    };
    if ledger.strikes(site, Fault::UpperCaseIds) {
        id.make_ascii_uppercase();
    }
    id
}
