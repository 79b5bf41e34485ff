//! The KMEs and the links between them: their stock, their key material and their counts.

use std::{
    collections::{BTreeMap, VecDeque},
    ops::{Index, IndexMut},
    time::{Duration, Instant},
};

use crate::{Counts, Fault, KeyCounts, KmeCounts, LinkCounts, Spec, kme::Kme, profile::Model};

/// How many of the latest keys can still be looked up after delivery.
const HISTORY: usize = 8192;

/// A site's position in the network's list.
pub(crate) type SiteIndex = usize;

/// The KME of each site. Sites that share one share its faults, limits, counts and stores.
pub(crate) struct Kmes {
    /// For each site, the first site at its KME.
    homes: Vec<SiteIndex>,
    by_home: BTreeMap<SiteIndex, Kme>,
}

impl Index<SiteIndex> for Kmes {
    type Output = Kme;

    fn index(&self, site: SiteIndex) -> &Kme {
        &self.by_home[&self.homes[site]]
    }
}

impl IndexMut<SiteIndex> for Kmes {
    fn index_mut(&mut self, site: SiteIndex) -> &mut Kme {
        let kme = self.by_home.get_mut(&self.homes[site]);
        kme.expect("every home has a KME")
    }
}

/// A link's store is only a count of bits. Key bytes are made when they are drawn.
struct Link {
    bits: f64,
    filled_at: Instant,
    keys: KeyCounts,
}

/// Why a drawn key was never collected.
#[derive(Clone, Copy)]
pub(crate) enum Loss {
    Expired,
    Forgotten,
}

pub(crate) struct Ledger {
    pub(crate) model: Model,
    pub(crate) lateness: Duration,
    pub(crate) sae_ids: Vec<String>,
    pub(crate) kmes: Kmes,
    links: BTreeMap<[SiteIndex; 2], Link>,
    /// The latest keys with their IDs, oldest first.
    pub(crate) history: VecDeque<(String, Vec<u8>)>,
}

impl Ledger {
    pub(crate) fn new(spec: &Spec, homes: &[SiteIndex]) -> Self {
        let model = spec.model();
        Self {
            model,
            lateness: spec.lateness.unwrap_or(Duration::from_millis(100)),
            sae_ids: spec.sites.iter().map(|it| it.sae_id.clone()).collect(),
            kmes: Kmes {
                homes: homes.to_vec(),
                by_home: homes.iter().map(|&home| (home, Kme::new(&model))).collect(),
            },
            links: BTreeMap::new(),
            history: VecDeque::new(),
        }
    }

    pub(crate) fn find(&self, sae_id: &str) -> Option<SiteIndex> {
        self.sae_ids.iter().position(|it| it == sae_id)
    }

    /// A KME is named after its first SAE.
    pub(crate) fn kme_name(&self, site: SiteIndex) -> &str {
        &self.sae_ids[self.kmes.homes[site]]
    }

    pub(crate) fn strikes(&mut self, site: SiteIndex, fault: Fault) -> bool {
        self.kmes[site].faults.strikes(fault)
    }

    /// The bits that `site` could draw for `peer` now.
    pub(crate) fn stock(&mut self, site: SiteIndex, peer: SiteIndex) -> u64 {
        match self.kmes[site].faults.is_on(Fault::Empty) {
            true => 0,
            false => self.link(site, peer).bits as u64,
        }
    }

    /// Takes `bits` from the link to each of `peers`, or nothing if one has too few.
    pub(crate) fn take(&mut self, site: SiteIndex, peers: &[SiteIndex], bits: u64) -> bool {
        if self.strikes(site, Fault::Empty) || peers.iter().any(|&p| self.stock(site, p) < bits) {
            self.kmes[site].counts.out_of_keys += 1;
            return false;
        }
        for &peer in peers {
            self.link(site, peer).bits -= bits as f64;
        }
        true
    }

    /// Makes the bytes of a key. `index` is its place in a stream, if it has one.
    pub(crate) fn make_key(&mut self, site: SiteIndex, len: usize, index: u32) -> Vec<u8> {
        let mut key = vec![0; len];
        if self.strikes(site, Fault::RepeatedKeys) {
            let block = aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, &index.to_be_bytes());
            key = block.as_ref().iter().copied().cycle().take(len).collect();
        } else if !self.strikes(site, Fault::ZeroKeys) {
            fill_random(&mut key);
        }
        key
    }

    /// A key as the KME at `site` hands it over.
    pub(crate) fn deliver(&mut self, site: SiteIndex, key: &[u8]) -> Vec<u8> {
        let mut key = key.to_vec();
        if self.strikes(site, Fault::DifferentKeys) {
            // The mask depends on the site, so that two faulty KMEs still disagree.
            let mask = (site as u64 + 1).to_le_bytes();
            key.iter_mut()
                .zip(mask)
                .for_each(|(byte, mask)| *byte ^= mask);
        }
        if self.strikes(site, Fault::ShortKeys) {
            key.truncate(key.len() / 2);
        }
        key
    }

    /// Whether a key drawn at `drawn_at` has yet to reach `site`.
    pub(crate) fn is_late(&mut self, site: SiteIndex, drawn_at: Instant) -> bool {
        drawn_at.elapsed() < self.lateness && self.strikes(site, Fault::LateKeys)
    }

    pub(crate) fn record_drawn(&mut self, from: SiteIndex, to: &[SiteIndex], id: &str, key: &[u8]) {
        self.kmes[from].counts.keys.drawn += 1;
        self.kmes[from].counts.keys.waiting += to.len() as u64;
        for &peer in to {
            let keys = &mut self.link(from, peer).keys;
            keys.drawn += 1;
            keys.waiting += 1;
        }
        if self.history.len() == HISTORY {
            self.history.pop_front();
        }
        self.history.push_back((id.to_owned(), key.to_vec()));
    }

    /// Counts a delivery. `first` is false if a KME that keeps keys has delivered this one before.
    pub(crate) fn record_collected(&mut self, from: SiteIndex, to: SiteIndex, first: bool) {
        self.kmes[from].counts.keys.waiting -= u64::from(first);
        self.kmes[to].counts.keys.collected += 1;
        let keys = &mut self.link(from, to).keys;
        keys.waiting -= u64::from(first);
        keys.collected += 1;
    }

    pub(crate) fn record_lost(&mut self, from: SiteIndex, to: SiteIndex, loss: Loss) {
        let record = |keys: &mut KeyCounts| {
            keys.waiting -= 1;
            match loss {
                Loss::Expired => keys.expired += 1,
                Loss::Forgotten => keys.forgotten += 1,
            }
        };
        record(&mut self.kmes[from].counts.keys);
        record(&mut self.link(from, to).keys);
    }

    pub(crate) fn kme_counts(&self, site: SiteIndex) -> KmeCounts {
        let kme = &self.kmes[site];
        KmeCounts {
            faults: kme.faults.list(),
            ..kme.counts.clone()
        }
    }

    pub(crate) fn counts(&mut self) -> Counts {
        let mut counts = Counts::default();
        for &site in self.kmes.by_home.keys() {
            counts
                .kmes
                .insert(self.sae_ids[site].clone(), self.kme_counts(site));
        }
        for (ends, link) in &mut self.links {
            link.refill(&self.model);
            counts.links.push(LinkCounts {
                sites: ends.map(|site| self.sae_ids[site].clone()),
                stock: link.bits as u64 / self.model.key_bits,
                keys: link.keys,
            });
        }
        counts
    }

    fn link(&mut self, a: SiteIndex, b: SiteIndex) -> &mut Link {
        let [a, b] = [a, b].map(|site| self.kmes.homes[site]);
        let link = self
            .links
            .entry([a.min(b), a.max(b)])
            .or_insert_with(|| Link {
                bits: f64::MAX,
                filled_at: Instant::now(),
                keys: KeyCounts::default(),
            });
        link.refill(&self.model);
        link
    }
}

impl Link {
    fn refill(&mut self, model: &Model) {
        let now = Instant::now();
        let key_bits = model.key_bits as f64;
        let made = (now - self.filled_at).as_secs_f64() * model.keys_per_second * key_bits;
        self.bits = (self.bits + made).min(model.store as f64 * key_bits);
        self.filled_at = now;
    }
}

/// The ID of the KME that serves an SAE.
pub(crate) fn kme_id(sae_id: &str) -> String {
    format!("kme-{sae_id}")
}

pub(crate) fn fill_random(bytes: &mut [u8]) {
    aws_lc_rs::rand::fill(bytes).expect("AWS-LC aborts rather than return without random bytes");
}

pub(crate) fn random_uuid() -> uuid::Uuid {
    let mut bytes = [0; 16];
    fill_random(&mut bytes);
    uuid::Builder::from_random_bytes(bytes).into_uuid()
}
