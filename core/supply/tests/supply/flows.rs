//! Who draws, and what each end accepts of the other.

use qkdkem_hybrid::Side;
use qkdkem_supply::Reason;
use qkdkem_tests::{Api, Lab, Spec};

use crate::lab::*;

#[test]
fn a_single_handshake_draws_one_key_and_makes_one_call_at_each_end() {
    for (group, flow, drawer, collector) in [
        (paper(), "server", "bob", "alice"),
        (paper(), "client", "alice", "bob"),
        (triple(), "server", "bob", "alice"),
        (triple(), "client", "alice", "bob"),
    ] {
        let lab = Lab::default();
        let client = endpoint_on(&host(&lab, "alice").flow(flow));
        let done = handshake(&client, &endpoint(&lab, "bob"), group).unwrap();
        assert_eq!(lab.key(&lab.key_ids()[0]), Some(done.key));
        let [drawer, collector] = [drawer, collector].map(|it| lab.site(it).counts());
        assert_eq!(
            (
                drawer.keys.drawn,
                collector.keys.collected,
                lab.counts().requests()
            ),
            (1, 1, 2)
        );
    }
}

#[test]
fn the_client_flow_accepts_its_id_or_zeros_and_nothing_else() {
    let lab = Lab::default();
    let client = endpoint_on(&host(&lab, "alice").flow("client"));
    let server = endpoint(&lab, "bob");
    for (echo, accepted) in [(0, true), (7, false)] {
        let exchange = client.start(paper()).unwrap();
        let (mut reply, secret) = server.answer(paper(), exchange.share()).unwrap();
        assert_eq!(reply.last_chunk::<16>(), exchange.share().last_chunk());
        reply.last_chunk_mut::<16>().unwrap().fill(echo);
        let result = client
            .finish(&exchange, &reply)
            .map(|it| it.expose() == secret.expose());
        assert_eq!(
            result.map_err(|it| it.reason()),
            if accepted {
                Ok(true)
            } else {
                Err(Reason::Flow)
            }
        );
    }
}

#[test]
fn a_key_is_not_given_out_twice_for_one_exchange() {
    let lab = Lab::default();
    let server = endpoint(&lab, "bob");
    for (client, reason) in [
        (
            endpoint_on(&host(&lab, "alice").flow("client")),
            Reason::Misuse,
        ),
        (endpoint(&lab, "alice"), Reason::KeyRepeated),
    ] {
        let exchange = client.start(paper()).unwrap();
        let (reply, _) = server.answer(paper(), exchange.share()).unwrap();
        client.finish(&exchange, &reply).unwrap();
        assert_eq!(
            client.finish(&exchange, &reply).unwrap_err().reason(),
            reason
        );
    }
}

#[test]
fn a_flow_that_the_server_rules_out_costs_it_no_call() {
    for (api, edit) in [
        (Api::Etsi014, "accept_flows = [\"client\"]\n"),
        (Api::Etsi004, ""),
    ] {
        let lab = Lab::new(Spec::default().api(api));
        let server = endpoint_on(&host(&lab, "bob").edit(|it| format!("{edit}{it}")));
        let other = Lab::default();
        let error = handshake(&endpoint(&other, "alice"), &server, paper())
            .err()
            .unwrap();
        assert_eq!((error.reason(), lab.counts().requests()), (Reason::Flow, 0));
    }
}

#[test]
fn a_key_drawn_for_another_site_is_refused_by_name() {
    let lab = Lab::new(Spec::default().sites(["alice", "bob", "carol"]));
    let client = endpoint_on(&host(&lab, "alice").flow("client"));
    let error = handshake(&client, &endpoint(&lab, "carol"), triple())
        .err()
        .unwrap();
    assert!(
        error
            .detail()
            .contains("drew its key for \"bob\", and this is \"carol\""),
        "{error}"
    );
    assert_eq!(lab.site("carol").counts().requests.total(), 0);
}

#[test]
fn a_client_refuses_an_unlisted_server_and_escapes_its_name() {
    let lab = Lab::default();
    let client = endpoint(&lab, "alice");
    let exchange = client.start(triple()).unwrap();
    let (reply, _) = endpoint(&lab, "bob")
        .answer(triple(), exchange.share())
        .unwrap();
    let error = client
        .finish(
            &exchange,
            &rewrite(Side::Server, &reply, |it| it.sender = "eve\n\x1b[2J"),
        )
        .unwrap_err();
    assert_eq!(
        (error.reason(), lab.site("alice").counts().requests.total()),
        (Reason::UnknownPeer, 0)
    );
    assert!(error.detail().contains(r#""eve\n\u{1b}[2J""#), "{error}");
}

#[test]
fn a_peer_that_the_kme_does_not_know_is_named() {
    let lab = Lab::default();
    let bob = host(&lab, "bob").edit(|it| it.replace("\"alice\"", "\"alicia\""));
    let error = handshake(&endpoint(&lab, "alice"), &endpoint_on(&bob), paper())
        .err()
        .unwrap();
    assert!(
        error
            .to_string()
            .starts_with("KME does not know the peer: \"alicia\""),
        "{error}"
    );
}

#[test]
fn the_last_of_a_thousand_peers_is_served_with_one_call() {
    let lab = Lab::default();
    let others: String = (0..999)
        .map(|i| format!("[[peer]]\nsae_id = \"site-{i}\"\n"))
        .collect();
    let bob = host(&lab, "bob").edit(|it| it.replace("[[peer]]", &format!("{others}[[peer]]")));
    handshake(&endpoint(&lab, "alice"), &endpoint_on(&bob), triple()).unwrap();
    assert_eq!(lab.site("bob").counts().requests.total(), 1);
}
