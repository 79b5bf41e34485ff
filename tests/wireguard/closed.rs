//! Whenever there is no QKD key, nothing passes.

use std::collections::BTreeSet;
use std::fs;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use qkdkem_tests::*;

use crate::gateway::*;

#[test]
fn nothing_passes_before_the_first_key_or_after_a_reboot_and_nothing_leaves_in_clear() {
    if !can_run() {
        return;
    }
    let lab = Lab::default();
    let [mut alice, mut bob] = pair(&lab, |it| it);
    bob.namespace.run("ip route add default via 192.0.2.1");
    assert_closed(&alice, &bob);
    alice.host.site.inject(Fault::Empty);
    let ends = [alice.start(&bob, ""), bob.start(&alice, "")];
    ends[0].wait_for("out of keys");
    assert_closed(&alice, &bob);
    assert_eq!(lab.keys(), (0, 0));

    alice.host.site.clear_all();
    let data = alice.count_data(&bob);
    bob.reaches(&alice, Instant::now());
    assert!(data() > 0);
    assert_eq!(lab.keys(), (1, 1));

    drop((ends, data));
    for end in [&mut alice, &mut bob] {
        end.down();
        end.up();
    }
    assert_closed(&alice, &bob);

    // Without the interface, only the guard keeps packets off the default route.
    bob.down();
    let in_clear = alice.namespace.count_pings("bob");
    assert!(!bob.pings(&alice));
    assert_eq!((in_clear(), lab.keys()), (0, (1, 1)));
    bob.namespace.run("nft flush ruleset");
    until("a ping leaves in clear without the guard", || {
        bob.pings(&alice);
        in_clear() > 0
    });
}

#[test]
fn a_reload_is_mended_and_a_session_under_another_key_is_ended() {
    if !can_run() {
        return;
    }
    let lab = Lab::default();
    let [alice, bob] = pair(&lab, |it| it);
    let ends = alice.connect(&bob, "");
    for (number, (end, peer)) in (1..).zip([(&alice, &bob), (&bob, &alice)]) {
        end.reload();
        let reloaded = Instant::now();
        until("there is a new key", || {
            ends.iter().all(|it| renewals(it) > number)
        });
        peer.reaches(end, reloaded);
    }
    assert_eq!(lab.keys(), (3, 3));

    // With the KME down, the old key is put back. Meanwhile both ends have had none at all.
    alice.host.site.inject(Fault::Down);
    let key = alice.show(&bob, "preshared-keys");
    ends.iter().for_each(|it| it.signal(Signal::SIGSTOP));
    for (end, peer) in [(&alice, &bob), (&bob, &alice)] {
        let peer = &peer.public_key;
        end.namespace.run(&format!("wg set wg0 peer {peer} remove"));
        end.namespace.run(&format!(
            "wg syncconf wg0 <(wg-quick strip {:?} | grep -v PresharedKey)",
            end.file()
        ));
    }
    bob.reaches(&alice, Instant::now());
    alice.block("udp dport 51820");
    ends.iter().for_each(|it| it.signal(Signal::SIGCONT));
    for (end, peer) in [(&alice, &bob), (&bob, &alice)] {
        until("the key is back", || {
            end.show(peer, "preshared-keys") == key
        });
        assert_eq!(end.show(peer, "latest-handshakes"), "0");
    }
    alice.unblock();
    bob.reaches(&alice, Instant::now());
    assert_eq!(lab.keys(), (3, 3));
}

#[test]
fn traffic_ends_at_a_stop_and_the_unit_ends_it_after_a_kill() {
    if !can_run() {
        return;
    }
    let lab = Lab::default();
    let [alice, bob] = pair(&lab, |it| it);
    let [listener, _caller] = alice.connect(&bob, "");
    let data = bob.count_data(&alice);
    let is_silent = || {
        let before = data();
        !alice.pings(&bob) && !bob.pings(&alice) && data() == before
    };
    listener.signal(Signal::SIGTERM);
    listener.wait().succeeded();
    assert!(is_silent());

    let listener = alice.start(&bob, "");
    bob.reaches(&alice, Instant::now());
    listener.wait_for(RENEWED);
    drop(listener);
    assert!(!is_silent());
    // It must work whatever has become of the settings.
    fs::remove_file(alice.host.settings()).unwrap();
    run(&mut alice.unit(&bob, "ExecStopPost", "")).succeeded();
    assert!(is_silent());
    assert_eq!(lab.keys(), (2, 2));
}

#[test]
fn in_an_outage_traffic_goes_on_until_max_age_and_then_ends_until_it_is_over() {
    if !can_run() {
        return;
    }
    const MAX_AGE: u64 = 10;
    side_by_side(["alice", "bob", "the channel"], |down| {
        let lab = Lab::default();
        let [alice, bob] = pair(&lab, |it| it.with_agent("").without_pool());
        let agents = [&alice, &bob].map(|it| Agent::start(&it.host));
        let metric = |name| {
            let name = format!("tunnel_key_{name}_timestamp_seconds");
            agents
                .each_ref()
                .map(|it| it.metric(&name, "tunnel=\"wg0\""))
        };
        let ends = alice.connect(&bob, &format!("--every 2s --max-age {MAX_AGE}s"));
        let before = renewals(&ends[1]);
        until("a key is new", || renewals(&ends[1]) > before);
        let (last_key, collected) = (Instant::now(), lab.keys().1);
        match down {
            "the channel" => alice.block("iifname bob meta l4proto tcp"),
            site => lab.site(site).inject(Fault::Down),
        }

        let data = bob.count_data(&alice);
        while last_key.elapsed() < Duration::from_secs(MAX_AGE - 3) {
            assert!(alice.pings(&bob));
            std::thread::sleep(Duration::from_millis(200));
        }
        assert!(data() > 0);
        let today = std::time::UNIX_EPOCH.elapsed().unwrap().as_secs();
        for (due, expiry) in metric("due").into_iter().zip(metric("expiry")) {
            assert!(due < today && expiry == due + MAX_AGE - 2, "{due} {expiry}");
        }
        for end in &ends {
            end.wait_for("has reached --max-age");
        }
        assert!(last_key.elapsed() < Duration::from_secs(MAX_AGE + 5));
        assert_closed(&alice, &bob);
        until("the metric shows it", || metric("expiry") == [0; 2]);
        assert_eq!(lab.keys().1, collected);

        match down {
            "the channel" => alice.unblock(),
            site => lab.site(site).clear_all(),
        }
        alice.reaches(&bob, Instant::now());
        assert!(lab.keys().1 > collected);
        until("the metric shows it", || !metric("expiry").contains(&0));
    });
}

#[test]
fn nothing_is_installed_if_the_kmes_give_different_keys() {
    if !can_run() {
        return;
    }
    side_by_side(["server", "client"], |flow| {
        let lab = Lab::default();
        let [alice, bob] = pair(&lab, |it| it.flow(flow).without_pool());
        bob.host.site.inject(Fault::DifferentKeys);
        let ends = [alice.start(&bob, ""), bob.start(&alice, "")];
        for end in &ends {
            end.wait_for("the two KMEs gave different keys");
        }
        let keys = || [(&alice, &bob), (&bob, &alice)].map(|(a, b)| a.show(b, "preshared-keys"));
        let (before, (_, collected)) = (keys(), lab.keys());
        until("it has tried again", || lab.keys().1 > collected + 1);
        assert_closed(&alice, &bob);
        assert_eq!((keys(), ends.each_ref().map(renewals)), (before, [0; 2]));

        bob.host.site.clear_all();
        bob.reaches(&alice, Instant::now());
    });
}

#[test]
fn a_mistake_gets_a_clear_error_and_leaves_the_interface_untouched() {
    if !can_run() {
        return;
    }
    let lab = three_sites();
    let [alice, bob] = pair(&lab, |it| it);
    let _ends = alice.connect(&bob, "");
    let state = || {
        let conf = run(alice.namespace.command("wg").args(["showconf", "wg0"]));
        // The order of the peers varies.
        let lines = BTreeSet::from_iter(conf.text.lines().map(String::from));
        (lines, alice.show(&bob, "latest-handshakes"))
    };
    // This peer has no process yet, so each mistake is the only obstacle.
    let spare = "AAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAE=";
    let add = format!("wg genpsk | wg set wg0 peer {spare} preshared-key /dev/stdin");
    alice.namespace.run(&add);
    let (before, data) = (state(), bob.count_data(&alice));
    let keyless = lab.host("alice").settings();
    let (program, settings) = (built("qkdkem"), alice.host.settings());
    let right = format!(
        "env {program:?} wireguard wg0 --peer bob --public-key {spare} --listen 0.0.0.0:1 --config {settings:?}"
    );
    for (old, new, expected) in [
        ("wg0", "wg1", "cannot read wg1; it must be up"),
        ("wg0", "lo", "cannot read lo"),
        ("wg0", "all", "write an interface's name"),
        ("AAE=", "AAI=", "wg0 has no peer with this --public-key"),
        ("AAE=", "AE=", "44 characters of base64"),
        (spare, &alice.public_key, "wg0 has no peer"),
        (spare, &bob.public_key, "another `qkdkem wireguard` has"),
        (
            spare,
            &format!("{} --close", bob.public_key),
            "another `qkdkem wireguard` has",
        ),
        ("bob", "bop", "\"bop\" is not a peer"),
        ("bob", "carol", "give the card to `qkdkem peer add`"),
        (
            &format!("{settings:?}"),
            &format!("{keyless:?}"),
            "`qkdkem admission-key FILE`",
        ),
        (":1", ":51821", "cannot listen on"),
        (":1", ":1 --every 10m", "longer than --every"),
        (":1", ":1 --max-age 0s", "from 1s"),
        ("--listen 0.0.0.0:1", "--connect 192.0.2.2", "write it like"),
        // The user keeps the right to reach the program, and no other.
        (
            "env",
            "setpriv --reuid 65534 --inh-caps +dac_read_search --ambient-caps +dac_read_search",
            "needs root",
        ),
    ] {
        let line = right.replacen(&format!(" {old}"), &format!(" {new}"), 1);
        let line = if line == right {
            right.replacen(old, new, 1)
        } else {
            line
        };
        let output = run(alice.namespace.command("sh").args(["-c", &line]));
        output.failed().says(expected);
        assert_eq!(state(), before, "{line}");
    }
    // Nor can another user take a lock, and so keep the next process from starting.
    alice.namespace.run(
        "ls /run/qkdkem-wireguard/*
         ! setpriv --reuid 65534 --regid 65534 --clear-groups test -x /run/qkdkem-wireguard",
    );
    assert!(alice.pings(&bob) && data() > 0);
    assert_eq!(lab.keys(), (1, 1));
}
