//! What `docs/operating.md` says of QUIC and of FIPS mode.

use qkdkem_tests::*;

#[test]
fn a_quic_connection_takes_one_key() {
    let Some(openssl) = OpenSsl::version("3.5") else {
        return;
    };
    let lab = Lab::default();
    let [alice, bob] = ["alice", "bob"].map(|it| lab.host(it).groups(TRIPLE).without_pool());
    let mut server = bob.command(openssl.compile("quic", &bob));
    let server = Server::start(server.args([bob.site.server_cert(), bob.site.server_key()]));
    let mut client = Process::spawn(
        openssl
            .client(&alice, server.port)
            .args(["-quic", "-alpn", "test"]),
    );
    client.send("x\n");
    assert_eq!(server.wait_for("read x in "), TRIPLE);
    assert_eq!(lab.keys(), (1, 1));
}

#[test]
fn no_group_claims_to_be_fips_approved() {
    let lab = Lab::default();
    let alice = lab.host("alice");
    for openssl in OpenSsl::all() {
        let listed = |query| {
            let list = ["list", "-key-managers", "-propquery", query];
            run(openssl.command(&alice).args(list))
                .succeeded()
                .text
                .contains(TRIPLE)
        };
        assert_eq!(
            [listed("fips=yes"), listed("?fips=yes")],
            [false, true],
            "{}",
            openssl.name
        );
    }
}
