//! The account of every key. A key enters as a [`Held`], which counts itself out exactly once, so
//! drawn + collected = used + expired + lost + held.

use std::io::Write;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use etsi_client::{Key, KeyBytes, KeyId};
use prometheus::{IntCounter, IntCounterVec, IntGauge};
use qkdkem_hybrid::Group;
use serde::Serialize;

use super::link::Link;
use super::vault::Slot;
use super::{Active, Core};
use crate::recent::Kind;
use crate::{Error, Origin, Reason};

pub(super) struct Ledger {
    pub(super) peer: String,
    /// Keys that the KME may have spent on requests whose reply never came.
    pub(super) unconfirmed: IntCounter,
    core: Arc<Core>,
    drawn: IntCounter,
    collected: IntCounter,
    used: IntCounter,
    expired: IntCounter,
    lost: IntCounter,
    held: IntGauge,
}

impl Ledger {
    pub(super) fn new(core: Arc<Core>, peer: &str) -> Arc<Self> {
        let metrics = core.metrics.clone();
        let of = |family: &IntCounterVec| family.with_label_values(&[peer]);
        Arc::new(Self {
            peer: peer.to_owned(),
            unconfirmed: of(&metrics.unconfirmed),
            core,
            drawn: of(&metrics.drawn),
            collected: of(&metrics.collected),
            used: of(&metrics.used),
            expired: of(&metrics.expired),
            lost: of(&metrics.lost),
            held: metrics.held.with_label_values(&[peer]),
        })
    }

    /// Takes in a key from the KME, unless it was seen before.
    pub(super) fn enter(
        self: &Arc<Self>,
        active: &Active,
        link: &Link,
        key: Key,
        origin: Origin,
    ) -> Result<Held, Error> {
        let (counter, kind) = match origin {
            Origin::Drawn => (&self.drawn, Kind::DrawnKey),
            Origin::Collected => (&self.collected, Kind::CollectedKey),
        };
        counter.inc();
        self.held.inc();
        let entry = Entry {
            ledger: self.clone(),
            id: key.id,
            origin,
            fate: Fate::Lost,
        };
        if !link.allows_repeated_keys && !active.site.recent_keys.insert(kind, key.bytes.expose()) {
            let detail = format!(
                "the KME gave the key \"{}\" with the same bytes as an earlier one; repair the KME. QUBIP's \
                 test server does this for every stream: in a lab, set kme.danger_allow_repeated_keys",
                entry.id
            );
            return Err(Error::new(Reason::KeyRepeated, detail));
        }
        Ok(Held {
            slot: self.core.vault.put(key.bytes)?,
            since: Instant::now(),
            entry,
        })
    }
}

/// A key in the vault. If dropped, it is wiped and counted as lost.
pub(super) struct Held {
    slot: Slot,
    since: Instant,
    entry: Entry,
}

impl Held {
    pub(super) fn id(&self) -> &KeyId {
        &self.entry.id
    }

    /// Lends the bytes, for a tag or a MAC.
    pub(super) fn with<T>(&self, compute: impl FnOnce(&[u8]) -> T) -> T {
        compute(self.slot.read().expose())
    }

    /// Gives the key to a handshake.
    pub(super) fn spend(mut self, group: &'static Group, waited: Duration) -> KeyBytes {
        self.entry.fate = Fate::Used(group, waited);
        self.slot.read()
    }

    /// Whether the key is young enough to keep. If not, it counts as expired once dropped.
    pub(super) fn is_fresh(&mut self, max_age: Duration) -> bool {
        let fresh = self.since.elapsed() <= max_age;
        if !fresh {
            self.entry.fate = Fate::Expired;
        }
        fresh
    }
}

struct Entry {
    ledger: Arc<Ledger>,
    id: KeyId,
    origin: Origin,
    fate: Fate,
}

#[derive(Clone, Copy)]
enum Fate {
    Used(&'static Group, Duration),
    Expired,
    Lost,
}

/// A line of the audit log.
#[derive(Serialize)]
struct AuditLine<'a> {
    version: u8,
    time: String,
    peer: &'a str,
    key_id: &'a str,
    origin: &'a str,
    group: Option<&'a str>,
    result: &'a str,
    waited_us: Option<u128>,
}

impl Drop for Entry {
    fn drop(&mut self) {
        let ledger = &self.ledger;
        let (counter, result, used) = match self.fate {
            Fate::Used(group, waited) => {
                (&ledger.used, "used", Some((group.name, waited.as_micros())))
            }
            Fate::Expired => (&ledger.expired, "expired", None),
            Fate::Lost => (&ledger.lost, "lost", None),
        };
        counter.inc();
        ledger.held.dec();

        let site = &ledger.core.active().site;
        let Some(mut file) = site.audit.as_ref() else {
            return;
        };
        let (group, waited_us) = used.unzip();
        let line = AuditLine {
            version: 1,
            time: humantime::format_rfc3339_micros(SystemTime::now()).to_string(),
            peer: &ledger.peer,
            key_id: self.id.as_str(),
            origin: if self.origin == Origin::Drawn {
                "drawn"
            } else {
                "collected"
            },
            group,
            result,
            waited_us,
        };
        // One write for a line keeps workers from interleaving.
        let line = serde_json::to_string(&line).map_err(Into::into);
        if let Err(error) = line.and_then(|line| file.write_all((line + "\n").as_bytes())) {
            site.log.warn(format_args!(
                "cannot write the audit log: {error}; check the disk under log.audit"
            ));
        }
    }
}
