//! The TLS client's first step: the suffix of its hello, and what that reserves.

use qkdkem_hybrid::expansion::Mark;
use qkdkem_hybrid::{Layout, Trailer};

use super::progress::{NO_ID, Progress, Reserved, Step, Stepped, paper_suffix, wait};
use super::streams;
use crate::context::{Context, Supplied};
use crate::site::Site;
use crate::step::Handshake;
use crate::{Error, Flow, Result, Standing, admission};

pub(crate) fn start(site: &mut Site, handshake: &mut Handshake, date: u64) -> Stepped {
    let has_trailer = handshake.group.layout == Layout::Trailer;
    let first_peer = handshake.terms.first_peer(&site.cx.config);
    let flow = streams::choose_flow(&mut site.cx, handshake, &first_peer);
    if *handshake.flow.insert(flow) == Flow::Client {
        handshake.set_peer(&site.cx.config, &first_peer)?;
        let mut step = Step::new(site, handshake)?;
        if !step.can_draw() {
            return name_key(step, None, date);
        }
        // Our own hello is no stranger's.
        let (id, need) = (step.handshake.id, step.need(Standing::Proved));
        let wants_fresh = step.peer.link.issued.is_in_doubt && has_trailer;
        return match step.peer.draw(id, need, wants_fresh).transpose() {
            Some(key) => name_key(step, Some(key.map(Supplied::Key)), date),
            None => wait(Box::new(move |step, it| name_key(step, Some(it), date))),
        };
    }

    let (mut reserved, terms) = (Reserved::default(), &handshake.terms);
    let may_hold_keys = has_trailer && !terms.is_fresh;
    if may_hold_keys && site.cx.config.looks_ahead() {
        reserved.offers = site.offer(handshake.id, terms);
    }
    // Fail now if we could not collect the key, or the server would spend one for nothing.
    if let (true, Err(down)) = (reserved.offers.is_empty(), site.check_any_up(terms)) {
        match may_hold_keys {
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
    if may_hold_keys {
        (site.expansion.client).agree(&mut site.cx, &mut trailer, handshake);
    }
    reserved.spare = streams::offer(site, handshake, &mut trailer)?;
    site.cx.reports.add_to(&mut trailer);
    let suffix = encode(&site.cx, handshake, trailer, date)?;
    Ok(Progress::Started(suffix, reserved))
}

/// Ends the first step in the client flow, with what was `drawn` if a draw could be tried.
fn name_key(mut step: Step<'_>, drawn: Option<Result<Supplied>>, date: u64) -> Stepped {
    let reserved = step.reserve(drawn)?;
    let id = match &reserved.named {
        Some(Supplied::Key(key)) => Some(key.id()),
        Some(Supplied::Stream(stream)) => Some(&stream.name.id),
        _ => None,
    };
    let trailer = Trailer {
        recipient: Some(&step.peer.link.name),
        key_id: id.map(|id| &**id),
        streams: reserved.spare.as_ref().map(|_| Vec::new()),
        ..Trailer::default()
    };
    let suffix = match (step.handshake.group.layout, id) {
        (Layout::Paper, Some(id)) => paper_suffix(id)?,
        (Layout::Paper, None) => step.spare().as_bytes().to_vec(),
        (Layout::Trailer, _) => encode(step.peer.cx, step.handshake, trailer, date)?,
    };
    Ok(Progress::Started(suffix, reserved))
}

fn encode(cx: &Context, step: &Handshake, hello: Trailer<'_>, date: u64) -> Result<Vec<u8>> {
    let sender = &cx.config.sae_id;
    let mut hello = Trailer { sender, ..hello };
    let suffix = match &cx.config.admission_key {
        Some(key) => {
            hello.is_retransmitted = step.terms.retransmits;
            admission::sign(key, hello, &step.digest, date)
        }
        None => hello.encode(),
    };
    suffix.map_err(Error::Encoding)
}
