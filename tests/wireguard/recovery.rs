//! Traffic comes back by itself.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::time::Instant;

use qkdkem_tests::*;

use crate::gateway::*;

/// The peer's settings, which removing it and adding it again must keep.
fn settings(end: &Gateway, peer: &Gateway) -> [String; 3] {
    ["endpoints", "allowed-ips", "persistent-keepalive"].map(|it| end.show(peer, it))
}

/// Starts an end whose `wg` first runs this shell `script`.
fn with_wg(end: &Gateway, peer: &Gateway, script: &str) -> Process {
    let dir = end.host.file("d");
    let script = format!("#!/bin/sh\n{script}\nexec /usr/bin/wg \"$@\"");
    fs::write(dir.join("wg"), script).unwrap();
    fs::set_permissions(dir.join("wg"), Permissions::from_mode(0o755)).unwrap();
    let mut command = end.unit(peer, "ExecStart", "--every 1s");
    Process::spawn(command.env("PATH", format!("{}:/usr/bin", dir.display())))
}

/// Starts an end whose `wg` kills it at its change number `change`, and then does `rest`.
fn doomed(end: &Gateway, peer: &Gateway, change: usize, rest: &str) -> Process {
    let count = end.host.file("changes");
    let script = format!(
        "if [ $1 = set ] && echo >>{count:?} && [ $(wc -l <{count:?}) = {change} ]; then
             kill -KILL $(cut -d' ' -f4 /proc/$PPID/stat); {rest}; rm {count:?}; exit
         fi"
    );
    with_wg(end, peer, &script)
}

#[test]
fn while_wg_hangs_at_one_end_no_key_is_spent_and_the_other_ends_the_traffic() {
    if !can_run() {
        return;
    }
    side_by_side([0, 1], |number| {
        let lab = Lab::default();
        let sites = pair(&lab, Host::without_pool);
        let (end, peer) = (&sites[number], &sites[1 - number]);
        let flag = end.host.file("hangs");
        let stuck = with_wg(end, peer, &format!("[ -e {flag:?} ] && sleep 60"));
        let other = peer.start(end, "--max-age 15s");
        stuck.wait_for(RENEWED);
        peer.reaches(end, Instant::now());

        fs::write(&flag, "").unwrap();
        stuck.wait_for("`wg` has not answered");
        let keys = lab.keys();
        other.wait_for("has reached --max-age");
        assert!(!end.pings(peer) && !peer.pings(end));
        assert_eq!(lab.keys(), keys);

        fs::remove_file(&flag).unwrap();
        peer.reaches(end, Instant::now());
    });
}

/// Its changes are the withdrawal at its start, the first key, and an ordinary renewal. The other
/// end would not renew for two minutes.
#[test]
fn either_end_is_killed_at_each_point_of_a_renewal() {
    if !can_run() {
        return;
    }
    side_by_side(["the listener", "the caller"], |which| {
        let lab = Lab::default();
        let [alice, bob] = pair(&lab, Host::without_pool);
        let [listener, caller] = alice.connect(&bob, "");
        let (end, peer, mut victim, _other) = match which {
            "the listener" => (&alice, &bob, listener, caller),
            _ => (&bob, &alice, caller, listener),
        };
        let (before, data) = (settings(end, peer), end.count_data(peer));
        let recover = || {
            assert_eq!(settings(end, peer), before);
            assert_ne!(end.show(peer, "preshared-keys"), "(none)");
            let (began, keys, packets) = (Instant::now(), lab.keys().1, data());
            let process = end.start(peer, "");
            process.wait_for(RENEWED);
            peer.reaches(end, began);
            assert_eq!(
                end.show(peer, "preshared-keys"),
                peer.show(end, "preshared-keys")
            );
            assert!(lab.keys().1 > keys && data() > packets);
            process
        };
        for change in 1..=3 {
            for rest in ["true", "/usr/bin/wg \"$@\""] {
                drop(victim);
                let process = doomed(end, peer, change, rest);
                until("it is killed", || {
                    !process.is_running() && !end.host.file("changes").exists()
                });
                victim = recover();
            }
        }
        for site in [&alice.host.site, &bob.host.site] {
            drop(victim);
            site.inject(Fault::HangsOnKeys);
            let process = end.start(peer, "");
            let calls = || site.counts().requests;
            let before = calls().enc_keys + calls().dec_keys;
            until("the KME is asked", || {
                calls().enc_keys + calls().dec_keys > before
            });
            drop(process);
            site.clear_all();
            site.close_connections();
            victim = recover();
        }
    });
}

/// No packet tells the other end, which goes on sending under the old session.
#[test]
fn either_host_loses_power_or_restarts_its_interface() {
    if !can_run() {
        return;
    }
    side_by_side([0, 1], |number| {
        let lab = Lab::default();
        let mut sites = pair(&lab, |it| it);
        let mut ends = sites[0].connect(&sites[1], "").map(Some);
        let [end, peer] = sites.get_disjoint_mut([number, 1 - number]).unwrap();

        end.block(&format!("ip daddr 192.0.2.{}", 2 - number));
        ends[number] = None;
        end.down();
        // Its kernel forgets the connection.
        until("the socket is gone", || {
            let sockets = run(end
                .namespace
                .command("ss")
                .args(["-Ht", "dst", "192.0.2.0/24"]));
            sockets.succeeded().text.is_empty()
        });
        end.unblock();
        end.up();
        ends[number] = Some(end.start(peer, ""));
        peer.reaches(end, Instant::now());
        assert_eq!(lab.keys(), (2, 2));

        end.down();
        ends[number].as_ref().unwrap().wait_for("cannot read wg0");
        end.up();
        let (restarted, data) = (Instant::now(), end.count_data(peer));
        until("there is a new key", || lab.keys() == (3, 3));
        peer.reaches(end, restarted);
        assert!(data() > 0);
    });
}
