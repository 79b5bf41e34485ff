//! What hellos and replies say of streams. The steps leave all of that to this file, and so need
//! not know how the KME gives keys.

use std::cmp::Reverse;
use std::time::Duration;

use qkdkem_hybrid::trailer::{MAX_STREAMS, Position, TrailerError};
use qkdkem_hybrid::{Layout, ShareDigest, Side, Trailer};
use uuid::Uuid;

use super::progress::{Reserved, Step};
use crate::context::{Context, Supplied};
use crate::link::{Named, Purpose, Role, Spare, locate};
use crate::peer::Peer;
use crate::site::Site;
use crate::step::Handshake;
use crate::{Cause, Error, Flow, KeyApi, Record, Result, Standing};

/// A spare stream that may not be needed is opened once its hello has gone unanswered for this long.
const SPARE_DELAY: Duration = Duration::from_millis(250);

/// At a server, where the key for one hello can come from.
#[derive(Clone, Copy, Default)]
pub(super) struct Route {
    has_spare: bool,
    reads_spare: bool,
    /// Whether a key can be drawn without using the hello's spare stream.
    pub(super) can_draw: bool,
    /// Whether the hello has a position in the stream that we draw from.
    lists_stream: bool,
}

impl Route {
    /// Fails if a KME with this API cannot serve the hello.
    pub(super) fn check(api: KeyApi, hello: &Trailer<'_>, flow: Flow) -> Result<()> {
        match (api, &hello.streams, flow) {
            (KeyApi::ById, ..) => Ok(()),
            (KeyApi::StreamEach, Some(_), _) => Err(Error::StreamsNotKept(hello.sender.into())),
            (_, None, Flow::Server) => Err(Error::FlowRefused(hello.sender.into(), flow)),
            _ => Ok(()),
        }
    }

    pub(super) fn new(peer: &mut Peer<'_>, hello: &Trailer<'_>, flow: Flow) -> Self {
        let has_spare = peer.keeps_streams() && hello.streams.is_some();
        let held = (peer.link.pool.len(), peer.link.draws.waiting());
        let streams = &mut peer.link.source.streams;
        let ours = streams.drawing().map(|(id, _)| id.into_bytes());
        let mut theirs = hello.streams.iter().flatten();
        let listed = theirs.find(|it| Some(it.stream) == ours);
        let can_draw = |it: &Position| streams.use_for_draw(it.index, held, peer.cx.now);
        Self {
            has_spare,
            reads_spare: false,
            can_draw: flow == Flow::Server && (!has_spare || listed.is_some_and(can_draw)),
            lists_stream: listed.is_some(),
        }
    }

    /// Whether the hello's spare stream can make up for this error.
    pub(super) fn can_replace(self, error: &Error) -> bool {
        let is_gone = matches!(error, Error::StreamGone(_)) || self.can_draw && is_empty(error);
        self.has_spare && !self.reads_spare && is_gone
    }

    /// Has the key collected that the hello names, or else the first of its spare stream.
    pub(super) fn collect(&mut self, step: &mut Step<'_>, named: Option<Named>) -> Result<()> {
        let Handshake { id, standing, .. } = *step.handshake;
        if !self.has_spare {
            let named = named.ok_or(TrailerError::Missing("key ID"))?;
            return step.collect(named, Purpose::Hello(id, standing));
        }
        // Anyone can guess a stream's next index, so reading it counts against the key budget.
        if let Some(Named::Spelled(key)) = named
            && let Some(price) = step.peer.link.source.streams.price(&key, step.peer.cx.now)
            && step.peer.pay(price, standing).is_ok()
        {
            return step.collect(Named::Spelled(key), Purpose::Step(id));
        }
        self.take_spare(step)
    }

    /// Has the first key of the hello's spare stream read.
    pub(super) fn take_spare(&mut self, step: &mut Step<'_>) -> Result<()> {
        let Handshake { id, standing, .. } = *step.handshake;
        (self.can_draw, self.reads_spare) = (false, true);
        if step.handshake.flow == Some(Flow::Server) {
            step.peer.pay(1, standing)?;
        }
        step.collect(Named::Uuid(step.spare()), Purpose::Spare(id, standing))
    }

    /// Keeps the hello's spare stream if the client needs one and there is room. Returns what the
    /// reply says of streams.
    pub(super) fn reply(self, step: &mut Step<'_>) -> Option<Vec<Position>> {
        let (role, is_needed) = match step.handshake.flow {
            Some(Flow::Server) => (Role::Drawing { is_shared: false }, !self.can_draw),
            _ => (Role::Collecting, self.reads_spare),
        };
        let insists = self.lists_stream && step.handshake.standing.is_known();
        let mut kept = step.peer.keeps_streams().then(Vec::new)?;
        if self.has_spare && is_needed && step.keep(role, insists) {
            let (stream, index) = (step.spare().into_bytes(), self.reads_spare.into());
            kept.push(Position { stream, index });
        }
        Some(kept)
    }
}

/// A KME also reports "empty" for a stream that the other end has closed.
fn is_empty(error: &Error) -> bool {
    matches!(error, Error::Kme(failure) if failure.cause == Cause::Empty)
}

/// A client's flow. The paper's layout has no room to offer a stream, so it must name one. It has
/// no digest either, from which the stream's ID would come, so it gets a random one.
pub(super) fn choose_flow(cx: &mut Context, handshake: &mut Handshake, to: &str) -> Flow {
    match (cx.config.kme_of(to).api, handshake.group.layout) {
        (KeyApi::KeptStreams(_), Layout::Paper) => {
            handshake.digest = ShareDigest(cx.random());
            Flow::Client
        }
        _ => cx.config.flow,
    }
}

/// Adds our positions in kept streams to a hello in the server flow, with the latest in use first,
/// and offers a spare stream to each server that may answer.
pub(super) fn offer(
    site: &mut Site,
    step: &Handshake,
    hello: &mut Trailer<'_>,
) -> Result<Option<Spare>> {
    let (peers, now, mut all) = (site.cx.with_streams(&step.terms), site.cx.now, Vec::new());
    if peers.is_empty() {
        return Ok(None);
    }
    for name in &peers {
        let Peer { link, device, .. } = site.peer(name)?;
        all.extend(link.source.streams.positions(device.config.timeout, now));
    }
    all.sort_by_key(|(last_used, _)| Reverse(*last_used));
    let has_one_server = site.cx.config.peers.len() == 1 || step.terms.only_peers.len() == 1;
    let (spare, is_needed) = (Spare::default(), all.is_empty() && has_one_server);
    hello.streams = Some(all.iter().take(MAX_STREAMS).map(|it| it.1).collect());
    for name in &peers {
        add_spare(&mut site.peer(name)?, step, &spare, is_needed);
    }
    Ok(Some(spare))
}

fn add_spare(peer: &mut Peer<'_>, handshake: &Handshake, spare: &Spare, is_needed: bool) {
    let id = Uuid::from_bytes(handshake.digest.spare_stream(&peer.link.name));
    let delay = SPARE_DELAY.min(peer.device.config.timeout / 8) * u32::from(!is_needed);
    peer.link.source.open(peer.cx, id, Role::of(spare), delay);
}

impl Step<'_> {
    /// The stream that the hello offers to this server.
    pub(super) fn spare(&self) -> Uuid {
        let server = match self.handshake.side {
            Side::Client => &self.peer.link.name,
            Side::Server => &self.peer.cx.config.sae_id,
        };
        Uuid::from_bytes(self.handshake.digest.spare_stream(server))
    }

    /// Whether a client can draw a key for its hello without a spare stream.
    pub(super) fn can_draw(&mut self) -> bool {
        let (keeps, now) = (self.peer.keeps_streams(), self.peer.cx.now);
        let held = (self.peer.link.pool.len(), self.peer.link.draws.waiting());
        let streams = &mut self.peer.link.source.streams;
        let has_trailer = self.handshake.group.layout == Layout::Trailer;
        let ours = streams.drawing().filter(|_| has_trailer);
        !keeps || ours.is_some_and(|(_, next)| streams.use_for_draw(next, held, now))
    }

    /// Reserves what a hello in the client flow names: what was `drawn`, and a spare stream if
    /// streams are kept. The spare serves where nothing could be drawn.
    pub(super) fn reserve(&mut self, drawn: Option<Result<Supplied>>) -> Result<Reserved> {
        let (keeps, mut reserved) = (self.peer.keeps_streams(), Reserved::default());
        reserved.named = match drawn {
            Some(Err(it)) if keeps && (is_empty(&it) || matches!(it, Error::StreamGone(_))) => None,
            drawn => drawn.transpose()?,
        };
        if keeps {
            let is_needed = reserved.named.is_none();
            if is_needed {
                self.peer.pay(1, Standing::Proved)?;
            }
            let spare = reserved.spare.insert(Spare::default());
            add_spare(&mut self.peer, self.handshake, spare, is_needed);
        }
        Ok(reserved)
    }

    /// The client flow's key, whose ID the server has echoed. `None` if it must yet be read from
    /// the stream that the hello `named`.
    pub(super) fn own_key(&mut self, named: Option<Supplied>) -> Result<Option<Supplied>> {
        let stream = match named.ok_or(Error::ReservationGone)? {
            Supplied::Stream(stream) => stream,
            key => return Ok(Some(key)),
        };
        let (id, spare, now) = (stream.name.id.clone(), Spare::default(), self.peer.cx.now);
        let (uuid, _) = locate(&id).ok_or(Error::NotAStream(id.clone()))?;
        (self.peer.link.source.streams).add(uuid, Role::of(&spare), Some(stream), now);
        self.collect(Named::Spelled(id), Purpose::Step(self.handshake.id))?;
        Ok(None)
    }

    /// Keeps the hello's spare stream if the server's verified reply says that it is kept there.
    pub(super) fn keep_spare(&mut self, reply: &Trailer<'_>) {
        let Some(kept) = &reply.streams else { return };
        let role = match self.handshake.flow {
            Some(Flow::Client) => Role::Drawing { is_shared: true },
            _ => Role::Collecting,
        };
        if !self.peer.keeps_streams() {
            let name = (!self.peer.link.has_served).then(|| self.peer.link.name.clone());
            name.inspect(|it| self.peer.cx.record(Record::PeerKeepsStreams(it.clone())));
        } else if kept.iter().any(|it| it.stream == *self.spare().as_bytes()) {
            self.keep(role, true);
        }
    }

    /// Keeps the spare stream in this role if there is room, and says whether there was. If it
    /// replaces the stream that this end draws from, the pool goes too, whose keys came from that.
    fn keep(&mut self, role: Role, insists: bool) -> bool {
        let (id, cx, link) = (self.spare(), &*self.peer.cx, &mut *self.peer.link);
        let is_in_use = role.draws() && link.draws.waiting() > 0;
        if is_in_use || !link.source.streams.make_room(&role, insists, cx.now) {
            return false;
        }
        if role.draws() {
            link.pool.clear();
        }
        link.source.open(cx, id, role, Duration::ZERO);
        true
    }
}
