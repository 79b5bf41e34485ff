//! The TLS server's step: from the suffix of a hello to the suffix of the reply, and a key.

use std::time::Duration;

use qkdkem_hybrid::trailer::{Extensions, StoreName};
use qkdkem_hybrid::{Layout, Trailer};

use super::{Handshake, Hello, Progress, Step, named_in_paper, paper_suffix};
use crate::ledger::Held;
use crate::link::{Named, Purpose};
use crate::peer::Peer;
use crate::site::Site;
use crate::{Error, Flow, Key, admission};

/// What a hello has asked of the reply.
#[derive(Default)]
pub(crate) struct Reply {
    /// This store's name, if the reply is to give it.
    store: Option<StoreName>,
    /// How many keys to announce, and whether the hello proved a key.
    wanted: usize,
    is_proven: bool,
    /// The age of a key that the hello reported as missing.
    reported: Option<Duration>,
}

pub(crate) fn answer<K: Key>(
    site: &mut Site<K>,
    handshake: &mut Handshake,
    hello: Hello<'_>,
    store: StoreName,
    date: u64,
) -> Result<Progress<K>, Error> {
    let first_peer = site.cx.config.first_peer.clone();
    let (trailer, extensions, named) = match hello.group.layout {
        Layout::Paper => {
            let implied = Trailer {
                sender: &first_peer,
                ..Trailer::default()
            };
            (
                implied,
                Extensions::default(),
                named_in_paper(hello.suffix)?,
            )
        }
        Layout::Trailer => {
            let (trailer, extensions) = Trailer::decode_with_extensions(hello.suffix)?;
            let named = trailer.key_id.map(|id| Named::Spelled(id.into()));
            (trailer, extensions, named)
        }
    };
    let flow = if named.is_some() {
        Flow::Client
    } else {
        Flow::Server
    };
    handshake.flow = Some(flow);
    let is_signed = admit(site, handshake, hello, &trailer, flow, date)?;

    let mut peer = site.peer(trailer.sender)?;
    let mut reply = Reply::default();
    if let Some(named) = named {
        let purpose = Purpose::Hello {
            handshake: handshake.id,
            is_signed,
        };
        peer.collect(named, purpose, handshake.deadline())?;
        return Ok(Progress::Waiting(Step::Answer(reply)));
    }

    let pool = &mut peer.link.pool;
    if let Some(age) = pool.issued.confirmed_by(&extensions.loss_proofs) {
        pool.keys_lost_at_peer(peer.cx, &peer.link.name, age);
    }
    reply.reported = pool.issued.age_of(&extensions.missing);
    let mut key = None;
    if hello.group.layout == Layout::Trailer && peer.cx.config.looks_ahead() {
        let offer = trailer.offers.iter().find(|offer| offer.store == store);
        key = offer.and_then(|offer| peer.redeem(offer, &hello.digest));
        (reply.store, reply.is_proven) = (Some(store), key.is_some());
        reply.wanted = offer.map_or(trailer.want.into(), |offer| offer.want.into());
    }
    if key.is_none() {
        key = peer.draw(handshake.id, reply.reported.is_some())?;
    }
    match key {
        Some(key) => reply.write(peer, handshake, key),
        None => Ok(Progress::Waiting(Step::Answer(reply))),
    }
}

/// Makes all the checks that come before a key is touched, and says whether the hello is signed.
fn admit<K>(
    site: &Site<K>,
    handshake: &mut Handshake,
    hello: Hello<'_>,
    trailer: &Trailer<'_>,
    flow: Flow,
    date: u64,
) -> Result<bool, Error> {
    let config = &site.cx.config;
    let peer = handshake.set_peer(config, trailer.sender)?;
    let listed = config.peer(&peer)?.1;
    if !config.accept_flows.contains(&flow) {
        return Err(Error::FlowRefused { peer, flow });
    }
    if let Some(recipient) = trailer.recipient.filter(|id| **id != *config.sae_id) {
        let (recipient, us) = (recipient.into(), config.sae_id.clone());
        return Err(Error::WrongRecipient {
            peer,
            recipient,
            us,
        });
    }
    if listed.admission.is_empty() {
        return Ok(false);
    }
    let served = &site.cx.shared.hellos;
    admission::check(&listed.admission, hello, trailer.admission, served, date)
        .map_err(|why| Error::NotAdmitted { peer, why })?;
    Ok(true)
}

impl Reply {
    pub(crate) fn write<K: Key>(
        self,
        mut peer: Peer<'_, K>,
        handshake: &Handshake,
        key: Held<K>,
    ) -> Result<Progress<K>, Error> {
        if handshake.group.layout == Layout::Paper {
            return Ok(Progress::Keyed(paper_suffix(key.id())?, key));
        }
        let announced = match self.reported {
            // The pool is in doubt until the client confirms or withdraws its report.
            Some(age) => {
                let proof = key.key.loss_proof(&handshake.digest);
                peer.link.pool.issued.expect(proof, age);
                Vec::new()
            }
            None => peer.announce(self.wanted, self.is_proven),
        };
        let (config, mut extensions) = (&peer.cx.config, Extensions::default());
        if handshake.flow == Some(Flow::Client) {
            let unknown = peer
                .link
                .lookups
                .unknown_ids(peer.device.config.max_key_age, peer.cx.now);
            extensions.missing.extend(unknown);
        }
        let trailer = Trailer {
            sender: &config.sae_id,
            key_id: Some(key.id()),
            key_tag: Some(key.key.tag(&handshake.digest)),
            store: self.store,
            announced: announced.iter().map(|id| &**id).collect(),
            ..Trailer::default()
        };
        let suffix = trailer.encode_with_extensions(&extensions);
        Ok(Progress::Keyed(suffix.map_err(Error::Encoding)?, key))
    }
}
