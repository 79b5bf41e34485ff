//! The steps of a handshake: each reads a share's suffix, gets a key, or writes a suffix.

mod answer;
mod finish;
mod progress;
mod start;
mod streams;

pub(crate) use self::answer::answer;
pub(crate) use self::finish::finish;
pub(crate) use self::progress::{Progress, Reserved, Resume, Step, Stepped};
pub(crate) use self::start::start;
