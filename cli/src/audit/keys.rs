//! What became of each key, and whether the two ends agree.
//!
//! Each line is kept as a small record. Sorting those by key brings both ends' lines together.

use std::collections::HashMap;
use std::ops::RangeInclusive;
use std::time::Duration;

use anyhow::{Result, bail};
use openssl::sha::sha256;
use qkdkem_supply::audit::{Event, KeyLine, Line};
use qkdkem_supply::{Fate, Origin};
use serde::Serialize;
use uuid::Uuid;

use super::files::{Logs, Place};
use super::findings::{Findings, Kind};
use super::scope::{Scope, Time};

/// How far apart two sites' clocks may be.
const SKEW: Duration = Duration::from_secs(qkdkem_supply::MAX_SKEW);

pub(super) struct Keys {
    sites: Sites,
    /// For each file, the site of its lines that name none.
    unnamed: Vec<Site>,
    /// By their keys' last byte. One list would take twice its size each time that it grows.
    records: [Vec<Record>; 256],
}

/// A position in [`Sites`].
pub(super) type Site = u32;

#[derive(Default)]
struct Sites {
    list: Vec<SiteInfo>,
    positions: HashMap<String, Site>,
}

struct SiteInfo {
    /// Its SAE ID, or else the path of its log.
    name: String,
    /// The site that it has turned out to be, if its lines name none.
    alias: Option<Site>,
    is_named: bool,
    /// The time for which its lines would be there, by any site's clock.
    covered: Option<RangeInclusive<Time>>,
}

/// Ten million of these take 520 MB.
#[derive(Clone, Copy)]
#[repr(Rust, packed(4))]
struct Record {
    /// The key's ID if that is a UUID, and otherwise a hash of it.
    key: u128,
    time: Time,
    place: Place,
    site: Site,
    peer: Site,
    /// Which use of an expanded key it is, and otherwise 0.
    number: u32,
    age_ms: u32,
    is_uuid: bool,
    is_drawn: bool,
    is_server: bool,
    fate: Fate,
}

#[derive(Clone, Copy, Default, Serialize)]
pub(super) struct Figures {
    pub(super) handshakes: u64,
    /// Those whose key, and use of it, the other end has logged too.
    pub(super) both_ends: u64,
    pub(super) fresh: u64,
    pub(super) expanded: u64,
    /// The keys that the expanded handshakes began to use.
    pub(super) expanded_keys: u64,
    pub(super) oldest_key_ms: u32,
    pub(super) expired: u64,
    pub(super) lost: u64,
}

/// One site's figures for one peer and day.
pub(super) struct Day {
    pub(super) site: String,
    pub(super) peer: String,
    pub(super) midnight: Time,
    pub(super) figures: Figures,
}

impl Keys {
    pub(super) fn new(logs: &Logs) -> Self {
        let mut sites = Sites::default();
        let unnamed = logs
            .origins()
            .map(|it| sites.find(&format!("({it})"), false));
        Self {
            unnamed: unnamed.collect(),
            sites,
            records: [const { Vec::new() }; 256],
        }
    }

    /// The site of a line, whose logs then cover its time.
    pub(super) fn site(&mut self, line: &Line<'_>, place: Place) -> Site {
        let (name, unnamed) = (line.site.as_deref(), self.unnamed[place.file as usize]);
        let site = name.map_or(unnamed, |name| self.sites.find(name, true));
        // Other lines may have stood just before or after this one, unless it begins or ends a run.
        let margin = |is_edge| if is_edge { Duration::ZERO } else { SKEW };
        let first = line.time + margin(matches!(line.event, Event::Start(_)));
        let last = line.time - margin(line.event == Event::Stop);
        self.sites.cover(site, first.into()..=last.into());
        if name.is_some() {
            self.sites.list[unnamed as usize].alias.get_or_insert(site);
        }
        site
    }

    pub(super) fn take(
        &mut self,
        site: Site,
        line: &KeyLine<'_>,
        time: Time,
        place: Place,
        findings: &mut Findings<'_>,
    ) {
        let (number, age_ms) = line.expanded.unwrap_or_default();
        if let Some((max_uses, max_age_ms)) = line.limits
            && (number > max_uses || age_ms > max_age_ms)
            && findings.scope.has_peer(&line.peer)
        {
            findings.add(Kind::PastLimits, place, time..=time, || {
                format!(
                    "key {} is past its limits: use {number} of {max_uses}, at {age_ms} of \
                     {max_age_ms} ms",
                    line.id
                )
            });
        }
        let uuid = Uuid::try_parse(&line.id).ok();
        // KMEs differ in the case that they write an ID in.
        let hash = || sha256(line.id.to_ascii_lowercase().as_bytes());
        let hash = || Uuid::from_slice(&hash()[..16]).expect("it has 16 bytes");
        let key = uuid.unwrap_or_else(hash).as_u128();
        self.records[usize::from(key as u8)].push(Record {
            key,
            time,
            place,
            site,
            peer: self.sites.find(&line.peer, true),
            number,
            age_ms,
            is_uuid: uuid.is_some(),
            is_drawn: line.origin == Origin::Drawn,
            is_server: line.is_server,
            fate: line.fate,
        });
    }

    pub(super) fn check(mut self, scope: &Scope, findings: &mut Findings<'_>) -> Result<Vec<Day>> {
        if let Some(peer) = scope.peer.as_ref()
            && !self.sites.positions.contains_key(peer)
        {
            bail!("no line of these logs names {peer:?}; check --peer");
        }
        for records in &mut self.records {
            records.sort_unstable_by_key(|it| it.key);
        }
        self.name_sites();

        let mut days = HashMap::<_, Figures>::new();
        let sites = &self.sites;
        let lists = self.records.iter_mut();
        for key in lists.flat_map(|it| it.chunk_by_mut(Record::has_same_id)) {
            key.sort_unstable_by_key(|it| (it.link(), it.fate != Fate::Used, it.number, it.time));
            check_across_links(key, sites, findings);
            for lines in key.chunk_by(|a, b| a.link() == b.link()) {
                let names = lines[0].link().map(|it| sites.name(it));
                if !names.iter().any(|it| scope.has_peer(it)) {
                    continue;
                }
                check_key(lines, sites, findings, |line, is_first, is_matched| {
                    if scope.has_peer(sites.name(line.peer)) && scope.overlaps(line.span()) {
                        let day = days.entry((line.site, line.peer, { line.time }.midnight()));
                        day.or_default()
                            .add(&Figures::of(line, is_first, is_matched));
                    }
                });
            }
        }
        let day = |((site, peer, midnight), figures)| Day {
            site: sites.name(site).into(),
            peer: sites.name(peer).into(),
            midnight,
            figures,
        };
        Ok(days.into_iter().map(day).collect())
    }

    /// Version 0.2 wrote no site into its lines. But the other end of any key names it as its peer.
    fn name_sites(&mut self) {
        let sites = &mut self.sites;
        let lists = self.records.iter();
        for key in lists.flat_map(|it| it.chunk_by(Record::has_same_id)) {
            let other = key.iter().find(|it| it.is_drawn != key[0].is_drawn);
            let Some(other) = other.filter(|it| it.site != key[0].site) else {
                continue;
            };
            for (line, other) in [(&key[0], other), (other, &key[0])] {
                let site = &mut sites.list[line.site as usize];
                if !site.is_named {
                    site.alias.get_or_insert(other.peer);
                }
            }
        }
        for at in 0..sites.list.len() {
            if let Some((alias, span)) = sites.list[at].alias.zip(sites.list[at].covered.clone()) {
                sites.cover(alias, span);
            }
        }
        for record in self.records.iter_mut().flatten() {
            record.site = sites.list[record.site as usize]
                .alias
                .unwrap_or(record.site);
        }
    }
}

/// Checks that no site has used a key with two peers. `key` is sorted by link.
fn check_across_links(key: &[Record], sites: &Sites, findings: &mut Findings<'_>) {
    // A KME that counts its IDs may well mean another key by the same one on another link.
    let is_unique = key[0].is_uuid && Uuid::from_u128(key[0].key).get_version_num() != 0;
    if !is_unique || key[0].link() == key[key.len() - 1].link() {
        return;
    }
    let mut latest = HashMap::new();
    for line in key.iter().filter(|it| it.fate == Fate::Used) {
        let is_in_scope = |it: &Record| findings.scope.has_peer(sites.name(it.peer));
        if let Some(before) = latest.insert(line.site, line)
            && before.peer != line.peer
            && (is_in_scope(line) || is_in_scope(before))
        {
            let (places, times) = ([line.place, before.place], [line.time, before.time]);
            findings.add_pair(Kind::UsedTwice, places, times, |other| {
                format!(
                    "{} was used with two peers: here and at {other}",
                    before.describe()
                )
            });
        }
    }
}

/// Checks all lines of one key on one link, with its uses first and in their order. `count` gets each line,
/// whether it is the key's first use at its end, and whether the other end has that use too.
fn check_key(
    lines: &[Record],
    sites: &Sites,
    findings: &mut Findings<'_>,
    mut count: impl FnMut(&Record, bool, bool),
) {
    let (uses, dropped) = lines.split_at(lines.partition_point(|it| it.fate == Fate::Used));
    dropped.iter().for_each(|it| count(it, false, false));
    // The latest use that was seen at each end.
    let mut before: [Option<&Record>; 2] = [None; 2];
    for handshake in uses.chunk_by(|a, b| a.number == b.number) {
        let is_matched = handshake.iter().any(|it| it.end() != handshake[0].end());
        for line in handshake {
            let before = before[line.end()].replace(line);
            count(line, before.is_none(), is_matched);
            if let Some(before) = before.filter(|it| it.number == 0 || it.number == line.number) {
                let (places, times) = ([line.place, before.place], [line.time, before.time]);
                findings.add_pair(Kind::UsedTwice, places, times, |other| {
                    format!("{} was used twice: here and at {other}", before.describe())
                });
            }
            if !is_matched {
                check_lone_use(line, sites, findings);
            }
        }
    }
}

fn check_lone_use(line: &Record, sites: &Sites, findings: &mut Findings<'_>) {
    let peer = &sites.list[line.peer as usize];
    let Some(covered) = &peer.covered else { return };
    let (kind, why) = if !covered.contains(&{ line.time }) {
        (Kind::Uncovered, "whose logs do not cover this time")
    } else if line.is_server {
        // A server spends its key before the client has finished.
        (Kind::Unfinished, "whose client gave up, or was a stranger")
    } else {
        (Kind::Mismatch, "whose logs cover this time")
    };
    findings.add(kind, line.place, line.span(), || {
        let (key, peer) = (line.describe(), &peer.name);
        format!("{key} has no handshake at {peer:?}, {why}")
    });
}

impl Record {
    fn has_same_id(&self, other: &Self) -> bool {
        ({ self.key }) == { other.key }
    }

    fn link(&self) -> [Site; 2] {
        [self.site.min(self.peer), self.site.max(self.peer)]
    }

    /// Which end of its link wrote it. A site that is its own peer is both.
    fn end(&self) -> usize {
        match self.site == self.peer {
            true => self.is_drawn.into(),
            false => (self.site < self.peer).into(),
        }
    }

    fn span(&self) -> RangeInclusive<Time> {
        self.time..=self.time
    }

    fn describe(&self) -> String {
        let key = match self.is_uuid {
            true => format!("key {}", Uuid::from_u128(self.key)),
            false => "key".into(),
        };
        match self.number {
            0 => format!("the fresh {key}"),
            number => format!("use {number} of the expanded {key}"),
        }
    }
}

impl Figures {
    fn of(line: &Record, is_first: bool, is_matched: bool) -> Self {
        let (is_used, is_expanded) = (line.fate == Fate::Used, line.number > 0);
        Self {
            handshakes: is_used.into(),
            both_ends: is_matched.into(),
            fresh: (is_used && !is_expanded).into(),
            expanded: (is_used && is_expanded).into(),
            expanded_keys: (is_first && is_expanded).into(),
            oldest_key_ms: line.age_ms,
            expired: (line.fate == Fate::Expired).into(),
            lost: (line.fate == Fate::Lost).into(),
        }
    }

    pub(super) fn add(&mut self, other: &Self) {
        self.handshakes += other.handshakes;
        self.both_ends += other.both_ends;
        self.fresh += other.fresh;
        self.expanded += other.expanded;
        self.expanded_keys += other.expanded_keys;
        self.oldest_key_ms = self.oldest_key_ms.max(other.oldest_key_ms);
        self.expired += other.expired;
        self.lost += other.lost;
    }
}

impl Sites {
    fn find(&mut self, name: &str, is_named: bool) -> Site {
        if let Some(site) = self.positions.get(name) {
            return *site;
        }
        let site = self.list.len() as Site;
        self.positions.insert(name.into(), site);
        self.list.push(SiteInfo {
            name: name.into(),
            alias: None,
            is_named,
            covered: None,
        });
        site
    }

    fn name(&self, site: Site) -> &str {
        &self.list[site as usize].name
    }

    fn cover(&mut self, site: Site, span: RangeInclusive<Time>) {
        let covered = self.list[site as usize].covered.get_or_insert(span.clone());
        *covered = *covered.start().min(span.start())..=*covered.end().max(span.end());
    }
}
