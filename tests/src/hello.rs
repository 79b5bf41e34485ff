//! A bare ClientHello with any key share, from a client that has no KME.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use qkdkem_hybrid::{Group, OsRandom};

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

/// Sends one hello that offers only `group` to a loopback port, and reads the first answer.
#[track_caller]
pub fn send_hello(port: u16, group: &str, share: &[u8]) -> Reply {
    let code = Group::named(group).unwrap().code_point.to_be_bytes();
    let extension = |kind: u8, body: &[u8]| [&[0, kind][..], &sized(2, body)].concat();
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
    let mut extensions = &answer[4 + 2 + 32 + 1 + 2 + 1 + 2..];
    while number(&extensions[..2]) != 51 {
        extensions = &extensions[4 + number(&extensions[2..4])..];
    }
    assert_eq!(extensions[4..6], code, "the server chose another group");
    Reply::Share(extensions[8..][..number(&extensions[6..8])].to_vec())
}

fn sized(width: usize, bytes: &[u8]) -> Vec<u8> {
    [
        &bytes.len().to_be_bytes()[size_of::<usize>() - width..],
        bytes,
    ]
    .concat()
}

fn number(bytes: &[u8]) -> usize {
    bytes
        .iter()
        .fold(0, |number, byte| number << 8 | usize::from(*byte))
}
