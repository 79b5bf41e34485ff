//! The TLS client's second step: the key for the server's reply.

use qkdkem_hybrid::trailer::TrailerError;
use qkdkem_hybrid::{Layout, Trailer};

use super::progress::{NO_ID, Progress, Reserved, Step, Stepped, named_in_paper, wait};
use crate::context::Supplied;
use crate::ledger::Held;
use crate::link::{Named, Purpose, key_id};
use crate::lookahead::Offers;
use crate::site::Site;
use crate::step::Handshake;
use crate::{Error, Flow, Standing};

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
            _ => return step.own_key(ours)?.map_or_else(wait_for_key, keyed),
        };
        step.collect(named, purpose)?;
        return wait_for_key();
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
        let named = Named::Spelled(id.into());
        step.collect(named, purpose).map(|()| None)
    };
    let check = Check {
        hello: hello.to_vec(),
        reply: reply.to_vec(),
        reserved: Reserved {
            offers: offer,
            spare: reserved.spare.take(),
            named: None,
        },
    };
    match supplied.transpose() {
        Some(supplied) => check.verify(step, supplied),
        None => check.wait(),
    }
}

fn keyed(key: Supplied) -> Stepped {
    Ok(Progress::Keyed(Vec::new(), key.into_key()?))
}

fn wait_for_key() -> Stepped {
    wait(Box::new(|_, key| keyed(key?)))
}

/// A reply in a triple hybrid. Anyone may have sent it, so nothing in it is acted on until the key
/// has been found and the tag verified.
struct Check {
    hello: Vec<u8>,
    reply: Vec<u8>,
    /// The key that was offered to this server's store, and the spare stream that it may keep.
    reserved: Reserved,
}

impl Check {
    fn wait(self) -> Stepped {
        wait(Box::new(|step, supplied| self.verify(step, supplied)))
    }

    /// Ends the step with the key that is `supplied`, or else with one that is held.
    fn verify(mut self, mut step: Step<'_>, supplied: Result<Supplied, Error>) -> Stepped {
        let (sent, got) = (Trailer::decode(&self.hello)?, Trailer::decode(&self.reply)?);
        let (mut offer, client) = (
            std::mem::take(&mut self.reserved.offers),
            &mut step.expansion.client,
        );
        let progress = match (supplied, got.grant) {
            (Err(error), _) => Err(error),
            (Ok(_), Some(grant)) => {
                let input = client.accept(&mut step.peer, step.handshake, (&got, &grant));
                input.map(|it| it.map(|input| Progress::Expanded(Vec::new(), input)))
            }
            (Ok(supplied), None) => {
                let key = step.verify_fresh((&sent, &got), &mut offer, supplied.into_key().ok());
                key.map(|key| Some(Progress::Keyed(Vec::new(), key)))
            }
        };
        step.peer.cx.lookahead.give_back(offer);
        if let Err(Error::KeyMismatch(_, id)) = &progress {
            step.peer.link.source.streams.distrust(id);
        }
        let Some(progress) = progress? else {
            return self.wait();
        };
        step.handshake.standing = Standing::Proved;
        step.keep_spare(&got);
        Ok(progress)
    }
}

impl Step<'_> {
    fn verify_fresh(
        &mut self,
        (sent, got): (&Trailer<'_>, &Trailer<'_>),
        offer: &mut Offers,
        fetched: Option<Held>,
    ) -> Result<Held, Error> {
        let (name, digest) = (self.peer.link.name.clone(), self.handshake.digest);
        let key = fetched.as_ref().or(offer.key());
        let key = key.ok_or(Error::ReservationGone)?;
        if Some(key.key.tag(&digest)) != got.key_tag {
            return Err(Error::KeyMismatch(name, key.id().clone()));
        }

        let proof = || key.key.loss_proof(&digest);
        self.peer
            .cx
            .reports
            .answered(&(name, got.store), sent, proof);
        let (link, mut offered) = (&mut *self.peer.link, None);
        if self.handshake.flow == Some(Flow::Client) {
            link.issued.is_in_doubt = false;
            if let Some(age) = link.issued.age_of(&got.missing) {
                link.keys_lost_at_peer(self.peer.cx, age);
            }
        } else if let Some(store) = got.store {
            // Announced keys beyond those that we asked for are ignored, since each costs a lookup.
            let ours = sent.offers.iter().find(|it| it.store == store);
            let asked = ours.map_or(sent.want.into(), |offer| offer.want.into());
            let announced = &got.announced[..got.announced.len().min(asked)];
            offered = self
                .peer
                .collect_ahead(store, announced, std::mem::take(offer));
        }
        fetched.or(offered).ok_or(Error::ReservationGone)
    }
}
