//! `--key-file` and `--exec`, on loopback.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use base64::prelude::{BASE64_STANDARD, Engine};
use nix::sys::signal::Signal;
use qkdkem_tests::*;

use crate::gateway::{RENEWED, at, hosts, introduce, renewals};

fn start(host: &Host, peer: &str, flags: &[&str]) -> Process {
    let mut command = qkdkem();
    command.args(["wireguard", "--peer", peer]).args(flags);
    Process::spawn(command.arg("--config").arg(host.settings()))
}

/// Alice listens and keeps her key in a file. Bob has these flags.
fn connect([alice, bob]: &[Host; 2], flags: &[&str]) -> [Process; 2] {
    let file = format!("--key-file={}", alice.file("key").display());
    let listener = start(
        alice,
        "bob",
        &[&file, "--listen=127.0.0.1:0", "--max-age=6s"],
    );
    let address = listener.wait_for("listening on ");
    let caller = start(bob, "alice", &[&["--connect", &address], flags].concat());
    [listener, caller]
}

fn read(path: &Path) -> String {
    fs::read_to_string(path).unwrap_or_default()
}

#[test]
fn a_file_and_a_command_get_the_same_keys_which_are_nowhere_else() {
    side_by_side([Api::Etsi014, Api::Etsi004], |api| {
        let lab = Lab::new(Spec::default().api(api));
        let hosts = hosts(&lab, Host::without_pool);
        let (file, list, seen) = (
            hosts[0].file("key"),
            hosts[1].file("keys"),
            hosts[1].file("seen"),
        );
        let command = format!("tee -a {list:?}; cat /proc/$$/cmdline /proc/$$/environ >>{seen:?}");
        let ends = connect(&hosts, &["--every=1s", "--exec", &command]);
        until("both have the fourth key or a later one", || {
            let (key, keys) = (read(&file), read(&list));
            assert!(key.is_empty() || key.len() == 45);
            keys.lines().count() >= 4 && !key.is_empty() && keys.ends_with(&key)
        });
        assert_eq!(file.metadata().unwrap().mode() & 0o777, 0o600);

        let before = renewals(&ends[1]);
        until("a key is new", || renewals(&ends[1]) > before);
        hosts[1].site.inject(Fault::Down);
        ends[0].wait_for("has reached --max-age");
        assert!(!file.exists());
        let list = read(&list);
        let keys = BTreeSet::from_iter(list.lines());
        assert_eq!(
            (keys.len(), hosts[1].used_keys().len()),
            (renewals(&ends[1]), keys.len())
        );
        for key in keys {
            let texts = [
                ends[0].text(),
                ends[1].text(),
                read(&seen),
                read(&hosts[0].file("jsonl")),
            ];
            assert!(!texts.concat().contains(key));
            for end in &ends {
                assert!(!search(end, &[b"--peer"]).is_empty());
                assert_gone(end, &BASE64_STANDARD.decode(key).unwrap(), "an end");
            }
        }

        hosts[1].site.clear_all();
        until("the file is back", || file.exists());
        let [listener, _] = ends;
        listener.signal(Signal::SIGTERM);
        listener.wait().succeeded();
        assert!(!file.exists());
    });
}

#[test]
fn a_command_that_fails_gets_a_new_key_and_a_wrong_path_loses_nothing() {
    let lab = Lab::default();
    let hosts = hosts(&lab, Host::without_pool);
    let flag = hosts[1].file("flag");
    let [_listener, caller] = connect(&hosts, &["--exec", &format!("test -e {flag:?}")]);
    caller.wait_for("the command of --exec has failed");
    fs::write(&flag, "a file of the user's").unwrap();
    caller.wait_for(RENEWED);

    for (path, expected) in [
        (flag.clone(), "is not a key file"),
        (lab.dir().into(), "is not a key file"),
        (hosts[1].file("none").join("key"), "check its directory"),
    ] {
        let flags = format!(
            "--peer alice --listen 127.0.0.1:0 --key-file {}",
            path.display()
        );
        at(&hosts[1], &format!("wireguard {flags}"))
            .failed()
            .says(expected);
    }
    assert_eq!(read(&flag), "a file of the user's");
}

#[test]
fn a_rotated_admission_key_and_a_removed_peer_need_no_restart() {
    side_by_side([false, true], |has_agent| {
        let lab = crate::gateway::three_sites();
        let hosts = hosts(&lab, |it| if has_agent { it.with_agent("") } else { it });
        let _agents = hosts
            .each_ref()
            .map(|it| has_agent.then(|| Agent::start(it)));
        let ends = connect(&hosts, &["--every=1s", "--exec=true"]);
        let renews = || {
            let before = renewals(&ends[1]);
            until("keys are renewed", || renewals(&ends[1]) > before + 2);
        };
        renews();
        for (site, other) in [(&hosts[0], &hosts[1]), (&hosts[1], &hosts[0])] {
            for step in ["--next", "--switch"] {
                at(site, &format!("admission-key {step}")).succeeded();
                introduce(site, other);
            }
            renews();
        }
        at(&hosts[0], "peer remove bob").succeeded();
        ends[0].wait_for("\"bob\" is not a peer");
        until("the key is withdrawn", || !hosts[0].file("key").exists());
        introduce(&hosts[1], &hosts[0]);
        renews();
    });
}

#[test]
fn a_listener_with_another_admission_key_gives_no_key() {
    let lab = Lab::default();
    let hosts = hosts(&lab, Host::without_pool);
    for step in ["--next", "--switch"] {
        at(&hosts[0], &format!("admission-key {step}")).succeeded();
    }
    let got = hosts[1].file("got");
    let ends = connect(&hosts, &["--exec", &format!("touch {got:?}")]);
    ends[1].wait_for("its admission key is not the one listed here");
    ends[0].wait_for("no new key");
    assert!(!got.exists() && !hosts[0].file("key").exists());
}
