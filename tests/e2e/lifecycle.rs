//! Living in someone else's process: load, fork, unload and exit.

use std::collections::HashSet;
use std::fs;
use std::process::Command;

use qkdkem_tests::*;

fn sockets(process: &Process) -> usize {
    let targets = process.descriptors().into_values();
    targets.filter(|it| it.starts_with("socket:")).count()
}

/// A share in the server flow, which makes whoever encapsulates to it draw a key.
fn share() -> Vec<u8> {
    [client_base(PAPER), vec![0; 16]].concat()
}

fn start(openssl: &OpenSsl, host: &Host) -> Kem {
    Kem::start(&openssl.compile("kem", host), host)
}

/// Encapsulates until the pool holds keys, and returns the secrets.
fn warm_up(lab: &Lab, bob: &mut Kem) -> Vec<Vec<u8>> {
    let (before, mut secrets) = (lab.keys().0, Vec::new());
    until("keys are drawn ahead", || {
        secrets.push(bob.encapsulate(PAPER, &share()).unwrap().1);
        lab.keys().0 - before > secrets.len() as u64
    });
    secrets
}

#[test]
fn the_module_needs_nothing_from_openssl() {
    let readelf = |what| run(Command::new("readelf").args(["--wide", what]).arg(module()));
    let libraries = readelf("--dynamic");
    libraries.succeeded().says("[libc.so");
    assert!(!libraries.text.contains("[libcrypto") && !libraries.text.contains("[libssl"));

    let symbols = readelf("--dyn-syms");
    symbols.succeeded().says("OSSL_provider_init");
    // AWS-LC has weak hooks for an allocator, named OPENSSL_memory_*, which OpenSSL does not define.
    let needed = |line: &&str| line.contains(" UND ") && !line.contains(" WEAK ");
    for line in symbols.text.lines().filter(needed) {
        let from_openssl = [
            "OSSL_", "OPENSSL_", "EVP_", "ERR_", "CRYPTO_", "SSL_", "ASYNC_", "RAND_",
        ];
        assert!(
            !from_openssl
                .iter()
                .any(|prefix| line.contains(&format!(" {prefix}"))),
            "{line}"
        );
    }
}

#[test]
fn loading_starts_no_thread_and_opens_no_connection() {
    for openssl in OpenSsl::all() {
        let lab = Lab::default();
        let mut bob = start(&openssl, &lab.host("bob"));
        assert_eq!(
            (bob.threads(), sockets(&bob), lab.counts().connections()),
            (1, 0, 0)
        );
        bob.encapsulate(PAPER, &share()).unwrap();
        assert!(sockets(&bob) > 0);
    }
}

#[test]
fn a_fork_in_mid_request_leaves_both_processes_working() {
    for openssl in OpenSsl::all() {
        let lab = Lab::default();
        let mut bob = start(&openssl, &lab.host("bob").without_pool());
        bob.encapsulate(PAPER, &share()).unwrap();
        lab.site("bob").inject_times(Fault::Hang, 1);
        let held = bob.send(&format!("spawn {PAPER} {}", hex::encode(share())));
        until("the request is at the KME", || lab.counts().requests() == 2);

        bob.call("fork").unwrap();
        let (_, childs) = bob.encapsulate(PAPER, &share()).unwrap();
        bob.send("exit");
        // Only the parent can answer this, once the child has ended cleanly.
        bob.keygen(PAPER);
        lab.site("bob").clear(Fault::Hang);
        let (_, parents) = bob.answer(held).unwrap();

        let keys: Vec<_> = lab
            .key_ids()
            .iter()
            .map(|id| lab.key(id).unwrap())
            .collect();
        assert_eq!(keys[1..], [&childs[32..], &parents[32..]]);
        assert_eq!(
            lab.counts().connections(),
            2,
            "each process keeps a connection of its own"
        );
    }
}

#[test]
fn a_child_shares_neither_pooled_keys_nor_randomness_with_its_parent() {
    let lab = Lab::default();
    let mut bob = start(&OpenSsl::system(), &lab.host("bob"));
    let mut secrets = warm_up(&lab, &mut bob);
    let (share, mut public_keys) = (share(), HashSet::new());
    for forked in [true, true, false] {
        if forked {
            bob.call("fork").unwrap();
        }
        assert!(public_keys.insert(bob.keygen(PAPER)));
        secrets.extend((0..4).map(|_| bob.encapsulate(PAPER, &share).unwrap().1));
        if forked {
            bob.send("exit");
        }
    }
    let halves: HashSet<_> = secrets
        .iter()
        .flat_map(|secret| secret.chunks(32))
        .collect();
    assert_eq!(halves.len(), 2 * secrets.len());
    bob.exit();
}

#[test]
fn no_pooled_key_serves_after_a_suspend_or_a_restored_snapshot() {
    let lab = Lab::default();
    let library = lab.dir().join("clock_jump.so");
    let mut cc = Command::new("cc");
    cc.args(["-Wall", "-Werror", "-shared", "-fPIC", "-o"])
        .arg(&library);
    run(cc.arg(root().join("tests/c/clock_jump.c"))).succeeded();

    for (with_agent, jump, cause) in [
        (false, "SUSPENDED", "this host was suspended"),
        (true, "RESTORED", "this host's clock was set"),
    ] {
        let mut bob = lab.host("bob").kme("max_key_age = \"1h\"");
        let flag = bob.file("jump");
        let clocks = [("LD_PRELOAD", &library), (jump, &flag)];
        if with_agent {
            bob = bob.with_agent("");
        }
        let agent = with_agent.then(|| Agent::start_with(qkdkem().envs(clocks), &bob));
        let mut command = OpenSsl::system().command(&bob);
        let serve = "s_server -www -accept 127.0.0.1:0 -cert server.pem -key server.key";
        command.current_dir(bob.site.dir()).args(serve.split(' '));
        let server = Server::start(command.envs(clocks));
        let named_key = || match send_hello(server.port, PAPER, &share()) {
            Reply::Share(share) => hex::encode(&share[share.len() - 16..]),
            alert => panic!("{alert:?}"),
        };
        let (earlier, mut served) = (lab.key_ids().len(), 0);
        until("keys are drawn ahead", || {
            named_key();
            served += 1;
            lab.key_ids().len() - earlier > served + 2
        });

        let drawn_before = lab.key_ids().concat().replace('-', "");
        fs::write(&flag, "").unwrap();
        assert!(!drawn_before.contains(&named_key()));
        agent.as_deref().unwrap_or(&server).wait_for(cause);
    }
}

#[test]
fn unloading_ends_our_threads_and_connections_and_loading_again_works() {
    for openssl in OpenSsl::all() {
        let lab = Lab::default();
        let host = lab.host("bob");
        let mut bob = start(&openssl, &host);
        for _ in 0..3 {
            warm_up(&lab, &mut bob);
            bob.call("unload").unwrap();
            until("nothing of ours is left", || {
                (bob.threads(), sockets(&bob)) == (1, 0)
            });
            bob.load(&host);
        }
        bob.exit();
    }
}

#[test]
fn exit_is_clean_while_the_pool_waits_for_its_kme() {
    for openssl in OpenSsl::all() {
        let lab = Lab::default();
        let host = lab.host("bob");
        let program = openssl.compile("kem", &host);
        // Each request outlasts the exchange that set it off, so some are under way at exit.
        lab.site("bob")
            .set_request_delay(std::time::Duration::from_millis(20));
        for _ in 0..5 {
            let mut bob = Kem::start(&program, &host);
            warm_up(&lab, &mut bob);
            bob.encapsulate(PAPER, &share()).unwrap();
            bob.exit();
        }
    }
}

#[test]
fn every_group_fits_the_small_stack_of_an_async_job() {
    let names: Vec<_> = qkdkem_hybrid::GROUPS
        .iter()
        .map(|group| group.name)
        .collect();
    for openssl in OpenSsl::all() {
        let lab = Lab::default();
        let bob = lab.host("bob").without_pool().groups(&names.join(":"));
        let server = openssl.server(&bob, &["-async"]);
        // The stack is the same in every version, so the others try only the two main groups.
        let groups = if openssl.name == "system" {
            &names[..]
        } else {
            &[PAPER, TRIPLE]
        };
        for group in groups {
            openssl
                .fetch(&lab.host("alice").groups(group), server.port, &["-async"])
                .succeeded();
        }
        assert_eq!(lab.keys().1, groups.len() as u64);
    }
}
