//! The TLS server's step: from the suffix of a hello to the suffix of the reply, and a key.

use std::time::Duration;

use qkdkem_hybrid::expansion::Mark;
use qkdkem_hybrid::trailer::StoreName;
use qkdkem_hybrid::{Layout, Trailer};

use super::progress::{Progress, named_in_paper, paper_suffix};
use super::streams::Route;
use crate::context::{Context, Supplied};
use crate::expansion::{Ask, Expansion, Granting, Supply};
use crate::ledger::{Held, Stream};
use crate::link::Named;
use crate::peer::{Need, Peer};
use crate::site::Site;
use crate::step::Handshake;
use crate::{Error, Flow, Hello, Key, KeyId, Standing, admission};

type Answered<K> = Result<Progress<K, Reply>, Error>;

/// What a hello has asked of the reply.
pub(crate) struct Reply {
    route: Route,
    expansion: Option<Ask>,
    /// This store's name, if the reply is to give it.
    store: Option<StoreName>,
    /// How many keys to announce, and the age of the key that the hello proved, or zero.
    wanted: usize,
    redeemed: Duration,
    /// The age of a key that the hello reported as missing.
    reported: Option<Duration>,
}

pub(crate) fn answer<K: Key>(
    site: &mut Site<K>,
    handshake: &mut Handshake,
    hello: Hello<'_>,
    date: u64,
) -> Answered<K> {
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
    let has_drawn = named.is_some() || trailer.streams.is_some() && trailer.recipient.is_some();
    let flow = if has_drawn {
        Flow::Client
    } else {
        Flow::Server
    };
    handshake.flow = Some(flow);
    handshake.signer = admit(&site.cx, handshake, hello, &trailer, flow, date)?;

    let (mut peer, expansion) = site.peer_with_expansion(trailer.sender)?;
    let mut reply = Reply {
        route: Route::new(&mut peer, &trailer, flow),
        expansion: None,
        store: None,
        wanted: 0,
        redeemed: Duration::ZERO,
        reported: None,
    };
    let mut offered = None;
    if flow == Flow::Server {
        if let Some(age) = peer.link.issued.confirmed_by(&trailer.loss_proofs) {
            peer.link.keys_lost_at_peer(peer.cx, age);
        }
        reply.reported = peer.link.issued.age_of(&trailer.missing);
        if !handshake.terms.is_fresh {
            reply.expansion = expansion.receive(&peer, &trailer, &hello.digest);
        }
        if reply.expansion.is_none() && hello.group.layout == Layout::Trailer {
            offered = reply.look_ahead(&mut peer, &trailer, handshake);
        }
    }

    // The hello is judged here, once, and every limit goes by that.
    let is_proved = offered.is_some() || reply.expansion.is_some_and(|it| it.claim.is_some());
    handshake.standing = match handshake.signer {
        Some(_) => Standing::Signed,
        None if is_proved => {
            peer.link.draws.budget.proved(peer.cx.now);
            Standing::Proved
        }
        None => Standing::Anonymous,
    };

    match (offered, reply.expansion) {
        (Some(key), _) => reply.write(peer, handshake, key, None),
        (None, Some(ask)) => reply.expand(peer, expansion, handshake, ask),
        (None, None) if flow == Flow::Server => reply.draw(peer, handshake),
        (None, None) => {
            reply.route.collect(&mut peer, handshake, named)?;
            Ok(Progress::Waiting(reply))
        }
    }
}

/// Makes all the checks that come before a key is touched. Returns the key that signed the hello.
fn admit<K>(
    cx: &Context<K>,
    handshake: &mut Handshake,
    hello: Hello<'_>,
    trailer: &Trailer<'_>,
    flow: Flow,
    date: u64,
) -> Result<Option<[u8; 32]>, Error> {
    let config = &cx.config;
    let peer = handshake.set_peer(config, trailer.sender)?;
    if !trailer.servers.is_empty() && !trailer.servers.contains(&Mark::of(&config.sae_id)) {
        return Err(Error::OtherServer(peer));
    }
    Route::check(config.kme_of(&peer).api, trailer, flow)?;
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
    match &config.peer(&peer)?.1.admission[..] {
        _ if config.admits_paper_groups && hello.group.layout == Layout::Paper => Ok(None),
        [] if config.requires_admission => Err(Error::NoAdmissionKey(peer)),
        [] => Ok(None),
        keys => admission::check(keys, hello, trailer, &cx.shared.hellos, date)
            .map(Some)
            .map_err(|why| Error::NotAdmitted { peer, why }),
    }
}

impl Reply {
    /// Goes on with what the step has waited for.
    pub(super) fn resume<K: Key>(
        self,
        site: &mut Site<K>,
        handshake: &Handshake,
        supplied: Result<Supplied<K>, Error>,
    ) -> Answered<K> {
        let name = handshake.peer.clone().unwrap_or_default();
        let (peer, expansion) = site.peer_with_expansion(&name)?;
        match (supplied, self.expansion) {
            (Ok(Supplied::Retry), Some(ask)) => self.expand(peer, expansion, handshake, ask),
            (Ok(Supplied::FirstKey(key, stream)), _) => {
                self.write(peer, handshake, key, Some(stream))
            }
            (Ok(supplied), _) => self.write(peer, handshake, supplied.into_key(&name)?, None),
            (Err(error), _) if self.route.can_replace(&error) => self.take_spare(peer, handshake),
            (Err(error), _) => Err(error),
        }
    }

    /// Reads what a hello says of lookahead, and returns the key that it has proved, if any.
    fn look_ahead<K: Key>(
        &mut self,
        peer: &mut Peer<'_, K>,
        hello: &Trailer<'_>,
        handshake: &Handshake,
    ) -> Option<Held<K>> {
        let (store, now) = (peer.cx.store, peer.cx.now);
        self.store = Some(peer.cx.config.looks_ahead().then_some(store)?);
        let offer = hello.offers.iter().find(|offer| offer.store == store);
        let key = offer.and_then(|offer| peer.redeem(offer, &handshake.digest));
        self.wanted = offer.map_or(hello.want.into(), |offer| offer.want.into());
        let looks_ahead = self.wanted > 0 || key.is_some();
        peer.link.forecast.bursts.record(looks_ahead.into(), now);
        key.inspect(|key| self.redeemed = key.age(now))
    }

    /// The server flow: gets a new key.
    fn draw<K: Key>(self, mut peer: Peer<'_, K>, handshake: &Handshake) -> Answered<K> {
        if !self.route.can_draw {
            return self.take_spare(peer, handshake);
        }
        // A pooled key saves the next handshake two KME calls if it is announced, and this
        // handshake only one. So a small pool is left for announcing.
        let wants_fresh =
            self.wanted > 0 && peer.is_pool_for_announcing() || self.reported.is_some();
        match peer.draw(
            handshake.id,
            Need::of(&handshake.terms, handshake.standing),
            wants_fresh,
        )? {
            Some(key) => self.write(peer, handshake, key, None),
            None => Ok(Progress::Waiting(self)),
        }
    }

    fn take_spare<K: Key>(mut self, mut peer: Peer<'_, K>, handshake: &Handshake) -> Answered<K> {
        self.route.take_spare(&mut peer, handshake)?;
        Ok(Progress::Waiting(self))
    }

    fn expand<K: Key>(
        self,
        mut peer: Peer<'_, K>,
        expansion: &mut Expansion<K>,
        handshake: &Handshake,
        ask: Ask,
    ) -> Answered<K> {
        let supply = match self.reported {
            _ if !self.route.can_draw => Supply::Nowhere,
            Some(_) => Supply::PastThePool,
            None => Supply::Pool,
        };
        let sessions = expansion.sessions_with(&peer.link.name);
        let served = match sessions.expand(&mut peer, handshake, ask, supply)? {
            Granting::Served(served) => served,
            Granting::Waiting => return Ok(Progress::Waiting(self)),
            Granting::Declined => return self.draw(peer, handshake),
        };
        let trailer = Trailer {
            grant: Some(served.grant),
            streams: self.route.reply(&mut peer, handshake, None),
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
    ) -> Answered<K> {
        if handshake.group.layout == Layout::Paper {
            return Ok(Progress::Keyed(paper_suffix(key.id())?, key));
        }
        let mut announced = Vec::new();
        // No pooled key is announced until the client confirms or withdraws its report.
        if let Some(age) = self.reported {
            let proof = key.key.loss_proof(&handshake.digest);
            peer.link.issued.expect(proof, age);
        } else if self.route.can_draw {
            announced = peer.announce(self.wanted, handshake.standing, self.redeemed);
        }
        let mut trailer = Trailer {
            streams: self.route.reply(&mut peer, handshake, spare),
            ..Trailer::default()
        };
        if handshake.flow == Some(Flow::Client) {
            let (max_age, now) = (peer.device.config.max_key_age, peer.cx.now);
            trailer
                .missing
                .extend(peer.link.lookups.unknown_ids(max_age, now));
        }
        let suffix = self.encode(&peer, handshake, (key.id(), &key.key), &announced, trailer)?;
        Ok(Progress::Keyed(suffix, key))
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
