//! The steps of a handshake: each reads a share's suffix, gets a key, or writes a suffix.

mod answer;
mod finish;
mod progress;
mod start;
mod streams;

pub(crate) use self::answer::answer;
pub(crate) use self::finish::finish;
pub(crate) use self::progress::{Progress, Reserved};
pub(crate) use self::start::{release, start};
use crate::context::Supplied;
use crate::site::Site;
use crate::step::Handshake;
use crate::{Error, Key};

pub(crate) type Stepped<K> = Result<Progress<K, Rest<K>>, Error>;

/// What remains of a step that waits for the KME.
pub(crate) enum Rest<K> {
    /// With the date for the hello's signature.
    Start(u64),
    Answer(answer::Reply),
    Finish(finish::Check<K>),
}

impl<K: Key> Rest<K> {
    pub(crate) fn resume(
        self,
        site: &mut Site<K>,
        handshake: &mut Handshake,
        supplied: Result<Supplied<K>, Error>,
    ) -> Stepped<K> {
        Ok(match self {
            Self::Start(date) => {
                start::name_key(site, handshake, Some(supplied), date)?.map(Self::Start)
            }
            Self::Answer(reply) => reply.resume(site, handshake, supplied)?.map(Self::Answer),
            Self::Finish(check) => check.resume(site, handshake, supplied)?.map(Self::Finish),
        })
    }
}
