//! The books from which the engines are checked after every step. They share no code with them.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::Duration;

use qkdkem_engine::{Engine, Exchange, Fate, Key, Name, Rate, Record, Time};
use qkdkem_hybrid::{ShareDigest, Side};

/// A key, which counts as held for as long as it exists.
#[derive(Debug)]
pub(crate) struct TestKey {
    pub(crate) bytes: u64,
    _held: Rc<()>,
}

impl TestKey {
    fn mac<const N: usize>(&self, label: u8, digest: &ShareDigest) -> [u8; N] {
        let bytes = self.bytes.to_le_bytes();
        std::array::from_fn(|i| bytes[i % 8] ^ digest.0[i] ^ label)
    }
}

impl Key for TestKey {
    fn tag(&self, digest: &ShareDigest) -> [u8; 8] {
        self.mac(1, digest)
    }

    fn offer_mac(&self, digest: &ShareDigest) -> [u8; 16] {
        self.mac(2, digest)
    }

    fn loss_proof(&self, digest: &ShareDigest) -> [u8; 16] {
        self.mac(3, digest)
    }

    fn fingerprint(&self) -> [u8; 32] {
        self.mac(4, &ShareDigest([0; 32]))
    }
}

/// What one engine was given, and what it says became of that.
#[derive(Default)]
pub(crate) struct Ledger {
    held: Rc<()>,
    given: usize,
    received: usize,
    gone: usize,
}

impl Ledger {
    pub(crate) fn give(&mut self, bytes: u64) -> TestKey {
        self.given += 1;
        let _held = self.held.clone();
        TestKey { bytes, _held }
    }

    pub(crate) fn held(&self) -> usize {
        Rc::strong_count(&self.held) - 1
    }

    pub(crate) fn record(&mut self, record: &Record) {
        self.received += usize::from(matches!(record, Record::KeyReceived(..)));
        self.gone += usize::from(matches!(record, Record::KeyGone { .. }));
    }

    pub(crate) fn check_balance(&self) {
        assert_eq!(self.received, self.given, "a key came without a record");
        assert_eq!(
            self.received,
            self.gone + self.held(),
            "the ledger does not balance"
        );
    }

    /// `steps` is the number of handshakes that wait or hold a reservation.
    pub(crate) fn check_bounds(&self, engine: &Engine<TestKey>, steps: usize, max_keys: usize) {
        let mut ahead = 0;
        for peer in engine.peers() {
            // Calls under way may overshoot a little, for waiters that have since left.
            assert!(peer.ready + peer.set_aside <= max_keys + 512, "{peer:?}");
            ahead += peer.ready + peer.set_aside + peer.collected_ahead;
        }
        assert!(
            self.held() <= ahead + 8 * steps,
            "keys are held for nothing"
        );
        assert!(engine.backlog() <= 2 * steps + 1024, "work piles up");
    }
}

/// What a site's engines have recorded.
#[derive(Clone, Debug, Default)]
pub(crate) struct Tally {
    pub(crate) waited: usize,
    pub(crate) time_waited: Duration,
    pub(crate) expired: usize,
    pub(crate) lost: usize,
    pub(crate) outages: usize,
}

impl Tally {
    pub(crate) fn record(&mut self, record: &Record) {
        match record {
            Record::KeyGone { fate, .. } => {
                self.expired += usize::from(*fate == Fate::Expired);
                self.lost += usize::from(*fate == Fate::Lost);
            }
            Record::Exchange(Exchange { waited, .. }) => {
                self.waited += usize::from(!waited.is_zero());
                self.time_waited += *waited;
            }
            Record::Down(..) => self.outages += 1,
            _ => {}
        }
    }
}

/// The budget in force at a site, as the tokens that each peer has left.
#[derive(Default)]
pub(crate) struct Budget {
    rate: Option<Rate>,
    tokens: BTreeMap<Name, (f64, Time)>,
}

impl Budget {
    pub(crate) fn set(&mut self, rate: Option<Rate>) {
        if self.rate != rate {
            (self.rate, self.tokens) = (rate, BTreeMap::new());
        }
    }

    /// A peer that is listed anew starts with a full budget.
    pub(crate) fn keep_only(&mut self, peers: &[Name]) {
        self.tokens.retain(|peer, _| peers.contains(peer));
    }

    /// A negative `count` gives tokens back.
    pub(crate) fn spend(&mut self, peer: &Name, count: f64, now: Time) {
        let Some(rate) = self.rate else { return };
        let burst = f64::from(rate.burst);
        let (tokens, since) = self.tokens.entry(peer.clone()).or_insert((burst, now));
        *tokens = burst.min(*tokens + rate.per_second * (now - *since).as_secs_f64()) - count;
        *since = now;
        assert!(*tokens > -1e-6, "the budget for {peer} is overdrawn");
    }
}

/// The keys that have gone to a handshake, at each end.
#[derive(Default)]
pub(crate) struct Used(BTreeSet<(u64, bool)>);

impl Used {
    pub(crate) fn insert(&mut self, key: u64, side: Side) {
        let is_new = self.0.insert((key, side == Side::Client));
        assert!(is_new, "the key {key} has served two handshakes");
    }
}
