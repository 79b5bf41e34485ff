//! The TLS client's second step: the key for the server's reply.

use std::mem::take;

use qkdkem_hybrid::trailer::TrailerError;
use qkdkem_hybrid::{Layout, Trailer};

use super::progress::{NO_ID, Reserved, Step, Stepped, named_in_paper, wait};
use crate::context::Supplied;
use crate::ledger::{Held, Input};
use crate::link::{Named, Purpose, Spare, key_id};
use crate::lookahead::Offers;
use crate::site::Site;
use crate::step::Handshake;
use crate::{Error, Flow, Result, Standing};

/// Takes from `reserved` what the reply uses. The caller releases the rest.
pub(crate) fn finish(
    site: &mut Site,
    handshake: &mut Handshake,
    reserved: &mut Reserved,
    (hello, reply): (&[u8], &[u8]),
) -> Stepped {
    // A key that the hello named is of no further use, whatever the reply is.
    let ours = reserved.named.take();
    if handshake.group.layout == Layout::Paper {
        let config = &site.cx.config;
        handshake.set_peer(config, &handshake.terms.first_peer(config))?;
        let flow = *handshake.flow.insert(Flow::of(hello != NO_ID));
        let purpose = Purpose::Step(handshake.id);
        let mut step = Step::new(site, handshake)?;
        let named = match flow {
            Flow::Server => named_in_paper(reply)?.ok_or(Error::NoKeyNamed)?,
            // Version 0.1.0 of the reference echoes zeros.
            _ if reply != hello && reply != NO_ID => return Err(Error::OtherKeyNamed),
            _ if reserved.spare.is_some() => named_in_paper(hello)?.ok_or(Error::NoKeyNamed)?,
            _ => match step.own_key(ours)? {
                Some(key) => return use_key(step, Ok(key)),
                None => return wait(Box::new(use_key)),
            },
        };
        step.collect(named, purpose)?;
        return wait(Box::new(use_key));
    }

    let (sent, got) = (Trailer::decode(hello)?, Trailer::decode(reply)?);
    let id = got.key_id.ok_or(TrailerError::Missing("key ID"))?;
    got.key_tag.ok_or(TrailerError::Missing("key tag"))?;
    let peer = handshake.set_peer(&site.cx.config, got.sender)?;
    let has_drawn = *handshake.flow.insert(Flow::of(sent.recipient.is_some())) == Flow::Client;
    if got.grant.is_some() && sent.agreement.is_none() {
        return Err(Error::ExpansionRefused(peer));
    }
    let purpose = Purpose::Reply(handshake.id, got.store);
    let mut step = Step::new(site, handshake)?;
    let is_spare = reserved.spare.is_some() && *key_id(step.spare(), 0) == *id;
    if has_drawn && (sent.recipient != Some(got.sender) || !is_spare && sent.key_id != Some(id)) {
        return Err(Error::OtherKeyNamed);
    }
    let offer = reserved.offers.split_off(got.store.map(|it| (peer, it)));
    let supplied = if has_drawn && !is_spare {
        step.own_key(ours)
    } else if got.grant.is_some() || offer.key().is_some_and(|key| **key.id() == *id) {
        Ok(Some(Supplied::Retry))
    } else {
        (step.collect(Named::Spelled(id.into()), purpose)).map(|()| None)
    };
    let check = Check {
        shares: [hello.to_vec(), reply.to_vec()],
        offer,
        _spare: reserved.spare.take(),
    };
    match supplied.transpose() {
        Some(supplied) => check.resume(step, supplied),
        None => wait(Box::new(|step, supplied| check.resume(step, supplied))),
    }
}

/// The paper's groups have nothing to verify.
fn use_key(step: Step<'_>, key: Result<Supplied>) -> Stepped {
    let input = step.spend(key?.into_key()?)?;
    step.keyed(Vec::new(), input)
}

/// A hello and its reply in a triple hybrid. Anyone may have sent the reply, so nothing in it is
/// acted on until the key has been found and the tag verified.
struct Check {
    shares: [Vec<u8>; 2],
    /// The key that was offered to this server's store, and the spare stream that it may keep.
    offer: Offers,
    _spare: Option<Spare>,
}

impl Check {
    fn resume(mut self, mut step: Step<'_>, supplied: Result<Supplied>) -> Stepped {
        let input = supplied.and_then(|it| self.verify(&mut step, it.into_key().ok()));
        step.peer.cx.lookahead.give_back(take(&mut self.offer));
        if let Err(Error::KeyMismatch(_, id)) = &input {
            step.peer.link.source.streams.distrust(id);
        }
        match input? {
            Some(input) => step.keyed(Vec::new(), input),
            None => wait(Box::new(|step, supplied| self.resume(step, supplied))),
        }
    }

    /// The input from the key that was `fetched` or from one that is held. `None` if it must wait.
    fn verify(&mut self, step: &mut Step<'_>, fetched: Option<Held>) -> Result<Option<Input>> {
        let [hello, reply] = &self.shares;
        let (sent, got) = (Trailer::decode(hello)?, Trailer::decode(reply)?);
        let input = match &got.grant {
            Some(grant) => {
                (step.expansion.client).accept(&mut step.peer, step.handshake, (&got, grant))?
            }
            None => Some(verify_fresh(step, (&sent, &got), &mut self.offer, fetched)?),
        };
        if input.is_some() {
            step.handshake.standing = Standing::Proved;
            step.keep_spare(&got);
        }
        Ok(input)
    }
}

fn verify_fresh(
    step: &mut Step<'_>,
    (sent, got): (&Trailer<'_>, &Trailer<'_>),
    offer: &mut Offers,
    mut key: Option<Held>,
) -> Result<Input> {
    let (peer, digest) = (&mut step.peer, &step.handshake.digest);
    let held = key.as_ref().or(offer.key()).ok_or(Error::ReservationGone)?;
    if Some(held.key.tag(digest)) != got.key_tag {
        return Err(Error::KeyMismatch(held.peer().clone(), held.id().clone()));
    }

    let server = (held.peer().clone(), got.store);
    (peer.cx.reports).answered(&server, sent, || held.key.loss_proof(digest));
    if step.handshake.flow == Some(Flow::Client) {
        peer.link.issued.is_in_doubt = false;
        if let Some(age) = peer.link.issued.age_of(&got.missing) {
            peer.link.keys_lost_at_peer(peer.cx, age);
        }
    } else if let Some(store) = got.store {
        // Announced keys beyond those that we asked for are ignored, since each costs a lookup.
        let ours = sent.offers.iter().find(|it| it.store == store);
        let asked = ours.map_or(sent.want.into(), |offer| offer.want.into());
        let announced = &got.announced[..got.announced.len().min(asked)];
        key = key.or(peer.collect_ahead(store, announced, take(offer)));
    }
    step.spend(key.ok_or(Error::ReservationGone)?)
}
