//! A service that takes keys with some of its site's peers alone.

use qkdkem_engine::{Error, Flow, Name};
use qkdkem_hybrid::{Group, Trailer};

use crate::kme::Kme;
use crate::settings::{Settings, limits};
use crate::traffic::{paper, triple};
use crate::world::World;
use crate::{for_seeds, ms, secs};

type Edit = fn(&mut Settings);

const KEPT_STREAMS: Edit = |it| (it.opens_streams, it.keeps_streams) = (true, true);
const EXPANSION: Edit = |it| it.expansion = Some(limits(secs(600)));
const CLIENT_FLOW: Edit = |it| it.flow = Flow::Client;

/// Adds alice, whose first peer is carol, and then bob and carol.
fn add_sites(world: &mut World, edit: Edit) -> [usize; 3] {
    world.network.takes_any_stream_id = true;
    let peers = [&["carol", "bob"][..], &["alice"], &["alice"]];
    let mut settings = peers.map(Settings::new).into_iter();
    ["alice", "bob", "carol"].map(|name| {
        let mut settings = settings.next().unwrap();
        edit(&mut settings);
        world.add_site(name, settings, Kme::default())
    })
}

fn only(world: &mut World, site: usize, peer: &str) {
    world.sites[site].settings.terms.only_peers = [Name::from(peer)].into();
}

/// Makes handshakes until keys are held ahead, and then lets the pools come to rest.
fn warm_up(world: &mut World, ends: (usize, usize), group: &'static Group) {
    let results = world.load(ends, group, 3.0, secs(10));
    assert!(
        results.succeeded > 0 && results.failures.is_empty(),
        "{results:?}"
    );
    world.run_for(secs(5));
}

#[test]
fn another_site_is_refused_in_either_role_at_the_cost_of_no_key() {
    for edit in [|_: &mut _| {}, EXPANSION, KEPT_STREAMS] {
        for_seeds(10, |world| {
            let [alice, bob, carol] = add_sites(world, edit);
            // Other services of alice's do talk to carol, so both hold keys for that.
            warm_up(world, (alice, carol), triple());
            warm_up(world, (carol, alice), triple());
            only(world, alice, "bob");

            let before = (world.network.made, world.held(carol));
            let results = world.bursts((alice, carol), 1, ms(500), 2);
            assert!(matches!(results.failures[..], [Error::OtherServer(_), _]));
            let results = world.bursts((carol, alice), 1, ms(500), 2);
            assert!(matches!(results.failures[..], [Error::OtherPeer(_), _]));
            assert!(world.network.made == before.0 && world.held(carol) <= before.1);

            warm_up(world, (alice, bob), triple());
            warm_up(world, (bob, alice), triple());
        });
    }
}

#[test]
fn a_server_that_answers_all_the_same_is_refused_and_was_offered_nothing() {
    for edit in [|_: &mut _| {}, EXPANSION, KEPT_STREAMS] {
        for_seeds(10, |world| {
            let [alice, _, carol] = add_sites(world, edit);
            warm_up(world, (alice, carol), triple());
            only(world, alice, "bob");

            let before = world.sites[alice].kme.counts.collected;
            world.send_hello(alice, triple(), move |world, mut sent| {
                let mut hello = Trailer::decode(&sent.suffix).unwrap();
                let positions = hello.streams.as_ref().map_or(0, Vec::len);
                assert_eq!([hello.offers.len(), hello.claims.len(), positions], [0; 3]);
                // Carol overlooks the field, as a server of 0.2 does.
                (hello.servers, hello.streams) = (Vec::new(), None);
                sent.suffix = hello.encode().unwrap();
                world.deliver(sent, carol);
            });
            let failures = world.results(alice).failures;
            match world.sites[carol].settings.keeps_streams {
                // No stream was opened for her, so she cannot even answer.
                true => assert!(matches!(failures[..], [Error::FlowRefused { .. }])),
                false => assert!(matches!(failures[..], [Error::OtherPeer(_)])),
            }
            assert_eq!(world.sites[alice].kme.counts.collected, before);
        });
    }
}

#[test]
fn the_first_is_the_one_that_is_meant_where_a_share_cannot_say() {
    let cases = [
        (triple(), CLIENT_FLOW),
        (paper(), CLIENT_FLOW),
        (paper(), |_| {}),
        (paper(), KEPT_STREAMS),
    ];
    for (group, edit) in cases {
        for_seeds(5, |world| {
            let [alice, bob, carol] = add_sites(world, edit);
            only(world, alice, "bob");
            warm_up(world, (alice, bob), group);
            warm_up(world, (bob, alice), group);
            assert_eq!(world.load((alice, carol), group, 1.0, secs(5)).succeeded, 0);
        });
    }
}

#[test]
fn each_handshake_fails_until_one_of_them_is_listed() {
    for_seeds(1, |world| {
        let [alice, bob, _] = add_sites(world, |_| {});
        world.sites[alice].settings.terms.only_peers = ["Bob".into(), "Carol".into()].into();
        for ends in [(alice, bob), (bob, alice)] {
            let results = world.bursts(ends, 1, secs(1), 1);
            assert!(matches!(results.failures[..], [Error::OnlyPeerUnlisted(_)]));
        }
        assert_eq!(world.network.made, 0);
        world.sites[alice].settings.terms.only_peers = ["Carol".into(), "bob".into()].into();
        for ends in [(alice, bob), (bob, alice)] {
            assert_eq!(world.bursts(ends, 1, secs(1), 1).succeeded, 1);
        }
    });
}
