//! Every recipe as `init` prints it, with QKD, against a classical peer, and with something broken.

mod end;
mod habits;
mod http;
mod messages;
mod openvpn;
mod postfix;
mod postgres;
mod probe;
mod ssh;
mod tap;

use qkdkem_tests::*;

use self::end::{End, Setup};
use self::tap::Tap;
use crate::recipes::PROGRAMS;

/// What the programs carry where the test can choose.
const SECRET: &str = "attack-at-dawn";

/// What a locked program does once its recipe no longer names our group.
#[derive(Clone, Copy, PartialEq)]
enum Habit {
    UsesQkd,
    Fails,
}

/// Makes a test of each row: a client's recipe, a server's, and what they need.
macro_rules! pairs {
    ($($test:ident: $client:literal $a:ident, $server:literal $b:ident, $can_run:expr;)*) => {
        const IN_THE_TABLE: &[&str] = &[$($client, $server),*];
        $(#[test]
        fn $test() {
            if $can_run {
                run_every_way(($client, Habit::$a), ($server, Habit::$b));
            }
        })*
    };
}

pairs! {
    s_client_to_s_server: "s_client" UsesQkd, "s_server" UsesQkd, true;
    curl_to_nginx: "curl" UsesQkd, "nginx" UsesQkd, true;
    python_to_haproxy: "python" UsesQkd, "haproxy" UsesQkd, true;
    nginx_to_apache: "nginx-client" UsesQkd, "apache" UsesQkd, true;
    haproxy_to_nginx: "haproxy-client" UsesQkd, "nginx" UsesQkd, true;
    node_to_node: "node-client" UsesQkd, "node" UsesQkd, true;
    stunnel_to_stunnel: "stunnel-client" Fails, "stunnel" Fails, true;
    ssh_to_sshd: "ssh" UsesQkd, "sshd" Fails, true;
    psql_to_postgresql_18: "psql" UsesQkd, "postgresql" Fails, postgres::have_18();
    psql_to_older_postgresql: "psql" UsesQkd, "postgresql-stunnel" Fails, true;
    postfix_3_7_to_3_10: "postfix-client" Fails, "postfix 3.10" Fails, postfix::can_run();
    postfix_3_10_to_3_7: "postfix-client 3.10" Fails, "postfix" Fails, postfix::can_run();
    openvpn_to_openvpn: "openvpn-client" UsesQkd, "openvpn" UsesQkd, openvpn::can_run();
    redis_cli_to_redis: "redis-cli" UsesQkd, "redis" UsesQkd, true;
    mosquitto_pub_to_mosquitto: "mosquitto_pub" UsesQkd, "mosquitto" UsesQkd, true;
    rsyslog_to_rsyslog: "rsyslog-client" UsesQkd, "rsyslog" UsesQkd, true;
}

#[test]
fn the_table_has_every_recipe() {
    // PostgreSQL's row runs that one too.
    for (program, _) in PROGRAMS.iter().filter(|it| it.0 != "pg_hba") {
        assert!(IN_THE_TABLE.contains(program), "{program}");
    }
}

fn run_every_way(client: (&'static str, Habit), server: (&'static str, Habit)) {
    use Setup::*;
    let lab = Lab::default();
    let check = |client_setup, server_setup, expected: bool| {
        let client = End::new(&lab, "alice", client.0, client_setup);
        let server = End::new(&lab, "bob", server.0, server_setup);
        let (drawn, collected) = lab.keys();
        let case = format!("client {client_setup:?}, server {server_setup:?}");
        assert_eq!(carries(&client, &server), expected, "{case}");
        let keys = u64::from(expected && client_setup != Classical);
        assert_eq!(lab.keys(), (drawn + keys, collected + keys), "{case}");
    };

    check(Qkd, Qkd, true);
    check(Unnamed, Qkd, client.1 == Habit::UsesQkd);
    check(Qkd, Unnamed, server.1 == Habit::UsesQkd);

    // The classical peers do work, and so would talk to a recipe that has failed open.
    check(Classical, Classical, true);
    for setup in [
        Qkd,
        Disobedient,
        Unnamed,
        NoModule,
        UnnamedWithNoModule,
        StrayLine,
    ] {
        check(setup, Classical, false);
        check(Classical, setup, false);
    }

    for site in lab.sites() {
        site.inject(Fault::Down);
    }
    check(Qkd, Qkd, false);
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
    let carried = match server.program {
        "rsyslog" => messages::forward_a_line(client, server, tap.port),
        _ => client.send(tap.port),
    };
    for text in [SECRET, "GET /", " 200 ", "SSH-2.0"] {
        assert!(!tap.saw(text), "{text} was sent in clear");
    }
    carried
}
