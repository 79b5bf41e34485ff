//! Modules and agents of different versions, with curl at alice and nginx at bob.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use qkdkem_tests::*;

use crate::both_ways;

const FLOWS: [(Api, &str); 3] = [
    (Api::Etsi014, "server"),
    (Api::Etsi014, "client"),
    (Api::Etsi004, "client"),
];

/// What one end runs: a module, and perhaps an agent.
#[derive(Clone, Copy, Debug)]
struct End<'a>(&'a Version, Option<&'a Version>);

impl End<'_> {
    fn start(self, lab: &Lab, name: &str, edit: impl Fn(Host) -> Host) -> (Host, Option<Agent>) {
        let host = edit(lab.host_on(self.0, name));
        let Some(version) = self.1 else {
            return (host, None);
        };
        let host = host.with_agent_for_nginx();
        let agent = Agent::start_with(&mut version.qkdkem(), &host);
        assert_runs(&maps(&agent), &version.program);
        (host, Some(agent))
    }
}

/// The client's end and the server's, with the versions meeting on the wire, at the agent's
/// socket, and at both.
fn mixes([a, b]: &[Version; 2]) -> [[End<'_>; 2]; 3] {
    [
        [End(a, None), End(b, None)],
        [End(a, Some(b)), End(a, Some(b))],
        [End(a, Some(b)), End(b, Some(a))],
    ]
}

struct Sites {
    nginx: Nginx,
    _agents: [Option<Agent>; 2],
    alice: Host,
    bob: Host,
    lab: Lab,
}

impl Sites {
    fn start([client, server]: [End; 2], lab: Lab, edit: impl Fn(Host) -> Host) -> Self {
        println!("client: {client:?}\nserver: {server:?}");
        let (alice, alice_agent) = client.start(&lab, "alice", &edit);
        let (bob, bob_agent) = server.start(&lab, "bob", &edit);
        let nginx = Nginx::start(&bob, 1);
        assert_runs(&maps(&nginx), &server.0.module);
        let curl = run(alice
            .command("curl")
            .args(["-q", "-sS", "file:///proc/self/maps"]));
        assert_runs(&curl.succeeded().text, &client.0.module);
        Self {
            nginx,
            _agents: [alice_agent, bob_agent],
            alice,
            bob,
            lab,
        }
    }

    /// Has one curl make `count` handshakes.
    fn fetch(&self, count: usize) {
        let mut curl = self.alice.curl(self.nginx.port);
        let url = format!("https://127.0.0.1:{}/", self.nginx.port);
        curl.args(["--fail-early", "--no-sessionid", "-H", "Connection: close"]);
        run(curl.args(vec![url; count - 1])).succeeded();
    }

    /// The same, and checks that each had a key of its own from the KME.
    fn shake_hands(&self, count: usize) {
        let expected = self.bob.used_keys().len() + count;
        self.fetch(count);

        until("both audit logs are written", || {
            [&self.alice, &self.bob]
                .iter()
                .all(|it| it.used_keys().len() >= expected)
        });
        assert_eq!(self.alice.used_keys(), self.bob.used_keys());
        let used = BTreeSet::from_iter(self.bob.used_keys());
        assert_eq!(used.len(), expected);
        assert!(self.lab.keys().1 >= expected as u64);
    }
}

fn maps(process: &Process) -> String {
    fs::read_to_string(format!("/proc/{}/maps", process.id())).unwrap()
}

/// Guards against a mistake that would test a version against itself.
#[track_caller]
fn assert_runs(maps: &str, file: &Path) {
    let file = file.canonicalize().unwrap();
    assert!(
        maps.contains(file.to_str().unwrap()),
        "{file:?} is not in:\n{maps}"
    );
}

#[test]
fn every_flow_api_and_kind_of_group_uses_one_key() {
    for ends in both_ways().iter().flat_map(mixes) {
        for (api, flow) in FLOWS {
            for group in [PAPER, TRIPLE] {
                println!("{group}, {flow} flow, {api:?}");
                let lab = Lab::new(Spec::default().api(api));
                let sites = Sites::start(ends, lab, |host| host.flow(flow).groups(group));
                sites.shake_hands(1);
                let drawer = if flow == "server" {
                    &sites.bob
                } else {
                    &sites.alice
                };
                assert_eq!(
                    (sites.lab.keys(), drawer.site.counts().keys.drawn),
                    ((1, 1), 1)
                );
            }
        }
    }
}

#[test]
fn keys_that_one_version_announces_the_other_collects_ahead() {
    for ends in both_ways().iter().flat_map(mixes) {
        let sites = Sites::start(ends, Lab::default(), |host| host.groups(TRIPLE));
        // Only a key that was announced, collected and offered spares the client its wait.
        until("the client has used 20 keys without waiting", || {
            sites.shake_hands(40);
            let lines = sites.alice.audit().into_iter();
            lines
                .filter(|it| it["result"] == "used" && it["waited_us"] == 0)
                .count()
                >= 20
        });
    }
}

#[test]
fn a_signed_hello_is_admitted_and_an_unsigned_one_costs_no_key() {
    for ends @ [End(client, _), _] in both_ways().iter().flat_map(mixes) {
        for (api, flow) in FLOWS {
            let lab = Lab::new(Spec::default().api(api));
            let key = lab.site("alice").dir().join("admission.pem");
            let made = run(client.qkdkem().arg("admission-key").arg(&key));
            let public = made.succeeded().text.lines().next().unwrap();
            let peer = format!("[[peer]]\nadmission = {public:?}\n");
            let sites = Sites::start(ends, lab, |host| {
                let host = host.flow(flow).groups(TRIPLE);
                match host.site.sae_id() {
                    "alice" => host.with(&format!("[admission]\nkey = {key:?}")),
                    _ => host.edit(|text| text.replace("[[peer]]\n", &peer)),
                }
            });
            sites.shake_hands(1);

            let stranger = sites.lab.host_on(client, "alice").flow(flow).groups(TRIPLE);
            let before = sites.bob.site.counts().keys;
            run(&mut stranger.curl(sites.nginx.port)).failed();
            let after = sites.bob.site.counts().keys;
            assert_eq!(
                (after.drawn, after.collected),
                (before.drawn, before.collected)
            );
        }
    }
}

#[test]
fn a_released_peer_gets_a_fresh_key_for_each_handshake_from_an_end_that_would_expand() {
    let Some(old) = Version::released() else {
        return;
    };
    let new = Version::current();
    let [old, new] = [End(&old, None), End(&new, None)];
    for (ends, willing) in [([new, old], "alice"), ([old, new], "bob")] {
        let sites = Sites::start(ends, Lab::default(), |host| {
            match host.site.sae_id() == willing {
                true => host.groups(TRIPLE).expanding("10m"),
                false => host.groups(TRIPLE),
            }
        });
        sites.shake_hands(10);
    }
}

#[test]
fn a_released_module_expands_through_a_new_agent() {
    let Some(old) = Version::released() else {
        return;
    };
    let (new, lab) = (Version::current(), Lab::default());
    let [(alice, alice_agent), (bob, bob_agent)] = ["alice", "bob"].map(|name| {
        End(&old, Some(&new)).start(&lab, name, |it| it.groups(TRIPLE).expanding("10m"))
    });
    let nginx = Nginx::start(&bob, 1);
    assert_runs(&maps(&nginx), &old.module);
    let _agents = [alice_agent, bob_agent];
    let sites = Sites {
        nginx,
        _agents,
        alice,
        bob,
        lab,
    };
    sites.fetch(10);
    assert_eq!(sites.lab.keys(), (1, 1));
    until("all ten are logged as expanded", || {
        sites.alice.expanded_uses().len() == 10
    });
}
