//! The start of PostgreSQL's protocol. A client's first messages are a length, a code and a body.

use std::io::{self, Read, Write};

use anyhow::bail;

use super::next::Next;
use crate::probe::socket::{Socket, unless_closed};

const VERSION_3: u32 = 3 << 16;
const SSL_REQUEST: u32 = 80_877_103;
const GSS_REQUEST: u32 = 80_877_104;
/// How much of an error message is read.
const MAX_ERROR: u64 = 4096;
/// The field of an error that says that no line of `pg_hba.conf` lets the client in.
const NOT_AUTHORISED: &[u8] = b"C28000";

pub(super) fn ask(socket: &mut Socket) -> anyhow::Result<()> {
    socket.write_all(&message(SSL_REQUEST, b""))?;
    match byte(socket)? {
        b'S' => Ok(()),
        b'N' => bail!("it has TLS turned off"),
        _ => bail!("the answer is not PostgreSQL's"),
    }
}

/// Begins to log in as `postgres`, and stops where a password would be sent.
pub(super) fn accepts_plaintext(socket: &mut Socket) -> anyhow::Result<bool> {
    socket.write_all(&message(VERSION_3, b"user\0postgres\0\0"))?;
    match unless_closed(byte(socket))? {
        // A TLS proxy such as stunnel refuses by closing the connection.
        None => Ok(false),
        Some(b'R') => Ok(true),
        Some(b'E') => {
            let len = u64::from(number(socket)?.saturating_sub(4));
            let mut error = Vec::new();
            socket.take(len.min(MAX_ERROR)).read_to_end(&mut error)?;
            if error
                .split(|byte| *byte == 0)
                .any(|field| field == NOT_AUTHORISED)
            {
                return Ok(false);
            }
            let error = String::from_utf8_lossy(&error).replace('\0', " ");
            bail!("the server says: {}", error.trim().escape_debug())
        }
        _ => bail!("the answer is not PostgreSQL's"),
    }
}

pub(super) fn serve(socket: &mut Socket, has_tls: bool) -> anyhow::Result<Next> {
    // A client may ask for GSSAPI and for TLS before it logs in.
    for _ in 0..3 {
        let Some(_length) = unless_closed(number(socket))? else {
            return Ok(Next::Leaves);
        };
        match number(socket)? {
            SSL_REQUEST if has_tls => {
                socket.write_all(b"S")?;
                return Ok(Next::Tls);
            }
            SSL_REQUEST | GSS_REQUEST => socket.write_all(b"N")?,
            version if version >> 16 == 3 => return Ok(Next::Plaintext),
            _ => break,
        }
    }
    bail!("the client does not speak PostgreSQL's protocol")
}

fn message(code: u32, body: &[u8]) -> Vec<u8> {
    let len = 8 + body.len() as u32;
    [&len.to_be_bytes(), &code.to_be_bytes(), body].concat()
}

fn byte(socket: &mut Socket) -> io::Result<u8> {
    socket.array().map(u8::from_be_bytes)
}

fn number(socket: &mut Socket) -> io::Result<u32> {
    socket.array().map(u32::from_be_bytes)
}
