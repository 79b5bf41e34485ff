//! The keys that the drawing end keeps ready.

use std::thread;
use std::time::Duration;

use qkdkem_simulator::{Fault, Profile, Spec};
use qkdkem_supply::Reason;

use crate::lab::*;

fn fill(lab: &Lab, client: &Host, server: &Host) {
    until("keys are drawn ahead", || {
        handshake(client, server, paper()).unwrap();
        !server.waited() && lab.network.counts().keys().waiting >= 2
    });
}

#[test]
fn it_starts_empty_and_then_draws_in_batches_on_kept_connections() {
    let lab = Lab::new(Spec::default());
    let (client, server) = (lab.host("alice"), lab.host("bob"));
    for made in 1..=3 {
        handshake(&client, &server, paper()).unwrap();
        assert_eq!(lab.counts("bob").keys.drawn, made);
    }
    assert_eq!(lab.network.counts().connections(), 2);

    // With a slow KME, even a busy machine takes many keys during one call.
    lab.network
        .site("bob")
        .set_request_delay(Duration::from_millis(300));
    until("a request brings several keys", || {
        thread::scope(|scope| {
            for _ in 0..8 {
                scope.spawn(|| handshake(&client, &server, paper()).unwrap());
            }
        });
        let counts = lab.counts("bob");
        counts.keys.drawn > counts.requests.enc_keys + 8
    });
}

#[test]
fn in_the_client_flow_the_client_keeps_it() {
    let lab = Lab::new(Spec::default());
    let (client, server) = (lab.host_with("alice", client_flow), lab.host("bob"));
    until("the client does not wait", || {
        handshake(&client, &server, paper())
            .map(|_| !client.waited())
            .unwrap()
    });
    assert!(server.waited());
    assert_eq!(lab.counts("bob").keys.drawn, 0);
}

#[test]
fn it_can_be_turned_off() {
    let lab = Lab::new(Spec::default());
    let server = lab.host_with("bob", |it| it + "[pool]\nmax_keys = 0\n");
    let client = lab.host("alice");
    for _ in 0..40 {
        handshake(&client, &server, triple()).unwrap();
    }
    assert_eq!(lab.counts("bob").keys.drawn, 40);
}

#[test]
fn it_holds_at_most_a_fifth_of_a_small_store() {
    let lab = Lab::new(
        Spec::default()
            .profile(Profile::CerberisXgr)
            .without_delays()
            .store(100, 1e5),
    );
    let (client, server) = (lab.host("alice"), lab.host("bob"));
    let held = (0..300).map(|_| {
        handshake(&client, &server, triple()).unwrap();
        lab.counts("bob").keys.drawn as usize - server.count("used")
    });
    let most = held.max().unwrap();
    assert!((2..=20).contains(&most), "{most}");
}

#[test]
fn old_keys_expire_and_are_not_replaced_without_demand() {
    let lab = Lab::new(Spec::default());
    let (client, server) = (lab.host("alice"), lab.host_with("bob", max_age("1500ms")));
    fill(&lab, &client, &server);
    until("every key is accounted for", || {
        server.audit().len() == lab.counts("bob").keys.drawn as usize
    });
    assert!(server.count("expired") >= 2);
    assert_eq!(server.count("lost"), 0);
    handshake(&client, &server, paper()).unwrap();
    assert!(server.waited());
}

#[test]
fn it_is_dropped_when_the_kme_returns_from_an_outage() {
    let lab = Lab::new(Spec::default());
    let (client, server) = (lab.host("alice"), lab.host("bob"));
    fill(&lab, &client, &server);
    let kme = lab.network.site("bob");
    kme.inject(Fault::Down);
    kme.restart();
    // No handshake meets this outage: the pool has to notice it by itself.
    thread::sleep(Duration::from_secs(4));
    kme.clear(Fault::Down);
    until("the pool is dropped", || server.count("lost") > 0);
    for _ in 0..30 {
        handshake(&client, &server, paper()).unwrap();
    }
}

#[test]
fn it_is_dropped_after_a_restart_that_refuses_no_call() {
    let lab = Lab::new(Spec::default());
    let (client, server) = (lab.host("alice"), lab.host("bob"));
    fill(&lab, &client, &server);
    lab.network.site("bob").restart();
    until("the pool is dropped", || server.count("lost") > 0);
    for _ in 0..30 {
        handshake(&client, &server, paper()).unwrap();
    }
}

#[test]
fn a_lost_reply_fails_one_handshake_and_is_not_repeated() {
    let lab = Lab::new(Spec::default());
    let (client, server) = (lab.host("alice"), lab.host("bob"));
    lab.network.site("bob").inject_times(Fault::LostReply, 1);
    assert_eq!(
        handshake(&client, &server, paper()).err().unwrap().reason(),
        Reason::KmeUnreachable
    );
    handshake(&client, &server, paper()).unwrap();
    assert_eq!(lab.counts("bob").keys.drawn, 2);
}

#[test]
fn a_kept_connection_that_breaks_under_a_draw_costs_one_call() {
    for (fault, drawn) in [(Fault::DropsKeptConnections, 2), (Fault::LostReply, 3)] {
        let lab = Lab::new(Spec::default());
        let (client, server) = (lab.host("alice"), lab.host("bob"));
        handshake(&client, &server, paper()).unwrap();
        lab.network.site("bob").inject_times(fault, 1);
        handshake(&client, &server, paper()).unwrap();
        let counts = lab.counts("bob");
        assert_eq!((counts.keys.drawn, counts.connections), (drawn, 2));
    }
}

#[test]
fn threads_never_share_a_key_and_every_key_is_accounted_for() {
    for (group, edit) in [
        (triple(), String::from as fn(String) -> String),
        (triple(), client_flow),
        (paper(), String::from),
    ] {
        let lab = Lab::new(Spec::default());
        let (client, server) = (lab.host_with("alice", edit), lab.host("bob"));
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
        assert_eq!((client.count("used"), server.count("used")), (400, 400));

        // Lets requests under way arrive.
        until("the KMEs are quiet", || {
            let before = lab.network.counts().requests();
            thread::sleep(Duration::from_millis(300));
            lab.network.counts().requests() == before
        });
        for (host, name) in [(&client, "alice"), (&server, "bob")] {
            host.shut_down();
            let keys = lab.counts(name).keys;
            assert_eq!(host.audit().len() as u64, keys.drawn + keys.collected);
        }
    }
}
