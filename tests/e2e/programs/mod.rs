//! Every recipe as `init` prints it, with QKD, against a classical peer, and with something broken.

mod end;
mod habits;
mod http;
mod openvpn;
mod postfix;
mod postgres;
mod probe;
mod tap;

use qkdkem_tests::*;

use self::end::{End, Setup};
use self::tap::Tap;
use crate::recipes::PROGRAMS;

/// What the programs carry where the test can choose.
const SECRET: &str = "attack-at-dawn";

/// Makes a test of each row: a client's recipe, a server's, and what they need.
macro_rules! pairs {
    ($($test:ident: $client:literal, $server:literal, $can_run:expr;)*) => {
        const IN_THE_TABLE: &[&str] = &[$($client, $server),*];
        $(#[test]
        fn $test() {
            if $can_run {
                run_three_ways($client, $server);
            }
        })*
    };
}

pairs! {
    s_client_to_s_server: "s_client", "s_server", true;
    curl_to_nginx: "curl", "nginx", true;
    python_to_haproxy: "python", "haproxy", true;
    nginx_to_apache: "nginx-client", "apache", true;
    haproxy_to_nginx: "haproxy-client", "nginx", true;
    node_to_node: "node-client", "node", true;
    stunnel_to_stunnel: "stunnel-client", "stunnel", true;
    psql_to_postgresql_18: "psql", "postgresql", postgres::have_18();
    psql_to_older_postgresql: "psql", "postgresql-stunnel", true;
    postfix_to_postfix: "postfix-client", "postfix", postfix::can_run();
    openvpn_to_openvpn: "openvpn-client", "openvpn", openvpn::can_run();
}

#[test]
fn the_table_has_every_recipe() {
    // PostgreSQL's row runs that one too.
    for (program, _) in PROGRAMS.iter().filter(|it| it.0 != "pg_hba") {
        assert!(IN_THE_TABLE.contains(program), "{program}");
    }
}

fn run_three_ways(client: &'static str, server: &'static str) {
    use Setup::*;
    let lab = Lab::default();
    let check = |client_setup, server_setup, expected: bool| {
        let client = End::new(&lab, "alice", client, client_setup);
        let server = End::new(&lab, "bob", server, server_setup);
        let case = format!("client {client_setup:?}, server {server_setup:?}");
        assert_eq!(carries(&client, &server), expected, "{case}");
    };

    check(Qkd, Qkd, true);
    assert_eq!(lab.keys(), (1, 1));

    // The classical peers do work, and so would talk to a recipe that has failed open.
    check(Classical, Classical, true);
    for setup in [Qkd, NoModule, StrayLine] {
        check(setup, Classical, false);
        check(Classical, setup, false);
    }

    for site in lab.sites() {
        site.inject(Fault::Down);
    }
    check(Qkd, Qkd, false);
    assert_eq!(lab.keys(), (1, 1));
}

/// Whether data gets through. Fails if any crosses the wire in clear.
fn carries(client: &End, server: &End) -> bool {
    if server.program == "openvpn" {
        return openvpn::carries(client, server);
    }
    let Some(running) = server.serve() else {
        return false;
    };
    let tap = Tap::before(running.port);
    let carried = client.send(tap.port);
    for text in [SECRET, "HTTP/1"] {
        assert!(!tap.saw(text), "{text} was sent in clear");
    }
    carried
}
