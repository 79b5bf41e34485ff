//! Where keys lie in the memory of the programs that a test has started, and for how long.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use qkdkem_tests::*;

use crate::drain::flood;

fn no_copy_remains(api: Api, flow: &str, group: &str, with_agents: bool) {
    for openssl in OpenSsl::all() {
        let lab = Lab::new(Spec::default().api(api));
        let hosts = ["alice", "bob"].map(|name| lab.host(name).flow(flow).groups(group));
        let [alice, bob] = hosts.map(|host| {
            if with_agents {
                host.with_agent("")
            } else {
                host
            }
        });
        let agents = [&alice, &bob].map(|host| with_agents.then(|| Agent::start(host)));
        let server = openssl.server(&bob, &[]);
        let client = Process::spawn(&mut openssl.client(&alice, server.port));
        client.wait_for("Verify return code: 0");

        let key = lab.key(&lab.key_ids()[0]).unwrap();
        let check = |process: &Process, who: &str| {
            // The control: text that each has on its heap or stack is found.
            assert!(!search(process, &[lab.dir().to_str().unwrap().as_bytes()]).is_empty());
            assert_gone(
                process,
                &key,
                &format!("{who}, with OpenSSL {},", openssl.name),
            );
        };
        check(&client, "the client");
        agents
            .iter()
            .flatten()
            .for_each(|agent| check(agent, "an agent"));
        // A server's libssl keeps the shared secret for as long as the connection.
        drop(client);
        check(&server, "the server");
    }
}

#[test]
fn no_copy_remains_after_a_handshake() {
    no_copy_remains(Api::Etsi014, "server", PAPER, false);
}

#[test]
fn no_copy_remains_in_the_client_flow() {
    no_copy_remains(Api::Etsi014, "client", TRIPLE, false);
}

#[test]
fn no_copy_remains_over_004() {
    no_copy_remains(Api::Etsi004, "client", TRIPLE, false);
}

#[test]
fn no_copy_remains_with_agents() {
    no_copy_remains(Api::Etsi014, "server", TRIPLE, true);
}

#[test]
fn a_pooled_key_lies_only_in_protected_pages_until_it_is_used() {
    for with_agent in [false, true] {
        let lab = Lab::default();
        let mut bob = lab.host("bob").groups(TRIPLE).kme("max_key_age = \"1h\"");
        if with_agent {
            bob = bob.with_agent("");
        }
        let (agent, server) = (
            with_agent.then(|| Agent::start(&bob)),
            OpenSsl::system().server(&bob, &[]),
        );
        let keeper: &Process = agent.as_deref().unwrap_or(&server);
        until("there is a pool", || {
            flood(server.port, 5) == 5 && lab.key_ids().len() > bob.used_keys().len()
        });
        let id = lab
            .key_ids()
            .into_iter()
            .rfind(|id| !bob.used_keys().contains(id))
            .unwrap();
        let key = lab.key(&id).unwrap();

        // Locked, not dumped, wiped on fork.
        let flags = [" lo ", " dd ", " wf "];
        until(
            "the key is in the vault and nowhere else",
            || match &search(keeper, &[&key])[..] {
                [mapping] => flags.iter().all(|flag| mapping.contains(flag)),
                _ => false,
            },
        );
        until("the key is used", || {
            flood(server.port, 1) == 1 && bob.used_keys().contains(&id)
        });
        assert_gone(keeper, &key, "the pool's keeper");
    }
}

#[test]
fn an_expanded_key_stays_in_the_agents_and_is_gone_at_max_age() {
    let (lab, openssl) = (Lab::default(), OpenSsl::system());
    let hosts =
        ["alice", "bob"].map(|it| lab.host(it).groups(TRIPLE).expanding("1s").with_agent(""));
    let agents = hosts.each_ref().map(Agent::start);
    let server = openssl.server(&hosts[1], &[]);
    let client = Process::spawn(&mut openssl.client(&hosts[0], server.port));
    client.wait_for("Verify return code: 0");

    // The connection is open, so the server's libssl still has the shared secret.
    let key = lab.key(&lab.key_ids()[0]).unwrap();
    for program in [&client, &server] {
        assert_eq!(search(program, &[&key[..16], &key[16..]]), [""; 0]);
    }
    for (host, agent) in hosts.into_iter().zip(&agents) {
        assert!(!search(agent, &[&key]).is_empty());
        host.expanding_briefly();
        agent.reload();
    }
    for agent in &agents {
        assert_gone(agent, &key, "an agent");
    }
}

#[test]
fn a_key_file_that_others_can_read_is_warned_of() {
    let lab = Lab::default();
    let warning = format!(
        "{} holds a secret and others can read it",
        lab.site("bob").key().display()
    );
    for (mode, warns) in [(0o640, false), (0o644, true)] {
        fs::set_permissions(lab.site("bob").key(), Permissions::from_mode(mode)).unwrap();
        let server = OpenSsl::system().server(&lab.host("bob").groups(TRIPLE), &[]);
        assert_eq!(flood(server.port, 1), 1);
        let agent = Agent::start(&lab.host("bob").with_agent(""));
        assert_eq!(
            [server.text(), agent.text()].map(|log| log.contains(&warning)),
            [warns; 2]
        );
    }
}
