//! What the agent does for its other peers and clients when some cannot be served.

use std::os::unix::net::UnixStream;
use std::process::Command;

use nix::sys::resource::{Resource, getrlimit, setrlimit};

use super::*;

fn check(host: &Host, flags: &[&str]) -> Output {
    let mut status = qkdkem();
    status.args(["status", "--check", "--config"]);
    run(status.arg(host.settings()).args(flags))
}

#[test]
fn a_hub_is_healthy_while_any_peer_can_be_served() {
    let lab = Lab::new(Spec::default().sites(["hub", "bob"]));
    let far = Lab::new(Spec::default().sites(["hub", "carol & co"]));
    let south = far.site("hub");
    south.inject(Fault::Down);
    let hub = lab.host("hub").with_agent("").with(&format!(
        "[kmes.south]\nurl = {:?}\nca = {:?}\ncert = {:?}\nkey = {:?}\n\
         [[peer]]\nsae_id = \"carol & co\"\nkme = \"south\"",
        south.url(Api::Etsi014),
        south.ca(),
        south.cert(),
        south.key()
    ));
    let agent = Agent::start(&hub);
    let carol = || agent.get("/health?peer=carol%20%26%20co").0;
    until("bob can be served", || agent.get("/health").0 == 200);
    let page = agent.get("/health").1;
    assert!(
        page.contains("\nNo keys for \"carol & co\": ") && !page.contains("bob"),
        "{page}"
    );
    assert_eq!((agent.get("/health?peer=bob").0, carol()), (200, 503));
    check(&hub, &[])
        .succeeded()
        .says("No keys for \"carol & co\"");
    check(&hub, &["--peer", "bob"]).succeeded();
    check(&hub, &["--peer", "carol & co"]).failed();

    check(&hub, &["--peer", "dave"])
        .failed()
        .says("\"dave\" is not a peer");
    assert_eq!(agent.get("/health?peer=dave").0, 503);
    assert_eq!(agent.get("/health?pear=bob").0, 400);

    south.clear_all();
    until("carol can be served", || carol() == 200);
    assert!(!agent.get("/health").1.contains("No keys"));
}

#[test]
fn a_kme_that_has_not_answered_yet_serves_nobody() {
    for api in [Api::Etsi014, Api::Etsi004] {
        let lab = lab_with(Spec::default().api(api), &[Fault::Hang]);
        let bob = lab.host("bob").with_agent("");
        let agent = Agent::start(&bob);
        assert_eq!(agent.get("/health").0, 503);
        check(&bob, &[]).failed().says("has not answered yet");
        bob.site.clear_all();
        until("it has answered", || agent.get("/health").0 == 200);
    }
}

#[test]
fn idle_clients_give_way_under_a_low_limit_on_descriptors() {
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    if !have(most >= 4096, "a limit of 4,096 open files") {
        return;
    }
    setrlimit(Resource::RLIMIT_NOFILE, most, most).unwrap();
    let lab = Lab::default();
    let bob = lab.host("bob").without_pool().with_agent("");
    let mut limited = Command::new("prlimit");
    limited.arg("--nofile=1024").arg(qkdkem().get_program());
    let agent = Agent::start_with(&mut limited, &bob);
    let _idle = Vec::from_iter((0..1100).map(|_| UnixStream::connect(bob.file("sock")).unwrap()));

    let server = serve(&bob);
    for _ in 0..3 {
        bob.site.close_connections();
        fetch(&lab.host("alice"), &server).succeeded();
    }
    assert_eq!(lab.keys(), (3, 3));
    until("the agent is healthy", || agent.get("/health").0 == 200);
}
