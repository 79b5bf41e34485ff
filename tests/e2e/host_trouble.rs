//! Trouble on the host itself: no thread to be had.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::process::Command;

use qkdkem_tests::*;

use crate::drain::flood;

#[test]
fn the_want_of_a_thread_is_named_and_service_returns_with_one() {
    if !have(is_root(), "root, to run programs as another user") {
        return;
    }
    let lab = Lab::default();
    let bob = lab
        .host("bob")
        .groups(TRIPLE)
        .kme("timeout = \"10s\"")
        .without_pool();
    let bob = bob
        .with_agent("user = \"nobody\"")
        .edit(|it| it.replace("https://127.0.0.1", "https://localhost"));
    for (path, mode) in [(bob.site.dir().into(), 0o777), (bob.site.key(), 0o644)] {
        fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
    }
    // Another process makes the copy, so that no fork of ours holds it open for writing.
    run(Command::new("cp")
        .arg(qkdkem().get_program())
        .arg(bob.file("bin")))
    .succeeded();
    let agent = Agent::start_with(Command::new(bob.file("bin")).uid(NOBODY).gid(NOBODY), &bob);
    let prlimit = |args: &str| {
        let mut command = Command::new("prlimit");
        command
            .uid(NOBODY)
            .gid(NOBODY)
            .args(["--pid", &agent.id().to_string()]);
        run(command.args(args.split(' '))).succeeded().text.clone()
    };
    // The server keeps its connection to the agent, and with it the agent's thread for that.
    let server = OpenSsl::system().server(&bob, &[]);
    assert_eq!(flood(server.port, 1), 1);
    until("the idle thread for name lookups has ended", || {
        let mut threads = fs::read_dir(format!("/proc/{}/task", agent.id()))
            .unwrap()
            .flatten();
        !threads.any(|it| {
            fs::read_to_string(it.path().join("comm")).is_ok_and(|name| name.starts_with("tokio"))
        })
    });

    let usual = prlimit("--nproc --noheadings --output SOFT");
    prlimit("--nproc=1:");
    bob.site.close_connections();
    until("the KME has no connection", || {
        bob.site.counts().open_connections == 0
    });
    assert_eq!(flood(server.port, 1), 0);
    let error = server.wait_for(" error: ");
    assert!(error.contains("thread"), "{error}");
    assert_eq!(flood(server.port, 4), 0);
    assert_eq!(agent.metric("key_exchanges_total", "result=\"kme_"), 0);

    prlimit(&format!("--nproc={}:", usual.trim()));
    until("service is back", || flood(server.port, 1) == 1);
    assert_eq!(flood(server.port, 20), 20);
}
