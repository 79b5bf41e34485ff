//! ETSI 004 with `streams = "kept"`: one stream for many handshakes.

use super::*;

fn kept(host: Host, flow: &str) -> Host {
    let flow = format!("flow = {flow:?}");
    host.kme("streams = \"kept\"")
        .edit(|text| text.replace("flow = \"client\"", &flow))
}

#[test]
fn one_stream_serves_many_handshakes_and_is_closed_at_shutdown() {
    for flow in ["server", "client"] {
        for faults in [&[][..], &[Fault::BlocksFirstCaller, Fault::RepeatedKeys]] {
            let lab = lab_with(Spec::default().api(Api::Etsi004), faults);
            let pair = Pair::start(&lab, |host| kept(host, flow));
            assert!((0..30).all(|_| pair.fetches()), "{flow} {faults:?}");

            assert_eq!(pair.alice.used_keys(), pair.bob.used_keys());
            let ids = pair.bob.used_keys();
            assert!(ids.iter().all(|id| id[..36] == ids[0][..36]), "{ids:?}");
            // How many keys are fetched ahead depends on the pace, but none of them is thrown away.
            for agent in [&pair.alice_agent, &pair.bob_agent] {
                assert_eq!(agent.metric("keys_lost_total", ""), 0, "{flow} {faults:?}");
            }
            // The simulator refuses a second read of an index, so every read brought a key.
            pair.alice_agent.stop();
            pair.bob_agent.stop();
            let (drawn, collected) = lab.keys();
            assert!((30..=drawn).contains(&collected), "{drawn} {collected}");
            assert!(
                lab.sites()
                    .iter()
                    .all(|site| site.counts().open_streams == 0)
            );
        }
    }
}

#[test]
fn lookahead_and_expansion_work_over_kept_streams() {
    let lab = Lab::new(Spec::default().api(Api::Etsi004));
    let pair = Pair::start(&lab, |host| kept(host, "server"));
    until("a handshake waits at neither end", || {
        let is_warm = |host: &Host| host.audit().last().unwrap()["waited_us"] == 0;
        assert!(pair.fetches());
        is_warm(&pair.alice) && is_warm(&pair.bob)
    });

    let lab = Lab::new(Spec::default().api(Api::Etsi004));
    let expansion = "[expansion]\nmax_age = \"1h\"\nrenew_after = \"1h\"";
    let pair = Pair::start(&lab, |host| kept(host, "server").with(expansion));
    assert!((0..10).all(|_| pair.fetches()));
    assert_eq!(lab.keys(), (2, 2));
}

#[test]
fn one_shot_clients_and_the_papers_groups_take_a_stream_and_a_key_each() {
    for (group, flow) in [(TRIPLE, "server"), (TRIPLE, "client"), (PAPER, "server")] {
        let lab = lab_with(
            Spec::default().api(Api::Etsi004),
            &[Fault::BlocksFirstCaller],
        );
        let [alice, bob] = ["alice", "bob"].map(|name| kept(lab.host(name).groups(group), flow));
        let server = serve(&bob);
        (0..3).for_each(|_| _ = fetch(&alice, &server).succeeded());
        assert_eq!(lab.keys(), (3, 3), "{group} {flow}");
        assert_eq!(alice.site.counts().open_streams, 0);
    }
}

#[test]
fn a_restart_of_either_agent_fails_no_handshake() {
    for flow in ["server", "client"] {
        let lab = Lab::new(Spec::default().api(Api::Etsi004));
        let mut pair = Pair::start(&lab, |host| kept(host, flow));
        assert!((0..8).all(|_| pair.fetches()));
        pair.bob_agent.stop();
        pair.bob_agent = Agent::start(&pair.bob);
        assert!((0..8).all(|_| pair.fetches()), "{flow}");
        pair.alice_agent.stop();
        pair.alice_agent = Agent::start(&pair.alice);
        assert!((0..8).all(|_| pair.fetches()), "{flow}");
    }
}

#[test]
fn an_end_without_the_setting_is_told() {
    const ADVICE: &str = "set streams = \"kept\" under [kme] here too";
    let lab = Lab::new(Spec::default().api(Api::Etsi004));
    let host = |name| lab.host(name).groups(TRIPLE);
    for flow in ["server", "client"] {
        let server = serve(&host("bob"));
        fetch(&kept(host("alice"), flow), &server).failed();
        server.wait_for(ADVICE);
    }
    assert_eq!(lab.keys(), (0, 0));

    fetch(&host("alice"), &serve(&kept(host("bob"), "server")))
        .succeeded()
        .says(ADVICE);
    await_closed_streams(&lab);
}
