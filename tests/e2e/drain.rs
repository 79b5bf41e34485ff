//! What hellos from someone without a KME can cost: budgets, and replayed key IDs.

use std::time::Instant;

use qkdkem_tests::*;

/// It does not refill while a test runs.
const BUDGET: &str = "[budget]\nkeys_per_second = 0.001\nburst = 20";

/// Sends `count` hellos as alice that ask for a new key, and says how many were served.
pub(crate) fn flood(port: u16, count: usize) -> usize {
    (0..count)
        .filter(|_| is_served(port, "alice", None))
        .count()
}

#[test]
fn workers_share_a_budget_for_each_peer_across_a_reload() {
    let lab = Lab::new(Spec::default().sites(["alice", "bob", "carol"]));
    let nginx = Nginx::start(&lab.host("bob").groups(TRIPLE).with(BUDGET), 4);
    assert!((10..=20).contains(&flood(nginx.port, 100)));
    nginx.wait_for("KME key budget is spent");
    nginx.reload();
    assert_eq!(flood(nginx.port, 20), 0);
    assert_eq!(lab.counts().link("alice", "bob").drawn, 20);
    run(&mut lab.host("carol").groups(TRIPLE).curl(nginx.port)).succeeded();
}

#[test]
fn an_agent_keeps_one_budget_for_the_host_across_a_reload() {
    let lab = Lab::default();
    let bob = lab
        .host("bob")
        .groups(TRIPLE)
        .with(BUDGET)
        .with_agent_for_nginx();
    let agent = Agent::start(&bob);
    let (nginx, other) = (Nginx::start(&bob, 4), OpenSsl::system().server(&bob, &[]));
    assert_eq!(flood(other.port, 12) + flood(nginx.port, 50), 20);
    agent.reload();
    assert_eq!(flood(other.port, 10), 0);
    assert_eq!(
        (
            lab.keys().0,
            agent.metric("key_exchanges_total", "\"budget\"")
        ),
        (20, 52)
    );
}

#[test]
fn a_budget_refills_at_its_rate() {
    let lab = Lab::default();
    let bob = lab
        .host("bob")
        .groups(TRIPLE)
        .with("[budget]\nkeys_per_second = 5\nburst = 2");
    let (server, started) = (OpenSsl::system().server(&bob, &[]), Instant::now());
    until("the burst is exceeded", || {
        flood(server.port, 5) > 0 && lab.keys().0 >= 6
    });
    assert!(lab.keys().0 as f64 <= 2.0 + 5.0 * started.elapsed().as_secs_f64());
}

#[test]
fn unknown_ids_and_their_retries_have_a_budget() {
    for api in [Api::Etsi014, Api::Etsi004] {
        let lab = Lab::new(Spec::default().api(api).sites(["alice", "bob", "carol"]));
        let bob = lab
            .host("bob")
            .groups(TRIPLE)
            .with(BUDGET)
            .with("unknown_ids_burst = 2");
        let nginx = Nginx::start(&bob, 4);
        for n in 1..=50 {
            let id = invented_id(n);
            assert!(!is_served(nginx.port, "alice", Some(&id)));
        }
        nginx.wait_for("budget.unknown_ids_per_second");
        // The lookup that takes the last token may go on: four tries, an open and a close in all.
        until("its streams are closed", || {
            lab.site("bob").counts().open_streams == 0
        });
        let counts = lab.site("bob").counts();
        assert!((2..=1 + 6).contains(&counts.requests.total()), "{counts:?}");

        let carol = lab
            .host("carol")
            .edit(|it| it.replace("[[peer]]\nsae_id = \"alice\"", ""));
        run(&mut carol.groups(TRIPLE).flow("client").curl(nginx.port)).succeeded();
    }
}

#[test]
fn a_key_id_is_honoured_once_by_all_workers() {
    for with_agent in [false, true] {
        let lab = Lab::default();
        lab.site("bob").inject(Fault::KeepsKeys);
        let mut bob = lab.host("bob").groups(&format!("{PAPER}:{TRIPLE}"));
        if with_agent {
            bob = bob.with_agent_for_nginx();
        }
        let (agent, nginx) = (
            with_agent.then(|| Agent::start(&bob)),
            Nginx::start(&bob, 4),
        );
        run(&mut lab.host("alice").flow("client").curl(nginx.port)).succeeded();

        let id = &lab.key_ids()[0];
        let paper = [
            client_base(PAPER),
            hex::decode(id.replace('-', "")).unwrap(),
        ]
        .concat();
        for round in 0..12 {
            assert!(matches!(
                send_hello(nginx.port, PAPER, &paper),
                Reply::Alert(_)
            ));
            assert!(!is_served(nginx.port, "alice", Some(id)));
            assert!(!is_served(nginx.port, "alice", Some(&id.to_uppercase())));
            if round == 6 {
                nginx.reload();
                agent.iter().for_each(Agent::reload);
            }
        }
        nginx.wait_for("was collected before");
        assert_eq!(
            (
                lab.site("bob").counts().requests.dec_keys,
                bob.used_keys().len()
            ),
            (1, 1)
        );
    }
}

#[test]
fn a_key_that_the_kme_hands_out_again_is_used_by_no_other_worker() {
    for fault in [Fault::RepeatedKeys, Fault::RepeatedIds] {
        let lab = Lab::default();
        lab.site("bob").inject(fault.clone());
        let bob = lab.host("bob").groups(TRIPLE);
        let nginx = Nginx::start(&bob, 4);
        assert_eq!(
            (flood(nginx.port, 24), bob.used_keys().len()),
            (1, 1),
            "{fault}"
        );
        nginx.wait_for("KME key was seen before");
    }
}

#[test]
fn a_handshake_that_the_budget_refuses_has_not_waited_for_the_kme() {
    let lab = Lab::default();
    let bob = lab
        .host("bob")
        .groups(TRIPLE)
        .with(BUDGET)
        .without_pool()
        .with_agent("");
    let (agent, server) = (Agent::start(&bob), OpenSsl::system().server(&bob, &[]));
    assert_eq!(flood(server.port, 30), 20);
    assert_eq!(agent.metric("key_exchanges_total", "\"budget\""), 10);
    assert_eq!(agent.metric("key_exchanges_waited_total", ""), 20);
}

#[test]
fn status_6_for_an_invented_stream_is_charged_to_the_budget_and_is_no_outage() {
    let lab = Lab::new(
        Spec::default()
            .api(Api::Etsi004)
            .sites(["bob", "alice", "carol"]),
    );
    let bob = lab
        .host("bob")
        .groups(TRIPLE)
        .with(BUDGET)
        .with("unknown_ids_burst = 8")
        .with_agent("");
    bob.site.inject(Fault::UnknownStreamTimesOut);
    let (agent, server) = (Agent::start(&bob), OpenSsl::system().server(&bob, &[]));
    for n in 1..=20 {
        assert!(!is_served(server.port, "alice", Some(&invented_id(n))));
    }
    let [down, refused] =
        ["kme_down", "\"budget\""].map(|it| agent.metric("key_exchanges_total", it));
    assert!(
        down == 0 && refused >= 12,
        "of 20 hellos, {down} met an outage and {refused} the budget"
    );
    assert_eq!(agent.metric("kme_up", ""), 1);
    run(&mut lab.host("carol").groups(TRIPLE).curl(server.port)).succeeded();
}
