//! What key IDs from a stranger, and an empty KME, may cost in KME calls.

use std::thread;
use std::time::{Duration, Instant};

use qkdkem_hybrid::Side;
use qkdkem_simulator::{Api, Fault, Spec};
use qkdkem_supply::Reason;

use crate::lab::{Lab, client_flow, handshake, paper, rewrite, trailer, triple, until, warm_up};

/// A budget for unknown IDs that does not refill while a test runs.
fn lookups(burst: u32) -> impl Fn(String) -> String {
    move |settings| {
        let unknown = format!("unknown_ids_per_second = 0.001\nunknown_ids_burst = {burst}");
        format!("{settings}\n[budget]\nkeys_per_second = 100000\n{unknown}\n")
    }
}

#[test]
fn an_id_in_another_letter_case_is_a_replay_and_costs_no_call() {
    let lab = Lab::new(Spec::default());
    lab.network.site("bob").inject(Fault::KeepsKeys);
    let (alice, bob) = (lab.host_with("alice", client_flow), lab.host("bob"));
    let hello = handshake(&alice, &bob, triple()).unwrap().hello;

    let id = trailer(Side::Client, &hello).key_id.unwrap().to_uppercase();
    let replay = rewrite(Side::Client, &hello, |it| it.key_id = Some(&id));
    let error = bob.answer(triple(), &replay).unwrap_err();
    assert_eq!(error.reason(), Reason::KeyRepeated);
    assert_eq!(lab.counts("bob").requests.dec_keys, 1);
}

#[test]
fn lookups_that_run_at_once_get_no_more_retries_than_the_budget() {
    let lab = Lab::new(Spec::default());
    let (alice, bob) = (
        lab.host_with("alice", client_flow),
        lab.host_with("bob", lookups(2)),
    );
    let hello = handshake(&alice, &bob, triple()).unwrap().hello;
    let unknown = rewrite(Side::Client, &hello, |it| it.key_id = Some("unknown"));

    lab.network.site("bob").inject(Fault::Hang);
    thread::scope(|scope| {
        for _ in 0..20 {
            scope.spawn(|| bob.answer(triple(), &unknown).unwrap_err());
        }
        until("all have asked", || {
            lab.counts("bob").requests.dec_keys == 21
        });
        lab.network.site("bob").clear(Fault::Hang);
    });
    assert!(lab.counts("bob").failed_lookups <= 20 + 2 * 3);
}

#[test]
fn a_late_key_is_not_charged_as_unknown() {
    let lab = Lab::new(Spec {
        lateness: Some(Duration::from_secs(60)),
        ..Spec::default()
    });
    let (alice, bob) = (
        lab.host_with("alice", client_flow),
        lab.host_with("bob", lookups(1)),
    );
    // It opens the connection, so that the retries below have their time.
    handshake(&alice, &bob, triple()).unwrap();
    for _ in 0..3 {
        lab.network.site("bob").inject_times(Fault::LateKeys, 1);
        handshake(&alice, &bob, triple()).unwrap();
    }
    assert_eq!(lab.counts("bob").failed_lookups, 3);
}

#[test]
fn each_unknown_id_that_a_server_announces_is_charged() {
    let lab = Lab::new(Spec::default());
    let (alice, bob) = (lab.host_with("alice", lookups(5)), lab.host("bob"));
    warm_up(&alice, &bob);
    // Charged by the batch, four tries would leave a token.
    let invented: Vec<_> = (0..128).map(|n| format!("invented-{n}")).collect();
    until("a reply may announce several keys", || {
        let exchange = alice.start(triple()).unwrap();
        let several = trailer(Side::Client, exchange.share())
            .offers
            .iter()
            .any(|it| it.want > 1);
        let (mut reply, _) = bob.answer(triple(), exchange.share()).unwrap();
        if several {
            reply = rewrite(Side::Server, &reply, |it| {
                it.announced = invented.iter().map(String::as_str).collect();
            });
        }
        alice.finish(&exchange, &reply).unwrap();
        several
    });
    until("the budget is spent", || {
        handshake(&alice, &bob, paper()).is_err_and(|error| error.reason() == Reason::Budget)
    });
}

#[test]
fn an_empty_004_kme_is_left_alone_and_is_not_taken_for_abuse() {
    let lab = Lab::new(Spec::default().api(Api::Etsi004));
    let (alice, bob) = (lab.host("alice"), lab.host_with("bob", lookups(1)));
    lab.network
        .sites()
        .iter()
        .for_each(|site| site.inject(Fault::Empty));
    let started = Instant::now();
    for _ in 0..40 {
        assert_eq!(
            handshake(&alice, &bob, paper()).err().unwrap().reason(),
            Reason::KmeEmpty
        );
    }
    let rests = started.elapsed().as_millis() as u64 / 200;
    assert!(lab.counts("bob").requests.get_key <= 1 + rests);

    lab.network.sites().iter().for_each(|site| site.clear_all());
    until("service is back", || {
        handshake(&alice, &bob, paper()).is_ok()
    });
}
