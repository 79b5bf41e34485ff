//! The ways to reach a server without a fresh QKD key. Trying them spends none.
//!
//! Two of the hellos are written here: the local libssl can offer only what it implements, and
//! OpenSSL 3.0 would miss a server that accepts X25519MLKEM768.

use std::io::{Read, Write};
use std::net::IpAddr;
use std::ops::RangeInclusive;

use anyhow::bail;
use qkdkem_hybrid::Group;

use super::handshake::Client;
use super::report::Downgrade;
use super::socket::{Socket, unless_closed};
use super::target::Target;
use super::wire;
use qkdkem_libssl::Ticket;

/// The groups to offer when libssl is to make a handshake without QKD.
pub(crate) const CLASSICAL_GROUPS: &str = "X25519:P-256:P-384";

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

pub(super) const ALERT: u8 = 21;
pub(super) const HANDSHAKE: u8 = 22;
const SERVER_NAME: u16 = 0;
const SUPPORTED_GROUPS: u16 = 10;
const SIGNATURE_ALGORITHMS: u16 = 13;
const SUPPORTED_VERSIONS: u16 = 43;
const RENEGOTIATION_INFO: u16 = 0xff01;

/// What a hello offers.
#[derive(Clone, Copy)]
pub(crate) enum Hello {
    Tls12,
    /// TLS 1.3 with everything but QKD.
    Classical,
    /// TLS 1.3 with every QKD group.
    Qkd,
}

/// `ticket` is from a QKD handshake with the same server.
pub(super) fn try_all(client: &Client, target: &Target, ticket: Option<&Ticket>) -> Vec<Downgrade> {
    let ask = |offer| answer(&mut client.socket(target)?, offer, client.name(target));
    let classical = ask(Hello::Classical).map(|hello| {
        let group = chosen_group(&hello?);
        Some(format!(
            "it accepts {group}; list QKD groups alone, on a port of their own"
        ))
    });
    let tls12 = ask(Hello::Tls12).and_then(|hello| {
        let accepts = hello.is_some() && !client.is_locked_out_of_tls12(target)?;
        Ok(accepts.then(|| "it accepts TLS 1.2, which has no QKD; allow TLS 1.3 alone".to_owned()))
    });
    let resumption = ticket.map_or(Ok(None), |ticket| resumption(client, target, ticket));
    let early_data = ticket.filter(|ticket| ticket.allows_early_data).map(|_| {
        "its tickets allow 0-RTT data, which gets no fresh key; turn early data off".to_owned()
    });
    let mut downgrades = vec![
        Downgrade::new("classical", classical),
        Downgrade::new("tls1.2", tls12),
        Downgrade::new("resumption", resumption),
        Downgrade::new("early_data", Ok(early_data)),
    ];
    if let Some(protocol) = client.starttls {
        let socket = Socket::connect(target, client.timeout);
        let plaintext = socket.and_then(|mut socket| protocol.go_on_in_plaintext(&mut socket));
        downgrades.push(Downgrade::new("plaintext", plaintext));
    }
    downgrades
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

/// The server's hello, or `None` if it refuses ours. A timeout is an error, and not a refusal.
pub(crate) fn answer(
    socket: &mut Socket,
    offer: Hello,
    name: &str,
) -> anyhow::Result<Option<Vec<u8>>> {
    socket.write_all(&hello(offer, name)?)?;
    loop {
        let Some(header) = unless_closed(socket.array::<5>())? else {
            return Ok(None);
        };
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

/// Builds a hello without a key share. A TLS 1.3 server then only names a group that it accepts,
/// and spends no key.
fn hello(offer: Hello, name: &str) -> anyhow::Result<Vec<u8>> {
    let groups = match offer {
        Hello::Qkd => Vec::from_iter(Group::built_in().map(|it| it.code_point..=it.code_point)),
        Hello::Tls12 | Hello::Classical => GROUPS.to_vec(),
    };
    let extension = |kind: u16, body: &[u8]| [&kind.to_be_bytes(), &vector(2, body)[..]].concat();
    let mut extensions = vec![
        extension(SUPPORTED_GROUPS, &list(&groups)),
        extension(SIGNATURE_ALGORITHMS, &list(SIGNATURES)),
        extension(RENEGOTIATION_INFO, &[0]),
    ];
    if name.parse::<IpAddr>().is_err() {
        let entry = [&[0], &vector(2, name.as_bytes())[..]].concat();
        extensions.push(extension(SERVER_NAME, &vector(2, &entry)));
    }
    let suites = match offer {
        Hello::Tls12 => TLS_1_2_SUITES,
        Hello::Classical | Hello::Qkd => {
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

fn list(codes: &[RangeInclusive<u16>]) -> Vec<u8> {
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

/// The name of the group that a server's hello chooses.
pub(crate) fn chosen_group(hello: &[u8]) -> String {
    let code_point = wire::chosen_group(hello);
    code_point.map_or_else(|| "a classical group".to_owned(), group_name)
}

pub(super) fn group_name(code_point: u16) -> String {
    match (code_point, Group::with_code_point(code_point)) {
        (_, Some(ours)) => ours.name.to_owned(),
        (23, _) => "P-256".to_owned(),
        (24, _) => "P-384".to_owned(),
        (29, _) => "X25519".to_owned(),
        (0x11ec, _) => "X25519MLKEM768".to_owned(),
        (other, _) => format!("the group {other:#06x}"),
    }
}
