//! Reads what the two hellos say about the QKD key, since OpenSSL has no call for that.

use anyhow::Context;
use qkdkem_hybrid::expansion::Grant;
use qkdkem_hybrid::{Group, Layout, Side, Trailer};
use tls_parser::{
    TlsExtension, TlsMessage, TlsMessageHandshake, parse_tls_extensions,
    parse_tls_message_handshake,
};
use uuid::Uuid;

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
pub(super) fn key(group: &Group, messages: &[Vec<u8>]) -> anyhow::Result<Key> {
    let [client, server] = [Side::Client, Side::Server].map(|side| {
        let share = share(side, messages);
        let share = share.with_context(|| format!("the {side} sent no key share"))?;
        let suffix = group.split(side, share)?.suffix;
        anyhow::Ok(match group.layout {
            Layout::Paper => {
                let id = Uuid::from_slice(suffix)?;
                ((!id.is_nil()).then(|| id.to_string()), None)
            }
            Layout::Trailer => {
                let trailer = Trailer::decode(suffix)?;
                (trailer.key_id.map(str::to_owned), Some(trailer))
            }
        })
    });
    let ((by_client, _), (by_server, trailer)) = (client?, server?);
    let flow = by_client.as_ref().map_or(Side::Server, |_| Side::Client);
    let id = by_server.or(by_client);
    Ok(Key {
        id: id.context("neither hello names a QKD key")?,
        flow,
        peer: trailer.as_ref().map(|it| it.sender.into()),
        grant: trailer.and_then(|it| it.grant),
    })
}

/// The share in `side`'s last hello. We offer one group, so there is one share.
fn share(side: Side, messages: &[Vec<u8>]) -> Option<&[u8]> {
    // The share follows its group and its length, and a client's also the length of its list.
    let (kind, start) = match side {
        Side::Client => (CLIENT_HELLO, 6),
        Side::Server => (SERVER_HELLO, 4),
    };
    let hello = messages.iter().rfind(|it| it.first() == Some(&kind))?;
    key_share(hello)?.get(start..)
}

/// The group that a ServerHello or HelloRetryRequest chooses.
pub(super) fn chosen_group(hello: &[u8]) -> Option<u16> {
    Some(u16::from_be_bytes(*key_share(hello)?.first_chunk()?))
}

fn key_share(hello: &[u8]) -> Option<&[u8]> {
    extensions(hello)?.into_iter().find_map(|it| match it {
        TlsExtension::KeyShare(body) => Some(body),
        _ => None,
    })
}

/// The extensions of either end's hello, or `None` if it is malformed or not yet whole.
pub(super) fn extensions(hello: &[u8]) -> Option<Vec<TlsExtension<'_>>> {
    let list = match parse_tls_message_handshake(hello).ok()?.1 {
        TlsMessage::Handshake(TlsMessageHandshake::ClientHello(it)) => it.ext,
        TlsMessage::Handshake(TlsMessageHandshake::ServerHello(it)) => it.ext,
        _ => return None,
    };
    let (rest, extensions) = parse_tls_extensions(list.unwrap_or_default()).ok()?;
    rest.is_empty().then_some(extensions)
}
