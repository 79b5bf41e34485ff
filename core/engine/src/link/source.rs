//! The three ways in which a KME gives keys, and the calls that each takes.

use uuid::Uuid;

use super::lookup::{Lookup, Named, Purpose};
use super::streams::Streams;
use crate::device::Device;
use crate::{Error, Key, KeyApi, Name, Origin, Request, Time};

/// The largest pool from a kept stream. It is small, since the other end must read and discard each
/// pooled key that is never used.
const MAX_POOL_FROM_STREAM: usize = 8;

/// A link's [`KeyApi`], with the state that this takes.
pub(crate) enum Source<K> {
    ById,
    StreamEach,
    Kept(Streams<K>),
}

/// What a call is for.
pub(crate) enum Job {
    Status,
    /// This many new keys, or one new stream.
    Draw(usize),
    /// The keys for these lookups. The list is empty for a probe.
    Lookups(Vec<Lookup>),
    /// The next key of the kept stream that this end draws from.
    DrawFrom(Uuid),
    /// Any other call on a kept or spare stream, and whether its key counts as drawn or collected.
    Stream(Uuid, Origin),
    /// Closing a stream, for the so-manieth time.
    Close(u32),
}

impl Job {
    /// How many new keys it asks for.
    pub(crate) fn draws(&self) -> usize {
        match self {
            Self::Draw(count) => *count,
            job => matches!(job, Self::DrawFrom(_)).into(),
        }
    }

    /// How many keys it may bring, and how they count.
    pub(crate) fn keys(&self) -> (usize, Origin) {
        match self {
            Self::Stream(_, origin) => (1, *origin),
            Self::Lookups(batch) if batch.iter().any(Lookup::reads_own_stream) => {
                (1, Origin::Drawn)
            }
            Self::Lookups(batch) => (batch.len(), Origin::Collected),
            job => (job.draws(), Origin::Drawn),
        }
    }

    /// Whether only anonymous hellos have asked for it.
    pub(crate) fn is_anonymous(&self) -> bool {
        matches!(self, Self::Lookups(batch) if batch.iter().all(Lookup::is_anonymous))
    }

    /// Whether it names a key or a stream that the peer may never have drawn or opened.
    pub(crate) fn may_be_one_sided(&self) -> bool {
        match self {
            Self::Lookups(batch) => batch.iter().any(Lookup::is_from_hello),
            job => matches!(job, Self::Stream(..)),
        }
    }
}

impl<K: Key> Source<K> {
    pub(crate) fn new(peer: &Name, api: KeyApi) -> Self {
        match api {
            KeyApi::ById => Self::ById,
            KeyApi::StreamEach => Self::StreamEach,
            KeyApi::KeptStreams(ttl) => Self::Kept(Streams::new(peer, ttl)),
        }
    }

    pub(crate) fn kept(&self) -> Option<&Streams<K>> {
        match self {
            Self::Kept(streams) => Some(streams),
            _ => None,
        }
    }

    pub(crate) fn kept_mut(&mut self) -> Option<&mut Streams<K>> {
        match self {
            Self::Kept(streams) => Some(streams),
            _ => None,
        }
    }

    /// The most keys that can be drawn ahead of need.
    pub(crate) fn pool_limit(&self) -> usize {
        match self {
            Self::ById => usize::MAX,
            Self::Kept(streams) if streams.draws_ahead() => MAX_POOL_FROM_STREAM,
            _ => 0,
        }
    }

    /// The call that draws up to `count` keys, if one can be made now.
    pub(crate) fn draw(&self, count: usize, now: Time) -> Option<(Request, Job)> {
        match self {
            Self::ById => Some((Request::Draw(count), Job::Draw(count))),
            Self::StreamEach => Some((Request::Open, Job::Draw(1))),
            Self::Kept(streams) => {
                let id = streams.next_draw(now)?;
                Some((streams.request(id)?, Job::DrawFrom(id)))
            }
        }
    }

    /// The search for a key that the peer has named, unless it is in a stream that is kept already.
    pub(crate) fn lookup(
        &self,
        named: Named,
        purpose: Purpose,
        device: &Device,
        times: (Time, Time),
    ) -> Result<Lookup, Error> {
        let (id, other_case) = match (self, named) {
            (Self::ById, Named::Spelled(id)) => (id, None),
            (Self::ById, Named::Uuid(uuid)) => {
                let (lower, upper) = (uuid.to_string(), format!("{uuid:X}"));
                match device.upper_case_ids {
                    _ if lower == upper => (lower.into(), None),
                    Some(true) => (upper.into(), Some(lower.into())),
                    _ => (lower.into(), Some(upper.into())),
                }
            }
            (_, Named::Uuid(stream)) => (stream.to_string().into(), None),
            (_, Named::Spelled(id)) => {
                let stream = Uuid::try_parse(&id).ok().filter(|uuid| !uuid.is_nil());
                (
                    stream.ok_or(Error::NotAStream(id))?.to_string().into(),
                    None,
                )
            }
        };
        let mut lookup = Lookup::new(id, purpose, times);
        (lookup.other_case, lookup.names_stream) = (other_case, !matches!(self, Self::ById));
        Ok(lookup)
    }
}
