//! Who draws, and what each end accepts of the other.

use qkdkem_hybrid::Side;
use qkdkem_simulator::{Api, Spec};
use qkdkem_supply::Reason;

use crate::lab::*;

#[test]
fn a_single_handshake_draws_one_key_and_makes_one_call_at_each_end() {
    for (group, client_draws) in [
        (paper(), false),
        (paper(), true),
        (triple(), false),
        (triple(), true),
    ] {
        let lab = Lab::new(Spec::default());
        let client = lab.host_with(
            "alice",
            |it| if client_draws { client_flow(it) } else { it },
        );
        let done = handshake(&client, &lab.host("bob"), group).unwrap();
        assert_eq!(lab.network.key(&lab.network.key_ids()[0]), Some(done.key));
        let [drawer, collector] = if client_draws {
            ["alice", "bob"]
        } else {
            ["bob", "alice"]
        }
        .map(|it| lab.counts(it));
        assert_eq!(
            (
                drawer.keys.drawn,
                collector.keys.collected,
                lab.network.counts().requests()
            ),
            (1, 1, 2)
        );
    }
}

#[test]
fn the_client_flow_accepts_its_id_or_zeros_and_nothing_else() {
    let lab = Lab::new(Spec::default());
    let (client, server) = (lab.host_with("alice", client_flow), lab.host("bob"));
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
    let lab = Lab::new(Spec::default());
    let server = lab.host("bob");
    for (client, reason) in [
        (lab.host_with("alice", client_flow), Reason::Misuse),
        (lab.host("alice"), Reason::KeyRepeated),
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
        let server = lab.host_with("bob", |it| format!("{edit}{it}"));
        let other = Lab::new(Spec::default());
        let error = handshake(&other.host("alice"), &server, paper())
            .err()
            .unwrap();
        assert_eq!(
            (error.reason(), lab.network.counts().requests()),
            (Reason::Flow, 0)
        );
    }
}

#[test]
fn a_key_drawn_for_another_site_is_refused_by_name() {
    let lab = Lab::new(Spec::default().sites(["alice", "bob", "carol"]));
    let error = handshake(
        &lab.host_with("alice", client_flow),
        &lab.host("carol"),
        triple(),
    )
    .err()
    .unwrap();
    assert!(
        error
            .detail()
            .contains("drew its key for \"bob\", and this is \"carol\""),
        "{error}"
    );
    assert_eq!(lab.counts("carol").requests.total(), 0);
}

#[test]
fn a_client_refuses_an_unlisted_server_and_escapes_its_name() {
    let lab = Lab::new(Spec::default());
    let client = lab.host("alice");
    let exchange = client.start(triple()).unwrap();
    let (reply, _) = lab.host("bob").answer(triple(), exchange.share()).unwrap();
    let error = client
        .finish(
            &exchange,
            &rewrite(Side::Server, &reply, |it| it.sender = "eve\n\x1b[2J"),
        )
        .unwrap_err();
    assert_eq!(
        (error.reason(), lab.counts("alice").requests.total()),
        (Reason::UnknownPeer, 0)
    );
    assert!(error.detail().contains(r#""eve\n\u{1b}[2J""#), "{error}");
}

#[test]
fn a_peer_that_the_kme_does_not_know_is_named() {
    let lab = Lab::new(Spec::default());
    let server = lab.host_with("bob", |it| it.replace("\"alice\"", "\"alicia\""));
    let error = handshake(&lab.host("alice"), &server, paper())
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
    let lab = Lab::new(Spec::default());
    let others: String = (0..999)
        .map(|i| format!("[[peer]]\nsae_id = \"site-{i}\"\n"))
        .collect();
    let server = lab.host_with("bob", |it| {
        it.replace("[[peer]]", &format!("{others}[[peer]]"))
    });
    handshake(&lab.host("alice"), &server, triple()).unwrap();
    assert_eq!(lab.counts("bob").requests.total(), 1);
}
