//! The TLS server's step: from the suffix of a hello to the suffix of the reply, and a key.

use std::time::Duration;

use qkdkem_hybrid::expansion::Mark;
use qkdkem_hybrid::trailer::{Position, StoreName, TrailerError};
use qkdkem_hybrid::{Layout, Trailer};

use super::{Handshake, Hello, Progress, Step, named_in_paper, paper_suffix};
use crate::context::Supplied;
use crate::expansion::server::{self as expansion, Ask, Expansion, Source};
use crate::ledger::{Held, Stream};
use crate::link::{Named, Purpose, Role};
use crate::peer::Peer;
use crate::site::Site;
use crate::{Error, Flow, Key, KeyId, Standing, admission};

/// What a hello has asked of the reply.
#[derive(Default)]
pub(crate) struct Reply {
    /// Whether the hello offers a spare stream, and whether a key can be drawn without using that.
    has_spare: bool,
    may_draw: bool,
    /// Whether it comes from the proven client of the stream that we draw from.
    owns_stream: bool,
    expansion: Option<Ask>,
    /// This store's name, if the reply is to give it.
    store: Option<StoreName>,
    /// How many keys to announce, and the age of the key that the hello proved.
    wanted: usize,
    redeemed: Option<Duration>,
    /// The age of a key that the hello reported as missing.
    reported: Option<Duration>,
}

pub(crate) fn answer<K: Key>(
    site: &mut Site<K>,
    handshake: &mut Handshake,
    hello: Hello<'_>,
    date: u64,
) -> Result<Progress<K>, Error> {
    let first_peer = handshake.terms.first_peer(&site.cx.config);
    let (trailer, named) = match hello.group.layout {
        Layout::Paper => {
            let implied = Trailer {
                sender: &first_peer,
                ..Trailer::default()
            };
            (implied, named_in_paper(hello.suffix)?)
        }
        Layout::Trailer => {
            let trailer = Trailer::decode(hello.suffix)?;
            let named = trailer.key_id.map(|id| Named::Spelled(id.into()));
            (trailer, named)
        }
    };
    let streams = trailer.streams.as_deref();
    let has_drawn = named.is_some() || streams.and(trailer.recipient).is_some();
    let flow = *handshake.flow.insert(if has_drawn {
        Flow::Client
    } else {
        Flow::Server
    });
    handshake.standing = admit(site, handshake, hello, &trailer, flow, date)?;

    let mut peer = site.peer(trailer.sender)?;
    let has_spare = streams.is_some() && peer.device.config.keeps_streams();
    let mut reply = Reply {
        has_spare,
        ..Reply::default()
    };
    if flow == Flow::Client {
        return reply.collect(peer, handshake, named);
    }

    let (pool, now) = (&mut peer.link.pool, peer.cx.now);
    if let Some(age) = pool.issued.confirmed_by(&trailer.loss_proofs) {
        pool.keys_lost_at_peer(peer.cx, &peer.link.name, age);
    }
    reply.reported = pool.issued.age_of(&trailer.missing);
    reply.may_draw = !has_spare || peer.link.streams.use_for_draw(streams, pool.waiting(), now);
    let lists_stream = peer
        .link
        .streams
        .draws_from_any(streams.unwrap_or_default());
    if peer.cx.config.expansion_with(&peer.link.name).is_some()
        && let Some(ask) = peer.link.sessions.receive(peer.cx, &trailer, &hello.digest)
    {
        if ask.claim.is_some() {
            handshake.proved();
            peer.link.pool.keeps_reserve = true;
        }
        (reply.expansion, reply.owns_stream) = (Some(ask), lists_stream && ask.claim.is_some());
        return reply.expand(peer, handshake, ask);
    }

    let mut key = None;
    if hello.group.layout == Layout::Trailer && peer.cx.config.looks_ahead() {
        let offer = trailer
            .offers
            .iter()
            .find(|offer| offer.store == peer.cx.store);
        key = offer.and_then(|offer| peer.redeem(offer, &hello.digest));
        (reply.store, reply.redeemed) = (Some(peer.cx.store), key.as_ref().map(|it| it.age(now)));
        reply.wanted = offer.map_or(trailer.want.into(), |offer| offer.want.into());
        let looks_ahead = reply.wanted > 0 || key.is_some();
        peer.link.pool.bursts.record(looks_ahead.into(), now);
    }
    match key {
        Some(key) => {
            handshake.proved();
            reply.owns_stream = lists_stream;
            reply.write(peer, handshake, key, None)
        }
        None => reply.draw(peer, handshake),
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
) -> Result<Standing, Error> {
    let config = &site.cx.config;
    let peer = handshake.set_peer(config, trailer.sender)?;
    let (listed, kme) = (config.peer(&peer)?.1, config.kme_of(&peer));
    let Trailer {
        streams,
        servers,
        is_retransmitted,
        ..
    } = trailer;
    if !servers.is_empty() && !servers.contains(&Mark::of(&config.sae_id)) {
        return Err(Error::OtherServer(peer));
    }
    if kme.opens_streams && streams.is_some() && !kme.keeps_streams() {
        return Err(Error::StreamsNotKept(peer));
    }
    let needs_client_flow = kme.opens_streams && streams.is_none();
    if !config.accept_flows.contains(&flow) || needs_client_flow && flow == Flow::Server {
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
    if config.admits_paper_groups && hello.group.layout == Layout::Paper {
        return Ok(Standing::Anonymous);
    }
    if listed.admission.is_empty() {
        return match config.requires_admission {
            true => Err(Error::NoAdmissionKey(peer)),
            false => Ok(Standing::Anonymous),
        };
    }
    let served = &site.cx.shared.hellos;
    let signer = admission::check(
        &listed.admission,
        hello,
        trailer.admission,
        *is_retransmitted,
        served,
        date,
    )
    .map_err(|why| Error::NotAdmitted { peer, why })?;
    handshake.signer = Some(signer);
    Ok(Standing::Signed)
}

impl Reply {
    /// Goes on with what the step has waited for.
    pub(crate) fn resume<K: Key>(
        self,
        peer: Peer<'_, K>,
        handshake: &Handshake,
        supplied: Result<Supplied<K>, Error>,
    ) -> Result<Progress<K>, Error> {
        match (supplied, self.expansion) {
            (Ok(Supplied::Retry), Some(ask)) => self.expand(peer, handshake, ask),
            (Ok(Supplied::FirstKey(key, stream)), _) => {
                self.write(peer, handshake, key, Some(stream))
            }
            (Err(Error::StreamGone(_)), _) if self.has_spare => self.take_spare(peer, handshake),
            (supplied, _) => {
                let key = supplied?.into_key(&peer.link.name)?;
                self.write(peer, handshake, key, None)
            }
        }
    }

    /// The server flow: gets a new key.
    fn draw<K: Key>(
        self,
        mut peer: Peer<'_, K>,
        handshake: &Handshake,
    ) -> Result<Progress<K>, Error> {
        if !self.may_draw {
            return self.take_spare(peer, handshake);
        }
        // A pooled key saves the next handshake two KME calls if it is announced, and this
        // handshake only one. So a small pool is left for announcing.
        let leaves_pool = self.wanted > 0 && peer.link.pool.is_for_announcing(peer.cx.now);
        match peer.draw(handshake.id, leaves_pool || self.reported.is_some())? {
            Some(key) => self.write(peer, handshake, key, None),
            None => Ok(Progress::Waiting(Step::Answer(self))),
        }
    }

    /// The client flow: gets the key that the hello names.
    fn collect<K: Key>(
        self,
        mut peer: Peer<'_, K>,
        handshake: &Handshake,
        named: Option<Named>,
    ) -> Result<Progress<K>, Error> {
        let (purpose, deadline) = (self.purpose(handshake, false), handshake.deadline());
        match named {
            Some(named) if !self.has_spare => peer.collect(named, purpose, deadline)?,
            // Anyone can guess a stream's next index, so reading it counts against the key budget.
            Some(Named::Spelled(id))
                if peer
                    .link
                    .streams
                    .price(&id)
                    .is_some_and(|it| peer.pay(it).is_ok()) =>
            {
                peer.link.streams.collect(peer.cx, &id, purpose, deadline)?;
            }
            _ if self.has_spare => return self.take_spare(peer, handshake),
            _ => return Err(Error::Trailer(TrailerError::Missing("key ID"))),
        }
        Ok(Progress::Waiting(Step::Answer(self)))
    }

    /// Gets the first key of the stream that the hello offers.
    fn take_spare<K: Key>(
        self,
        mut peer: Peer<'_, K>,
        handshake: &Handshake,
    ) -> Result<Progress<K>, Error> {
        if handshake.flow == Some(Flow::Server) {
            peer.pay(1)?;
        }
        let named = Named::Uuid(handshake.spare_for(&peer.cx.config.sae_id));
        peer.collect(named, self.purpose(handshake, true), handshake.deadline())?;
        Ok(Progress::Waiting(Step::Answer(Self {
            may_draw: false,
            ..self
        })))
    }

    fn purpose(&self, handshake: &Handshake, is_spare: bool) -> Purpose {
        Purpose::Hello {
            handshake: handshake.id,
            is_signed: handshake.standing == Standing::Signed,
            is_spare,
        }
    }

    fn expand<K: Key>(
        self,
        mut peer: Peer<'_, K>,
        handshake: &Handshake,
        ask: Ask,
    ) -> Result<Progress<K>, Error> {
        let source = match self.reported {
            _ if !self.may_draw => Source::Nowhere,
            Some(_) => Source::PastThePool,
            None => Source::Pool,
        };
        let served = match expansion::expand(&mut peer, handshake, ask, source) {
            Ok(Expansion::Served(served)) => served,
            Ok(Expansion::Waiting) => return Ok(Progress::Waiting(Step::Answer(self))),
            Ok(Expansion::Declined) => return self.draw(peer, handshake),
            Err(error) => return self.resume(peer, handshake, Err(error)),
        };
        let trailer = Trailer {
            grant: Some(served.grant),
            streams: self.keep_stream(&mut peer, handshake, None),
            ..Trailer::default()
        };
        let key = (&served.input.source.id, &served.input.key);
        let suffix = self.encode(&peer, handshake, key, served.announced.as_slice(), trailer)?;
        Ok(Progress::Expanded(suffix, served.input))
    }

    /// Ends the step with a fresh key. If that is the first of a `spare` stream, it may be kept.
    fn write<K: Key>(
        self,
        mut peer: Peer<'_, K>,
        handshake: &Handshake,
        key: Held<K>,
        spare: Option<Stream>,
    ) -> Result<Progress<K>, Error> {
        if handshake.group.layout == Layout::Paper {
            return Ok(Progress::Keyed(paper_suffix(key.id())?, key));
        }
        let announced = match self.reported {
            // No pooled key is announced until the client confirms or withdraws its report.
            Some(age) => {
                let proof = key.key.loss_proof(&handshake.digest);
                peer.link.pool.issued.expect(proof, age);
                Vec::new()
            }
            None if self.may_draw => peer.announce(self.wanted, self.redeemed),
            None => Vec::new(),
        };
        let mut trailer = Trailer {
            streams: self.keep_stream(&mut peer, handshake, spare),
            ..Trailer::default()
        };
        if handshake.flow == Some(Flow::Client) {
            let unknown = peer
                .link
                .lookups
                .unknown_ids(peer.device.config.max_key_age, peer.cx.now);
            trailer.missing.extend(unknown);
        }
        let suffix = self.encode(&peer, handshake, (key.id(), &key.key), &announced, trailer)?;
        Ok(Progress::Keyed(suffix, key))
    }

    /// Keeps the hello's spare stream if the client needs one and there is room. Returns what the
    /// reply says of streams.
    fn keep_stream<K: Key>(
        &self,
        peer: &mut Peer<'_, K>,
        handshake: &Handshake,
        opened: Option<Stream>,
    ) -> Option<Vec<Position>> {
        let mut kept = peer.device.config.keeps_streams().then(Vec::new)?;
        let (role, is_needed) = match handshake.flow {
            Some(Flow::Server) => (Role::Drawing { is_shared: false }, !self.may_draw),
            _ => (Role::Collecting, opened.is_some()),
        };
        let (id, now) = (handshake.spare_for(&peer.cx.config.sae_id), peer.cx.now);
        if self.has_spare
            && is_needed
            && peer.link.make_room_for_stream(&role, self.owns_stream, now)
        {
            kept.push(Position {
                stream: id.into_bytes(),
                index: opened.is_some().into(),
            });
            peer.link.streams.add(id, role, opened, now, now);
        }
        Some(kept)
    }

    fn encode<K: Key>(
        &self,
        peer: &Peer<'_, K>,
        handshake: &Handshake,
        (id, key): (&KeyId, &K),
        announced: &[KeyId],
        others: Trailer<'_>,
    ) -> Result<Vec<u8>, Error> {
        let trailer = Trailer {
            sender: &peer.cx.config.sae_id,
            key_id: Some(id),
            key_tag: Some(key.tag(&handshake.digest)),
            store: self.store,
            announced: announced.iter().map(|id| &**id).collect(),
            ..others
        };
        trailer.encode().map_err(Error::Encoding)
    }
}
