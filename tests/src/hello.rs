//! ClientHellos and ServerHellos built byte by byte, so that a test can send any key share without
//! a KME.
//!
//! A key share is a base, which is the KEMs' public keys or ciphertexts, and then a suffix, which
//! names the QKD key. In the triple hybrid the suffix is a `Trailer`.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpStream};
use std::time::Duration;

use qkdkem_hybrid::{Group, OsRandom, Side, Trailer};

use crate::TRIPLE;

/// What a server answered.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Reply {
    /// A ServerHello with this key share.
    Share(Vec<u8>),
    /// An alert with this description. `illegal_parameter` is 47, and `internal_error` 80.
    Alert(u8),
}

/// A valid base for a client's share. The suffix is the caller's to add.
pub fn client_base(group: &str) -> Vec<u8> {
    Group::named(group)
        .unwrap()
        .generate(&mut OsRandom)
        .unwrap()
        .public()
        .to_vec()
}

/// A key ID that no KME knows.
pub fn invented_id(n: u64) -> String {
    format!("00000000-0000-4000-8000-{n:012}")
}

/// Sends a ClientHello in the triple hybrid as the SAE `sender`, and returns whether the server
/// answers with a key share. Without a `key_id`, the hello asks the server to draw a key.
#[track_caller]
pub fn is_served(port: u16, sender: &str, key_id: Option<&str>) -> bool {
    let trailer = Trailer {
        sender,
        key_id,
        ..Trailer::default()
    };
    let share = [client_base(TRIPLE), trailer.encode().unwrap()].concat();
    matches!(send_hello(port, TRIPLE, &share), Reply::Share(_))
}

/// Sends a loopback port a ClientHello that offers only `group`, and does not wait for the answer.
#[track_caller]
pub fn begin_hello(port: u16, group: &str, share: &[u8]) -> TcpStream {
    let code = Group::named(group).unwrap().code_point.to_be_bytes();
    let extensions = [
        extension(43, &sized(1, &[3, 4])),
        extension(10, &sized(2, &code)),
        extension(13, &sized(2, &[4, 3, 8, 4])),
        extension(51, &sized(2, &[&code[..], &sized(2, share)].concat())),
    ];
    let (random, no_session, aes_128_gcm, no_compression) = ([7; 32], [0], [0, 2, 0x13, 1], [1, 0]);
    let body = [
        &[3, 3][..],
        &random,
        &no_session,
        &aes_128_gcm,
        &no_compression,
        &sized(2, &extensions.concat()),
    ];
    let message = [vec![1], sized(3, &body.concat())].concat();

    let mut stream = TcpStream::connect(("127.0.0.1", port)).unwrap();
    stream
        .set_read_timeout(Some(Duration::from_secs(90)))
        .unwrap();
    for fragment in message.chunks(1 << 14) {
        stream
            .write_all(&[&[22, 3, 1][..], &sized(2, fragment)].concat())
            .unwrap();
    }
    stream
}

/// Like [`begin_hello`], but reads the server's first message.
#[track_caller]
pub fn send_hello(port: u16, group: &str, share: &[u8]) -> Reply {
    let code = Group::named(group).unwrap().code_point.to_be_bytes();
    let mut stream = begin_hello(port, group, share);
    let mut answer = Vec::new();
    while answer.len() < 4 || answer.len() < 4 + number(&answer[1..4]) {
        let mut header = [0; 5];
        stream.read_exact(&mut header).unwrap();
        let mut record = vec![0; number(&header[3..])];
        stream.read_exact(&mut record).unwrap();
        if header[0] == 21 {
            return Reply::Alert(record[1]);
        }
        answer.extend(record);
    }

    // Past the header, version, random, empty session ID, suite, compression and a length.
    let extensions = find_key_share(&answer[4 + 2 + 32 + 1 + 2 + 1 + 2..]);
    assert_eq!(extensions[4..6], code, "the server chose another group");
    Reply::Share(extensions[8..][..number(&extensions[6..8])].to_vec())
}

/// Reads a hello in the triple hybrid, and answers it with a valid base and the suffix that
/// `reply` makes of the hello's trailer. It returns when the client has closed the connection.
pub fn answer_hello(mut stream: TcpStream, reply: impl FnOnce(Trailer<'_>) -> Vec<u8>) {
    let mut header = [0; 5];
    stream
        .set_read_timeout(Some(Duration::from_secs(90)))
        .unwrap();
    stream.read_exact(&mut header).unwrap();
    let mut hello = vec![0; number(&header[3..])];
    stream.read_exact(&mut hello).unwrap();

    // Past the header, version and random come the session ID, suites, compression and extensions.
    let mut rest = &hello[4 + 2 + 32..];
    let [session, _, _, extensions] = [1, 2, 1, 2].map(|width| {
        let field;
        (field, rest) = rest[width..].split_at(number(&rest[..width]));
        field
    });
    let (group, entry) = (
        Group::named(TRIPLE).unwrap(),
        &find_key_share(extensions)[6..],
    );
    let (base, suffix) = entry[4..][..number(&entry[2..4])].split_at(group.base_len(Side::Client));
    let (base, _) = group.encapsulate(base, &mut OsRandom).unwrap();
    let share = [base, reply(Trailer::decode(suffix).unwrap())].concat();

    let extensions = [
        extension(43, &[3, 4]),
        extension(51, &[&entry[..2], &sized(2, &share)].concat()),
    ];
    let (random, aes_128_gcm, no_compression) = ([7; 32], [0x13, 1], [0]);
    let body = [
        &[3, 3][..],
        &random,
        &sized(1, session),
        &aes_128_gcm,
        &no_compression,
        &sized(2, &extensions.concat()),
    ];
    let message = [vec![2], sized(3, &body.concat())].concat();
    stream
        .write_all(&[&[22, 3, 3][..], &sized(2, &message)].concat())
        .unwrap();
    let _ = stream.shutdown(Shutdown::Write);
    let _ = stream.read_to_end(&mut Vec::new());
}

/// Skips the extensions that come before `key_share`.
fn find_key_share(mut extensions: &[u8]) -> &[u8] {
    while number(&extensions[..2]) != 51 {
        extensions = &extensions[4 + number(&extensions[2..4])..];
    }
    extensions
}

fn extension(kind: u8, body: &[u8]) -> Vec<u8> {
    [&[0, kind][..], &sized(2, body)].concat()
}

/// `bytes`, after their length in `width` bytes.
fn sized(width: usize, bytes: &[u8]) -> Vec<u8> {
    [
        &bytes.len().to_be_bytes()[size_of::<usize>() - width..],
        bytes,
    ]
    .concat()
}

/// Reads a big-endian number.
fn number(bytes: &[u8]) -> usize {
    bytes
        .iter()
        .fold(0, |number, byte| number << 8 | usize::from(*byte))
}
