//! Lookahead: a server announces keys, and the client collects them before it needs them.
//! `docs/protocol.md` has the messages.

mod client;
mod server;

pub(crate) use self::client::{Client, Offers};
pub(crate) use self::server::Server;
