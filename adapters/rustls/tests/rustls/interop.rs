//! rustls at one end and the OpenSSL provider at the other. The client is alice and the server bob.

use std::collections::BTreeSet;

use qkdkem_hybrid::Group;
use qkdkem_rustls::Qkd;
use qkdkem_tests::*;

use crate::ends::{self, fetch, qkd};

const FLOWS: [(Api, &str); 3] = [
    (Api::Etsi014, "server"),
    (Api::Etsi014, "client"),
    (Api::Etsi004, "client"),
];

const EXPANSION: &str = "[expansion]\nmax_age = \"1h\"\nrenew_after = \"30m\"";

/// Which end is rustls, and whether both ends have an agent.
#[derive(Clone, Copy, Debug)]
struct Case {
    rustls_serves: bool,
    has_agents: bool,
}

fn cases() -> [Case; 4] {
    let cases = [(false, false), (false, true), (true, false), (true, true)];
    cases.map(|(rustls_serves, has_agents)| Case {
        rustls_serves,
        has_agents,
    })
}

enum Listener {
    Rustls(ends::Server),
    OpenSsl(Server),
}

struct Sites {
    listener: Listener,
    qkd: Qkd,
    agents: Vec<Agent>,
    alice: Host,
    bob: Host,
    lab: Lab,
}

impl Sites {
    fn start(case: Case, lab: Lab, group: &str, edit: impl Fn(Host) -> Host) -> Self {
        println!("{case:?}, {group}, {:?}", lab.spec().api);
        let mut agents = Vec::new();
        let [alice, bob] = ["alice", "bob"].map(|name| {
            let mut host = edit(lab.host(name).groups(group));
            if case.has_agents {
                host = host.with_agent("");
                agents.push(Agent::start(&host));
            }
            host
        });
        let qkd = qkd(if case.rustls_serves { &bob } else { &alice });
        let qkd = qkd.with_groups(&[group]).unwrap();
        let listener = match case.rustls_serves {
            true => Listener::Rustls(ends::Server::start(ends::server(
                qkd.server_builder(),
                &bob,
            ))),
            false => Listener::OpenSsl(OpenSsl::system().server(&bob, &[])),
        };
        Self {
            listener,
            qkd,
            agents,
            alice,
            bob,
            lab,
        }
    }

    /// Has one client make `count` handshakes. An error is in the client's words.
    fn shake_hands(&self, count: usize) -> Result<(), String> {
        match &self.listener {
            Listener::OpenSsl(server) => (0..count).try_for_each(|_| {
                let config = ends::client(self.qkd.client_builder(), &self.alice);
                let fetched = fetch(&config, server.port);
                fetched.map(drop).map_err(|error| error.to_string())
            }),
            Listener::Rustls(server) => {
                let url = format!("https://127.0.0.1:{}/", server.port);
                let mut curl = self.alice.curl(server.port);
                let curl = curl.args(["--fail-early", "--no-sessionid"]);
                let output = run(curl.args(vec![url; count - 1]));
                output.status.success().then_some(()).ok_or(output.text)
            }
        }
    }

    /// The IDs of the keys in `count` handshakes, on which both audit logs must agree.
    fn key_ids(&self, count: usize) -> BTreeSet<String> {
        let handshakes = |host: &Host| {
            let lines = host.audit().into_iter();
            lines.filter(|line| line["group"].is_string()).count()
        };
        until("both audit logs are written", || {
            handshakes(&self.alice) == count && handshakes(&self.bob) == count
        });
        let ids = self.alice.used_keys();
        assert_eq!(ids, self.bob.used_keys());
        ids.into_iter().collect()
    }
}

#[test]
fn every_role_and_flow_uses_one_key_and_fails_if_the_keys_differ() {
    for case in cases() {
        for (api, flow) in FLOWS {
            for group in [TRIPLE, PAPER] {
                let lab = Lab::new(Spec::default().api(api));
                let sites = Sites::start(case, lab, group, |it| it.flow(flow).without_pool());
                sites.shake_hands(1).unwrap();
                let drawer = sites
                    .lab
                    .site(if flow == "server" { "bob" } else { "alice" });
                assert_eq!((sites.lab.keys(), drawer.counts().keys.drawn), ((1, 1), 1));
                assert_eq!(sites.key_ids(1).len(), 1);
                for agent in &sites.agents {
                    assert_eq!(agent.metric("key_exchanges_total", "\"derived\""), 1);
                }

                sites.alice.site.inject(Fault::DifferentKeys);
                let error = sites.shake_hands(1).unwrap_err();
                let symptom = match (group, case.rustls_serves) {
                    (TRIPLE, _) => "the two KMEs gave different keys",
                    (_, true) => "bad record mac",
                    (_, false) => "cannot decrypt",
                };
                assert!(error.contains(symptom), "{error}");
                assert_eq!(sites.lab.keys(), (2, 2));
            }
        }
    }
}

#[test]
fn every_group_works_in_both_roles() {
    let (lab, openssl) = (Lab::default(), OpenSsl::system());
    let names: Vec<_> = Group::built_in().map(|group| group.name).collect();
    let [alice, bob] = ["alice", "bob"].map(|it| lab.host(it).without_pool());
    let theirs = openssl.server(&bob.clone().groups(&names.join(":")), &[]);
    let at_bob = qkd(&bob).with_groups(&names).unwrap();
    let ours = ends::Server::start(ends::server(at_bob.server_builder(), &bob));

    let mut at_alice = qkd(&alice);
    for (done, name) in (1..).zip(names) {
        at_alice = at_alice.with_groups(&[name]).unwrap();
        let config = ends::client(at_alice.client_builder(), &alice);
        let mut connection = ends::connect(&config, theirs.port).unwrap();
        ends::get_page(&mut connection).unwrap();
        let group = connection.conn.negotiated_key_exchange_group().unwrap();
        assert_eq!(at_alice.group_name(group.name()), Some(name));

        let alice = alice.clone().groups(name);
        openssl.fetch(&alice, ours.port, &[]).succeeded();
        assert_eq!(lab.keys(), (2 * done, 2 * done));
    }
}

#[test]
fn lookahead_spares_the_client_its_wait() {
    for case in cases() {
        let sites = Sites::start(case, Lab::default(), TRIPLE, |host| host);
        let mut count = 0;
        until("the client has used 5 keys without waiting", || {
            sites.shake_hands(20).unwrap();
            count += 20;
            let lines = sites.alice.audit().into_iter();
            lines.filter(|line| line["waited_us"] == 0).count() >= 5
        });
        let ids = sites.key_ids(count);
        assert_eq!(ids.len(), count);
        assert!(ids.is_subset(&sites.lab.key_ids().into_iter().collect()));
        assert!(sites.lab.keys().1 >= count as u64);
    }
}

#[test]
fn expansion_serves_many_handshakes_with_one_key() {
    for case in cases() {
        let sites = Sites::start(case, Lab::default(), TRIPLE, |it| it.with(EXPANSION));
        sites.shake_hands(12).unwrap();
        assert_eq!(sites.key_ids(12).len(), 1);
        for host in [&sites.alice, &sites.bob] {
            let lines = host.audit().into_iter();
            assert_eq!(lines.filter(|line| line["key"] == "expanded").count(), 12);
        }
        assert_eq!(sites.lab.keys(), (1, 1));
    }
}

#[test]
fn expansion_fails_if_the_keys_differ() {
    for case in cases() {
        let sites = Sites::start(case, Lab::default(), TRIPLE, |it| it.with(EXPANSION));
        sites.alice.site.inject(Fault::DifferentKeys);
        let error = sites.shake_hands(1).unwrap_err();
        assert!(
            error.contains("the two KMEs gave different keys"),
            "{error}"
        );
    }
}

#[test]
fn a_budget_limits_the_keys_that_are_drawn() {
    for case in cases().into_iter().filter(|it| it.rustls_serves) {
        let budget = "[budget]\nkeys_per_second = 0.001\nburst = 2";
        let sites = Sites::start(case, Lab::default(), TRIPLE, |host| {
            host.without_pool().with(budget)
        });
        sites.shake_hands(2).unwrap();
        sites.shake_hands(1).unwrap_err();
        assert_eq!(sites.lab.keys(), (2, 2));
    }
}

#[test]
fn only_a_signed_hello_is_admitted() {
    for case in cases().into_iter().filter(|it| !it.has_agents) {
        for is_signed in [true, false] {
            let lab = Lab::default();
            let key = lab.dir().join("admission.pem");
            let made = run(qkdkem().arg("admission-key").arg(&key));
            let public = made.succeeded().text.lines().next().unwrap();
            let peer = format!("[[peer]]\nadmission = {public:?}\n");
            let sites = Sites::start(case, lab, TRIPLE, |host| match host.site.sae_id() {
                "bob" => host.edit(|text| text.replace("[[peer]]\n", &peer)),
                _ if is_signed => host.with(&format!("[admission]\nkey = {key:?}")),
                _ => host,
            });
            assert_eq!(sites.shake_hands(1).is_ok(), is_signed);
            assert_eq!(sites.lab.keys().0, u64::from(is_signed));
        }
    }
}
