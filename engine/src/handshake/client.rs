//! The TLS client's two steps: the suffix of its hello, and the key for the server's reply.

use qkdkem_hybrid::trailer::{Extensions, TAG_LEN, TrailerError};
use qkdkem_hybrid::{Layout, Trailer};

use super::{Handshake, Hello, NO_ID, Progress, Step, named_in_paper, paper_suffix};
use crate::context::Supplied;
use crate::ledger::Held;
use crate::link::{Named, Purpose};
use crate::lookahead::{Offers, Store};
use crate::loss::{Said, Server};
use crate::site::Site;
use crate::{Error, Flow, Key, KeyId, admission};

/// What a hello holds until the server answers.
pub(crate) enum Reserved<K> {
    /// In the client flow, the key or the stream that it names.
    Named(Supplied<K>),
    Offers(Offers<K>),
}

/// What a reply in a triple hybrid says. Anyone may have sent it, so none of this is acted on
/// until the key has been found and the tag verified.
pub(crate) struct Check<K>(Option<Unverified<K>>);

struct Unverified<K> {
    tag: [u8; TAG_LEN],
    server: Server,
    /// The key that was offered to this server's store.
    offer: Offers<K>,
    announced: Vec<KeyId>,
    /// The extensions of the hello, and of the reply.
    we_said: Said,
    they_said: Said,
}

pub(crate) fn start<K: Key>(
    site: &mut Site<K>,
    handshake: &mut Handshake,
    date: u64,
) -> Result<Progress<K>, Error> {
    let config = &site.cx.config;
    if *handshake.flow.insert(config.flow) == Flow::Client {
        let mut peer = site.peer(&handshake.set_peer(config, &config.first_peer)?)?;
        let wants_fresh = peer.link.pool.is_in_doubt && handshake.group.layout == Layout::Trailer;
        return match peer.draw(handshake.id, wants_fresh)? {
            Some(key) => name_key(site, handshake, Supplied::Key(key), date),
            None => Ok(Progress::Waiting(Step::Start { date })),
        };
    }

    let offers = match handshake.group.layout == Layout::Trailer && config.looks_ahead() {
        true => site.offer(handshake.id),
        false => Offers::none(handshake.id),
    };
    if offers.is_empty() {
        // A server would spend a key on a hello whose reply cannot be finished.
        site.check_any_up()?;
    }
    let suffix = match handshake.group.layout {
        Layout::Paper => NO_ID.into(),
        Layout::Trailer => {
            let trailer = Trailer {
                want: offers.want,
                offers: offers.encode(&handshake.digest),
                ..Trailer::default()
            };
            encode(
                site,
                handshake,
                trailer,
                &site.cx.reports.extensions(),
                date,
            )?
        }
    };
    let reserved = (!offers.is_empty()).then_some(Reserved::Offers(offers));
    Ok(Progress::Started(suffix, reserved))
}

/// Ends the first step in the client flow.
pub(crate) fn name_key<K: Key>(
    site: &Site<K>,
    handshake: &Handshake,
    named: Supplied<K>,
    date: u64,
) -> Result<Progress<K>, Error> {
    let id = match &named {
        Supplied::Key(key) => key.id(),
        Supplied::Stream(stream) => &stream.name.id,
    };
    let trailer = Trailer {
        recipient: handshake.peer.as_deref(),
        key_id: Some(id),
        ..Trailer::default()
    };
    let suffix = match handshake.group.layout {
        Layout::Paper => paper_suffix(id)?,
        Layout::Trailer => encode(site, handshake, trailer, &Extensions::default(), date)?,
    };
    Ok(Progress::Started(suffix, Some(Reserved::Named(named))))
}

fn encode<K>(
    site: &Site<K>,
    handshake: &Handshake,
    trailer: Trailer<'_>,
    extensions: &Extensions<'_>,
    date: u64,
) -> Result<Vec<u8>, Error> {
    let sender = &site.cx.config.sae_id;
    let trailer = Trailer { sender, ..trailer };
    let suffix = match &site.cx.config.admission_key {
        Some(key) => admission::sign(key, trailer, extensions, &handshake.digest, date),
        None => trailer.encode_with_extensions(extensions),
    };
    suffix.map_err(Error::Encoding)
}

/// Takes from `reserved` what the reply uses. The caller releases the rest.
pub(crate) fn finish<K: Key>(
    site: &mut Site<K>,
    handshake: &mut Handshake,
    hello: Hello<'_>,
    reserved: &mut Option<Reserved<K>>,
    reply: &[u8],
) -> Result<Progress<K>, Error> {
    // A key that the hello named is of no further use, whatever the reply is.
    let ours = reserved.take_if(|it| matches!(it, Reserved::Named(_)));
    if hello.group.layout == Layout::Paper {
        let peer = handshake.set_peer(&site.cx.config, &site.cx.config.first_peer)?;
        if hello.suffix != NO_ID {
            // Version 0.1.0 of the reference echoes zeros.
            let is_echoed = reply == hello.suffix || reply == NO_ID;
            return use_own_key(site, handshake, ours, is_echoed, Check(None));
        }
        handshake.flow = Some(Flow::Server);
        let purpose = Purpose::Reply {
            handshake: handshake.id,
            report_to: None,
        };
        let named = named_in_paper(reply)?.ok_or(Error::NoKeyNamed)?;
        site.peer(&peer)?
            .collect(named, purpose, handshake.deadline())?;
        return Ok(Progress::Waiting(Step::Finish(Check(None))));
    }

    let (sent, we_said) = Trailer::decode_with_extensions(hello.suffix)?;
    let (reply, they_said) = Trailer::decode_with_extensions(reply)?;
    let id = reply.key_id.ok_or(TrailerError::Missing("key ID"))?;
    let tag = reply.key_tag.ok_or(TrailerError::Missing("key tag"))?;
    let peer = handshake.set_peer(&site.cx.config, reply.sender)?;
    // A reply gets no more KME calls than the hello asked for.
    let offered = sent
        .offers
        .iter()
        .find(|offer| Some(offer.store) == reply.store);
    let asked = offered.map_or(sent.want.into(), |offer| offer.want.into());
    let mut unverified = Unverified {
        tag,
        server: (peer.clone(), reply.store),
        offer: Offers::none(handshake.id),
        announced: reply
            .announced
            .iter()
            .take(asked)
            .map(|id| (*id).into())
            .collect(),
        we_said: we_said.into(),
        they_said: they_said.into(),
    };
    if sent.key_id.is_some() {
        let is_echoed = sent.key_id == Some(id) && sent.recipient == Some(reply.sender);
        return use_own_key(site, handshake, ours, is_echoed, Check(Some(unverified)));
    }

    handshake.flow = Some(Flow::Server);
    let store = unverified.store();
    let offers = match reserved {
        Some(Reserved::Offers(offers)) => Some(offers),
        _ => None,
    };
    let is_held = offers.as_ref().is_some_and(|it| {
        it.key_for(store.as_ref())
            .is_some_and(|key| **key.id() == *id)
    });
    if !is_held {
        let purpose = Purpose::Reply {
            handshake: handshake.id,
            report_to: Some(reply.store),
        };
        let named = Named::Spelled(id.into());
        site.peer(&peer)?
            .collect(named, purpose, handshake.deadline())?;
    }
    if let Some(offers) = offers {
        unverified.offer = offers.split_off(store.as_ref());
    }
    match is_held {
        true => Check(Some(unverified)).verify(site, handshake, None),
        false => Ok(Progress::Waiting(Step::Finish(Check(Some(unverified))))),
    }
}

/// The client flow's key: the one that the hello named, if the server has echoed its ID.
fn use_own_key<K: Key>(
    site: &mut Site<K>,
    handshake: &mut Handshake,
    reserved: Option<Reserved<K>>,
    is_echoed: bool,
    check: Check<K>,
) -> Result<Progress<K>, Error> {
    handshake.flow = Some(Flow::Client);
    match reserved {
        _ if !is_echoed => Err(Error::OtherKeyNamed),
        Some(Reserved::Named(Supplied::Key(key))) => check.verify(site, handshake, Some(key)),
        Some(Reserved::Named(Supplied::Stream(stream))) => {
            let mut peer = site.peer(&stream.name.peer.clone())?;
            peer.read(stream, handshake.id, handshake.deadline())?;
            Ok(Progress::Waiting(Step::Finish(check)))
        }
        _ => Err(Error::ReservationGone),
    }
}

/// Ends a reservation that no reply has used.
pub(crate) fn release<K: Key>(site: &mut Site<K>, reserved: Reserved<K>) {
    match reserved {
        Reserved::Offers(offers) => site.cx.lookahead.give_back(offers),
        Reserved::Named(Supplied::Key(_)) => {
            if let Ok(peer) = site.peer(&site.cx.config.first_peer.clone()) {
                peer.link.pool.doubt(peer.cx.now);
            }
        }
        Reserved::Named(Supplied::Stream(_)) => {}
    }
}

impl<K: Key> Check<K> {
    /// Ends the second step with a key that was `fetched`, or else with the offered one.
    pub(crate) fn verify(
        self,
        site: &mut Site<K>,
        handshake: &Handshake,
        fetched: Option<Held<K>>,
    ) -> Result<Progress<K>, Error> {
        let Some(reply) = self.0 else {
            return Ok(Progress::Keyed(
                Vec::new(),
                fetched.ok_or(Error::ReservationGone)?,
            ));
        };
        let (digest, store) = (&handshake.digest, reply.store());
        let key = fetched.as_ref().or(reply.offer.key_for(store.as_ref()));
        let key = key.ok_or(Error::ReservationGone)?;
        if key.key.tag(digest) != reply.tag {
            let (peer, id) = (reply.server.0, key.id().clone());
            site.cx.lookahead.give_back(reply.offer);
            return Err(Error::KeyMismatch { peer, id });
        }

        site.cx
            .reports
            .answered(&reply.server, &reply.we_said, || key.key.loss_proof(digest));
        let at = site.collecting(&reply.server.0);
        let mut peer = site.peer(&reply.server.0)?;
        if handshake.flow == Some(Flow::Client) {
            let pool = &mut peer.link.pool;
            pool.is_in_doubt = false;
            if let Some(age) = pool.issued.age_of(&reply.they_said.missing) {
                pool.keys_lost_at_peer(peer.cx, &peer.link.name, age);
            }
        }
        let offered = match store {
            Some(store) if handshake.flow == Some(Flow::Server) => {
                let collecting = peer.collect_ahead(store.name, reply.announced);
                peer.cx
                    .lookahead
                    .answered(&store, reply.offer, collecting, at)
            }
            _ => None,
        };
        let key = fetched.or(offered).ok_or(Error::ReservationGone)?;
        Ok(Progress::Keyed(Vec::new(), key))
    }

    /// The key was not found, so the reply counts for nothing.
    pub(crate) fn discard(self, site: &mut Site<K>) {
        if let Some(reply) = self.0 {
            site.cx.lookahead.give_back(reply.offer);
        }
    }
}

impl<K> Unverified<K> {
    fn store(&self) -> Option<Store> {
        let (peer, name) = self.server.clone();
        Some(Store { peer, name: name? })
    }
}
