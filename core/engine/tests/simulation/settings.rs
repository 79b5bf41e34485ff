//! A site's settings, with the defaults of the settings file.

use std::time::Duration;

use aws_lc_rs::signature::{Ed25519KeyPair, KeyPair};
use qkdkem_engine::{Config, Flow, KeyApi, KmeConfig, Name, PeerConfig, Rate, Terms};
use qkdkem_hybrid::expansion::Limits;

use crate::secs;

#[derive(Clone, Debug)]
pub(crate) struct Settings {
    pub(crate) peers: Vec<Name>,
    /// Those of the service that makes its handshakes.
    pub(crate) terms: Terms,
    pub(crate) flow: Flow,
    pub(crate) timeout: Duration,
    pub(crate) max_key_age: Duration,
    pub(crate) max_held_age: Duration,
    pub(crate) min_keys: usize,
    pub(crate) max_keys: usize,
    pub(crate) lookahead: bool,
    pub(crate) budget: Option<Rate>,
    /// These two are as `budget` says, unless they are set.
    pub(crate) peer_budget: Option<Rate>,
    pub(crate) lookup_budget: Option<Rate>,
    pub(crate) expansion: Option<Limits>,
    /// Whether it exempts all its peers from expansion.
    pub(crate) exempts: bool,
    pub(crate) opens_streams: bool,
    pub(crate) keeps_streams: bool,
    pub(crate) ttl: Duration,
    /// Whether it signs its hellos, and whether it wants its peers' signed.
    pub(crate) signs: bool,
    pub(crate) admits: bool,
    pub(crate) address: u32,
    /// What the KME has after each peer's name, and whether the last peer is at another KME.
    pub(crate) alias: &'static str,
    pub(crate) has_kme_for_last_peer: bool,
    /// If its server has so many workers, each serves nobody else while a step waits.
    pub(crate) blocking_workers: Option<usize>,
    /// How many processes run an engine, and whether the one is an agent.
    pub(crate) workers: usize,
    pub(crate) is_agent: bool,
}

impl Settings {
    pub(crate) fn new(peers: &[&str]) -> Self {
        Self {
            peers: peers.iter().map(|peer| Name::from(*peer)).collect(),
            terms: Terms::default(),
            flow: Flow::Server,
            timeout: secs(2),
            max_key_age: secs(60),
            max_held_age: secs(3600),
            min_keys: 0,
            max_keys: 2048,
            lookahead: true,
            budget: None,
            peer_budget: None,
            lookup_budget: None,
            expansion: None,
            exempts: false,
            opens_streams: false,
            keeps_streams: false,
            ttl: secs(3600),
            signs: false,
            admits: false,
            address: 0,
            alias: "",
            has_kme_for_last_peer: false,
            blocking_workers: None,
            workers: 1,
            is_agent: true,
        }
    }

    pub(crate) fn with_workers(self, workers: usize) -> Self {
        Self {
            workers,
            is_agent: false,
            ..self
        }
    }

    /// The limit on keys for each peer.
    pub(crate) fn keys(&self) -> Option<Rate> {
        self.peer_budget.or(self.budget)
    }

    /// The limit on unknown IDs for each peer.
    pub(crate) fn lookups(&self) -> Rate {
        self.lookup_budget
            .or(self.budget)
            .unwrap_or(rate(50.0, 250))
    }

    pub(crate) fn config(&self, sae_id: &Name) -> Config {
        let pair = || Ed25519KeyPair::from_seed_unchecked(&[1; 32]).unwrap();
        let admission = self
            .admits
            .then(|| pair().public_key().as_ref().try_into().unwrap());
        let peers = self.peers.iter().enumerate().map(|(position, name)| {
            let is_apart = self.has_kme_for_last_peer && position + 1 == self.peers.len();
            let peer = PeerConfig {
                position,
                kme: if is_apart { "other" } else { "kme" }.into(),
                kme_sae_id: format!("{name}{}", self.alias).into(),
                admission: admission.into_iter().collect(),
                key_budget: self.peer_budget,
                is_exempt: self.exempts,
            };
            (name.clone(), peer)
        });
        let kme = KmeConfig {
            identities: vec![self.address.to_string()],
            api: match (self.opens_streams, self.keeps_streams) {
                (false, _) => KeyApi::ById,
                (true, false) => KeyApi::StreamEach,
                (true, true) => KeyApi::KeptStreams(self.ttl),
            },
            timeout: self.timeout,
            max_key_age: self.max_key_age,
            max_held_age: self.max_held_age,
            allows_repeats: false,
            is_both_ends: false,
        };
        let other = self
            .has_kme_for_last_peer
            .then(|| ("other".into(), kme.clone()));
        let mut accept_flows = vec![Flow::Client];
        accept_flows.extend((!self.opens_streams || self.keeps_streams).then_some(Flow::Server));
        Config {
            sae_id: sae_id.clone(),
            flow: self.flow,
            accept_flows,
            min_keys: self.min_keys,
            expansion: self.expansion,
            max_keys: self.max_keys,
            lookahead: self.lookahead,
            key_budget: self.budget,
            lookup_budget: self.lookups(),
            admission_key: self.signs.then(pair),
            requires_admission: self.admits,
            admits_paper_groups: false,
            kmes: other.into_iter().chain([("kme".into(), kme)]).collect(),
            peers: peers.collect(),
            first_peer: self.peers[0].clone(),
        }
    }
}

pub(crate) const fn rate(per_second: f64, burst: u32) -> Rate {
    Rate { per_second, burst }
}

pub(crate) const fn limits(max_age: Duration) -> Limits {
    Limits {
        max_age,
        renew_after: secs(1),
        max_handshakes: 1_000_000,
    }
}
