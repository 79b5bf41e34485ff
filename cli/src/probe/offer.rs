//! What a client's hello would settle for.

use std::io::Read;

use anyhow::{Context, ensure};
use qkdkem_hybrid::Group;
use tls_parser::{TlsExtension, parse_tls_message_handshake};

use super::downgrades::{HANDSHAKE, group_name};
use super::socket::Socket;
use super::wire;

/// The mode in which a session resumes without a key exchange.
const PSK_KE: u8 = 0;
const TLS_1_3: u16 = 0x0304;
/// The extensions take up to 64 KiB, and so may the cipher suites.
const MAX_HELLO: usize = 1 << 17;

#[derive(Default)]
pub(super) struct Offer {
    groups: Vec<u16>,
    /// Empty if the client knows nothing after TLS 1.2.
    versions: Vec<u16>,
    resumption_modes: Vec<u8>,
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
            ensure!(
                records.starts_with(&[wire::CLIENT_HELLO]),
                "the client's first message is no hello"
            );
            if !parse_tls_message_handshake(&records).is_err_and(|it| it.is_incomplete()) {
                return Self::parse(&records).context("the client's hello is malformed");
            }
            ensure!(socket.array()? == [HANDSHAKE], "the hello is cut short");
        }
    }

    fn parse(hello: &[u8]) -> Option<Self> {
        let mut offer = Self::default();
        for extension in wire::extensions(hello)? {
            match extension {
                TlsExtension::EllipticCurves(groups) => {
                    offer.groups.extend(groups.iter().map(|it| it.0))
                }
                TlsExtension::SupportedVersions(versions) => {
                    offer.versions.extend(versions.iter().map(|it| it.0))
                }
                TlsExtension::PskExchangeModes(modes) => offer.resumption_modes = modes,
                _ => {}
            }
        }
        offer.groups.retain(|it| !is_grease(*it));
        offer.versions.retain(|it| !is_grease(*it));
        Some(offer)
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
