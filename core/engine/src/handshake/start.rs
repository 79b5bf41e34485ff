//! The TLS client's first step: the suffix of its hello, and what that reserves.

use std::cmp::Reverse;
use std::time::Duration;

use qkdkem_hybrid::expansion::Mark;
use qkdkem_hybrid::trailer::{MAX_STREAMS, Position};
use qkdkem_hybrid::{Layout, ShareDigest, Trailer};
use uuid::Uuid;

use super::{Handshake, NO_ID, Progress, Step, paper_suffix};
use crate::context::Supplied;
use crate::link::{Spare, key_id};
use crate::lookahead::Offers;
use crate::site::Site;
use crate::{Cause, Error, Flow, Key, Name, admission};

/// A spare stream that may not be needed is opened once its hello has gone unanswered for this long.
const SPARE_DELAY: Duration = Duration::from_millis(250);

/// What a hello holds until the server answers.
pub(crate) struct Reserved<K> {
    /// In the client flow, the key or the stream that it names.
    pub(super) named: Option<Supplied<K>>,
    pub(super) offers: Offers<K>,
    pub(super) spare: Option<Spare>,
}

pub(crate) fn start<K: Key>(
    site: &mut Site<K>,
    handshake: &mut Handshake,
    date: u64,
) -> Result<Progress<K>, Error> {
    let config = &site.cx.config;
    let has_trailer = handshake.group.layout == Layout::Trailer;
    let first_peer = handshake.terms.first_peer(config);
    let keeps_streams = config.kme_of(&first_peer).keeps_streams();
    // The paper's layout has no room to offer a stream, so it must name one.
    let flow = if keeps_streams && !has_trailer {
        Flow::Client
    } else {
        config.flow
    };
    if keeps_streams && !has_trailer {
        // This layout has no digest, so the spare gets a random ID.
        handshake.digest = ShareDigest(site.cx.random());
    }
    let config = &site.cx.config;
    if *handshake.flow.insert(flow) == Flow::Client {
        let name = handshake.set_peer(config, &first_peer)?;
        let mut peer = site.peer(&name)?;
        let (pool, now) = (&peer.link.pool, peer.cx.now);
        let may_draw = !keeps_streams
            || has_trailer && peer.link.streams.use_for_draw(None, pool.waiting(), now);
        let key = match may_draw {
            true => peer.draw(handshake.id, pool.is_in_doubt && has_trailer),
            false => Err(Error::StreamGone(name)),
        };
        return match key.transpose() {
            Some(key) => name_key(site, handshake, key.map(Supplied::Key), date),
            None => Ok(Progress::Waiting(Step::Start { date })),
        };
    }

    let (mut reserved, terms) = (Reserved::nothing(handshake), &handshake.terms);
    if has_trailer && config.looks_ahead() {
        reserved.offers = site.offer(handshake.id, terms);
    }
    // Fail now if we could not collect the key, or the server would spend one for nothing.
    if let (true, Err(down)) = (reserved.offers.is_empty(), site.check_any_up(terms)) {
        match has_trailer {
            true => site.cx.expansion.excuse(down, terms, site.cx.now)?,
            false => return Err(down),
        }
    }
    if !has_trailer {
        return Ok(reserved.with_suffix(NO_ID.into()));
    }

    let mut trailer = Trailer {
        servers: terms.only_peers.iter().map(|it| Mark::of(it)).collect(),
        ..Trailer::default()
    };
    site.cx.agree(&mut trailer, &handshake.digest, terms);
    let peers = site.cx.with_streams(terms);
    if !peers.is_empty() {
        let streams = trailer.streams.insert(positions(site, &peers));
        let is_needed =
            streams.is_empty() && (site.cx.config.peers.len() == 1 || terms.only_peers.len() == 1);
        reserved.spare = Some(offer_spare(site, handshake, &peers, is_needed)?);
    }

    trailer.want = reserved.offers.want;
    trailer.offers = reserved.offers.encode(&handshake.digest);
    site.cx.reports.add_to(&mut trailer);
    let suffix = encode(site, handshake, trailer, date)?;
    Ok(reserved.with_suffix(suffix))
}

/// Ends the first step in the client flow. Where a kept stream has no key, the spare one serves.
pub(crate) fn name_key<K: Key>(
    site: &mut Site<K>,
    handshake: &Handshake,
    drawn: Result<Supplied<K>, Error>,
    date: u64,
) -> Result<Progress<K>, Error> {
    let name = handshake.peer.clone().unwrap_or_default();
    let keeps_streams = site.cx.config.kme_of(&name).keeps_streams();
    let mut reserved = Reserved::nothing(handshake);
    match drawn {
        Err(Error::StreamGone(_)) if keeps_streams => site.peer(&name)?.pay(1)?,
        // A KME also reports "empty" for a stream that the server has closed, so try the spare.
        Err(Error::Kme(failure)) if keeps_streams && failure.cause == Cause::Empty => {
            site.peer(&name)?.pay(1)?;
        }
        drawn => reserved.named = Some(drawn?),
    }
    let id = match &reserved.named {
        Some(Supplied::Key(key)) => Some(key.id()),
        Some(Supplied::Stream(stream)) => Some(&stream.name.id),
        _ => None,
    };
    if keeps_streams {
        reserved.spare = Some(offer_spare(
            site,
            handshake,
            std::slice::from_ref(&name),
            id.is_none(),
        )?);
    }
    let trailer = Trailer {
        recipient: Some(&name),
        key_id: id.map(|id| &**id),
        streams: keeps_streams.then(Vec::new),
        ..Trailer::default()
    };
    let suffix = match handshake.group.layout {
        Layout::Paper => paper_suffix(id.unwrap_or(&key_id(handshake.spare_for(&name), 0)))?,
        Layout::Trailer => encode(site, handshake, trailer, date)?,
    };
    Ok(reserved.with_suffix(suffix))
}

/// Ends a reservation that no reply has used.
pub(crate) fn release<K: Key>(site: &mut Site<K>, reserved: Reserved<K>) {
    site.cx.lookahead.give_back(reserved.offers);
    if let Some(Supplied::Key(key)) = reserved.named
        && let Ok(peer) = site.peer(key.peer())
    {
        peer.link.pool.doubt(peer.cx.now);
    }
}

/// The kept streams that this end collects from, with the latest in use first.
fn positions<K: Key>(site: &Site<K>, peers: &[Name]) -> Vec<Position> {
    let kmes = site
        .kmes
        .values()
        .filter(|kme| kme.device.config.keeps_streams());
    let links = kmes.flat_map(|kme| peers.iter().filter_map(|name| kme.links.get(name)));
    let mut all: Vec<_> = links.flat_map(|link| link.streams.positions()).collect();
    all.sort_by_key(|(last_used, _)| Reverse(*last_used));
    all.into_iter()
        .take(MAX_STREAMS)
        .map(|(_, position)| position)
        .collect()
}

fn offer_spare<K: Key>(
    site: &mut Site<K>,
    handshake: &Handshake,
    peers: &[Name],
    is_needed: bool,
) -> Result<Spare, Error> {
    let (spare, now) = (Spare::default(), site.cx.now);
    let due = if is_needed { now } else { now + SPARE_DELAY };
    for name in peers {
        let id = handshake.spare_for(name);
        site.peer(name)?
            .link
            .streams
            .add(id, spare.role(), None, due, now);
    }
    Ok(spare)
}

fn encode<K>(
    site: &Site<K>,
    handshake: &Handshake,
    trailer: Trailer<'_>,
    date: u64,
) -> Result<Vec<u8>, Error> {
    let sender = &site.cx.config.sae_id;
    let mut trailer = Trailer { sender, ..trailer };
    let suffix = match &site.cx.config.admission_key {
        Some(key) => {
            trailer.is_retransmitted = handshake.terms.retransmits;
            admission::sign(key, trailer, &handshake.digest, date)
        }
        None => trailer.encode(),
    };
    suffix.map_err(Error::Encoding)
}

impl<K: Key> Reserved<K> {
    pub(crate) fn nothing(handshake: &Handshake) -> Self {
        Self {
            named: None,
            offers: Offers::none(handshake.id),
            spare: None,
        }
    }

    fn with_suffix(self, suffix: Vec<u8>) -> Progress<K> {
        let is_empty = self.named.is_none() && self.offers.is_empty() && self.spare.is_none();
        Progress::Started(suffix, (!is_empty).then_some(self))
    }
}

impl Handshake {
    /// The stream that this handshake's hello offers to a server.
    pub(super) fn spare_for(&self, server: &str) -> Uuid {
        Uuid::from_bytes(self.digest.spare_stream(server))
    }
}
