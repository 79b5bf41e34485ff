//! The books from which the engines are checked after every step. They share no code with them.

use std::any::Any;
use std::collections::{BTreeMap, BTreeSet};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::sync::{Arc, Weak};
use std::time::Duration;

use qkdkem_engine::{Engine, Exchange, Failure, Fate, Key, Name, Rate, Record, Standing, Time};
use qkdkem_hybrid::expansion::{Agreement, Claim, Limits};
use qkdkem_hybrid::{ShareDigest, Side};

/// A key, which counts as held for as long as it exists, or a value that was derived from one.
#[derive(Debug)]
pub(crate) struct TestKey {
    bytes: u64,
    /// Its engine's count of keys, and a token that lasts as long as this key.
    held: Option<(Arc<()>, Arc<()>)>,
    /// The key that it was derived from.
    source: Option<(u64, Weak<()>)>,
}

/// What is left of a key once a handshake has it.
#[derive(Debug)]
pub(crate) struct Spent {
    pub(crate) bytes: u64,
    pub(crate) source: Option<(u64, Weak<()>)>,
}

/// The result of a step.
#[derive(Debug)]
pub(crate) struct Done {
    pub(crate) suffix: Vec<u8>,
    pub(crate) key: Option<Spent>,
    pub(crate) has_reservation: bool,
}

impl From<qkdkem_engine::Done> for Done {
    fn from(done: qkdkem_engine::Done) -> Self {
        let key = done.key.map(|key| {
            let TestKey { bytes, source, .. } = *(key as Box<dyn Any>).downcast().unwrap();
            Spent { bytes, source }
        });
        Self {
            suffix: done.suffix,
            key,
            has_reservation: done.has_reservation,
        }
    }
}

impl TestKey {
    fn hash(&self, message: impl Hash) -> u64 {
        BuildHasherDefault::<DefaultHasher>::new().hash_one((self.bytes, message))
    }

    fn mac<const N: usize>(&self, message: impl Hash) -> [u8; N] {
        let bytes = self.hash(message).to_le_bytes();
        std::array::from_fn(|i| bytes[i % 8])
    }
}

impl Key for TestKey {
    fn tag(&self, digest: &ShareDigest) -> [u8; 8] {
        self.mac((1, digest.0))
    }

    fn offer_mac(&self, digest: &ShareDigest) -> [u8; 16] {
        self.mac((2, digest.0))
    }

    fn loss_proof(&self, digest: &ShareDigest) -> [u8; 16] {
        self.mac((3, digest.0))
    }

    fn claim_mac(&self, digest: &ShareDigest, claim: &Claim, hello: &Agreement) -> [u8; 16] {
        self.mac((
            digest.0,
            claim.session,
            claim.ready.0,
            claim.failed.0,
            hello.number,
        ))
    }

    fn derive(&self, info: &[u8]) -> Result<Box<dyn Key>, Failure> {
        let (_, token) = self.held.as_ref().expect("only a KME's key is expanded");
        Ok(Box::new(Self {
            bytes: self.hash(info),
            held: None,
            source: Some((self.bytes, Arc::downgrade(token))),
        }))
    }

    fn fingerprint(&self) -> [u8; 32] {
        self.mac(4)
    }
}

/// What one engine was given, and what it says became of that.
#[derive(Default)]
pub(crate) struct Ledger {
    held: Arc<()>,
    given: usize,
    received: usize,
    gone: usize,
}

impl Ledger {
    pub(crate) fn give(&mut self, bytes: u64) -> Box<dyn Key> {
        self.given += 1;
        Box::new(TestKey {
            bytes,
            held: Some((self.held.clone(), Arc::default())),
            source: None,
        })
    }

    pub(crate) fn held(&self) -> usize {
        Arc::strong_count(&self.held) - 1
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
    pub(crate) fn check_bounds(&self, engine: &Engine, steps: usize, max_keys: usize) {
        let mut ahead = 0;
        for peer in engine.peers() {
            // Calls under way may overshoot a little, for waiters that have since left.
            assert!(peer.ready + peer.set_aside <= max_keys + 512, "{peer:?}");
            ahead += peer.ready + peer.set_aside + peer.collected_ahead + peer.expansion.keys;
            assert!(peer.expansion.keys <= 1024, "{peer:?}");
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
    pub(crate) expanded: usize,
    pub(crate) oldest_expanded: Duration,
    pub(crate) told_of_kept_streams: usize,
    /// What the other end showed in the last exchange.
    pub(crate) last_hello: Option<Standing>,
}

impl Tally {
    pub(crate) fn record(&mut self, record: &Record) {
        match record {
            Record::KeyGone { fate, .. } => {
                self.expired += usize::from(*fate == Fate::Expired);
                self.lost += usize::from(*fate == Fate::Lost);
            }
            Record::Exchange(Exchange {
                waited,
                result,
                hello,
                ..
            }) => {
                self.last_hello = Some(*hello);
                if let Some(expanded) = result.as_ref().ok().and_then(|it| it.expanded) {
                    self.expanded += 1;
                    self.oldest_expanded = self.oldest_expanded.max(expanded.age);
                }
                self.waited += usize::from(!waited.is_zero());
                self.time_waited += *waited;
            }
            Record::PeerKeepsStreams(_) => self.told_of_kept_streams += 1,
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

/// The QKD inputs that have gone to a handshake, at each end.
#[derive(Default)]
pub(crate) struct Used {
    inputs: BTreeSet<(u64, bool)>,
    /// The serial number of the key behind the last one.
    pub(crate) last_key: u64,
    /// When each expanded key was first used, and how often.
    expanded: BTreeMap<(u64, bool), (Time, u32)>,
}

impl Used {
    /// `limits` are those that both ends have agreed to. Says whether an expanded key is new.
    pub(crate) fn insert(
        &mut self,
        input: &Spent,
        side: Side,
        limits: Option<Limits>,
        now: Time,
    ) -> bool {
        let (bytes, side) = (input.bytes, side == Side::Client);
        assert!(
            self.inputs.insert((bytes, side)),
            "the input {bytes} has served two handshakes"
        );
        self.last_key = input.source.as_ref().map_or(bytes, |it| it.0);
        let Some((key, _)) = input.source else {
            return false;
        };
        let limits = limits.expect("a key was expanded without the consent of both ends");
        let (first, uses) = self.expanded.entry((key, side)).or_insert((now, 0));
        *uses += 1;
        assert!(
            *uses > 1 || self.inputs.insert((key, side)),
            "the key {key} has also served unexpanded"
        );
        assert!(
            now - *first <= limits.max_age && *uses <= limits.max_handshakes,
            "the key {key} has served past a limit"
        );
        *uses == 1
    }
}
