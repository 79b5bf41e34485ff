//! Hosts that close their descriptors, lose their standard error, or keep many idle children.

use std::fs;
use std::os::unix::net::UnixDatagram;
use std::path::PathBuf;
use std::process::Command;

use nix::sys::resource::{Resource, getrlimit};
use qkdkem_tests::*;

/// `tests/c/daemon.c` in one of its modes.
fn daemon(host: &Host, mode: &str) -> Command {
    let mut daemon = host.command(OpenSsl::system().compile("daemon", host));
    daemon.arg(mode);
    daemon
}

fn with_log_file(host: Host) -> Host {
    let section = format!("[log]\nfile = {:?}\n", host.file("log"));
    host.edit(|it| it.replace("[log]\n", &section))
}

/// A directory for a chroot, with a syslog socket in it.
fn jail(host: &Host) -> (PathBuf, UnixDatagram) {
    let jail = host.file("jail");
    fs::create_dir_all(jail.join("dev")).unwrap();
    let syslog = UnixDatagram::bind(jail.join("dev/log")).unwrap();
    syslog.set_nonblocking(true).unwrap();
    (jail, syslog)
}

fn messages(syslog: &UnixDatagram) -> String {
    let mut buffer = [0; 4096];
    let next = || {
        let len = syslog.recv(&mut buffer).ok()?;
        Some(String::from_utf8_lossy(&buffer[..len]).into_owned())
    };
    std::iter::from_fn(next).collect()
}

#[test]
fn one_that_closes_its_descriptors_keeps_its_files_and_we_keep_our_lines() {
    for (mode, with_agent, keys) in [("detach", false, 1), ("close", true, 2)] {
        let lab = Lab::default();
        let bob = with_log_file(lab.host("bob").without_pool());
        let bob = if with_agent { bob.with_agent("") } else { bob };
        let _agent = with_agent.then(|| Agent::start(&bob));
        run(daemon(&bob, mode).arg(bob.site.dir())).succeeded();
        until("each key has its line", || bob.used_keys().len() == keys);
        let log = fs::read_to_string(bob.file("log")).unwrap();
        assert!(log.contains("ask for its size first"), "{log}");
    }
}

#[test]
fn lines_whose_files_are_out_of_reach_are_reported_to_syslog() {
    if !have(is_root(), "root, for chroot") {
        return;
    }
    let lab = Lab::default();
    let bob = with_log_file(lab.host("bob").without_pool());
    let (jail, syslog) = jail(&bob);
    run(daemon(&bob, "jail").arg(jail)).succeeded();
    let messages = messages(&syslog);
    for expected in [
        "ask for its size first",
        "cannot write the audit log: the program has closed",
    ] {
        assert!(messages.contains(expected), "{messages}");
    }
}

#[test]
fn a_broken_pipe_for_our_log_does_not_end_the_host() {
    if !have(is_root(), "root, for chroot") {
        return;
    }
    let lab = Lab::default();
    let bob = lab.host("bob");
    let (jail, syslog) = jail(&bob);
    run(daemon(&bob, "pipe").arg(jail)).succeeded();
    assert!(messages(&syslog).contains("ask for its size first"));
}

#[test]
fn idle_processes_give_way_at_the_agent() {
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    if !have(most >= 4096, "a limit of 4,096 open files") {
        return;
    }
    let lab = Lab::default();
    let bob = lab.host("bob").with_agent("");
    let agent = Agent::start(&bob);
    let workers = Process::spawn(daemon(&bob, "workers").arg("1100"));
    workers.wait_for("all are idle");
    run(qkdkem().args(["status", "--config"]).arg(bob.settings())).succeeded();
    assert_eq!(agent.metric("keys_used_total", ""), 1102);
}
