//! The C boundary under Memcheck: load, handshake, misuse and unload, over and over.

use qkdkem_tests::*;

const CYCLES: u64 = 3;
/// Enough for pools and lookahead to begin.
const HANDSHAKES: u64 = 6;

fn memcheck(lab: &Lab, client: &Host, server: &Host) {
    let mut valgrind = client.command("valgrind");
    valgrind.args(["--quiet", "--error-exitcode=99", "--leak-check=full"]);
    // Rust's one-time tables are "possibly lost": it keeps pointers into their middle.
    valgrind.args([
        "--errors-for-leak-kinds=definite,indirect",
        "--show-leak-kinds=definite,indirect",
    ]);
    valgrind.arg(OpenSsl::system().compile("cycles", client));
    valgrind.args([
        client.cnf(),
        server.cnf(),
        server.site.server_cert(),
        server.site.server_key(),
    ]);
    valgrind
        .args([CYCLES, HANDSHAKES].map(|it| it.to_string()))
        .args([TRIPLE, PAPER]);
    let process = Process::spawn(&mut valgrind);
    // Each wait has its own deadline, which a busy machine needs.
    for cycle in 0..CYCLES {
        process.wait_for(&format!("cycle {cycle} done"));
    }
    let output = process.wait();
    output
        .succeeded()
        .says(&format!("finished {}\n", CYCLES * HANDSHAKES));
    assert_eq!(client.used_keys().len() as u64, CYCLES * HANDSHAKES);
    assert_eq!(client.used_keys(), server.used_keys());
    assert!(lab.counts().kmes.values().all(|kme| kme.open_streams == 0));
}

#[test]
fn over_014() {
    let lab = Lab::default();
    memcheck(&lab, &lab.host("alice"), &lab.host("bob"));
}

#[test]
fn under_the_lock() {
    let lab = Lab::default();
    let [alice, bob] = ["alice", "bob"].map(|site| {
        let service = Service::new(&lab, site, &OpenSsl::system());
        // The program sets its own groups, in library contexts of its own.
        let service = service.cnf_line("ssl_conf", "");
        std::fs::copy(service.dir.join("openssl.cnf"), service.host.cnf()).unwrap();
        service.host
    });
    memcheck(&lab, &alice, &bob);
}

#[test]
fn over_004_and_through_an_agent() {
    let lab = Lab::new(Spec::default().api(Api::Etsi004Tcp));
    let bob = lab.host("bob").with_agent("");
    let _agent = Agent::start(&bob);
    memcheck(&lab, &lab.host("alice"), &bob);
}
