//! The ways to reach a server without a fresh QKD key. Trying them spends none.
//!
//! Two of the hellos are written here: the local libssl can offer only what it implements, and
//! OpenSSL 3.0 would miss a server that accepts X25519MLKEM768.

use std::io::{ErrorKind, Read, Write};
use std::net::IpAddr;
use std::ops::RangeInclusive;

use anyhow::bail;

use super::handshake::Client;
use super::report::Downgrade;
use super::socket::Socket;
use super::target::Target;
use super::{CLASSICAL_GROUPS, wire};
use crate::libssl::Ticket;

type Codes = &'static [RangeInclusive<u16>];

/// Elliptic curves, finite fields, ML-KEM, its hybrids, and the draft hybrids with Kyber.
const GROUPS: Codes = &[
    1..=41,
    256..=260,
    512..=514,
    0x11eb..=0x11ee,
    0x6399..=0x639a,
];
const TLS_1_2_SUITES: Codes = &[0x0001..=0x00c5, 0xc001..=0xc0af, 0xcca8..=0xccae];
const TLS_1_3_SUITES: Codes = &[0x1301..=0x1305];
const SIGNATURES: Codes = &[
    0x0401..=0x0403,
    0x0501..=0x0503,
    0x0601..=0x0603,
    0x0804..=0x080b,
    0x081a..=0x081c,
    0x0904..=0x0906,
    0x0201..=0x0203,
];

const ALERT: u8 = 21;
const HANDSHAKE: u8 = 22;
const SERVER_NAME: u16 = 0;
const SUPPORTED_GROUPS: u16 = 10;
const SIGNATURE_ALGORITHMS: u16 = 13;
const SUPPORTED_VERSIONS: u16 = 43;
const RENEGOTIATION_INFO: u16 = 0xff01;

#[derive(Clone, Copy)]
enum Version {
    Tls12,
    Tls13,
}

/// `ticket` is from a QKD handshake with the same server.
pub(super) fn try_all(client: &Client, target: &Target, ticket: Option<&Ticket>) -> Vec<Downgrade> {
    let classical = answer(client, target, Version::Tls13).map(|hello| {
        let group = group_name(wire::chosen_group(&hello?));
        Some(format!(
            "it accepts {group}; list QKD groups alone, on a port of their own"
        ))
    });
    let tls12 = answer(client, target, Version::Tls12).map(|hello| {
        hello.map(|_| "it accepts TLS 1.2, which has no QKD; allow TLS 1.3 alone".to_owned())
    });
    let resumption = ticket.map_or(Ok(None), |ticket| resumption(client, target, ticket));
    let early_data = ticket.filter(|ticket| ticket.allows_early_data).map(|_| {
        "its tickets allow 0-RTT data, which gets no fresh key; turn early data off".to_owned()
    });
    vec![
        Downgrade::new("classical", classical),
        Downgrade::new("tls1.2", tls12),
        Downgrade::new("resumption", resumption),
        Downgrade::new("early_data", Ok(early_data)),
    ]
}

fn resumption(client: &Client, target: &Target, ticket: &Ticket) -> anyhow::Result<Option<String>> {
    match client.connect(target, CLASSICAL_GROUPS, Some(ticket)) {
        Ok(connection) => Ok(connection.was_resumed().then(|| {
            "it resumes a QKD session without a new key; list QKD groups alone, and leave AllowNoDHEKEX off".to_owned()
        })),
        Err(error) if error.to_string().contains(" alert ") => Ok(None),
        Err(error) => Err(error),
    }
}

/// The server's hello, or `None` if it refuses ours. Silence is no refusal.
fn answer(client: &Client, target: &Target, version: Version) -> anyhow::Result<Option<Vec<u8>>> {
    let mut socket = Socket::connect(target, client.timeout)?;
    socket.write_all(&hello(version, client.name(target))?)?;
    loop {
        let mut header = [0; 5];
        match socket.read_exact(&mut header) {
            Err(error)
                if [ErrorKind::UnexpectedEof, ErrorKind::ConnectionReset]
                    .contains(&error.kind()) =>
            {
                return Ok(None);
            }
            result => result?,
        }
        let mut body = vec![0; u16::from_be_bytes([header[3], header[4]]).into()];
        socket.read_exact(&mut body)?;
        match (header[0], &body[..]) {
            (HANDSHAKE, [wire::SERVER_HELLO, ..]) => return Ok(Some(body)),
            // A warning, such as "unrecognized name", after which the server goes on.
            (ALERT, [1, _]) => {}
            (ALERT, _) => return Ok(None),
            _ => bail!("the answer is not TLS"),
        }
    }
}

/// Offers everything but QKD. It has no key share, so a TLS 1.3 server names a group that it takes.
fn hello(version: Version, name: &str) -> anyhow::Result<Vec<u8>> {
    let extension = |kind: u16, body: &[u8]| [&kind.to_be_bytes(), &vector(2, body)[..]].concat();
    let mut extensions = vec![
        extension(SUPPORTED_GROUPS, &list(GROUPS)),
        extension(SIGNATURE_ALGORITHMS, &list(SIGNATURES)),
        extension(RENEGOTIATION_INFO, &[0]),
    ];
    if name.parse::<IpAddr>().is_err() {
        let entry = [&[0], &vector(2, name.as_bytes())[..]].concat();
        extensions.push(extension(SERVER_NAME, &vector(2, &entry)));
    }
    let suites = match version {
        Version::Tls12 => TLS_1_2_SUITES,
        Version::Tls13 => {
            extensions.push(extension(SUPPORTED_VERSIONS, &vector(1, &[3, 4])));
            extensions.push(extension(wire::KEY_SHARE, &vector(2, &[])));
            TLS_1_3_SUITES
        }
    };
    let mut random = [0; 32];
    openssl::rand::rand_bytes(&mut random)?;
    let (session_id, no_compression) = (vector(1, &[]), vector(1, &[0]));
    let extensions = vector(2, &extensions.concat());
    let body = [
        &[3, 3][..],
        &random,
        &session_id,
        &list(suites),
        &no_compression,
        &extensions,
    ];
    let message = [&[wire::CLIENT_HELLO], &vector(3, &body.concat())[..]].concat();
    Ok([&[HANDSHAKE, 3, 1], &vector(2, &message)[..]].concat())
}

fn list(codes: Codes) -> Vec<u8> {
    let codes = codes.iter().cloned().flatten();
    vector(2, &Vec::from_iter(codes.flat_map(u16::to_be_bytes)))
}

/// `bytes` after their length, which is `width` bytes wide.
fn vector(width: usize, bytes: &[u8]) -> Vec<u8> {
    [
        &bytes.len().to_be_bytes()[size_of::<usize>() - width..],
        bytes,
    ]
    .concat()
}

fn group_name(code_point: Option<usize>) -> String {
    match code_point {
        Some(23) => "P-256".to_owned(),
        Some(24) => "P-384".to_owned(),
        Some(29) => "X25519".to_owned(),
        Some(0x11ec) => "X25519MLKEM768".to_owned(),
        Some(other) => format!("the group {other:#06x}"),
        None => "a classical group".to_owned(),
    }
}
