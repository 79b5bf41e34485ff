//! What replies from a server without a KME can cost a client.

use std::net::TcpListener;
use std::thread;

use qkdkem_hybrid::Trailer;
use qkdkem_hybrid::trailer::StoreName;
use qkdkem_tests::*;

/// Ten replies in bob's name have invented key IDs and announcements. `store` names the store of
/// each, given the reply's number and the hello.
fn the_real_peer_loses_nothing(store: fn(u8, &Trailer<'_>) -> StoreName) {
    let lab = Lab::default();
    let pair = Pair::start(&lab, |host| match host.site.sae_id() {
        "alice" => host
            .with("[budget]\nkeys_per_second = 4\nburst = 20")
            .kme("timeout = \"1s\""),
        _ => host,
    });
    let held = || pair.alice_agent.metric("pool_keys", "collected_ahead");
    until("the client holds keys", || pair.fetches() && held() >= 2);
    let before = held();

    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    let server = thread::spawn(move || {
        for (n, stream) in (1..=10).zip(listener.incoming()) {
            let ids = Vec::from_iter((0..9).map(|it| invented_id(u64::from(n) * 100 + it)));
            answer_hello(stream.unwrap(), |hello| {
                let reply = Trailer {
                    sender: "bob",
                    key_id: Some(&ids[0]),
                    key_tag: Some([n; 8]),
                    store: Some(store(n, &hello)),
                    announced: ids[1..].iter().map(String::as_str).collect(),
                    ..Trailer::default()
                };
                reply.encode().unwrap()
            });
        }
    });
    for _ in 0..10 {
        run(&mut pair.alice.curl(port)).failed().says("KME");
    }
    server.join().unwrap();

    let after = held();
    let failed = (0..28).filter(|_| !pair.fetches()).count();
    assert!(
        failed == 0 && after >= before,
        "{failed} of 28 handshakes failed, and {after} of {before} held keys were left"
    );
}

#[test]
fn replies_from_invented_stores_cost_the_real_peer_nothing() {
    the_real_peer_loses_nothing(|n, _| [n; 8]);
}

#[test]
fn replies_in_the_real_stores_name_cost_the_real_peer_nothing() {
    the_real_peer_loses_nothing(|n, hello| hello.offers.first().map_or([n; 8], |it| it.store));
}
