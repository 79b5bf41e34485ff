//! `s_client` and `s_server`, configured by `openssl.cnf` alone.

use qkdkem_hybrid::GROUPS;
use qkdkem_tests::*;

const FLOWS: [&str; 2] = ["server", "client"];

#[test]
fn every_pair_of_versions_uses_exactly_one_key_in_both_flows() {
    for client in OpenSsl::all() {
        for server in OpenSsl::all() {
            for flow in FLOWS {
                let lab = Lab::default();
                let (alice, bob) = (lab.host("alice").flow(flow), lab.host("bob"));
                let server = server.server(&bob, &[]);
                client.fetch(&alice, server.port, &[]).succeeded();

                let drawer = lab
                    .site(if flow == "server" { "bob" } else { "alice" })
                    .counts();
                assert_eq!(
                    (lab.keys(), drawer.keys.drawn, lab.counts().requests()),
                    ((1, 1), 1, 2)
                );
                assert_eq!(
                    [alice.used_keys(), bob.used_keys()],
                    [lab.key_ids(), lab.key_ids()]
                );
            }
        }
    }
}

#[test]
fn a_retry_towards_our_group_uses_one_key() {
    for openssl in OpenSsl::all() {
        for flow in FLOWS {
            let lab = Lab::default();
            let server = openssl.server(&lab.host("bob"), &[]);
            let alice = lab
                .host("alice")
                .flow(flow)
                .groups(&format!("X25519:{PAPER}"));
            let output = openssl.fetch(&alice, server.port, &["-msg"]);
            assert_eq!(output.succeeded().text.matches(", ClientHello").count(), 2);
            assert_eq!(lab.keys(), (1, 1));
        }
    }
}

#[test]
fn a_resumed_session_uses_one_new_key() {
    for openssl in OpenSsl::all() {
        for flow in FLOWS {
            let lab = Lab::default();
            let (server, alice) = (
                openssl.server(&lab.host("bob"), &[]),
                lab.host("alice").flow(flow),
            );
            let session = alice.file("session").display().to_string();
            openssl
                .fetch(&alice, server.port, &["-sess_out", &session])
                .succeeded()
                .says("New, TLSv1.3");
            openssl
                .fetch(&alice, server.port, &["-sess_in", &session])
                .succeeded()
                .says("Reused, TLSv1.3");
            assert_eq!(lab.keys(), (2, 2));
        }
    }
}

#[test]
fn in_the_server_flow_a_share_that_is_passed_over_costs_nothing() {
    let (lab, openssl) = (Lab::default(), OpenSsl::system());
    let server = openssl.server(&lab.host("bob").groups("X25519"), &[]);
    openssl
        .fetch(
            &lab.host("alice").groups(&format!("{PAPER}:X25519")),
            server.port,
            &[],
        )
        .succeeded();
    assert_eq!(lab.counts().connections(), 0);
}

/// Runs every group against one server, and then again with KMEs that disagree.
fn every_group(openssl: &OpenSsl, api: Api, flow: &str) {
    let lab = Lab::new(Spec::default().api(api));
    let names: Vec<_> = GROUPS.iter().map(|group| group.name).collect();
    assert_eq!(names.len(), 18);
    let bob = lab.host("bob").without_pool().groups(&names.join(":"));
    let server = openssl.server(&bob, &[]);
    for (done, name) in (1..).zip(&names) {
        let alice = lab.host("alice").flow(flow).groups(name);
        openssl.fetch(&alice, server.port, &[]).succeeded();
        assert_eq!(
            (lab.keys(), &bob.audit().last().unwrap()["group"]),
            ((done, done), &(*name).into())
        );
    }

    lab.site("alice").inject(Fault::DifferentKeys);
    for name in names {
        let symptom = if name.starts_with("qkd_p") || name == TRIPLE {
            "the two KMEs gave different keys"
        } else {
            "bad record mac"
        };
        openssl
            .fetch(&lab.host("alice").flow(flow).groups(name), server.port, &[])
            .failed()
            .says(symptom);
    }
    assert_eq!(lab.keys(), (36, 36));
}

#[test]
fn every_group_on_the_oldest_openssl() {
    FLOWS
        .iter()
        .for_each(|flow| every_group(&OpenSsl::system(), Api::Etsi014, flow));
}

#[test]
fn every_group_on_the_newest_openssl() {
    let Some(newest) = OpenSsl::version("4") else {
        return;
    };
    FLOWS
        .iter()
        .for_each(|flow| every_group(&newest, Api::Etsi014, flow));
}

#[test]
fn every_group_over_etsi_004() {
    every_group(&OpenSsl::system(), Api::Etsi004, "client");
}
