//! No handshake completes without a QKD key, whatever the other end prefers.

use std::sync::Arc;

use qkdkem_tests::*;
use rustls::crypto::{CryptoProvider, aws_lc_rs};
use rustls::version::TLS12;
use rustls::{ClientConfig, ServerConfig};

use crate::ends::{self, Server, fetch, qkd};

fn classical() -> Arc<CryptoProvider> {
    aws_lc_rs::default_provider().into()
}

#[test]
fn a_server_gets_qkd_from_a_client_that_prefers_other_groups_or_refuses_it() {
    let (lab, openssl) = (Lab::default(), OpenSsl::system());
    let bob = lab.host("bob");
    let qkd = qkd(&bob);
    let server = Server::start(ends::server(qkd.server_builder(), &bob));

    let stock = ClientConfig::builder_with_provider(classical());
    let stock = ends::client(stock.with_safe_default_protocol_versions().unwrap(), &bob);
    let error = fetch(&stock, server.port).unwrap_err().to_string();
    assert!(error.contains("HandshakeFailure"), "{error}");
    assert_eq!(lab.keys(), (0, 0));

    let alice = lab.host("alice").groups(&format!("P-384:X25519:{TRIPLE}"));
    openssl.fetch(&alice, server.port, &[]).succeeded();
    assert_eq!(lab.keys(), (1, 1));
}

#[test]
fn a_client_gets_qkd_from_a_server_that_prefers_other_groups_or_refuses_it() {
    let (lab, openssl) = (Lab::default(), OpenSsl::system());
    let alice = lab.host("alice");
    let qkd = qkd(&alice);
    // Even a configuration that asks for TLS 1.2 does not get it from our provider.
    let builder = ClientConfig::builder_with_provider(qkd.provider().into());
    let config = ends::client(
        builder.with_safe_default_protocol_versions().unwrap(),
        &alice,
    );

    for (versions, alert) in [
        (rustls::ALL_VERSIONS, "HandshakeFailure"),
        (&[&TLS12], "ProtocolVersion"),
    ] {
        let stock = ServerConfig::builder_with_provider(classical());
        let stock = stock.with_protocol_versions(versions).unwrap();
        let server = Server::start(ends::server(stock, &alice));
        let error = fetch(&config, server.port).unwrap_err().to_string();
        assert!(error.contains(alert), "{error}");
    }
    assert_eq!(lab.keys(), (0, 0));

    // This also takes a retry request, since the client's share is for another of our groups.
    let bob = lab.host("bob").groups("P-384:X25519:qkd_p256mlkem768");
    let server = openssl.server(&bob, &["-serverpref"]);
    fetch(&config, server.port).unwrap();
    assert_eq!(lab.keys(), (1, 1));
}

#[test]
fn a_tls_1_2_session_from_another_configuration_is_not_resumed() {
    let lab = Lab::default();
    let bob = lab.host("bob");
    let qkd = qkd(&bob);
    let [stock, mut ours] = [classical(), qkd.provider().into()].map(|provider| {
        let builder = ServerConfig::builder_with_provider(provider);
        ends::server(builder.with_safe_default_protocol_versions().unwrap(), &bob)
    });
    ours.session_storage = stock.session_storage.clone();
    let (stock, ours) = (Server::start(stock), Server::start(ours));

    let old = ClientConfig::builder_with_provider(classical());
    let old = ends::client(old.with_protocol_versions(&[&TLS12]).unwrap(), &bob);
    let resumed = [(); 2].map(|()| fetch(&old, stock.port).unwrap());
    assert_eq!(resumed, [false, true]);
    let error = fetch(&old, ours.port).unwrap_err().to_string();
    assert!(error.contains("ProtocolVersion"), "{error}");
}

#[test]
fn a_resumed_session_uses_a_new_key_in_both_roles() {
    let (lab, openssl) = (Lab::default(), OpenSsl::system());
    let [alice, bob] = ["alice", "bob"].map(|it| lab.host(it).groups(TRIPLE).without_pool());
    let (at_alice, at_bob) = (qkd(&alice), qkd(&bob));

    let server = openssl.server(&bob, &[]);
    let config = ends::client(at_alice.client_builder(), &alice);
    let resumed = [(); 2].map(|()| fetch(&config, server.port).unwrap());
    assert_eq!((resumed, lab.keys()), ([false, true], (2, 2)));

    let server = Server::start(ends::server(at_bob.server_builder(), &bob));
    let session = alice.file("session").display().to_string();
    let fetch = |args: &[&str]| openssl.fetch(&alice, server.port, args);
    fetch(&["-sess_out", &session])
        .succeeded()
        .says("New, TLSv1.3");
    let resume = [
        "-sess_in",
        &session,
        "-sess_out",
        &session,
        "-allow_no_dhe_kex",
    ];
    fetch(&resume).succeeded().says("Reused, TLSv1.3");
    assert_eq!(lab.keys(), (4, 4));

    bob.site.inject(Fault::RefusesClients);
    fetch(&resume).failed().says("illegal parameter");
}
