//! Where keys go in the program's process: to a forked child, onto its stack, and at its exit.

use std::collections::HashSet;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::channel;
use std::thread;

use nix::libc;
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{ForkResult, alarm, fork};
use qkdkem_rustls::Qkd;
use qkdkem_tests::*;

use crate::ends::{self, begin, qkd};

/// Runs `body` in a forked child, which then ends by `exit`, and waits for that.
#[allow(unsafe_code)]
fn in_child(exit: unsafe extern "C" fn(i32) -> !, body: impl FnOnce()) {
    // SAFETY: the child takes no lock of the other tests' threads but malloc's, which glibc
    // releases in a child, and it never returns to the test runner.
    match unsafe { fork() }.unwrap() {
        ForkResult::Child => {
            // A child that hangs must fail the test, and not stop it.
            alarm::set(120);
            let has_failed = catch_unwind(AssertUnwindSafe(body)).is_err();
            // SAFETY: both ways to exit take any status.
            unsafe { exit(has_failed.into()) }
        }
        ForkResult::Parent { child } => {
            assert_eq!(waitpid(child, None), Ok(WaitStatus::Exited(child, 0)));
        }
    }
}

/// The QKD input of one exchange, as the server gets it.
fn input(client: &Qkd, server: &Qkd) -> Vec<u8> {
    let [client, server] = [client, server].map(|it| it.provider().kx_groups[0]);
    let started = client.start().unwrap();
    let answered = server.start_and_complete(started.pub_key()).unwrap();
    let secret = started.complete(&answered.pub_key).unwrap();
    assert_eq!(secret.secret_bytes(), answered.secret.secret_bytes());
    secret.secret_bytes().last_chunk::<32>().unwrap().to_vec()
}

#[test]
fn no_key_serves_both_a_parent_and_its_child() {
    for expands in [false, true] {
        let lab = Lab::default();
        let hosts = ["alice", "bob"].map(|name| match expands {
            true => lab.host(name).expanding("10m"),
            false => lab.host(name),
        });
        let [alice, bob] = hosts.each_ref().map(qkd);
        let mut inputs = Vec::new();
        until("keys are held", || {
            inputs.push(input(&alice, &bob));
            expands || lab.keys().1 > inputs.len() as u64 + 1
        });

        let (file, drawn_before) = (hosts[0].file("inputs"), lab.key_ids());
        let four = || [(); 4].map(|()| input(&alice, &bob)).concat();
        in_child(libc::_exit, || fs::write(&file, four()).unwrap());
        let childs = fs::read(&file).unwrap();
        let all = [inputs.concat(), four(), childs.clone()].concat();
        assert_eq!(
            all.chunks(32).collect::<HashSet<_>>().len(),
            inputs.len() + 8
        );

        let old: Vec<_> = drawn_before.iter().flat_map(|id| lab.key(id)).collect();
        assert!(childs.chunks(32).all(|it| !old.contains(&it.to_vec())));
        assert!(lab.key_ids().len() > drawn_before.len());
    }
}

#[test]
fn no_key_pair_that_was_made_early_serves_both_a_parent_and_its_child() {
    let lab = Lab::default();
    let host = lab.host("alice").with_agent("");
    let (_agent, alice) = (Agent::start(&host), qkd(&host));
    let group = alice.provider().kx_groups[0];
    let four = || [(); 4].map(|()| group.start().unwrap().pub_key()[..32].to_vec());
    let (before, file) = (four(), host.file("shares"));
    in_child(libc::_exit, || fs::write(&file, four().concat()).unwrap());
    let all = [before.concat(), four().concat(), fs::read(&file).unwrap()].concat();
    assert_eq!(all.chunks(32).collect::<HashSet<_>>().len(), 12);
}

#[test]
fn a_child_that_exits_closes_its_own_streams_and_no_others() {
    let lab = Lab::new(Spec::default().api(Api::Etsi004));
    let alice = lab.host("alice").without_pool();
    let mut supply = Some(qkd(&alice));
    let config = ends::client(supply.as_ref().unwrap().client_builder(), &alice);
    let mut parents = Some(begin(&config).unwrap());

    in_child(libc::exit, || std::mem::forget(begin(&config).unwrap()));
    in_child(libc::_exit, || drop((parents.take(), supply.take())));
    assert_eq!(alice.site.counts().open_streams, 1);
    drop(supply);
    assert_eq!(alice.site.counts().open_streams, 0);
}

#[test]
fn no_part_of_a_secret_stays_on_the_callers_stack() {
    const DEPTH: usize = 1 << 20;
    let lab = Lab::default();
    let hosts = ["alice", "bob"].map(|name| lab.host(name));
    let [alice, bob] = hosts.each_ref().map(qkd);
    let ((send, receive), (_stay, until_dropped)) = (channel(), channel::<()>());
    thread::spawn(move || {
        let control = std::hint::black_box(*b"this is on the stack");
        let server = ends::Server::start(ends::server(bob.server_builder(), &hosts[1]));
        ends::fetch(
            &ends::client(alice.client_builder(), &hosts[0]),
            server.port,
        )
        .unwrap();
        let [client, server] = [&alice, &bob].map(|it| it.provider().kx_groups[0]);
        let started = client.start().unwrap();
        let answered = server.start_and_complete(started.pub_key()).unwrap();
        let secret = started.complete(&answered.pub_key).unwrap();
        send.send((control.as_ptr().addr(), secret)).unwrap();
        let _ = until_dropped.recv();
    });

    let (top, secret) = receive.recv().unwrap();
    let mut stack = vec![0; DEPTH + 32];
    let memory = File::open("/proc/self/mem").unwrap();
    memory
        .read_exact_at(&mut stack, (top - DEPTH) as u64)
        .unwrap();
    let holds = |needle: &[u8]| stack.windows(needle.len()).any(|it| it == needle);
    assert!(holds(b"this is on the stack"));
    let found: Vec<_> = secret.secret_bytes().chunks(16).map(holds).collect();
    assert_eq!(found, [false; 6]);
    let key_of_the_connection = lab.key(&lab.key_ids()[0]).unwrap();
    assert!(!key_of_the_connection.chunks(16).any(holds));
}
