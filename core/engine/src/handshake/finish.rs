//! The TLS client's second step: the key for the server's reply.

use qkdkem_hybrid::expansion::Grant;
use qkdkem_hybrid::trailer::{Position, TAG_LEN, TrailerError};
use qkdkem_hybrid::{Layout, Trailer};
use uuid::Uuid;

use super::progress::{NO_ID, Progress, Reserved, named_in_paper};
use super::streams;
use crate::context::Supplied;
use crate::expansion::Granted;
use crate::ledger::Held;
use crate::link::{Named, Purpose, Spare, key_id};
use crate::lookahead::{Offers, Store};
use crate::loss::{Said, Server};
use crate::site::Site;
use crate::step::Handshake;
use crate::{Error, Flow, Hello, Key, KeyId, Standing};

type Finished<K> = Result<Progress<K, Check<K>>, Error>;

/// What a reply in a triple hybrid says. Anyone may have sent it, so none of this is acted on
/// until the key has been found and the tag verified.
pub(crate) struct Check<K>(Option<Box<Unverified<K>>>);

struct Unverified<K> {
    id: KeyId,
    tag: [u8; TAG_LEN],
    server: Server,
    /// The key that was offered to this server's store.
    offer: Offers<K>,
    announced: Vec<KeyId>,
    grant: Option<Grant>,
    /// What it says of streams, and the spare one that it may keep.
    streams: Option<Vec<Position>>,
    _spare: Option<Spare>,
    /// What the hello, and the reply, say of lost keys.
    we_said: Said,
    they_said: Said,
}

/// Takes from `reserved` what the reply uses. The caller releases the rest.
pub(crate) fn finish<K: Key>(
    site: &mut Site<K>,
    handshake: &mut Handshake,
    hello: Hello<'_>,
    reserved: &mut Reserved<K>,
    reply: &[u8],
) -> Finished<K> {
    // A key that the hello named is of no further use, whatever the reply is.
    let ours = reserved.named.take();
    let collect = |site: &mut Site<K>, handshake: &Handshake, named, store| {
        let purpose = Purpose::Reply {
            handshake: handshake.id,
            can_report: handshake.group.layout == Layout::Trailer,
            store,
        };
        let mut peer = site.peer(&handshake.peer.clone().unwrap_or_default())?;
        peer.collect(named, purpose, handshake.deadline())
    };
    if hello.group.layout == Layout::Paper {
        let config = &site.cx.config;
        handshake.set_peer(config, &handshake.terms.first_peer(config))?;
        let flow = if hello.suffix == NO_ID {
            Flow::Server
        } else {
            Flow::Client
        };
        let named = match *handshake.flow.insert(flow) {
            Flow::Server => named_in_paper(reply)?.ok_or(Error::NoKeyNamed)?,
            // Version 0.1.0 of the reference echoes zeros.
            _ if reply != hello.suffix && reply != NO_ID => return Err(Error::OtherKeyNamed),
            _ if reserved.spare.is_some()
                && let Ok(spare) = Uuid::from_slice(hello.suffix) =>
            {
                Named::Spelled(key_id(spare, 0))
            }
            _ => return use_own_key(site, handshake, ours, Check(None)),
        };
        collect(site, handshake, named, None)?;
        return Ok(Progress::Waiting(Check(None)));
    }

    let sent = Trailer::decode(hello.suffix)?;
    let reply = Trailer::decode(reply)?;
    let id = reply.key_id.ok_or(TrailerError::Missing("key ID"))?;
    let tag = reply.key_tag.ok_or(TrailerError::Missing("key tag"))?;
    let peer = handshake.set_peer(&site.cx.config, reply.sender)?;
    let flow = *handshake.flow.insert(if sent.recipient.is_some() {
        Flow::Client
    } else {
        Flow::Server
    });
    let grant = reply.grant;
    if grant.is_some() && sent.agreement.is_none() {
        return Err(Error::ExpansionRefused(peer));
    }
    // Announced keys beyond those that the hello asked for are ignored, since each costs a lookup.
    let offered = sent
        .offers
        .iter()
        .find(|offer| Some(offer.store) == reply.store);
    let asked = offered.map_or(sent.want.into(), |offer| offer.want.into());
    let announced = reply.announced.iter().take(grant.map_or(asked, |_| 1));
    let mut unverified = Box::new(Unverified {
        id: id.into(),
        tag,
        server: (peer.clone(), reply.store),
        offer: Offers::none(handshake.id),
        announced: announced.map(|id| (*id).into()).collect(),
        grant,
        streams: reply.streams.clone(),
        _spare: reserved.spare.clone(),
        we_said: Said::from(&sent),
        they_said: Said::from(&reply),
    });
    if flow == Flow::Client {
        let is_spare = reserved.spare.is_some() && *streams::spare_key(handshake, &peer) == *id;
        match sent.recipient == Some(reply.sender) {
            true if is_spare => {}
            true if sent.key_id == Some(id) => {
                return use_own_key(site, handshake, ours, Check(Some(unverified)));
            }
            _ => return Err(Error::OtherKeyNamed),
        }
    }
    if grant.is_some() {
        return Check(Some(unverified)).verify(site, handshake, None);
    }

    let store = unverified.store();
    let held = reserved.offers.key_for(store.as_ref());
    let is_held = held.is_some_and(|key| **key.id() == *id);
    if !is_held {
        collect(site, handshake, Named::Spelled(id.into()), reply.store)?;
    }
    unverified.offer = reserved.offers.split_off(store.as_ref());
    match is_held {
        true => Check(Some(unverified)).verify(site, handshake, None),
        false => Ok(Progress::Waiting(Check(Some(unverified)))),
    }
}

/// The client flow's key: the one that the hello named, whose ID the server has echoed.
fn use_own_key<K: Key>(
    site: &mut Site<K>,
    handshake: &mut Handshake,
    named: Option<Supplied<K>>,
    check: Check<K>,
) -> Finished<K> {
    match named {
        Some(Supplied::Key(key)) => check.verify(site, handshake, Some(key)),
        Some(Supplied::Stream(stream)) => {
            let mut peer = site.peer(&stream.name.peer.clone())?;
            peer.read(stream, handshake.id, handshake.deadline())?;
            Ok(Progress::Waiting(check))
        }
        _ => Err(Error::ReservationGone),
    }
}

impl<K: Key> Check<K> {
    /// Goes on with what the step has waited for.
    pub(super) fn resume(
        self,
        site: &mut Site<K>,
        handshake: &mut Handshake,
        supplied: Result<Supplied<K>, Error>,
    ) -> Finished<K> {
        let peer = handshake.peer.clone().unwrap_or_default();
        match supplied {
            Ok(Supplied::Key(key)) => self.verify(site, handshake, Some(key)),
            Ok(Supplied::Retry) => self.verify(site, handshake, None),
            other => {
                self.discard(site);
                Err(other.err().unwrap_or(Error::Reconfigured(peer)))
            }
        }
    }

    /// Ends the step with a key that was `fetched`, or else with one that is held.
    fn verify(
        self,
        site: &mut Site<K>,
        handshake: &mut Handshake,
        fetched: Option<Held<K>>,
    ) -> Finished<K> {
        let Some(reply) = self.0 else {
            let key = fetched.ok_or(Error::ReservationGone)?;
            return Ok(Progress::Keyed(Vec::new(), key));
        };
        let (name, id) = (reply.server.0.clone(), reply.id.clone());
        let progress = match reply.grant {
            Some(grant) => reply.verify_expanded(site, handshake, grant),
            None => reply.verify_fresh(site, handshake, fetched),
        };
        match progress {
            Ok(Progress::Keyed(..) | Progress::Expanded(..)) => {
                handshake.standing = Standing::Proved
            }
            Err(Error::KeyMismatch { .. }) => {
                let peer = site.peer(&name)?;
                if let Some(streams) = peer.link.source.kept_mut() {
                    streams.distrust(peer.cx, &id);
                }
            }
            _ => {}
        }
        progress
    }

    /// The key was not found, so the reply counts for nothing.
    pub(crate) fn discard(self, site: &mut Site<K>) {
        if let Some(reply) = self.0 {
            site.cx.lookahead.give_back(reply.offer);
        }
    }
}

impl<K: Key> Unverified<K> {
    fn verify_fresh(
        self: Box<Self>,
        site: &mut Site<K>,
        handshake: &Handshake,
        fetched: Option<Held<K>>,
    ) -> Finished<K> {
        let (digest, store) = (&handshake.digest, self.store());
        let key = fetched.as_ref().or(self.offer.key_for(store.as_ref()));
        let key = key.ok_or(Error::ReservationGone)?;
        if key.key.tag(digest) != self.tag {
            site.cx.lookahead.give_back(self.offer);
            return Err(Error::KeyMismatch {
                peer: self.server.0,
                id: self.id,
            });
        }

        site.cx
            .reports
            .answered(&self.server, &self.we_said, || key.key.loss_proof(digest));
        let at = site.collecting(&self.server.0);
        let mut peer = site.peer(&self.server.0)?;
        if let Some(kept) = &self.streams {
            streams::keep(&mut peer, handshake, kept);
        }
        if handshake.flow == Some(Flow::Client) {
            peer.link.issued.is_in_doubt = false;
            if let Some(age) = peer.link.issued.age_of(&self.they_said.missing) {
                peer.link.keys_lost_at_peer(peer.cx, age);
            }
        }
        let offered = match store {
            Some(store) if handshake.flow == Some(Flow::Server) => {
                let collecting = peer.collect_ahead(store.name, self.announced);
                peer.cx
                    .lookahead
                    .answered(&store, self.offer, collecting, at)
            }
            _ => None,
        };
        let key = fetched.or(offered).ok_or(Error::ReservationGone)?;
        Ok(Progress::Keyed(Vec::new(), key))
    }

    fn verify_expanded(
        self: Box<Self>,
        site: &mut Site<K>,
        handshake: &Handshake,
        grant: Grant,
    ) -> Finished<K> {
        let (id, announced) = (self.id.clone(), self.announced.first().cloned());
        let granted = Granted {
            grant,
            id,
            tag: self.tag,
            announced,
        };
        let (mut peer, expansion) = site.peer_with_expansion(&self.server.0)?;
        let Some(input) = expansion.client.accept(&mut peer, handshake, &granted)? else {
            return Ok(Progress::Waiting(Check(Some(self))));
        };
        if let Some(kept) = &self.streams {
            streams::keep(&mut peer, handshake, kept);
        }
        Ok(Progress::Expanded(Vec::new(), input))
    }

    fn store(&self) -> Option<Store> {
        let (peer, name) = self.server.clone();
        Some(Store { peer, name: name? })
    }
}
