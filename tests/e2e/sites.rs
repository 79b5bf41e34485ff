//! nginx and curl, for one site and for many.

use std::os::unix::fs::MetadataExt;
use std::{fs, thread};

use qkdkem_supply::Reason;
use qkdkem_tests::*;

/// Bob is the first peer of both others, and so the one that they reach in the client flow.
const THREE: [&str; 3] = ["bob", "alice", "carol"];

fn host(lab: &Lab, sae_id: &str) -> Host {
    lab.host(sae_id).without_pool().groups(TRIPLE)
}

#[test]
fn unprivileged_workers_serve_with_a_key_file_that_only_root_can_read() {
    if !have(is_root(), "root, so that nginx drops its privileges") {
        return;
    }
    for flow in ["server", "client"] {
        let lab = Lab::default();
        let (alice, bob) = (lab.host("alice").flow(flow), lab.host("bob").without_pool());
        let key = fs::metadata(bob.site.key()).unwrap();
        assert_eq!((key.uid(), key.mode() & 0o777), (0, 0o600));

        let (nginx, mut fetched) = (Nginx::start(&bob, 3), 0);
        for _ in 0..2 {
            let mut idle = nginx.worker_ids();
            until("every worker has served", || {
                let page = run(&mut alice.curl(nginx.port));
                let (worker, group) = page.succeeded().text.trim().split_once(' ').unwrap();
                assert!([PAPER, "0x3768"].contains(&group), "{group}");
                let status = fs::read_to_string(format!("/proc/{worker}/status")).unwrap();
                assert!(!status.contains("\nUid:\t0\t"));
                idle.remove(&worker.parse().unwrap());
                fetched += 1;
                idle.is_empty()
            });
            nginx.reload();
        }
        nginx.stop();
        assert_eq!(
            (lab.keys(), alice.used_keys()),
            ((fetched, fetched), bob.used_keys())
        );
    }
}

#[test]
fn curl_shows_a_reason_that_says_what_to_fix() {
    let lab = Lab::default();
    let nginx = Nginx::start(&lab.host("bob"), 1);
    lab.site("alice").inject(Fault::Down);
    run(&mut lab.host("alice").curl(nginx.port))
        .failed()
        .says(Reason::KmeUnreachable.text());
}

#[test]
fn one_nginx_serves_two_sites_at_once_each_from_its_own_link() {
    let lab = Lab::new(Spec::default().sites(THREE));
    let bob = host(&lab, "bob");
    let nginx = Nginx::start(&bob, 2);
    let clients = [
        ("alice", "server"),
        ("alice", "client"),
        ("carol", "server"),
        ("carol", "client"),
        ("carol", "server"),
    ];
    thread::scope(|scope| {
        for (name, flow) in clients {
            let mut curl = host(&lab, name).flow(flow).curl(nginx.port);
            scope.spawn(move || {
                for _ in 0..4 {
                    run(&mut curl).succeeded();
                }
            });
        }
    });

    let (counts, audit) = (lab.counts(), bob.audit());
    for (name, handshakes) in [("alice", 8), ("carol", 12)] {
        let link = counts.link(name, "bob");
        let logged = audit.iter().filter(|line| line["peer"] == name).count() as u64;
        assert_eq!(
            [link.drawn, link.collected, logged],
            [handshakes; 3],
            "{name}"
        );
    }
    assert_eq!(counts.link("alice", "carol").drawn, 0);
}

#[test]
fn one_client_reaches_servers_at_two_sites() {
    let lab = Lab::new(Spec::default().sites(THREE));
    let [bob, carol] = ["bob", "carol"].map(|name| Nginx::start(&host(&lab, name), 1));
    let mut curl = host(&lab, "alice").curl(bob.port);
    run(curl.arg(format!("https://127.0.0.1:{}/", carol.port))).succeeded();
    let counts = lab.counts();
    assert_eq!(
        ["bob", "carol"].map(|name| counts.link("alice", name).collected),
        [1, 1]
    );
    assert_eq!(lab.keys(), (2, 2));
}

#[test]
fn each_end_refuses_an_unlisted_sae_by_name_before_calling_its_kme() {
    let (lab, openssl) = (Lab::new(Spec::default().sites(THREE)), OpenSsl::system());
    let without_carol =
        |name| host(&lab, name).edit(|text| text.replace("[[peer]]\nsae_id = \"carol\"", ""));

    let server = openssl.server(&without_carol("bob"), &[]);
    openssl
        .fetch(&host(&lab, "carol"), server.port, &[])
        .failed();
    assert!(
        server
            .wait_for(Reason::UnknownPeer.text())
            .contains("carol")
    );
    assert_eq!(lab.counts().connections(), 0);

    let server = openssl.server(&host(&lab, "carol"), &[]);
    let refused = openssl.fetch(&without_carol("alice"), server.port, &[]);
    refused
        .failed()
        .says(Reason::UnknownPeer.text())
        .says("\"carol\"");
    assert_eq!(lab.site("alice").counts().connections, 0);
}

#[test]
fn an_sae_id_is_text_whatever_it_holds() {
    let (odd, openssl) = ("sae/1 ?é#%2F", OpenSsl::system());
    for api in [Api::Etsi014, Api::Etsi004] {
        let lab = Lab::new(Spec::default().api(api).sites([odd, "bob", "carol"]));
        let server = openssl.server(&host(&lab, "bob"), &[]);
        openssl
            .fetch(&host(&lab, odd), server.port, &[])
            .succeeded();
        assert_eq!(lab.counts().link(odd, "bob").collected, 1);
    }
}

#[test]
fn a_service_takes_keys_with_its_only_peers_alone() {
    for with_agent in [false, true] {
        // Carol is alice's first peer.
        let lab = Lab::new(Spec::default().sites(["alice", "carol", "bob"]));
        let (openssl, mut alice) = (OpenSsl::system(), host(&lab, "alice"));
        if with_agent {
            alice = alice.with_agent("");
        }
        let _agent = with_agent.then(|| Agent::start(&alice));
        let with_lines = |groups, lines: &str| {
            let cnf = fs::read_to_string(alice.clone().groups(groups).cnf()).unwrap();
            let cnf = cnf.replace("\nconfig =", &format!("\n{lines}\nconfig ="));
            fs::write(alice.cnf(), cnf).unwrap();
        };
        let both = format!("{TRIPLE}:{PAPER}");
        let [bob, carol] = ["bob", "carol"].map(|it| host(&lab, it).groups(&both));
        let [bobs, carols] = [&bob, &carol].map(|it| openssl.server(it, &[]));

        for lines in ["only_peer_1 = bob", "only_peer_2 = bob"] {
            with_lines(TRIPLE, lines);
            openssl.fetch(&alice, carols.port, &[]).failed();
        }
        carols.wait_for("is meant for another site");
        let alices = openssl.server(&alice, &[]);
        openssl.fetch(&carol, alices.port, &[]).failed();
        alices.wait_for(Reason::OtherPeer.text());
        with_lines(TRIPLE, "only_peer_1 = dave");
        let refused = openssl.fetch(&alice, bobs.port, &[]);
        refused
            .failed()
            .says("the only-peer \"dave\" is not listed");
        assert_eq!(lab.keys(), (0, 0));

        openssl.fetch(&bob, alices.port, &[]).succeeded();
        with_lines(PAPER, "only_peer_1 = bob");
        openssl.fetch(&alice, bobs.port, &[]).succeeded();
        with_lines(TRIPLE, "only_peer_1 = bob\nonly_peer_2 = carol");
        for port in [bobs.port, carols.port] {
            openssl.fetch(&alice, port, &[]).succeeded();
        }
        let collected = ["bob", "carol"].map(|it| lab.counts().link("alice", it).collected);
        assert_eq!(collected, [3, 1]);
    }
}

#[test]
fn init_writes_the_only_peers_that_the_provider_reads() {
    let lab = Lab::new(Spec::default().sites(["alice", "carol", "bob"]));
    let openssl = OpenSsl::system();
    let alice = Service::new(&lab, "alice", &openssl);
    alice.init(&["--only-peer", "bob"]);
    fs::write(alice.host.cnf(), alice.read("openssl.cnf")).unwrap();
    let [bob, carol] = ["bob", "carol"].map(|it| openssl.server(&host(&lab, it), &[]));
    run(&mut alice.host.curl(carol.port)).failed();
    run(&mut alice.host.curl(bob.port)).succeeded();
    assert_eq!(lab.keys(), (1, 1));
}
