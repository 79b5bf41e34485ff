//! The start of an SMTP session (RFC 5321 and RFC 3207). No mail is sent or taken.

use std::io::{self, ErrorKind, Write};

use anyhow::{bail, ensure};

use super::next::Next;
use crate::probe::socket::{Socket, unless_closed};

const MAX_LINE: usize = 1000;
/// The most lines in a reply, and the most commands from a client.
const MAX_LINES: usize = 100;

pub(super) fn ask(socket: &mut Socket) -> anyhow::Result<()> {
    greet(socket)?;
    socket.write_all(b"STARTTLS\r\n")?;
    expect(socket, "220")
}

/// Names a sender, and stops before a recipient.
pub(super) fn accepts_plaintext(socket: &mut Socket) -> anyhow::Result<bool> {
    greet(socket)?;
    socket.write_all(b"MAIL FROM:<>\r\n")?;
    let reply = reply(socket)?;
    // Servers log a connection that ends without notice.
    let _ = socket.write_all(b"QUIT\r\n");
    match reply.get(..3) {
        Some("250") => Ok(true),
        Some("530") => Ok(false),
        _ => bail!("the server says: {}", reply.escape_debug()),
    }
}

pub(super) fn serve(socket: &mut Socket, has_tls: bool) -> anyhow::Result<Next> {
    socket.write_all(b"220 probe.invalid ESMTP\r\n")?;
    for _ in 0..MAX_LINES {
        let command = unless_closed(line(socket))?.unwrap_or("QUIT".to_owned());
        let verb = command.split(' ').next().unwrap_or_default();
        let reply = match verb.to_ascii_uppercase().as_str() {
            "EHLO" if has_tls => "250-probe.invalid\r\n250 STARTTLS\r\n",
            "EHLO" | "HELO" | "NOOP" | "RSET" => "250 probe.invalid\r\n",
            "STARTTLS" if has_tls => {
                socket.write_all(b"220 go ahead\r\n")?;
                return Ok(Next::Tls);
            }
            "STARTTLS" => "454 TLS is not available\r\n",
            "MAIL" | "AUTH" => return Ok(Next::Plaintext),
            "QUIT" => return Ok(Next::Leaves),
            _ => "502 not implemented\r\n",
        };
        socket.write_all(reply.as_bytes())?;
    }
    bail!("the client sent over {MAX_LINES} commands")
}

fn greet(socket: &mut Socket) -> anyhow::Result<()> {
    expect(socket, "220")?;
    socket.write_all(b"EHLO probe.invalid\r\n")?;
    expect(socket, "250")
}

fn expect(socket: &mut Socket, code: &str) -> anyhow::Result<()> {
    let reply = reply(socket)?;
    ensure!(reply.starts_with(code), "it says: {}", reply.escape_debug());
    Ok(())
}

/// The last line of a reply.
fn reply(socket: &mut Socket) -> anyhow::Result<String> {
    for _ in 0..MAX_LINES {
        let line = line(socket)?;
        if line.get(3..4) != Some("-") {
            return Ok(line);
        }
    }
    bail!("its reply has over {MAX_LINES} lines")
}

/// Reads byte by byte, since what follows the line may belong to TLS.
fn line(socket: &mut Socket) -> io::Result<String> {
    let mut line = Vec::new();
    while line.len() < MAX_LINE {
        match socket.array()? {
            [b'\n'] => return Ok(String::from_utf8_lossy(&line).trim_end().to_owned()),
            [byte] => line.push(byte),
        }
    }
    let cause = format!("a line has over {MAX_LINE} bytes");
    Err(io::Error::new(ErrorKind::InvalidData, cause))
}
