//! Reads what the two hellos say about the QKD key, since OpenSSL has no call for that.

use anyhow::Context;
use qkdkem_hybrid::expansion::Grant;
use qkdkem_hybrid::{Group, Layout, Side, Trailer};
use uuid::Uuid;

use qkdkem_libssl::Message;

pub(super) const CLIENT_HELLO: u8 = 1;
pub(super) const SERVER_HELLO: u8 = 2;
pub(super) const NEW_SESSION_TICKET: u8 = 4;
pub(super) const KEY_SHARE: u16 = 51;

/// The key of a handshake.
pub(super) struct Key {
    pub(super) id: String,
    /// Which end drew it.
    pub(super) flow: Side,
    /// The server's SAE ID, in the groups that carry one.
    pub(super) peer: Option<String>,
    /// Present if the server has expanded it.
    pub(super) grant: Option<Grant>,
}

/// Reads the key from a finished handshake in `group`.
pub(super) fn key(group: &Group, messages: &[Message]) -> anyhow::Result<Key> {
    let named_by = |side| -> anyhow::Result<_> {
        let share =
            share(side, messages).with_context(|| format!("the {side} sent no key share"))?;
        let suffix = group.split(side, share)?.suffix;
        Ok(match group.layout {
            Layout::Paper => {
                let id = Uuid::from_slice(suffix)?;
                ((!id.is_nil()).then(|| id.to_string()), None, None)
            }
            Layout::Trailer => {
                let (trailer, extensions) = Trailer::decode_with_extensions(suffix)?;
                (
                    trailer.key_id.map(str::to_owned),
                    Some(trailer.sender.to_owned()),
                    extensions.grant,
                )
            }
        })
    };
    let ((by_client, ..), (by_server, peer, grant)) =
        (named_by(Side::Client)?, named_by(Side::Server)?);
    let flow = by_client.as_ref().map_or(Side::Server, |_| Side::Client);
    let id = by_server
        .or(by_client)
        .context("neither hello names a QKD key")?;
    Ok(Key {
        id,
        flow,
        peer,
        grant,
    })
}

/// The share in `side`'s last hello. We offer one group, so there is one share.
fn share(side: Side, messages: &[Message]) -> Option<&[u8]> {
    let kind = match side {
        Side::Client => CLIENT_HELLO,
        Side::Server => SERVER_HELLO,
    };
    let hello = messages.iter().rfind(|it| it.0.first() == Some(&kind))?;
    let mut entry = key_share(side, &hello.0)?;
    if side == Side::Client {
        entry = entry.vector(2)?;
    }
    entry.take(2)?;
    Some(entry.vector(2)?.0)
}

/// The group that a ServerHello or HelloRetryRequest chooses.
pub(super) fn chosen_group(hello: &[u8]) -> Option<usize> {
    key_share(Side::Server, hello)?.number(2)
}

/// The body of a hello's `key_share` extension (RFC 8446, 4.1.2 and 4.1.3).
fn key_share(side: Side, hello: &[u8]) -> Option<Reader<'_>> {
    extension(side, hello, KEY_SHARE)
}

/// The body of one of a hello's extensions.
pub(super) fn extension(side: Side, hello: &[u8], wanted: u16) -> Option<Reader<'_>> {
    let mut hello = Reader(hello);
    // Type, length, version and random; then the session ID, cipher suites and compression.
    hello.take(1 + 3 + 2 + 32)?;
    hello.vector(1)?;
    match side {
        Side::Client => hello.vector(2).and(hello.vector(1)).map(drop)?,
        Side::Server => hello.take(2 + 1).map(drop)?,
    }
    let mut extensions = hello.vector(2)?;
    loop {
        let (kind, body) = (extensions.number(2)?, extensions.vector(2)?);
        if kind == usize::from(wanted) {
            return Some(body);
        }
    }
}

pub(super) struct Reader<'a>(pub(super) &'a [u8]);

impl<'a> Reader<'a> {
    fn take(&mut self, len: usize) -> Option<&'a [u8]> {
        self.0.split_off(..len)
    }

    pub(super) fn number(&mut self, width: usize) -> Option<usize> {
        let bytes = self.take(width)?.iter();
        Some(bytes.fold(0, |number, byte| number << 8 | usize::from(*byte)))
    }

    /// Bytes that follow their length, which is `width` bytes wide.
    pub(super) fn vector(&mut self, width: usize) -> Option<Self> {
        let len = self.number(width)?;
        self.take(len).map(Self)
    }
}
