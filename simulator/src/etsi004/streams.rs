//! Key streams, and the three calls on them.

use std::{
    collections::{BTreeSet, HashMap},
    time::{Duration, Instant},
};

use percent_encoding::percent_decode_str;
use uuid::Uuid;

use super::frame::{Open, Qos, Response, Status};
use crate::{
    Fault,
    ledger::{Ledger, Loss, SiteIndex, random_uuid},
};

/// Beyond this many streams those nearest their end expire early, which bounds our memory.
const MAX_STREAMS: usize = 100_000;
const MAX_KEYS_PER_STREAM: usize = 65_536;
const MAX_CHUNK_BYTES: u32 = 512;
const DEFAULT_TIMEOUT_MS: u32 = 5000;
const LARGE_METADATA_BYTES: usize = 2000;
const JSON: &[u8] = b"application/json";

#[derive(Default)]
pub(crate) struct Streams {
    by_ksid: HashMap<Uuid, Stream>,
    by_deadline: BTreeSet<(Instant, Uuid)>,
}

struct Stream {
    /// The site that opened it, then the one that may join.
    sites: [SiteIndex; 2],
    ends: [End; 2],
    qos: Qos,
    deadline: Instant,
    keys: HashMap<u32, Key>,
}

#[derive(Clone, Copy, Eq, PartialEq)]
enum End {
    Absent,
    Open,
    Closed,
}

struct Key {
    bytes: Vec<u8>,
    drawn_at: Instant,
    read: [bool; 2],
}

impl Streams {
    pub(crate) fn open(&mut self, ledger: &mut Ledger, site: SiteIndex, open: Open) -> Response {
        let Some(peer) = find_peer(ledger, site, &open) else {
            return Response::Status(Status::NoQkdConnection);
        };
        if !open.ksid.is_nil() && self.times_out(ledger, site, open.ksid) {
            return Response::Status(Status::Timeout);
        }
        let joins = self.by_ksid.contains_key(&open.ksid);
        let (ksid, qos) = if let Some(stream) = self.by_ksid.get_mut(&open.ksid) {
            if stream.sites != [peer, site] || stream.ends[1] != End::Absent {
                return Response::Status(Status::KsidInUse);
            }
            stream.ends[1] = End::Open;
            (open.ksid, stream.qos.clone())
        } else {
            let (qos, met) = offer(ledger, open.qos);
            if !met && !ledger.kmes[site].faults.is_on(Fault::CounterOffer) {
                return Response::Stream {
                    status: Status::QosNotMet,
                    qos,
                    ksid: Uuid::nil(),
                };
            }
            let ksid = if open.ksid.is_nil() {
                random_uuid()
            } else {
                open.ksid
            };
            self.insert(ksid, [site, peer], qos.clone());
            (ksid, qos)
        };
        ledger.kmes[site].counts.open_streams += 1;
        let status = if ledger.strikes(site, Fault::CounterOffer) {
            Status::QosNotMet
        } else if !joins && ledger.strikes(site, Fault::PeerNotConnected) {
            Status::PeerNotYetConnected
        } else {
            Status::Success
        };
        Response::Stream { status, qos, ksid }
    }

    pub(crate) fn get_key(
        &mut self,
        ledger: &mut Ledger,
        site: SiteIndex,
        ksid: Uuid,
        index: u32,
        metadata_capacity: u32,
    ) -> Response {
        if self.times_out(ledger, site, ksid) {
            return Response::Status(Status::Timeout);
        }
        let open = self
            .open_end(site, ksid)
            .filter(|(stream, _)| stream.ends[1] != End::Absent);
        let Some((stream, end)) = open else {
            ledger.kmes[site].counts.failed_lookups += 1;
            return Response::Status(Status::PeerNotConnected);
        };

        let age = stream
            .keys
            .get(&index)
            .map(|key| key.drawn_at.elapsed())
            .unwrap_or_default();
        let mut metadata = Vec::new();
        if metadata_capacity > 0 && !stream.qos.mimetype.is_empty() {
            metadata = format!(r#"{{"age": {}, "hops": 0}}"#, age.as_millis()).into_bytes();
        }
        if ledger.strikes(site, Fault::LargeMetadata) {
            metadata = br#"{"hops": 0}"#.to_vec();
            metadata.resize(LARGE_METADATA_BYTES, b' ');
        }
        if metadata.len() > metadata_capacity as usize {
            return Response::MetadataNeeds(metadata.len());
        }
        match stream.read(ledger, ksid, end, index) {
            Some(key) => Response::Key {
                index,
                key,
                metadata,
            },
            None => Response::Status(Status::NotEnoughKey),
        }
    }

    pub(crate) fn close(&mut self, ledger: &mut Ledger, site: SiteIndex, ksid: Uuid) -> Status {
        let Some((stream, end)) = self.open_end(site, ksid) else {
            return Status::PeerNotConnected;
        };
        stream.ends[end] = End::Closed;
        ledger.kmes[site].counts.open_streams -= 1;
        if !stream.ends.contains(&End::Open) {
            self.remove(ledger, ksid, Loss::Expired);
        }
        Status::Success
    }

    pub(crate) fn is_joined(&self, ksid: Uuid) -> bool {
        self.by_ksid
            .get(&ksid)
            .is_some_and(|stream| stream.ends[1] != End::Absent)
    }

    pub(crate) fn expire(&mut self, ledger: &mut Ledger) {
        while let Some(&(deadline, ksid)) = self.by_deadline.first()
            && (self.by_ksid.len() > MAX_STREAMS || deadline <= Instant::now())
        {
            self.remove(ledger, ksid, Loss::Expired);
        }
    }

    /// Drops every stream that has an end at `site`.
    pub(crate) fn forget(&mut self, ledger: &mut Ledger, site: SiteIndex) {
        let known = self
            .by_ksid
            .iter()
            .filter(|(_, stream)| stream.sites.contains(&site));
        for ksid in known.map(|(&ksid, _)| ksid).collect::<Vec<_>>() {
            self.remove(ledger, ksid, Loss::Forgotten);
        }
    }

    /// Whether this ID is to be answered with status 6, which counts as a failed lookup.
    fn times_out(&self, ledger: &mut Ledger, site: SiteIndex, ksid: Uuid) -> bool {
        let kme = &mut ledger.kmes[site];
        let times_out =
            kme.faults.is_on(Fault::UnknownStreamTimesOut) && !self.by_ksid.contains_key(&ksid);
        kme.counts.failed_lookups += u64::from(times_out);
        times_out
    }

    fn open_end(&mut self, site: SiteIndex, ksid: Uuid) -> Option<(&mut Stream, usize)> {
        let stream = self.by_ksid.get_mut(&ksid)?;
        let end = stream.sites.iter().position(|&end| end == site)?;
        (stream.ends[end] == End::Open).then_some((stream, end))
    }

    fn insert(&mut self, ksid: Uuid, sites: [SiteIndex; 2], qos: Qos) {
        let deadline = Instant::now() + Duration::from_secs(qos.ttl_s.into());
        let ends = [End::Open, End::Absent];
        let stream = Stream {
            sites,
            ends,
            qos,
            deadline,
            keys: HashMap::new(),
        };
        self.by_ksid.insert(ksid, stream);
        self.by_deadline.insert((deadline, ksid));
    }

    fn remove(&mut self, ledger: &mut Ledger, ksid: Uuid, loss: Loss) {
        let Some(stream) = self.by_ksid.remove(&ksid) else {
            return;
        };
        self.by_deadline.remove(&(stream.deadline, ksid));
        for (site, end) in stream.sites.into_iter().zip(stream.ends) {
            if end == End::Open {
                let counts = &mut ledger.kmes[site].counts;
                counts.open_streams -= 1;
                counts.expired_streams += u64::from(matches!(loss, Loss::Expired));
            }
        }
        for _ in stream.keys.values().filter(|key| key.read != [true; 2]) {
            ledger.record_lost(stream.sites[0], stream.sites[1], loss);
        }
    }
}

impl Stream {
    /// The key at `index`, which each end may read once.
    fn read(&mut self, ledger: &mut Ledger, ksid: Uuid, end: usize, index: u32) -> Option<Vec<u8>> {
        let [opener, joiner] = self.sites;
        let (site, peer) = (self.sites[end], self.sites[1 - end]);
        if let Some(key) = self.keys.get_mut(&index) {
            let refused = match key.read[end] {
                true => !ledger.strikes(site, Fault::KeepsKeys),
                false => ledger.is_late(site, key.drawn_at),
            };
            if refused {
                ledger.kmes[site].counts.failed_lookups += 1;
                return None;
            }
            if !std::mem::replace(&mut key.read[end], true) {
                ledger.record_collected(opener, joiner, true);
            }
            return Some(ledger.deliver(site, &key.bytes));
        }

        let len = self.qos.chunk_bytes as usize;
        if self.ends.contains(&End::Closed)
            || self.keys.len() == MAX_KEYS_PER_STREAM
            || !ledger.take(site, &[peer], 8 * len as u64)
        {
            return None;
        }
        // Either KME's fault spoils the key, whichever end happens to read first.
        let spoils = |fault| ledger.kmes[peer].faults.is_on(fault);
        let maker = if spoils(Fault::RepeatedKeys) || spoils(Fault::ZeroKeys) {
            peer
        } else {
            site
        };
        let bytes = ledger.make_key(maker, len, index);
        let id = if index == 0 {
            ksid.to_string()
        } else {
            format!("{ksid}/{index}")
        };
        ledger.record_drawn(opener, &[joiner], &id, &bytes);
        let delivered = ledger.deliver(site, &bytes);
        let key = Key {
            bytes,
            drawn_at: Instant::now(),
            read: [end == 0, end == 1],
        };
        self.keys.insert(index, key);
        Some(delivered)
    }
}

/// The nearest QoS that a link can give, and whether it is all that was asked.
fn offer(ledger: &Ledger, mut asked: Qos) -> (Qos, bool) {
    let model = &ledger.model;
    let lifetime = u32::try_from(model.key_lifetime.as_secs())
        .unwrap_or(u32::MAX)
        .max(1);
    for (field, default) in [
        (
            &mut asked.chunk_bytes,
            (model.key_bits as u32 / 8).min(MAX_CHUNK_BYTES),
        ),
        (&mut asked.timeout_ms, DEFAULT_TIMEOUT_MS),
        (&mut asked.ttl_s, lifetime),
    ] {
        if *field == 0 {
            *field = default;
        }
    }
    let offered = Qos {
        chunk_bytes: asked.chunk_bytes.min(MAX_CHUNK_BYTES),
        min_bps: asked
            .min_bps
            .min((model.keys_per_second * model.key_bits as f64) as u32),
        mimetype: if asked.mimetype.is_empty() {
            Vec::new()
        } else {
            JSON.to_vec()
        },
        ..asked
    };
    let met = offered == asked;
    (offered, met)
}

/// The site at the other end. `sae://ID` names an SAE; with two sites, other schemes need not.
fn find_peer(ledger: &Ledger, site: SiteIndex, open: &Open) -> Option<SiteIndex> {
    let resolve = |uri: &str, unnamed: Option<SiteIndex>| match uri.split_once("://")? {
        ("sae", id) => ledger.find(&percent_decode_str(id).decode_utf8().ok()?),
        ("", _) | (_, "") => None,
        _ => ledger.find(uri).or(unnamed),
    };
    let source = resolve(&open.source, Some(site))?;
    let destination = resolve(
        &open.destination,
        (ledger.sae_ids.len() == 2).then(|| 1 - site),
    )?;
    // The end that joins may repeat the opener's two URIs, or swap them.
    match (source == site, destination == site) {
        (true, false) => Some(destination),
        (false, true) => Some(source),
        _ => None,
    }
}
