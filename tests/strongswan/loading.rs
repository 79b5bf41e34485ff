//! A plugin that was built for another daemon is refused, and the daemon goes on without it.

use std::fs;
use std::path::Path;
use std::process::Command;

use nix::sys::signal::Signal;
use qkdkem_tests::*;

use crate::gateway::{Plan, pair};
use crate::release::{Release, V5, V6, can_run, link, releases};

#[track_caller]
fn check_refused(release: &'static Release, plugin: &Path, why: &str) {
    let lab = Lab::default();
    let mut plan = Plan::new(&lab, "alice", release);
    plan.plugin = plugin.into();
    let (alice, bob) = (plan.start(), Plan::new(&lab, "bob", release).start());
    alice.daemon.wait_for(why);
    alice.wire(&bob);
    alice.load(&bob).failed().says("invalid value for");

    // With no connection there is no policy, so only the guard holds packets back.
    alice.add_default_routes(&bob);
    alice.ping(&bob).succeeded();
    alice.apply_guards();
    alice.namespace.ping("10.2.0.1", 1).failed();
    assert!(alice.daemon.is_running());
}

#[test]
fn another_version_is_refused() {
    if can_run() {
        check_refused(&V5, V6.plugin(), "qkdkem: built for strongSwan 6.0.");
        check_refused(&V6, V5.plugin(), "qkdkem: built for strongSwan 5.9.");
    }
}

#[test]
fn another_layout_of_the_same_version_is_refused() {
    if !can_run() {
        return;
    }
    // The headers as --without-testable-ke leaves them in later releases.
    let source = tempfile::tempdir().unwrap();
    let copy = "cp --parents config.h $(find src/libstrongswan src/libcharon -name '*.h') \"$0\"";
    run(Command::new("sh")
        .current_dir(V6.source())
        .args(["-c", copy])
        .arg(source.path()))
    .succeeded();
    let header = source
        .path()
        .join("src/libstrongswan/crypto/key_exchange.h");
    let mut text = fs::read_to_string(&header).unwrap();
    let start = text.find("bool (*set_seed)").unwrap();
    text.replace_range(start..=start + text[start..].find(';').unwrap(), "");
    fs::write(header, text).unwrap();
    check_refused(
        &V6,
        &link(source.path(), "untestable"),
        "differ in --without-testable-ke",
    );
}

#[test]
fn the_daemon_for_systemd_loads_the_plugin() {
    if !can_run() {
        return;
    }
    let lab = Lab::default();
    let mut plan = Plan::new(&lab, "alice", &V5);
    plan.daemon = "/usr/sbin/charon-systemd".into();
    let (alice, bob) = pair(plan, Plan::new(&lab, "bob", &V5));
    alice.connect(&bob);
    assert_eq!(lab.keys(), (1, 1));
}

#[test]
fn the_daemon_stops_cleanly_with_a_tunnel_up() {
    for release in releases() {
        let lab = Lab::default();
        let plan = |site| Plan::on(lab.host(site), release);
        let (alice, bob) = pair(plan("alice"), plan("bob"));
        alice.connect(&bob);
        for end in [alice, bob] {
            end.daemon.signal(Signal::SIGTERM);
            end.daemon.wait().succeeded();
        }
    }
}

#[test]
fn init_refuses_what_the_plugin_cannot_do() {
    let lab = Lab::default();
    let host = lab.host("alice");
    for (flag, why) in [
        ("--policy=prefer", "only the policy"),
        ("--group=qkd_hqc128", "plugin lacks"),
        ("--remote-net=10.2.0.1/16", "its network is 10.2.0.0/16"),
        ("--remote-net=10.2.0.0/16\n}", "write a network like"),
        (
            "--remote-net=10.0.0.0/8",
            "10.1.0.0/16 must be reached outside",
        ),
        (
            "--remote-net=192.0.2.0/24",
            "192.0.2.1/32 must be reached outside",
        ),
        ("--remote-net=fd00:2::/48", "add a --local-net"),
        ("--remote-address=2001:db8::2", "of one IP version"),
        ("--local-address=192.0.2.2", "that differ"),
    ] {
        let mut init = qkdkem();
        init.args(["init", "--program=strongswan", flag, "--config"])
            .arg(host.settings());
        run(init.arg("--dir").arg(host.file("d")))
            .failed()
            .says(why);
        assert!(!host.file("d").exists());
    }
}

#[test]
fn a_path_stays_text_in_the_daemons_file() {
    for release in releases() {
        let lab = Lab::default();
        let mut plan = Plan::new(&lab, "alice", release);
        let odd = plan.host.site.dir().join("é \"}\" \\n # $x {.toml");
        fs::rename(plan.host.settings(), &odd).unwrap();
        plan.settings = odd;
        let (alice, bob) = pair(plan, Plan::new(&lab, "bob", release));
        alice.connect(&bob);
        assert_eq!(lab.keys(), (1, 1));
    }
}
