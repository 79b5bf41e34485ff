//! Making a `Qkd`, its errors, and dropping it.

use std::{fs, thread};

use qkdkem_rustls::{Qkd, Reason, Settings};
use qkdkem_tests::*;

use crate::ends::{self, begin, fetch, qkd};

#[test]
fn settings_can_be_made_in_code() {
    let lab = Lab::default();
    let alice = lab.host("alice");
    let text = alice.site.settings(Api::Etsi014);
    let mut settings = Settings::parse(&text, &alice.file("absent")).unwrap();
    settings.log.audit = Some(alice.file("jsonl"));
    settings.kmes[0].timeout *= 15;
    settings.timeout *= 15;
    let qkd = Qkd::new(settings).unwrap();
    assert_eq!(lab.counts().connections(), 0);

    let server = OpenSsl::system().server(&lab.host("bob").groups(TRIPLE), &[]);
    fetch(&ends::client(qkd.client_builder(), &alice), server.port).unwrap();
    drop(qkd);
    assert_eq!((lab.keys(), alice.used_keys()), ((1, 1), lab.key_ids()));
}

#[test]
fn wrong_settings_credentials_and_groups_are_refused_at_once() {
    let lab = Lab::default();
    let alice = lab.host("alice");
    for (groups, expected) in [(&[TRIPLE, "X25519"][..], "not a QKD group"), (&[], "empty")] {
        let error = qkd(&alice).with_groups(groups).unwrap_err();
        assert!(error.detail().contains(expected), "{error}");
    }
    let error = Qkd::load(alice.file("absent")).unwrap_err();
    assert_eq!(error.reason(), Reason::Settings);
    fs::write(alice.site.key(), "not a key").unwrap();
    let error = Qkd::load(alice.settings()).unwrap_err();
    assert_eq!(error.reason(), Reason::Credentials);
}

#[test]
fn a_failure_has_its_reason_in_the_error_and_in_the_log() {
    let lab = Lab::default();
    let alice = lab.host("alice").flow("client");
    let log = alice.file("log");
    let alice = alice.edit(|text| text.replace("[log]\n", &format!("[log]\nfile = {log:?}\n")));
    let qkd = qkd(&alice);
    alice.site.inject(Fault::Rubbish);

    let Err(rustls::Error::Other(other)) = begin(&ends::client(qkd.client_builder(), &alice))
    else {
        panic!("the error is not ours");
    };
    let error: &qkdkem_rustls::Error = other.0.downcast_ref().unwrap();
    assert_eq!(error.reason(), Reason::KmeBadReply);
    let log = fs::read_to_string(log).unwrap();
    assert!(log.contains(&format!("{TRIPLE}: {error}")), "{log}");
}

#[test]
fn dropping_a_connection_or_the_supply_closes_streams() {
    let lab = Lab::new(Spec::default().api(Api::Etsi004));
    let alice = lab.host("alice").without_pool();
    let open_streams = || alice.site.counts().open_streams;
    let qkd = qkd(&alice);
    let config = ends::client(qkd.client_builder(), &alice);

    let (abandoned, _pending) = (begin(&config).unwrap(), begin(&config).unwrap());
    assert_eq!(open_streams(), 2);
    drop(abandoned);
    until("its stream is closed", || open_streams() == 1);
    drop(qkd);
    assert_eq!(open_streams(), 0);

    let error = begin(&config).unwrap_err().to_string();
    assert!(error.contains("was dropped"), "{error}");
}

#[test]
fn dropping_the_supply_writes_out_the_audit_log() {
    let lab = Lab::default();
    let alice = lab.host("alice").flow("client").without_pool();
    let qkd = qkd(&alice);
    let _pending = begin(&ends::client(qkd.client_builder(), &alice)).unwrap();
    drop(qkd);
    let [line] = Vec::from_iter(alice.final_audit()).try_into().unwrap();
    assert_eq!(line["result"], "lost");
    assert_eq!(line["key_id"], lab.key_ids()[0]);
}

#[test]
fn dropping_the_supply_ends_a_handshake_that_waits() {
    let lab = Lab::default();
    let alice = lab.host("alice").flow("client");
    let qkd = qkd(&alice);
    let config = ends::client(qkd.client_builder(), &alice);
    alice.site.inject(Fault::Hang);
    let waiting = thread::spawn(move || begin(&config).unwrap_err().to_string());
    until("it waits", || alice.site.counts().requests.enc_keys == 1);
    drop(qkd);
    let error = waiting.join().unwrap();
    assert!(error.contains("shut"), "{error}");
}

#[test]
fn only_peers_hold_for_clients_and_servers_whatever_the_order_of_the_calls() {
    let lab = Lab::new(Spec::default().sites(["alice", "carol", "bob"]));
    let [alice, bob, carol] = ["alice", "bob", "carol"].map(|it| lab.host(it).without_pool());
    for ids in [&["dave"][..], &[]] {
        let error = qkd(&alice).with_only_peers(ids).unwrap_err();
        assert_eq!(error.reason(), Reason::Settings);
    }
    let is_served = |client: &Qkd, server: &Qkd| {
        let server = ends::Server::start(ends::server(server.server_builder(), &bob));
        fetch(&ends::client(client.client_builder(), &alice), server.port).is_ok()
    };
    let for_all = qkd(&alice).with_groups(&[PAPER, TRIPLE]).unwrap();
    let made_before = ends::client(for_all.client_builder(), &alice);
    let for_bob = for_all.with_only_peers(&["bob"]).unwrap();
    assert!(begin(&made_before).is_err());
    assert!(is_served(
        &for_bob,
        &qkd(&bob).with_groups(&[PAPER]).unwrap()
    ));

    let for_bob = for_bob.with_groups(&[TRIPLE]).unwrap();
    for (other, expected) in [(qkd(&bob), true), (qkd(&carol), false)] {
        assert_eq!(is_served(&for_bob, &other), expected);
        assert_eq!(is_served(&other, &for_bob), expected);
    }
    assert_eq!(lab.keys(), (3, 3));
}

#[test]
fn either_end_can_insist_on_fresh_keys_where_both_expand() {
    for (has_agents, client_insists) in [(false, true), (false, false), (true, true), (true, false)]
    {
        let lab = Lab::default();
        let [alice, bob] = ["alice", "bob"].map(|name| {
            let host = lab.host(name).expanding("10m");
            if has_agents {
                host.with_agent("")
            } else {
                host
            }
        });
        let _agents = [&alice, &bob].map(|host| has_agents.then(|| Agent::start(host)));
        let [client, server] = match client_insists {
            true => [qkd(&alice).with_fresh_keys(), qkd(&bob)],
            false => [qkd(&alice), qkd(&bob).with_fresh_keys()],
        };
        let listening = ends::Server::start(ends::server(server.server_builder(), &bob));
        for _ in 0..3 {
            fetch(
                &ends::client(client.client_builder(), &alice),
                listening.port,
            )
            .unwrap();
        }
        assert_eq!(lab.keys(), (3, 3));
    }
}
