//! The TLS client's first step: the suffix of its hello, and what that reserves.

use qkdkem_hybrid::expansion::Mark;
use qkdkem_hybrid::{Layout, Trailer};

use super::progress::{NO_ID, Progress, Reserved, paper_suffix};
use super::streams;
use crate::context::{Context, Supplied};
use crate::peer::Need;
use crate::site::Site;
use crate::step::Handshake;
use crate::{Error, Flow, Key, Standing, admission};

/// While it waits, it keeps the date for its signature.
type Started<K> = Result<Progress<K, u64>, Error>;

pub(crate) fn start<K: Key>(
    site: &mut Site<K>,
    handshake: &mut Handshake,
    date: u64,
) -> Started<K> {
    let has_trailer = handshake.group.layout == Layout::Trailer;
    let first_peer = handshake.terms.first_peer(&site.cx.config);
    let flow = streams::choose_flow(site, handshake, &first_peer);
    if *handshake.flow.insert(flow) == Flow::Client {
        handshake.set_peer(&site.cx.config, &first_peer)?;
        let mut peer = site.peer(&first_peer)?;
        if !streams::can_draw(&mut peer, handshake) {
            return name_key(site, handshake, None, date);
        }
        // Our own hello is no stranger's.
        let need = Need::of(&handshake.terms, Standing::Proved);
        let wants_fresh = peer.link.issued.is_in_doubt && has_trailer;
        return match peer.draw(handshake.id, need, wants_fresh).transpose() {
            Some(key) => name_key(site, handshake, Some(key.map(Supplied::Key)), date),
            None => Ok(Progress::Waiting(date)),
        };
    }

    let (mut reserved, terms) = (Reserved::nothing(handshake.id), &handshake.terms);
    if has_trailer && !terms.is_fresh && site.cx.config.looks_ahead() {
        reserved.offers = site.offer(handshake.id, terms);
    }
    // Fail now if we could not collect the key, or the server would spend one for nothing.
    if let (true, Err(down)) = (reserved.offers.is_empty(), site.check_any_up(terms)) {
        match has_trailer && !terms.is_fresh {
            true => site.expansion.client.excuse(down, terms, site.cx.now)?,
            false => return Err(down),
        }
    }
    if !has_trailer {
        return Ok(Progress::Started(NO_ID.into(), reserved));
    }

    let mut trailer = Trailer {
        servers: terms.only_peers.iter().map(|it| Mark::of(it)).collect(),
        want: reserved.offers.want,
        offers: reserved.offers.encode(&handshake.digest),
        ..Trailer::default()
    };
    if !terms.is_fresh {
        (site.expansion.client).agree(&mut site.cx, &mut trailer, &handshake.digest, terms);
    }
    reserved.spare = streams::offer(site, handshake, &mut trailer)?;
    site.cx.reports.add_to(&mut trailer);
    let suffix = encode(&site.cx, handshake, trailer, date)?;
    Ok(Progress::Started(suffix, reserved))
}

/// Ends the first step in the client flow, with what was `drawn` if a draw could be tried.
pub(super) fn name_key<K: Key>(
    site: &mut Site<K>,
    handshake: &Handshake,
    drawn: Option<Result<Supplied<K>, Error>>,
    date: u64,
) -> Started<K> {
    let name = handshake.peer.clone().unwrap_or_default();
    let reserved = streams::reserve(&mut site.peer(&name)?, handshake, drawn)?;
    let id = match &reserved.named {
        Some(Supplied::Key(key)) => Some(key.id()),
        Some(Supplied::Stream(stream)) => Some(&stream.name.id),
        _ => None,
    };
    let trailer = Trailer {
        recipient: Some(&name),
        key_id: id.map(|id| &**id),
        streams: reserved.spare.as_ref().map(|_| Vec::new()),
        ..Trailer::default()
    };
    let suffix = match (handshake.group.layout, id) {
        (Layout::Paper, Some(id)) => paper_suffix(id)?,
        (Layout::Paper, None) => paper_suffix(&streams::spare_key(handshake, &name))?,
        (Layout::Trailer, _) => encode(&site.cx, handshake, trailer, date)?,
    };
    Ok(Progress::Started(suffix, reserved))
}

/// Ends a reservation that no reply has used.
pub(crate) fn release<K: Key>(site: &mut Site<K>, reserved: Reserved<K>) {
    site.cx.lookahead.give_back(reserved.offers);
    // The server's KME may have lost the key that it named, and the rest of the pool.
    if let Some(Supplied::Key(key)) = reserved.named
        && let Ok(peer) = site.peer(key.peer())
    {
        peer.link.issued.is_in_doubt = true;
    }
}

fn encode<K>(
    cx: &Context<K>,
    handshake: &Handshake,
    trailer: Trailer<'_>,
    date: u64,
) -> Result<Vec<u8>, Error> {
    let sender = &cx.config.sae_id;
    let mut trailer = Trailer { sender, ..trailer };
    let suffix = match &cx.config.admission_key {
        Some(key) => {
            trailer.is_retransmitted = handshake.terms.retransmits;
            admission::sign(key, trailer, &handshake.digest, date)
        }
        None => trailer.encode(),
    };
    suffix.map_err(Error::Encoding)
}
