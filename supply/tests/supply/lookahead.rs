//! Lookahead's hard cases. Each may cost a KME call, and none a handshake.

use qkdkem_hybrid::Side;
use qkdkem_simulator::{Fault, Spec};
use qkdkem_supply::{ClientExchange, Reason};

use crate::lab::*;

fn warm() -> (Lab, Host, Host) {
    let lab = Lab::new(Spec::default());
    let (client, server) = (lab.host("alice"), lab.host("bob"));
    warm_up(&client, &server);
    (lab, client, server)
}

/// A hello that offers a key.
fn offering(client: &Host, server: &Host) -> ClientExchange {
    loop {
        let exchange = client.start(triple()).unwrap();
        if !trailer(Side::Client, exchange.share()).offers.is_empty() {
            return exchange;
        }
        warm_up(client, server);
    }
}

#[test]
fn once_warm_neither_end_waits_and_the_kme_may_hang() {
    let (lab, client, server) = warm();
    let exchange = offering(&client, &server);
    lab.network
        .sites()
        .iter()
        .for_each(|site| site.inject(Fault::Hang));
    let (reply, secret) = server.answer(triple(), exchange.share()).unwrap();
    assert_eq!(
        client.finish(&exchange, &reply).unwrap().expose(),
        secret.expose()
    );
    assert!(!client.waited() && !server.waited());
}

#[test]
fn a_client_without_repeated_demand_asks_for_nothing() {
    let (lab, _busy, server) = warm();
    let client = lab.host("alice");
    for _ in 0..3 {
        let done = handshake(&client, &server, triple()).unwrap();
        assert!(
            !trailer(Side::Client, &done.hello).want
                && trailer(Side::Server, &done.reply).announced.is_empty()
        );
    }
}

#[test]
fn differing_keys_still_fail_when_warm() {
    let (lab, client, server) = warm();
    lab.network.site("alice").inject(Fault::DifferentKeys);
    // Keys collected before the fault are good. `handshake` checks that the secrets are equal.
    let failure = (0..5000).find_map(|_| handshake(&client, &server, triple()).err());
    assert_eq!(failure.unwrap().reason(), Reason::KeyMismatch);

    let used = client.count("used");
    lab.network.site("alice").clear_all();
    warm_up(&client, &server);
    assert!(client.count("used") > used);
}

#[test]
fn a_lost_announcement_leaves_its_keys_unused() {
    let (_lab, client, server) = warm();
    let mut lost = Vec::new();
    while lost.is_empty() {
        let exchange = client.start(triple()).unwrap();
        let (reply, _) = server.answer(triple(), exchange.share()).unwrap();
        lost.extend(
            trailer(Side::Server, &reply)
                .announced
                .into_iter()
                .map(String::from),
        );
        client
            .finish(
                &exchange,
                &rewrite(Side::Server, &reply, |it| it.announced.clear()),
            )
            .unwrap();
    }
    for _ in 0..200 {
        let done = handshake(&client, &server, triple()).unwrap();
        assert!(
            lost.iter()
                .all(|id| Some(id.as_str()) != trailer(Side::Server, &done.reply).key_id)
        );
    }
    warm_up(&client, &server);
}

#[test]
fn a_lost_kme_reply_in_the_background_fails_no_handshake() {
    let (lab, client, server) = warm();
    loop {
        let exchange = offering(&client, &server);
        let (reply, _) = server.answer(triple(), exchange.share()).unwrap();
        let announces = !trailer(Side::Server, &reply).announced.is_empty();
        if announces {
            lab.network.site("alice").inject_times(Fault::LostReply, 1);
        }
        client.finish(&exchange, &reply).unwrap();
        if announces {
            break;
        }
    }
    until("the reply is lost", || {
        lab.counts("alice").faults.is_empty()
    });
    warm_up(&client, &server);
}

#[test]
fn an_expired_offer_is_answered_with_a_new_key() {
    let lab = Lab::new(Spec::default());
    let (client, server) = (lab.host("alice"), lab.host_with("bob", max_age("2s")));
    let exchange = offering(&client, &server);
    let offered = trailer(Side::Client, exchange.share()).offers[0].key_id;
    until("the offered key expires", || {
        server.audit().iter().any(|line| line["key_id"] == offered)
    });

    let (reply, secret) = server.answer(triple(), exchange.share()).unwrap();
    assert_ne!(trailer(Side::Server, &reply).key_id, Some(offered));
    assert_eq!(
        client.finish(&exchange, &reply).unwrap().expose(),
        secret.expose()
    );
    assert!(
        client
            .audit()
            .iter()
            .any(|line| line["key_id"] == offered && line["result"] == "lost")
    );
}

#[test]
fn a_replayed_offer_gets_another_key_and_at_most_one_announcement() {
    let (_lab, client, server) = warm();
    let exchange = offering(&client, &server);
    let offered = trailer(Side::Client, exchange.share()).offers[0].key_id;
    let greedy = rewrite(Side::Client, exchange.share(), |it| it.offers[0].want = 100);
    let answers =
        [exchange.share(), &greedy, &greedy].map(|hello| server.answer(triple(), hello).unwrap());
    let replies = answers
        .each_ref()
        .map(|(reply, _)| trailer(Side::Server, reply));
    assert_eq!(
        replies
            .each_ref()
            .map(|reply| reply.key_id == Some(offered)),
        [true, false, false]
    );
    assert!(replies[1..].iter().all(|reply| reply.announced.len() <= 1));
    assert_distinct(
        &answers
            .each_ref()
            .map(|(_, secret)| secret.expose()[64..].to_vec()),
    );
}

#[test]
fn a_stranger_cannot_burn_an_announced_key() {
    let (lab, client, server) = warm();
    let exchange = offering(&client, &server);
    let offers = trailer(Side::Client, exchange.share()).offers;
    let stranger = lab.host("alice").start(triple()).unwrap();
    let copied = rewrite(Side::Client, stranger.share(), |it| {
        it.offers = offers.clone()
    });
    for (hello, taken) in [(&copied[..], false), (exchange.share(), true)] {
        let (reply, _) = server.answer(triple(), hello).unwrap();
        assert_eq!(
            trailer(Side::Server, &reply).key_id == Some(offers[0].key_id),
            taken
        );
    }
}

#[test]
fn announcements_that_were_not_asked_for_cause_no_call() {
    let lab = Lab::new(Spec::default());
    let client = lab.host("alice");
    let exchange = client.start(triple()).unwrap();
    let (reply, _) = lab.host("bob").answer(triple(), exchange.share()).unwrap();
    client
        .finish(
            &exchange,
            &rewrite(Side::Server, &reply, |it| {
                it.announced = vec!["invented"; 100]
            }),
        )
        .unwrap();
    handshake(&client, &lab.host("bob"), triple()).unwrap();
    assert_eq!(lab.counts("alice").requests.total(), 2);
}

#[test]
fn an_abandoned_hello_gives_its_key_back() {
    let (_lab, client, server) = warm();
    let first_offer = |exchange: ClientExchange| {
        trailer(Side::Client, exchange.share()).offers[0]
            .key_id
            .to_owned()
    };
    assert_eq!(
        first_offer(offering(&client, &server)),
        first_offer(offering(&client, &server))
    );
    assert_eq!(client.count("lost"), 0);
}

#[test]
fn a_restarted_client_or_server_starts_over() {
    let (lab, client, server) = warm();
    let (new_client, new_server) = (lab.host("alice"), lab.host("bob"));
    for (client, server) in [(&client, &new_server), (&new_client, &server)] {
        assert!(!handshake(client, server, triple()).unwrap().took_an_offer());
        warm_up(client, server);
    }
}

#[test]
fn two_clients_with_one_sae_id_and_two_servers_behind_one_address() {
    let lab = Lab::new(Spec::default());
    let (clients, servers) = (
        [(); 2].map(|()| lab.host("alice")),
        [(); 2].map(|()| lab.host("bob")),
    );
    let mut keys = Vec::new();
    until("every pair is warm", || {
        (0..12).all(|_| {
            let pairs = clients
                .iter()
                .flat_map(|client| servers.iter().map(move |server| (client, server)));
            let round: Vec<_> = pairs
                .map(|(client, server)| handshake(client, server, triple()).unwrap())
                .collect();
            keys.extend(round.iter().map(|done| done.key.clone()));
            round.iter().all(Handshake::took_an_offer)
        })
    });
    assert_distinct(&keys);
    assert!(
        clients
            .iter()
            .chain(&servers)
            .all(|host| host.count("lost") == 0)
    );
}

#[test]
fn a_client_of_more_servers_than_it_remembers_wastes_no_key() {
    let lab = Lab::new(Spec::default());
    let (client, servers) = (lab.host("alice"), [(); 10].map(|()| lab.host("bob")));
    for server in servers.iter().cycle().take(100) {
        handshake(&client, server, triple()).unwrap();
    }
    assert_eq!(lab.counts("alice").keys.collected, 100);
}
