//! Handshakes within this process, for when there is no module file.

use std::os::unix::net::UnixStream;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use openssl::ssl::{Ssl, SslFiletype, SslMethod, SslStream, SslVerifyMode};
use qkdkem_hybrid::Group;
use qkdkem_libssl::Library;
use qkdkem_simulator::Site;

const TIMEOUT: Duration = Duration::from_secs(60);

pub(super) fn describe() -> String {
    let version = openssl::version::version().split(' ').nth(1);
    let version = version.unwrap_or_default();
    format!("libssl {version}, with the provider linked into this command")
}

pub(super) fn handshake(
    group: &Group,
    client: &Site,
    server: &Site,
) -> Result<Result<Duration, String>> {
    let builder = |site: &Site| {
        Library::new(Some(&site.settings_file()), &[])?.tls13(SslMethod::tls(), group.name)
    };
    let (mut connector, mut acceptor) = (builder(client)?, builder(server)?);
    connector.set_ca_file(client.ca())?;
    connector.set_verify(SslVerifyMode::PEER);
    connector.verify_param_mut().set_host("localhost")?;
    acceptor.set_certificate_chain_file(server.server_cert())?;
    acceptor.set_private_key_file(server.server_key(), SslFiletype::PEM)?;

    let (near, far) = UnixStream::pair()?;
    near.set_read_timeout(Some(TIMEOUT))?;
    far.set_read_timeout(Some(TIMEOUT))?;
    let mut near = SslStream::new(Ssl::new(&connector.build())?, near)?;
    let mut far = SslStream::new(Ssl::new(&acceptor.build())?, far)?;
    let started = Instant::now();
    let connected = thread::scope(|scope| {
        scope.spawn(move || far.accept().is_ok());
        near.connect().map(|()| started.elapsed())
    });
    Ok(connected.map_err(|error| {
        let queue = error.ssl_error();
        let first = queue.and_then(|queue| queue.errors().first()?.reason());
        first.map_or_else(|| error.to_string(), str::to_owned)
    }))
}
