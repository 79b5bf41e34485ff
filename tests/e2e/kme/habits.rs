//! ETSI 014 devices' habits, each with no setting.

use std::time::Duration;

use super::doctor::Findings;
use super::*;

#[test]
fn harmless_habits_cost_no_handshake_and_no_key() {
    use Fault::*;
    let habits: [&[Fault]; _] = [
        &[UpperCaseIds, CaseSensitiveIds],
        &[NonV4Ids, SparseStatus, StatusExtension, Tls12Only],
        &[NoStatus, PostOnly, NotFoundIs401],
        &[GetOnly, ZeroLimits],
        &[IgnoresSize, WrongLimits],
        &[IgnoresQuery, KeepsKeys],
        &[CannotParsePost, KeyWithoutList, FoldsHeaders],
    ];
    for faults in habits {
        let lab = lab_with(
            Spec {
                key_bits: Some(512),
                ..Spec::default()
            },
            faults,
        );
        let server = serve(
            &lab.host("bob")
                .without_pool()
                .groups(&format!("{TRIPLE}:{PAPER}")),
        );
        for (group, flow) in [
            (PAPER, "server"),
            (PAPER, "client"),
            (TRIPLE, "server"),
            (TRIPLE, "client"),
        ] {
            let output = fetch(&lab.host("alice").groups(group).flow(flow), &server);
            assert!(
                output.status.success(),
                "{faults:?} {group} {flow}:\n{}",
                output.text
            );
        }
        assert_eq!(lab.keys(), (4, 4), "{faults:?}");
    }
}

#[test]
fn keys_that_a_kme_quotes_in_an_error_reach_no_log() {
    for faults in [&[][..], &[Fault::NonUuidIds]] {
        let lab = lab_with(Spec::default(), faults);
        let server = serve(&lab.host("bob").groups(TRIPLE).without_pool());
        let alice = lab.host("alice").groups(TRIPLE);
        alice.site.inject(Fault::QuotesKeys);
        // Three keys in four have a `-` or `_` in this alphabet.
        for _ in 0..6 {
            let output = fetch(&alice, &server);
            let id = lab.key_ids().pop().unwrap();
            output
                .failed()
                .says(&format!("\"cannot store {id} as [redacted]\")"));
            assert_eq!(
                output.text.matches("cannot store").count(),
                output.text.matches(" as [redacted]\")").count()
            );
        }
    }
}

#[test]
fn ids_that_are_not_uuids_need_a_triple_hybrid() {
    let lab = lab_with(Spec::default(), &[Fault::NonUuidIds, Fault::GetOnly]);
    let server = serve(&lab.host("bob").groups(&format!("{TRIPLE}:{PAPER}")));
    for flow in FLOWS {
        fetch(&lab.host("alice").groups(TRIPLE).flow(flow), &server).succeeded();
    }
    fetch(&lab.host("alice").flow("client"), &server)
        .failed()
        .says("UUID");
}

#[test]
fn a_late_key_is_waited_for_with_few_calls() {
    for flow in FLOWS {
        let lab = Lab::new(Spec {
            lateness: Some(Duration::from_secs(3600)),
            ..Spec::default()
        });
        let (alice, server) = (lab.host("alice").flow(flow), serve(&lab.host("bob")));
        let collector = lab.site(if flow == "server" { "alice" } else { "bob" });

        // Late for a number of lookups rather than a time, which a busy machine would overrun.
        collector.inject_times(Fault::LateKeys, 1);
        fetch(&alice, &server).succeeded();
        assert_eq!((collector.counts().failed_lookups, lab.keys()), (1, (1, 1)));

        // A server gives up after 300 ms, and a client at its timeout.
        collector.inject(Fault::LateKeys);
        fetch(&alice.kme("timeout = \"2s\""), &server).failed();
        assert!(
            (2..=if flow == "server" { 21 } else { 9 })
                .contains(&collector.counts().failed_lookups),
            "{:?}",
            collector.counts()
        );
    }
}

#[test]
fn a_kept_connection_is_used_until_the_kme_closes_it() {
    for flow in FLOWS {
        let lab = Lab::default();
        let (alice, bob) = (lab.host("alice").flow(flow), lab.host("bob").without_pool());
        let server = serve(&bob);
        for connections in [1, 2] {
            fetch(&alice, &server).succeeded();
            fetch(&alice, &server).succeeded();
            let counts = bob.site.counts();
            assert_eq!(
                (counts.connections, counts.post_quantum_connections),
                (connections, connections)
            );
            bob.site.close_connections();
            // The simulator has one thread, so by the time it has served this, it has closed them.
            run(qkdkem().args(["sim", "counts", "--dir"]).arg(lab.dir())).succeeded();
        }
        assert_eq!(lab.keys(), (4, 4));
    }
}

#[test]
fn a_kme_that_drops_kept_connections_fails_no_handshake() {
    for fault in [Fault::ClosesConnections, Fault::DropsKeptConnections] {
        for flow in ["client", "server"] {
            let lab = lab_with(Spec::default(), std::slice::from_ref(&fault));
            let alice = lab.host("alice").flow(flow);
            let server = serve(&lab.host("bob").without_pool());
            for _ in 0..4 {
                fetch(&alice, &server).succeeded();
            }
            assert_eq!(lab.keys(), (4, 4));
        }
    }
}

#[test]
fn a_draw_whose_replies_are_lost_is_tried_at_most_twice() {
    let lab = Lab::new(Spec {
        addresses: 2,
        ..Spec::default()
    });
    let (alice, server) = (lab.host("alice"), serve(&lab.host("bob").without_pool()));
    lab.site("bob").inject(Fault::LostReply);
    fetch(&alice, &server).failed();
    assert_eq!(
        (lab.keys(), lab.site("bob").counts().requests.enc_keys),
        ((2, 0), 2)
    );
    lab.site("bob").clear_all();
    fetch(&alice, &server).succeeded();
}

#[test]
fn a_second_address_takes_over_and_the_first_comes_back() {
    let lab = Lab::new(Spec {
        addresses: 2,
        ..Spec::default()
    });
    let bob = lab.host("bob").without_pool();
    let (alice, server) = (lab.host("alice"), serve(&bob));
    lab.sites()
        .iter()
        .for_each(|site| site.inject(Fault::FirstAddressDown));
    fetch(&alice, &server).succeeded();
    assert_eq!((lab.keys(), bob.site.counts().connections), ((1, 1), 1));

    // The server keeps its connection to the second address, so a new one is to the first.
    bob.site.clear(Fault::FirstAddressDown);
    until("the first address is tried again", || {
        fetch(&alice, &server).succeeded();
        bob.site.counts().connections == 2
    });
    fetch(&alice, &server).succeeded();
    assert_eq!(lab.keys().0, lab.keys().1);
}

#[test]
fn an_address_that_hangs_is_passed_over() {
    for fault in [Fault::Silent, Fault::Hang] {
        let lab = Lab::new(Spec {
            addresses: 2,
            ..Spec::default()
        });
        let server = serve(&lab.host("bob"));
        lab.site("alice").inject_times(fault.clone(), 1);
        fetch(
            &lab.host("alice").flow("client").kme("timeout = \"6s\""),
            &server,
        )
        .succeeded();
        assert_eq!(
            (lab.keys(), lab.site("alice").counts().connections),
            ((1, 1), 2),
            "{fault}"
        );
    }
}

#[test]
fn repeated_keys_are_refused_unless_a_danger_setting_allows_them() {
    for (api, fault) in [
        (Api::Etsi014, Fault::RepeatedKeys),
        (Api::Etsi014, Fault::RepeatedIds),
        (Api::Etsi004, Fault::RepeatedKeys),
    ] {
        let lab = lab_with(Spec::default().api(api), &[fault]);
        let (alice, strict) = (lab.host("alice"), serve(&lab.host("bob")));
        fetch(&alice, &strict).succeeded();
        fetch(&alice, &strict).failed();
        strict.wait_for("KME key was seen before");
        strict.wait_for("danger_allow_repeated_keys");

        let lenient = serve(&lab.host("bob").kme("danger_allow_repeated_keys = true"));
        fetch(&alice, &lenient).succeeded();
        fetch(&alice, &lenient).succeeded();
        await_closed_streams(&lab);
    }
}

#[test]
fn an_empty_store_that_answers_404_is_out_of_keys() {
    let lab = lab_with(Spec::default(), &[Fault::Empty, Fault::EmptyIs404]);
    let (alice, server) = (lab.host("alice").flow("client"), serve(&lab.host("bob")));
    fetch(&alice, &server)
        .failed()
        .says("KME is out of keys")
        .says("HTTP 404");
    alice.site.clear(Fault::Empty);
    fetch(&alice, &server).succeeded();
    assert_eq!(lab.keys(), (1, 1));
}

#[test]
fn the_doctor_names_the_setting_for_a_kme_that_hangs_on_a_large_hello() {
    let lab = Lab::default();
    let (alice, server) = (lab.host("alice").flow("client"), serve(&lab.host("bob")));
    alice.site.inject(Fault::HangsOnLargeHello);
    let doctor =
        |host: &Host| Findings::of(qkdkem().args(["doctor", "--config"]).arg(host.settings()));

    // Nothing falls back by itself.
    let alice = alice.kme("timeout = \"2s\"");
    fetch(&alice, &server).failed().says("KME timed out");
    assert_eq!(lab.counts().requests(), 0);
    doctor(&alice).has("failed", "tls", "set classical_tls = true under [kme]");

    let alice = alice.kme("classical_tls = true").kme("timeout = \"30s\"");
    doctor(&alice).passed();
    fetch(&alice, &server).succeeded();
    assert_eq!(lab.keys(), (1, 1));
}
