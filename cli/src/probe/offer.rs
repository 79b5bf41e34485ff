//! What a client's hello would settle for.

use std::io::Read;

use anyhow::{Context, ensure};
use qkdkem_hybrid::{Group, Side};

use super::downgrades::{HANDSHAKE, SUPPORTED_GROUPS, SUPPORTED_VERSIONS, group_name};
use super::socket::Socket;
use super::wire::{self, Reader};

const PSK_KEY_EXCHANGE_MODES: u16 = 45;
/// The mode in which a session resumes without a key exchange.
const PSK_KE: u16 = 0;
const TLS_1_3: u16 = 0x0304;
/// The extensions take up to 64 KiB, and so may the cipher suites.
const MAX_HELLO: usize = 1 << 17;

pub(super) struct Offer {
    groups: Vec<u16>,
    /// Empty if the client knows nothing after TLS 1.2.
    versions: Vec<u16>,
    resumption_modes: Vec<u16>,
}

impl Offer {
    /// Reads a hello, which may span several records. The first record's type has been read.
    pub(super) fn read(socket: &mut Socket) -> anyhow::Result<Self> {
        let mut records = Vec::new();
        loop {
            let [_, _, high, low] = socket.array()?;
            let len = u16::from_be_bytes([high, low]);
            ensure!(len > 0, "the client sent an empty record");
            socket.take(len.into()).read_to_end(&mut records)?;
            ensure!(
                records.len() <= MAX_HELLO,
                "the hello has over {MAX_HELLO} bytes"
            );
            let body = records.strip_prefix(&[wire::CLIENT_HELLO]);
            let body = body.context("the client's first message is no hello")?;
            if Reader(body).vector(3).is_some() {
                return Ok(Self::parse(&records));
            }
            ensure!(socket.array()? == [HANDSHAKE], "the hello is cut short");
        }
    }

    fn parse(hello: &[u8]) -> Self {
        let list = |kind, length_width, item_width| {
            let body = wire::extension(Side::Client, hello, kind);
            let mut items = body
                .and_then(|mut it| it.vector(length_width))
                .unwrap_or(Reader(&[]));
            let numbers = std::iter::from_fn(|| items.number(item_width)?.try_into().ok());
            Vec::from_iter(numbers.filter(|number| !is_grease(*number)))
        };
        Self {
            groups: list(SUPPORTED_GROUPS, 2, 2),
            versions: list(SUPPORTED_VERSIONS, 1, 2),
            resumption_modes: list(PSK_KEY_EXCHANGE_MODES, 1, 1),
        }
    }

    /// The names of its QKD groups.
    pub(super) fn qkd_groups(&self) -> Vec<&'static str> {
        let groups = self
            .groups
            .iter()
            .filter_map(|it| Group::with_code_point(*it));
        let has_tls13 = self.versions.contains(&TLS_1_3);
        groups
            .filter(|_| has_tls13)
            .map(|group| group.name)
            .collect()
    }

    pub(super) fn classical(&self) -> Option<String> {
        let other = self
            .groups
            .iter()
            .find(|it| Group::with_code_point(**it).is_none());
        other.map(|it| format!("it offers {}; list QKD groups alone", group_name(*it)))
    }

    pub(super) fn tls12(&self) -> Option<String> {
        let is_old = self.versions.is_empty() || self.versions.iter().any(|it| *it < TLS_1_3);
        is_old.then(|| {
            "it offers TLS 1.2 or earlier, which has no QKD; allow TLS 1.3 alone".to_owned()
        })
    }

    pub(super) fn resumption(&self) -> Option<String> {
        let is_keyless = self.resumption_modes.contains(&PSK_KE);
        is_keyless.then(|| "it would resume without a new key; leave AllowNoDHEKEX off".to_owned())
    }
}

/// Whether a value is one of those that mean nothing, and only keep servers tolerant (RFC 8701).
fn is_grease(value: u16) -> bool {
    let [high, low] = value.to_be_bytes();
    high == low && low & 0x0f == 0x0a
}
