//! What hellos and replies say of streams. The steps leave all of that to this file, and so need
//! not know how the KME gives keys.

use std::cmp::Reverse;
use std::time::Duration;

use qkdkem_hybrid::trailer::{MAX_STREAMS, Position, TrailerError};
use qkdkem_hybrid::{Layout, ShareDigest, Trailer};
use uuid::Uuid;

use super::progress::Reserved;
use crate::context::Supplied;
use crate::ledger::Stream;
use crate::link::{Named, Purpose, Role, Spare, key_id};
use crate::peer::Peer;
use crate::site::Site;
use crate::step::Handshake;
use crate::{Cause, Error, Flow, Key, KeyApi, KeyId, Name, Record};

/// A spare stream that may not be needed is opened once its hello has gone unanswered for this long.
const SPARE_DELAY: Duration = Duration::from_millis(250);

/// At a server, where the key for one hello can come from.
#[derive(Clone, Copy)]
pub(super) struct Route {
    has_spare: bool,
    /// Whether a key can be drawn without using the hello's spare stream.
    pub(super) can_draw: bool,
    /// Whether the hello has a position in the stream that we draw from.
    lists_stream: bool,
}

impl Route {
    /// Fails if a KME with this API cannot serve the hello.
    pub(super) fn check(api: KeyApi, hello: &Trailer<'_>, flow: Flow) -> Result<(), Error> {
        let peer = || hello.sender.into();
        match (api, &hello.streams, flow) {
            (KeyApi::ById, ..) => Ok(()),
            (KeyApi::StreamEach, Some(_), _) => Err(Error::StreamsNotKept(peer())),
            (_, None, Flow::Server) => Err(Error::FlowRefused { peer: peer(), flow }),
            _ => Ok(()),
        }
    }

    pub(super) fn new<K: Key>(peer: &mut Peer<'_, K>, hello: &Trailer<'_>, flow: Flow) -> Self {
        let (waiting, now) = (peer.link.draws.waiting(), peer.cx.now);
        let kept = peer.link.source.kept_mut().zip(hello.streams.as_deref());
        Self {
            has_spare: kept.is_some(),
            lists_stream: (kept.as_ref()).is_some_and(|(ours, theirs)| ours.draws_from_any(theirs)),
            can_draw: flow == Flow::Server
                && kept.is_none_or(|(ours, theirs)| ours.use_for_draw(Some(theirs), waiting, now)),
        }
    }

    /// Whether the hello's spare stream can make up for this error.
    pub(super) fn can_replace(self, error: &Error) -> bool {
        match error {
            // A KME also reports "empty" for a stream that the client has closed.
            Error::Kme(failure) => self.has_spare && self.can_draw && failure.cause == Cause::Empty,
            error => self.has_spare && matches!(error, Error::StreamGone(_)),
        }
    }

    /// Has the key collected that the hello names, or else the first of its spare stream.
    pub(super) fn collect<K: Key>(
        &mut self,
        peer: &mut Peer<'_, K>,
        handshake: &Handshake,
        named: Option<Named>,
    ) -> Result<(), Error> {
        let (standing, deadline) = (handshake.standing, handshake.deadline());
        let purpose = Purpose::Hello(handshake.id, standing);
        if !self.has_spare {
            let named = named.ok_or(TrailerError::Missing("key ID"))?;
            return peer.collect(named, purpose, deadline);
        }
        // Anyone can guess a stream's next index, so reading it counts against the key budget.
        if let Some(Named::Spelled(id)) = named
            && let Some(price) = peer.link.source.kept().and_then(|it| it.price(&id))
            && peer.pay(price, standing).is_ok()
            && let Some(streams) = peer.link.source.kept_mut()
        {
            return streams.collect(peer.cx, &id, purpose, deadline);
        }
        self.take_spare(peer, handshake)
    }

    /// Has the first key of the hello's spare stream read.
    pub(super) fn take_spare<K: Key>(
        &mut self,
        peer: &mut Peer<'_, K>,
        handshake: &Handshake,
    ) -> Result<(), Error> {
        self.can_draw = false;
        if handshake.flow == Some(Flow::Server) {
            peer.pay(1, handshake.standing)?;
        }
        let named = Named::Uuid(spare_for(handshake, &peer.cx.config.sae_id));
        let purpose = Purpose::Spare(handshake.id, handshake.standing);
        peer.collect(named, purpose, handshake.deadline())
    }

    /// Keeps the hello's spare stream if the client needs one and there is room. Returns what the
    /// reply says of streams.
    pub(super) fn reply<K: Key>(
        self,
        peer: &mut Peer<'_, K>,
        handshake: &Handshake,
        opened: Option<Stream>,
    ) -> Option<Vec<Position>> {
        let (role, is_needed) = match handshake.flow {
            Some(Flow::Server) => (Role::Drawing { is_shared: false }, !self.can_draw),
            _ => (Role::Collecting, opened.is_some()),
        };
        let insists = self.lists_stream && handshake.standing.is_known();
        let keeps = self.has_spare && is_needed && make_room(peer, &role, insists);
        let streams = peer.link.source.kept_mut()?;
        if !keeps {
            return Some(Vec::new());
        }
        let (id, now) = (spare_for(handshake, &peer.cx.config.sae_id), peer.cx.now);
        let (stream, index) = (id.into_bytes(), opened.is_some().into());
        streams.add(id, role, opened, now, now);
        Some(vec![Position { stream, index }])
    }
}

/// A client's flow. The paper's layout has no room to offer a stream, so it must name one. It has
/// no digest either, from which the stream's ID would come, so it gets a random one.
pub(super) fn choose_flow<K: Key>(site: &mut Site<K>, handshake: &mut Handshake, to: &str) -> Flow {
    match (site.cx.config.kme_of(to).api, handshake.group.layout) {
        (KeyApi::KeptStreams(_), Layout::Paper) => {
            handshake.digest = ShareDigest(site.cx.random());
            Flow::Client
        }
        _ => site.cx.config.flow,
    }
}

/// Whether a client can draw a key for its hello without a spare stream.
pub(super) fn can_draw<K: Key>(peer: &mut Peer<'_, K>, handshake: &Handshake) -> bool {
    let (waiting, now) = (peer.link.draws.waiting(), peer.cx.now);
    let has_trailer = handshake.group.layout == Layout::Trailer;
    (peer.link.source.kept_mut())
        .is_none_or(|it| has_trailer && it.use_for_draw(None, waiting, now))
}

/// Reserves what a hello in the client flow names: what was `drawn`, and a spare stream if streams
/// are kept. The spare serves where nothing could be drawn.
pub(super) fn reserve<K: Key>(
    peer: &mut Peer<'_, K>,
    handshake: &Handshake,
    drawn: Option<Result<Supplied<K>, Error>>,
) -> Result<Reserved<K>, Error> {
    let mut reserved = Reserved::nothing(handshake.id);
    let is_kept = peer.link.source.kept().is_some();
    reserved.named = match drawn {
        Some(Err(Error::StreamGone(_))) if is_kept => None,
        // A KME also reports "empty" for a stream that the server has closed.
        Some(Err(Error::Kme(failure))) if is_kept && failure.cause == Cause::Empty => None,
        drawn => drawn.transpose()?,
    };
    if is_kept {
        let is_needed = reserved.named.is_none();
        if is_needed {
            peer.pay(1, crate::Standing::Proved)?;
        }
        add_spare(
            peer,
            handshake,
            reserved.spare.insert(Spare::default()),
            is_needed,
        );
    }
    Ok(reserved)
}

/// Adds our positions in kept streams to a hello in the server flow, with the latest in use first,
/// and offers a spare stream to each server that may answer.
pub(super) fn offer<K: Key>(
    site: &mut Site<K>,
    handshake: &Handshake,
    hello: &mut Trailer<'_>,
) -> Result<Option<Spare>, Error> {
    let (peers, mut all) = (site.cx.with_streams(&handshake.terms), Vec::new());
    if peers.is_empty() {
        return Ok(None);
    }
    for name in &peers {
        let peer = site.peer(name)?;
        all.extend(
            peer.link
                .source
                .kept()
                .iter()
                .flat_map(|it| it.positions(peer.cx.now)),
        );
    }
    all.sort_by_key(|(last_used, _)| Reverse(*last_used));
    let has_one_server = site.cx.config.peers.len() == 1 || handshake.terms.only_peers.len() == 1;
    let (spare, is_needed) = (Spare::default(), all.is_empty() && has_one_server);
    hello.streams = Some(all.iter().take(MAX_STREAMS).map(|it| it.1).collect());
    for name in &peers {
        add_spare(&mut site.peer(name)?, handshake, &spare, is_needed);
    }
    Ok(Some(spare))
}

/// Keeps the hello's spare stream if the server's verified reply says that it is `kept` there.
pub(super) fn keep<K: Key>(peer: &mut Peer<'_, K>, handshake: &Handshake, kept: &[Position]) {
    let (name, now) = (peer.link.name.clone(), peer.cx.now);
    let spare = spare_for(handshake, &name);
    let role = match handshake.flow {
        Some(Flow::Client) => Role::Drawing { is_shared: true },
        _ => Role::Collecting,
    };
    let keeps =
        kept.iter().any(|it| it.stream == *spare.as_bytes()) && make_room(peer, &role, true);
    match peer.link.source.kept_mut() {
        Some(streams) if keeps => streams.keep(spare, role, now),
        None if !peer.link.has_served => peer.cx.ledger.record(Record::PeerKeepsStreams(name)),
        _ => {}
    }
}

/// The ID of the first key of the stream that a hello offers to a server.
pub(super) fn spare_key(handshake: &Handshake, server: &Name) -> KeyId {
    key_id(spare_for(handshake, server), 0)
}

fn spare_for(handshake: &Handshake, server: &str) -> Uuid {
    Uuid::from_bytes(handshake.digest.spare_stream(server))
}

fn add_spare<K: Key>(
    peer: &mut Peer<'_, K>,
    handshake: &Handshake,
    spare: &Spare,
    is_needed: bool,
) {
    let (id, now) = (spare_for(handshake, &peer.link.name), peer.cx.now);
    let delay = SPARE_DELAY.min(peer.device.config.timeout / 8);
    let due = if is_needed { now } else { now + delay };
    if let Some(streams) = peer.link.source.kept_mut() {
        streams.add(id, spare.role(), None, due, now);
    }
}

/// Says whether one more stream can be kept in this role. If it replaces the stream that this end
/// draws from, the pool is dropped, since its keys came from the old one.
fn make_room<K: Key>(peer: &mut Peer<'_, K>, role: &Role, insists: bool) -> bool {
    let (link, draws) = (&mut *peer.link, matches!(role, Role::Drawing { .. }));
    let has_room = !(draws && link.draws.waiting() > 0)
        && (link.source.kept_mut()).is_some_and(|it| it.make_room(role, insists, peer.cx.now));
    if has_room && draws {
        link.pool.clear();
    }
    has_room
}
