//! Waiting for the KME on tokio's runtimes.

use std::net::Ipv4Addr;
use std::sync::Arc;

use qkdkem_rustls::{PlainHost, Qkd, Settings};
use qkdkem_tests::*;
use tokio::net::TcpStream;
use tokio::runtime::Builder;
use tokio::task::LocalSet;
use tokio_rustls::TlsConnector;

use crate::ends::{self, Server, qkd};

#[test]
fn a_handshake_that_waits_does_not_stall_other_connections() {
    for has_agent in [false, true] {
        let lab = Lab::default();
        let (alice, bob) = (
            lab.host("alice").groups(TRIPLE),
            lab.host("bob").without_pool(),
        );
        let bob = if has_agent { bob.with_agent("") } else { bob };
        let _agent = has_agent.then(|| Agent::start(&bob));
        let (at_alice, at_bob) = (qkd(&alice), qkd(&bob));
        let server = Server::start(ends::server(at_bob.server_builder(), &bob));
        let config = ends::client(at_alice.client_builder(), &alice);
        let mut established = ends::connect(&config, server.port).unwrap();

        bob.site.inject(Fault::Hang);
        let waiting = Process::spawn(&mut alice.curl(server.port));
        until("the handshake waits", || {
            bob.site.counts().requests.enc_keys == 2
        });
        // If the only worker were blocked, this would return only once that handshake had failed.
        ends::get_page(&mut established).unwrap();
        bob.site.clear(Fault::Hang);
        waiting.wait().succeeded();
        assert_eq!(lab.keys(), (2, 2));
    }
}

#[test]
fn a_handshake_completes_where_tokio_cannot_move_its_tasks() {
    let lab = Lab::default();
    let alice = lab.host("alice");
    let server = OpenSsl::system().server(&lab.host("bob").groups(TRIPLE).without_pool(), &[]);
    let connect = async |qkd: Qkd| {
        let connector = TlsConnector::from(ends::client(qkd.client_builder(), &alice));
        let socket = TcpStream::connect((Ipv4Addr::LOCALHOST, server.port)).await;
        let connecting = connector.connect(Ipv4Addr::LOCALHOST.into(), socket.unwrap());
        connecting.await.unwrap();
    };

    let runtime = Builder::new_current_thread().enable_io().build().unwrap();
    runtime.block_on(connect(qkd(&alice)));

    let runtime = Builder::new_multi_thread().enable_io().build().unwrap();
    let settings = Settings::load(&alice.settings()).unwrap();
    let plain = Qkd::with_host(settings, Arc::new(PlainHost)).unwrap();
    LocalSet::new().block_on(&runtime, connect(plain));
    assert_eq!(lab.keys(), (2, 2));
}
