//! Finds out which of a KME's TLS settings keeps us out.
//!
//! OpenSSL starts a handshake in which it offers everything that it has, and we look at what the
//! KME chooses. It presents no credentials, trusts nothing and sends no request.

use std::net::IpAddr;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use openssl::nid::Nid;
use openssl::pkey::{Id, PKey, Public};
use openssl::ssl::{Ssl, SslContext, SslMethod, SslRef, SslStream, SslVerifyMode, SslVersion};

use super::report::Problem;
use crate::probe::socket::Socket;
use crate::probe::target::Target;

/// The groups that our KME client supports come first, so that the KME chooses another only if it
/// must. No QKD group is among them.
const GROUPS: &str = "X25519:P-256:P-384:P-521:X448:secp256k1:brainpoolP256r1:brainpoolP384r1:\
                      brainpoolP512r1:ffdhe2048:ffdhe3072:ffdhe4096:ffdhe6144:ffdhe8192";
const CIPHERS: &str = "ECDHE+AESGCM:ECDHE+CHACHA20:ALL:!aNULL:@SECLEVEL=0";
const TLS13_CIPHERS: &str = "TLS_AES_256_GCM_SHA384:TLS_AES_128_GCM_SHA256:\
                             TLS_CHACHA20_POLY1305_SHA256:TLS_AES_128_CCM_SHA256:TLS_AES_128_CCM_8_SHA256";

/// What the KME at `address` insists on that we do not have, if OpenSSL can find that out.
pub(super) fn find(address: &str, deadline: Instant) -> Option<Problem> {
    let target = tls_target(address)?;
    let (ssl, certificate_key) = greet(&target, b"", deadline)?;
    let (flaws, fixes): (Vec<_>, Vec<_>) =
        obstacles(ssl.ssl(), certificate_key).into_iter().unzip();
    (!flaws.is_empty()).then(|| {
        let flaws = flaws.join(" and ");
        let cause = format!("the KME at {target} {flaws}, which qkdkem does not support");
        Problem::new(
            cause,
            format!("at the KME or its front end, {}", fixes.join(", and ")),
        )
    })
}

/// Whether the KME at `address` agrees to HTTP/2 and not to HTTP/1.1.
pub(super) fn find_http2(address: &str, deadline: Instant) -> Option<Problem> {
    let target = tls_target(address).filter(|_| address.starts_with("https"))?;
    let agrees_to = |alpn| {
        greet(&target, alpn, deadline).map(|(it, _)| it.ssl().selected_alpn_protocol().is_some())
    };
    (agrees_to(b"\x02h2")? && !agrees_to(b"\x08http/1.1")?).then(|| {
        Problem::new(
            format!("the KME at {target} offers only HTTP/2, and ETSI 014 uses HTTP/1.1"),
            "at the KME or its front end, allow HTTP/1.1",
        )
    })
}

fn tls_target(address: &str) -> Option<Target> {
    let (scheme, rest) = address.split_once("://")?;
    rest.parse().ok().filter(|_| scheme != "tcp")
}

/// Runs a handshake as far as it goes, and returns it with the key in the KME's certificate.
fn greet(
    target: &Target,
    alpn: &[u8],
    deadline: Instant,
) -> Option<(SslStream<Socket>, Option<PKey<Public>>)> {
    let mut context = SslContext::builder(SslMethod::tls_client()).ok()?;
    context.set_min_proto_version(Some(SslVersion::TLS1)).ok()?;
    context.set_cipher_list(CIPHERS).ok()?;
    context.set_ciphersuites(TLS13_CIPHERS).ok()?;
    context.set_groups_list(GROUPS).ok()?;
    context.set_alpn_protos(alpn).ok()?;
    let key = Arc::new(OnceLock::new());
    let seen = key.clone();
    context.set_verify_callback(SslVerifyMode::PEER, move |_, store| {
        if let Some(leaf) = store.current_cert().filter(|_| store.error_depth() == 0) {
            seen.get_or_init(|| leaf.public_key().ok());
        }
        true
    });
    let mut ssl = Ssl::new(&context.build()).ok()?;
    if target.host.parse::<IpAddr>().is_err() {
        ssl.set_hostname(&target.host).ok()?;
    }
    let socket = Socket::connect(target, deadline.saturating_duration_since(Instant::now()));
    let mut stream = SslStream::new(ssl, socket.ok()?).ok()?;
    // It fails where the KME wants our certificate, which is after it has made its choices.
    let _ = stream.connect();
    Some((stream, key.get().cloned().flatten()))
}

/// Each of the KME's choices that our client does not support, with its fix.
fn obstacles(ssl: &SslRef, certificate_key: Option<PKey<Public>>) -> Vec<(String, &'static str)> {
    let Some(cipher) = ssl.current_cipher().and_then(|it| it.standard_name()) else {
        return Vec::new();
    };
    let version = ssl.version_str();
    if !matches!(version, "TLSv1.2" | "TLSv1.3") {
        return vec![(format!("insists on {version}"), "turn on TLS 1.2 or 1.3")];
    }
    let mut found = Vec::new();
    let is_ecdhe = version == "TLSv1.3" || cipher.contains("_ECDHE_");
    let is_aead = cipher.contains("CHACHA20") || (cipher.contains("AES") && cipher.contains("GCM"));
    if !is_ecdhe || !is_aead {
        found.push((
            format!("insists on the cipher suite {cipher}"),
            "allow a cipher suite with ECDHE and AES-GCM or ChaCha20",
        ));
    } else if let Some(group) = ssl.peer_tmp_key().ok().as_ref().and_then(unsupported) {
        found.push((
            format!("insists on a key exchange with {group}"),
            "allow one of the groups X25519, P-256, P-384 and P-521",
        ));
    }
    if let Some(kind) = certificate_key.as_ref().and_then(unsupported) {
        found.push((
            format!("has a certificate whose key is {kind}"),
            "use a certificate with plain RSA of 2048 to 8192 bits, ECDSA on P-256, P-384 or P-521, or Ed25519",
        ));
    }
    found
}

/// The name of a key's kind, unless we support it.
fn unsupported(key: &PKey<Public>) -> Option<String> {
    match key.id() {
        Id::X25519 | Id::ED25519 => None,
        Id::RSA if (2048..=8192).contains(&key.bits()) => None,
        Id::RSA => Some(format!("RSA of {} bits", key.bits())),
        Id::DH => Some("finite-field Diffie-Hellman (DHE)".into()),
        Id::EC => match key.ec_key().ok()?.group().curve_name()? {
            Nid::X9_62_PRIME256V1 | Nid::SECP384R1 | Nid::SECP521R1 => None,
            curve => Some(format!("the curve {}", curve.short_name().ok()?)),
        },
        other => Some(Nid::from_raw(other.as_raw()).short_name().ok()?.into()),
    }
}
