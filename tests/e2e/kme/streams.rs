//! ETSI 004: one stream for each handshake, and every stream closed.

use super::*;

fn spec() -> Spec {
    Spec::default().api(Api::Etsi004)
}

#[test]
fn plain_tcp_beside_credentials_draws_no_key_without_consent() {
    let lab = Lab::new(Spec::default().api(Api::Etsi004Tcp));
    let server = serve(&lab.host("bob"));
    let alice = lab.host("alice").kme("cert = 'sae.pem'");
    let alice = alice.edit(|it| it.replace("127.0.0.1", "localhost"));
    fetch(&alice, &server)
        .failed()
        .says("add danger_allow_plaintext = true under [kme]");
    assert_eq!(lab.keys(), (0, 0));
    fetch(&alice.kme("danger_allow_plaintext = true"), &server)
        .succeeded()
        .says("ignores `cert`");
    assert_eq!(lab.keys(), (1, 1));
}

#[test]
fn each_end_opens_reads_and_closes_once() {
    let lab = Lab::new(spec());
    let server = serve(&lab.host("bob"));
    fetch(&lab.host("alice"), &server).succeeded();
    await_closed_streams(&lab);
    for requests in lab.sites().iter().map(|site| site.counts().requests) {
        assert_eq!(
            [
                requests.open_connect,
                requests.get_key,
                requests.close,
                requests.total()
            ],
            [1, 1, 1, 3]
        );
    }
}

#[test]
fn statuses_that_are_no_failure_cost_no_handshake_and_leak_no_stream() {
    for fault in [
        Fault::PeerNotConnected,
        Fault::CounterOffer,
        Fault::LargeMetadata,
    ] {
        let lab = lab_with(spec(), std::slice::from_ref(&fault));
        let (alice, server) = (lab.host("alice"), serve(&lab.host("bob")));
        fetch(&alice, &server).succeeded();
        fetch(&alice, &server).succeeded();
        await_closed_streams(&lab);
        assert_eq!(lab.keys(), (2, 2), "{fault}");
    }
}

#[test]
fn a_counter_offer_by_the_standard_is_taken() {
    let lab = Lab::new(spec().store(100, 100.0));
    let greedy = lab
        .host("alice")
        .with("[kme.qos]\nmin_bps = 1000000000\nmax_bps = 2000000000");
    fetch(&greedy, &serve(&lab.host("bob"))).succeeded();
    assert_eq!(greedy.site.counts().requests.open_connect, 2);
    await_closed_streams(&lab);
}

#[test]
fn an_abandoned_handshake_closes_its_stream_and_spends_no_key() {
    for profile in MODELS {
        let lab = Lab::new(spec().profile(profile).without_delays());
        let alice = lab.host("alice");
        let classical = serve(&lab.host("bob").groups("X25519"));
        // No group in common; then a retry towards another group.
        fetch(&alice, &classical).failed();
        fetch(
            &alice.clone().groups(&format!("{PAPER}:X25519")),
            &classical,
        )
        .succeeded();

        await_closed_streams(&lab);
        assert_eq!(
            (alice.site.counts().requests.close, lab.keys()),
            (2, (0, 0))
        );
    }
}

#[test]
fn a_failed_handshake_closes_both_streams() {
    for (site, fault, reason) in [
        ("bob", Fault::Empty, "KME is out of keys"),
        ("bob", Fault::ZeroKeys, "all zero"),
        ("bob", Fault::ShortKeys, "wrong length"),
        ("alice", Fault::DifferentKeys, "different keys"),
    ] {
        let lab = Lab::new(spec());
        let server = serve(&lab.host("bob").groups(TRIPLE));
        lab.site(site).inject(fault.clone());
        if fault != Fault::DifferentKeys {
            lab.site("alice").inject(fault.clone());
        }
        let output = fetch(&lab.host("alice").groups(TRIPLE), &server);
        until(reason, || {
            (output.failed().text.clone() + &server.text()).contains(reason)
        });
        await_closed_streams(&lab);
        assert!(
            lab.sites()
                .iter()
                .all(|site| site.counts().requests.close == 1),
            "{fault}"
        );
    }
}

#[test]
fn an_invented_or_zero_stream_id_leaves_nothing_open() {
    let lab = Lab::new(spec());
    let server = serve(&lab.host("bob"));
    let hello = |byte| {
        send_hello(
            server.port,
            PAPER,
            &[client_base(PAPER), vec![byte; 16]].concat(),
        )
    };
    assert!(matches!(hello(0), Reply::Alert(_)));
    server.wait_for("qkdkem");
    assert_eq!(lab.counts().requests(), 0);
    assert!(matches!(hello(0x4b), Reply::Alert(_)));
    server.wait_for("has no such stream");
    await_closed_streams(&lab);
    assert_eq!(lab.keys(), (0, 0));
}

#[test]
fn the_agent_closes_the_stream_of_a_client_that_was_killed() {
    let lab = Lab::new(spec());
    let alice = lab.host("alice").with_agent("");
    let _agent = Agent::start(&alice);
    let mute = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let client =
        Process::spawn(&mut OpenSsl::system().client(&alice, mute.local_addr().unwrap().port()));
    until("the stream is open", || {
        alice.site.counts().open_streams == 1
    });
    drop(client);
    await_closed_streams(&lab);
}

#[test]
fn a_kme_that_blocks_the_first_caller_is_named_as_the_cause() {
    let lab = lab_with(spec(), &[Fault::BlocksFirstCaller]);
    let alice = lab.host("alice").kme("timeout = \"2s\"");
    fetch(&alice, &serve(&lab.host("bob")))
        .failed()
        .says("block the first caller")
        .says("set streams = \"kept\"");
    assert_eq!(lab.keys(), (0, 0));
}

#[test]
fn the_server_flow_is_a_settings_error_that_says_why() {
    let lab = Lab::new(spec());
    let alice = lab
        .host("alice")
        .edit(|text| text.replace("flow = \"client\"", "flow = \"server\""));
    fetch(&alice, &serve(&lab.host("bob")))
        .failed()
        .says("ETSI 004 cannot run the server flow");
    assert_eq!(lab.counts().connections(), 0);
}
