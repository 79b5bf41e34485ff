//! What the TLS clients of all workers do alike.

use std::io::{self};
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use anyhow::{Result, ensure};
use openssl::ssl::{SslContext, SslContextBuilder, SslRef, SslVerifyMode};

use crate::programs::Certificate;

const TIMEOUT: Duration = Duration::from_secs(30);

pub(super) fn connect(address: SocketAddr) -> io::Result<TcpStream> {
    let socket = TcpStream::connect(address)?;
    socket.set_nodelay(true)?;
    socket.set_read_timeout(Some(TIMEOUT))?;
    Ok(socket)
}

pub(super) fn trusting(
    mut client: SslContextBuilder,
    certificate: &Certificate,
) -> Result<SslContext> {
    client.set_ca_file(&certificate.cert)?;
    client.set_verify(SslVerifyMode::PEER);
    Ok(client.build())
}

/// Fails unless this was a full handshake in `group`.
pub(super) fn check(ssl: &SslRef, group: &str) -> Result<()> {
    let used = qkdkem_libssl::negotiated_group(ssl).unwrap_or_default();
    ensure!(
        used.eq_ignore_ascii_case(group),
        "the group was {used:?}, not {group}"
    );
    ensure!(!ssl.session_reused(), "the session was resumed");
    Ok(())
}
