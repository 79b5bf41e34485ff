//! A service with terms of its own, behind an agent of the release.

use std::sync::Arc;

use qkdkem_hybrid::Group;
use qkdkem_supply::{Endpoint, PlainHost, Setup};
use qkdkem_tests::*;

#[test]
fn only_peers_are_never_overlooked_and_a_service_that_retransmits_is_served() {
    let Some(released) = Version::released() else {
        return;
    };
    let lab = Lab::new(Spec::default().sites(["alice", "bob", "carol"]));
    let hosts = ["alice", "carol"].map(|it| lab.host(it).without_pool().with_agent(""));
    let _agents = hosts
        .each_ref()
        .map(|it| Agent::start_with(&mut released.qkdkem(), it));
    let service = |host: &Host, only_peers: &[&str]| {
        let setup = Setup::load(Some(&host.settings()), &|_| None, Arc::new(PlainHost));
        Endpoint::new(setup.retransmitting().only_peers(only_peers).into())
    };
    let exchange = |client: &Endpoint, server: &Endpoint| {
        let group = Group::named(TRIPLE).unwrap();
        let started = client.start(group)?;
        let (reply, _) = server.answer(group, started.share())?;
        client.finish(&started, &reply)
    };
    let [alice, carol] = hosts.each_ref().map(|it| service(it, &[]));
    let for_bob = service(&hosts[0], &["bob"]);

    assert!(exchange(&for_bob, &carol).is_err() && exchange(&carol, &for_bob).is_err());
    assert_eq!(lab.keys().1, 0);
    exchange(&alice, &carol).unwrap();
}
