//! `qkdkem init --program wireguard`. The other tests run what it writes.

use std::fs;
use std::os::unix::fs::MetadataExt;

use qkdkem_tests::*;

use crate::gateway::{at, hosts, three_sites};

const KEY: &str = "AAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAE=";

fn init(host: &Host, flags: &str) -> Output {
    let (settings, dir) = (host.settings(), host.file("d"));
    let files = format!("--config {} --dir {}", settings.display(), dir.display());
    at(host, &format!("init --program wireguard {files} {flags}"))
}

#[test]
fn it_adds_to_the_interfaces_file_and_replaces_a_peer_only_with_force() {
    let lab = three_sites();
    let [alice] = hosts(&lab, |it| it);
    let (file, bob) = (
        alice.file("d").join("wg0.conf"),
        format!("--only-peer bob --public-key {KEY}"),
    );
    let text = || fs::read_to_string(&file).unwrap();
    init(&alice, "").succeeded().says("Run this again");
    assert_eq!(file.metadata().unwrap().mode() & 0o777, 0o600);
    let interface = text() + "MTU = 1300\n";
    fs::write(&file, &interface).unwrap();

    let output = init(&alice, &bob);
    output
        .succeeded()
        .says("systemctl enable wg-quick@wg0 qkdkem-wireguard@wg0-bob");
    let first = text();
    for line in first.lines().filter(|it| it.starts_with("Pr")) {
        assert!(!output.text.contains(line.split_once(" = ").unwrap().1));
    }
    init(&alice, &bob).succeeded();
    let moved = format!("{bob} --remote-net 10.7.0.0/16");
    init(&alice, &moved).failed().says("--force");
    assert_eq!(text(), first);
    init(&alice, &format!("{moved} --force")).succeeded();
    assert!(text().starts_with(&interface) && text().contains("AllowedIPs = 10.7.0.0/16"));
    assert_eq!(text().matches("[Peer]").count(), 1);

    // A peer from before may have the same preshared key at both ends, which must not stay.
    let shared = format!("presharedkey={KEY}");
    fs::write(
        &file,
        interface.clone() + &format!("[peer]\r\npublickey={KEY} # bob\r\n{shared}\r\n").repeat(2),
    )
    .unwrap();
    init(&alice, &bob).failed().says("--force");
    init(&alice, &format!("{bob} --force")).succeeded();
    assert!(!text().contains(&shared) && text().contains("PresharedKey"));

    // wg-quick would replace the random key by the one in use, which the other end has too.
    let saving = format!("{interface}saveconfig = True\n");
    fs::write(&file, &saving).unwrap();
    init(&alice, &format!("{bob} --force"))
        .failed()
        .says("remove SaveConfig");
    assert_eq!(text(), saving);
}

#[test]
fn two_ends_with_both_addresses_get_opposite_roles() {
    let lab = Lab::default();
    let [alice, bob] = hosts(&lab, |it| it);
    for (host, local, remote, role) in [
        (alice, 1, 2, "waits for the other on"),
        (bob, 2, 1, "calls the other at"),
    ] {
        let addresses =
            format!("--local-address 2001:db8::{local} --remote-address 2001:db8::{remote}");
        let output = init(&host, &format!("{addresses} --public-key {KEY}"));
        output
            .succeeded()
            .says(&format!("{role} TCP [2001:db8::1]:51821"));
    }
}

#[test]
fn it_refuses_what_could_not_work_and_writes_nothing() {
    let lab = three_sites();
    let [alice] = hosts(&lab, |it| it);
    for (flags, expected) in [
        ("--remote-address 10.2.0.9", "outside the tunnel"),
        ("--policy prefer", "leave out --policy"),
        ("--group qkd_p256mlkem768", "leave out --policy and --group"),
        (&format!("--public-key {KEY}"), "--only-peer"),
        ("--interface ../wg0", "an interface's name"),
    ] {
        init(&alice, flags).failed().says(expected);
        assert!(!alice.file("d").exists());
    }
    init(&lab.host("bob"), "")
        .failed()
        .says("`qkdkem admission-key FILE`");
}
