//! A host that resumes from suspend or from a snapshot.

use qkdkem_engine::{Error, Flow};

use crate::kme::Kme;
use crate::settings::{Settings, limits};
use crate::traffic::triple;
use crate::{for_seeds, ms, secs};

const MODES: [fn(&mut Settings); 5] = [
    |_| {},
    |it| it.flow = Flow::Client,
    |it| it.expansion = Some(limits(secs(600))),
    |it| (it.opens_streams, it.keeps_streams) = (true, true),
    |it| (it.opens_streams, it.flow) = (true, Flow::Client),
];

#[test]
fn a_jump_under_load_leaves_no_key_and_service_returns() {
    for mode in MODES {
        for_seeds(20, |world| {
            let ends = world.add_pair(Kme::default(), |alice, bob| {
                mode(alice);
                mode(bob);
            });
            world.network.takes_any_stream_id = world.sites[ends.0].settings.keeps_streams;
            world.repeat(5.0, secs(10), move |world| world.connect(ends, triple()));
            let pause = ms(world.rng.u64(3000..9000));
            world.run_for(pause);

            let site = world.rng.choice([ends.0, ends.1]).unwrap();
            world.jump(site);
            assert_eq!(world.held(site), 0);
            world.expect_service(ends, triple(), secs(10));
        });
    }
}

#[test]
fn a_key_that_was_on_its_way_serves_no_handshake() {
    for_seeds(5, |world| {
        let ends = world.add_pair(Kme::default(), |_, bob| bob.max_keys = 0);
        world.run_for(secs(1));
        world.connect(ends, triple());
        world.run_for(ms(50));
        world.jump(ends.1);
        world.connect(ends, triple());
        let results = world.results(ends.0);
        assert!(matches!(results.failures[..], [Error::ClockJumped(_)]));
        assert_eq!((results.succeeded, world.used.last_key), (1, 2));
    });
}

#[test]
fn no_overdue_key_enters_service_before_the_timer_has_run() {
    // Each end checks for itself, so the other has no limit to speak of.
    for ages in [[secs(60), secs(7200)], [secs(7200), secs(60)]] {
        for_seeds(10, |world| {
            let ends = world.add_pair(Kme::default(), |alice, bob| {
                alice.expansion = Some(limits(secs(10)));
                bob.expansion = alice.expansion;
                [alice.max_held_age, bob.max_held_age] = ages;
            });
            world.bursts(ends, 1, ms(700), 10);
            world.run_for(secs(2));
            let made = world.network.made;
            world.connect(ends, triple());
            world.sleep(secs(3600));

            let has_failed = world.results(ends.0).succeeded == 0;
            assert!(has_failed || world.used.last_key > made);
            world.expect_service(ends, triple(), secs(5));
        });
    }
}

#[test]
fn a_key_that_a_hello_has_reserved_grows_too_old_as_well() {
    for_seeds(1, |world| {
        let (alice, bob) = world.add_pair(Kme::default(), |alice, _| {
            (alice.flow, alice.max_held_age) = (Flow::Client, secs(60));
        });
        world.send_hello(alice, triple(), move |world, sent| {
            world.after(secs(70), move |world| world.deliver(sent, bob));
        });
        world.run_for(secs(70));
        let failures = world.results(alice).failures;
        assert!(matches!(failures[..], [Error::ReservationGone]));
        assert_eq!(world.sites[alice].tally.expired, 1);
    });
}
