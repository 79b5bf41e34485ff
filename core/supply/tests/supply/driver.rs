//! The engine on a real KME's connections, and on real threads. Its decisions have their own tests.

use std::sync::Arc;
use std::time::Duration;
use std::{fs, thread};

use qkdkem_hybrid::{Side, Trailer};
use qkdkem_supply::admission::SigningKey;
use qkdkem_supply::agent::Agent;
use qkdkem_supply::{Endpoint, PlainHost, Reason, Settings, Setup};
use qkdkem_tests::{Api, Fault, Lab, Spec, until};

use crate::lab::*;

#[test]
fn the_pool_can_be_turned_off() {
    let lab = Lab::default();
    let server = endpoint_on(&host(&lab, "bob").without_pool());
    let client = endpoint(&lab, "alice");
    for _ in 0..40 {
        handshake(&client, &server, triple()).unwrap();
    }
    assert_eq!(lab.site("bob").counts().keys.drawn, 40);
}

#[test]
fn the_pool_is_dropped_after_a_restart_that_refuses_no_call() {
    let lab = Lab::default();
    let bob = host(&lab, "bob");
    let (client, server) = (endpoint(&lab, "alice"), endpoint_on(&bob));
    until("keys are drawn ahead", || {
        handshake(&client, &server, paper()).unwrap();
        lab.counts().keys().waiting >= 4
    });
    lab.site("bob").restart();
    until("the pool is dropped", || {
        bob.audit().iter().any(|line| line["result"] == "lost")
    });
    for _ in 0..30 {
        handshake(&client, &server, paper()).unwrap();
    }
}

#[test]
fn a_lost_reply_fails_one_handshake_and_is_not_repeated() {
    let lab = Lab::default();
    let (client, server) = (endpoint(&lab, "alice"), endpoint(&lab, "bob"));
    lab.site("bob").inject_times(Fault::LostReply, 1);
    assert_eq!(
        handshake(&client, &server, paper()).err().unwrap().reason(),
        Reason::KmeUnreachable
    );
    handshake(&client, &server, paper()).unwrap();
    assert_eq!(lab.site("bob").counts().keys.drawn, 2);
}

#[test]
fn a_kept_connection_that_breaks_under_a_draw_costs_one_call() {
    for (fault, drawn) in [(Fault::DropsKeptConnections, 2), (Fault::LostReply, 3)] {
        let lab = Lab::default();
        let (client, server) = (endpoint(&lab, "alice"), endpoint(&lab, "bob"));
        handshake(&client, &server, paper()).unwrap();
        lab.site("bob").inject_times(fault, 1);
        handshake(&client, &server, paper()).unwrap();
        let counts = lab.site("bob").counts();
        assert_eq!((counts.keys.drawn, counts.connections), (drawn, 2));
    }
}

#[test]
fn threads_never_share_a_key() {
    for (group, flow) in [
        (triple(), "server"),
        (triple(), "client"),
        (paper(), "server"),
    ] {
        let lab = Lab::default();
        let (alice, bob) = (host(&lab, "alice").flow(flow), host(&lab, "bob"));
        let (client, server) = (endpoint_on(&alice), endpoint_on(&bob));
        let run = || {
            (0..50)
                .map(|_| handshake(&client, &server, group).unwrap().key)
                .collect::<Vec<_>>()
        };
        let keys = thread::scope(|scope| {
            [(); 8]
                .map(|()| scope.spawn(run))
                .map(|it| it.join().unwrap())
                .concat()
        });
        assert_distinct(&keys);

        // A key whose call is under way at the end is counted at the KME alone.
        for (endpoint, host) in [(&client, &alice), (&server, &bob)] {
            endpoint.shut_down();
            let (keys, audit) = (host.site.counts().keys, Vec::from_iter(host.final_audit()));
            let used = audit.iter().filter(|line| line["result"] == "used");
            assert_eq!(used.count(), 400);
            assert!((400..=keys.drawn + keys.collected).contains(&(audit.len() as u64)));
        }
    }
}

#[test]
fn an_id_in_another_letter_case_is_a_replay_and_costs_no_call() {
    let lab = Lab::default();
    lab.site("bob").inject(Fault::KeepsKeys);
    let alice = endpoint_on(&host(&lab, "alice").flow("client"));
    let bob = endpoint(&lab, "bob");
    let hello = handshake(&alice, &bob, triple()).unwrap().hello;

    let id = trailer(Side::Client, &hello).key_id.unwrap().to_uppercase();
    let replay = rewrite(Side::Client, &hello, |it| it.key_id = Some(&id));
    let error = bob.answer(triple(), &replay).unwrap_err();
    assert_eq!(error.reason(), Reason::KeyRepeated);
    assert_eq!(lab.site("bob").counts().requests.dec_keys, 1);
}

#[test]
fn a_late_key_is_not_charged_as_unknown() {
    let lab = Lab::new(Spec {
        lateness: Some(Duration::from_secs(60)),
        ..Spec::default()
    });
    let alice = endpoint_on(&host(&lab, "alice").flow("client"));
    let bob = endpoint_on(&host(&lab, "bob").with("[budget]\nkeys_per_second = 0.001\nburst = 1"));
    // It opens the connection, so that the retries below have their time.
    handshake(&alice, &bob, triple()).unwrap();
    for _ in 0..3 {
        lab.site("bob").inject_times(Fault::LateKeys, 1);
        handshake(&alice, &bob, triple()).unwrap();
    }
    assert_eq!(lab.site("bob").counts().failed_lookups, 3);
}

#[test]
fn announcements_that_were_not_asked_for_cause_no_call() {
    let lab = Lab::default();
    let client = endpoint(&lab, "alice");
    let exchange = client.start(triple()).unwrap();
    let (reply, _) = endpoint(&lab, "bob")
        .answer(triple(), exchange.share())
        .unwrap();
    client
        .finish(
            &exchange,
            &rewrite(Side::Server, &reply, |it| {
                it.announced = vec!["invented"; 100]
            }),
        )
        .unwrap();
    handshake(&client, &endpoint(&lab, "bob"), triple()).unwrap();
    assert_eq!(lab.site("alice").counts().requests.total(), 2);
}

#[test]
fn a_client_of_more_servers_than_it_remembers_wastes_no_key() {
    let lab = Lab::default();
    let (client, servers) = (
        endpoint(&lab, "alice"),
        [(); 10].map(|()| endpoint(&lab, "bob")),
    );
    for server in servers.iter().cycle().take(100) {
        handshake(&client, server, triple()).unwrap();
    }
    assert_eq!(lab.site("alice").counts().keys.collected, 100);
}

#[test]
fn a_reply_with_an_invalid_point_costs_no_lookup_with_an_agent_or_without() {
    for has_agent in [false, true] {
        let lab = Lab::default();
        let alice = with_agent(host(&lab, "alice"), has_agent);
        let (client, server) = (endpoint_on(&alice), endpoint(&lab, "bob"));
        let exchange = client.start(triple()).unwrap();
        let (reply, secret) = server.answer(triple(), exchange.share()).unwrap();
        let mut damaged = reply.clone();
        damaged[1088..1120].fill(0);
        let error = client.finish(&exchange, &damaged).unwrap_err();
        assert!(error.to_string().contains("X25519"), "{error}");

        // The KME gives a key once, so this shows that it was still there.
        let finished = client.finish(&exchange, &reply).unwrap();
        assert_eq!((finished.expose(), lab.keys()), (secret.expose(), (1, 1)));
    }
}

#[test]
fn a_stream_is_closed_at_a_kme_that_a_reload_has_removed() {
    let lab = Lab::default();
    let site = lab.site("alice");
    let (path, socket) = (site.settings_file(), "[agent]\nsocket = \"agent.sock\"\n");
    let before = site
        .settings(Api::Etsi004)
        .replace("url =", "timeout = \"30s\"\nurl =")
        + socket;
    let after = before
        .replace("[kme]", "[kmes.other]")
        .replace("[[peer]]", "[[peer]]\nkme = \"other\"");
    let agent = Agent::bind(Settings::parse(&before, &path).unwrap()).unwrap();
    let server = agent.clone();
    thread::spawn(move || server.serve());

    let client = endpoint_on(&host(&lab, "alice").with(socket));
    let exchange = client.start(triple()).unwrap();
    assert_eq!(site.counts().open_streams, 1);
    agent.reload(Settings::parse(&after, &path));
    until("the KME is watched under its new name", || {
        agent
            .metrics_text()
            .contains("qkdkem_kme_up{kme=\"other\"} 1")
    });
    drop(exchange);
    until("the stream is closed", || site.counts().open_streams == 0);
    agent.shut_down();
}

#[test]
fn services_on_one_host_keep_their_own_only_peers() {
    for has_agent in [false, true] {
        let lab = Lab::new(Spec::default().sites(["alice", "carol", "bob"]));
        let alice = with_agent(host(&lab, "alice").without_pool(), has_agent);
        let [bob, carol] = ["bob", "carol"].map(|it| endpoint_on(&host(&lab, it).without_pool()));
        let only = |ids: &[&str]| service_on(&alice, |it| it.only_peers(ids));
        let (for_bob, for_all) = (only(&["bob"]), only(&[]));
        let refusal = |client, server| handshake(client, server, triple()).err().unwrap();

        assert_eq!(refusal(&for_bob, &carol).reason(), Reason::OtherPeer);
        assert_eq!(refusal(&carol, &for_bob).reason(), Reason::OtherPeer);
        for (ids, cause) in [
            (&["dave", "erin"][..], "\"dave\" is not listed"),
            (&[""], "\"\" is not listed"),
            (&[&"b".repeat(256)], "is not listed"),
            (&["bob"; 256], "at most 255"),
        ] {
            let error = handshake(&only(ids), &bob, triple()).err().unwrap();
            assert!(error.reason() == Reason::Settings && error.detail().contains(cause));
        }
        assert_eq!(lab.keys(), (0, 0));

        // Carol answers a hello from which she has cut what she does not like.
        let exchange = for_bob.start(triple()).unwrap();
        let hello = rewrite(Side::Client, exchange.share(), |it| it.servers.clear());
        let (reply, _) = carol.answer(triple(), &hello).unwrap();
        let error = for_bob.finish(&exchange, &reply).unwrap_err();
        assert_eq!((error.reason(), lab.keys()), (Reason::OtherPeer, (1, 0)));

        handshake(&for_all, &carol, triple()).unwrap();
        let one_retired = only(&["dave", "bob"]);
        handshake(&bob, &one_retired, triple()).unwrap();
        handshake(&one_retired, &bob, triple()).unwrap();
        assert_eq!(refusal(&carol, &one_retired).reason(), Reason::OtherPeer);
        assert!(handshake(&one_retired, &bob, paper()).is_err());
        for group in [triple(), paper()] {
            handshake(&for_bob, &bob, group).unwrap();
            handshake(&bob, &for_bob, group).unwrap();
        }
        assert_eq!(lab.counts().link("alice", "bob").collected, 6);
    }
}

#[test]
fn only_a_service_that_retransmits_says_so_in_its_signed_hello() {
    for has_agent in [false, true] {
        let lab = Lab::default();
        let alice = host(&lab, "alice");
        let key = alice.file("pem");
        fs::write(&key, SigningKey::generate().unwrap().to_pem()).unwrap();
        let alice = with_agent(
            alice.with(&format!("[admission]\nkey = {key:?}")),
            has_agent,
        );
        let services = [
            endpoint_on(&alice),
            service_on(&alice, Setup::retransmitting),
        ];
        let says_so = services.map(|client| {
            let hello = handshake(&client, &endpoint(&lab, "bob"), triple())
                .unwrap()
                .hello;
            let suffix = triple().split(Side::Client, &hello).unwrap().suffix;
            Trailer::decode(suffix).unwrap().is_retransmitted
        });
        assert_eq!(says_so, [false, true]);
    }
}

#[test]
fn bytes_that_served_one_direction_are_refused_in_the_other() {
    for (api, flow) in [
        (Api::Etsi014, "server"),
        (Api::Etsi014, "client"),
        (Api::Etsi004, "client"),
    ] {
        let lab = Lab::new(Spec::default().api(api));
        lab.sites()
            .iter()
            .for_each(|it| it.inject(Fault::RepeatedKeys));
        let new = |name| endpoint_on(&host(&lab, name).flow(flow));
        let (alice, bob) = (new("alice"), new("bob"));
        handshake(&alice, &bob, triple()).unwrap();
        // Either end's memory is enough.
        for (client, server) in [(&bob, &new("alice")), (&new("bob"), &alice)] {
            let error = handshake(client, server, triple()).err().unwrap();
            assert_eq!(error.reason(), Reason::KeyRepeated, "{api:?} {flow}");
        }
    }
}

#[test]
fn under_the_references_variables_one_process_can_be_both_ends_of_a_key_once() {
    let lab = Lab::default();
    let variable = |name: &str| {
        let (role, what) = name.strip_prefix("QKD_")?.split_once('_')?;
        let sae_id = [("MASTER", "bob"), ("SLAVE", "alice")]
            .into_iter()
            .find(|it| it.0 == role)?
            .1;
        let site = lab.site(sae_id);
        Some(match what {
            "SAE" => sae_id.into(),
            "KME_HOSTNAME" => site.url(Api::Etsi014).into(),
            "CERT_PATH" => site.cert().into(),
            "KEY_PATH" => site.key().into(),
            "CA_CERT_PATH" => site.ca().into(),
            _ => return None,
        })
    };
    let both = Endpoint::new(Setup::load(None, &variable, Arc::new(PlainHost)).into());
    lab.site("bob").inject(Fault::RepeatedKeys);
    handshake(&both, &both, paper()).unwrap();

    let elsewhere = endpoint(&lab, "bob");
    for server in [&both, &elsewhere] {
        let error = handshake(&both, server, paper()).err().unwrap();
        assert_eq!(error.reason(), Reason::KeyRepeated);
    }
}
