//! How the end that draws learns that the other end's KME has lost the keys in its pool.
//!
//! A report drops the pool only once its sender has proved that it holds a QKD key.
//! `docs/protocol.md` has the messages, under "Lost keys".

use std::collections::VecDeque;
use std::time::Duration;

use aws_lc_rs::constant_time::verify_slices_are_equal;
use qkdkem_hybrid::trailer::{LOSS_PROOF_LEN, MAX_MISSING, StoreName, Trailer};

use crate::{KeyId, Name, Time};

pub(crate) type Proof = [u8; LOSS_PROOF_LEN];

/// How many keys and proofs the drawing end remembers for one peer.
const MAX_ISSUED: usize = 512;
/// How long a client tries to tell a server of a lost key. That takes two handshakes, which may be rare.
const REPORT_LIFETIME: Duration = Duration::from_secs(2 * 3600);

/// If the peer's KME loses a key younger than this, we do not take that for its expiry time.
const MIN_KME_EXPIRY: Duration = Duration::from_secs(1);
/// After the peer's KME has lost a key, the shorter age limit holds for at least this long.
const CAUTION_AFTER_LOSS: Duration = Duration::from_secs(3600);

/// At the end that draws: the keys that it handed out lately, and how long each had been pooled.
#[derive(Default)]
pub(crate) struct Issued {
    keys: VecDeque<(KeyId, Duration)>,
    /// The proofs that would confirm reports, with the ages of the keys that were reported.
    expected: VecDeque<(Proof, Duration)>,
    /// A shorter age limit, set after the peer's KME lost a key, and until when it holds.
    learned_age: (Duration, Time),
    /// Whether a hello that named one of these keys got no reply, and none has had one since.
    pub(crate) is_in_doubt: bool,
}

impl Issued {
    /// How long to keep a key that the settings would keep for `age`.
    pub(crate) fn safe_age(&self, age: Duration, now: Time) -> Duration {
        match self.learned_age {
            (learned, until) if now < until => age.min(learned),
            _ => age,
        }
    }

    /// The peer's KME has lost a key that was pooled for `age`, so it may expire keys that soon.
    pub(crate) fn lost(&mut self, age: Duration, now: Time) {
        self.keys.clear();
        self.expected.clear();
        if age >= MIN_KME_EXPIRY {
            let until = now + CAUTION_AFTER_LOSS.max(age * 100);
            self.learned_age = (self.safe_age(age / 2, now), until);
        }
    }

    pub(crate) fn add(&mut self, id: &KeyId, age: Duration) {
        push_bounded(&mut self.keys, (id.clone(), age), MAX_ISSUED);
    }

    /// The age of the first of these keys that is one of ours.
    pub(crate) fn age_of(&self, missing: &[&str]) -> Option<Duration> {
        let find = |id: &&str| self.keys.iter().rfind(|(ours, _)| **ours == **id);
        missing.iter().find_map(find).map(|(_, age)| *age)
    }

    pub(crate) fn expect(&mut self, proof: Proof, age: Duration) {
        push_bounded(&mut self.expected, (proof, age), MAX_ISSUED);
    }

    /// The age of the key whose loss one of these proofs confirms.
    pub(crate) fn confirmed_by(&self, proofs: &[Proof]) -> Option<Duration> {
        proofs.iter().find_map(|proof| {
            let mut expected = self.expected.iter();
            let found = expected.find(|(ours, _)| verify_slices_are_equal(ours, proof).is_ok());
            found.map(|(_, age)| *age)
        })
    }
}

/// At a client: the keys that servers named and that its KME does not have, one for each server.
#[derive(Default)]
pub(crate) struct Reports(VecDeque<Report>);

/// A server's peer name, and its store if it gave one.
pub(crate) type Server = (Name, Option<StoreName>);

struct Report {
    server: Server,
    id: KeyId,
    made: Time,
    /// Whether the lookup has given up. Until then the key may only be late.
    is_lost: bool,
    /// From the last verified handshake in which the server saw this report.
    proof: Option<Proof>,
}

impl Reports {
    /// Starts to report a key, unless another of this server's is reported. Says whether it did.
    pub(crate) fn open(&mut self, server: Server, id: &KeyId, now: Time) -> bool {
        let is_new = self.0.iter().all(|report| report.server != server);
        if is_new {
            let report = Report {
                server,
                id: id.clone(),
                made: now,
                is_lost: false,
                proof: None,
            };
            push_bounded(&mut self.0, report, MAX_MISSING);
        }
        is_new
    }

    /// The lookup of a reported key has ended. The report is withdrawn unless the key `is_lost`.
    pub(crate) fn lookup_ended(&mut self, id: &KeyId, is_lost: bool) {
        self.0.retain_mut(|report| {
            report.is_lost |= is_lost && report.id == *id;
            report.is_lost || report.id != *id
        });
    }

    /// Adds the reports to a hello.
    pub(crate) fn add_to<'a>(&'a self, hello: &mut Trailer<'a>) {
        for report in &self.0 {
            hello.missing.push(&report.id);
            let proof = report.proof.filter(|_| report.is_lost);
            hello.loss_proofs.extend(proof);
        }
    }

    /// Notes a verified handshake, in whose hello the client had `said` this.
    pub(crate) fn answered(&mut self, server: &Server, said: &Trailer, proof: impl Fn() -> Proof) {
        self.0.retain_mut(|report| {
            if report.server != *server || !said.missing.contains(&&*report.id) {
                return true;
            }
            // The server has now seen the proof, if the hello had one.
            let is_done =
                report.is_lost && said.loss_proofs.iter().any(|it| report.proof == Some(*it));
            if !report.is_lost || report.proof.is_none() {
                report.proof = Some(proof());
            }
            !is_done
        });
    }

    pub(crate) fn expire(&mut self, now: Time) {
        self.0.retain(|report| now - report.made < REPORT_LIFETIME);
    }
}

/// Adds an item, and drops the oldest if there are then more than `limit`.
pub(crate) fn push_bounded<T>(queue: &mut VecDeque<T>, item: T, limit: usize) {
    if queue.len() == limit {
        queue.pop_front();
    }
    queue.push_back(item);
}
