//! A hub with a separate QKD system towards each neighbour.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use qkdkem_simulator::{NetworkFile, Site, Systems};
use qkdkem_supply::Reason;
use qkdkem_tests::*;
use serde_json::Value;
use tempfile::TempDir;

/// All three systems use the same SAE IDs, and one has them the other way round.
const NETWORK: &str = r#"
[[system]]
name = "north"
site = [{ host = "hub", sae_id = "1" }, { host = "bob", sae_id = "2" }]

[[system]]
name = "south"
site = [{ host = "hub", sae_id = "2" }, { host = "carol", sae_id = "1" }]

[[system]]
name = "west"
api = "004"
site = [{ host = "hub", sae_id = "1" }, { host = "dave", sae_id = "2" }]
"#;
const NEIGHBOURS: [&str; 3] = ["bob", "carol", "dave"];

struct Hub {
    systems: Systems,
    /// Gives the hosts their TLS certificates. Its own KMEs are never called.
    lab: Lab,
    _dir: TempDir,
}

impl Hub {
    fn start() -> Self {
        Self::of(NETWORK)
    }

    fn of(network: &str) -> Self {
        let dir = tempfile::tempdir().unwrap();
        let file = dir.path().join("network.toml");
        fs::write(&file, network).unwrap();
        let NetworkFile::Systems(systems) = NetworkFile::read(&file).unwrap() else {
            panic!("no systems");
        };
        Self {
            systems: Systems::start(systems, &dir.path().join("sim")).unwrap(),
            lab: Lab::new(Spec::default().sites(["hub", "bob", "carol", "dave"])),
            _dir: dir,
        }
    }

    /// A host with the settings that the simulator wrote, and a timeout that is never reached.
    fn pooling_host(&self, name: &str) -> Host {
        let dir = &self.systems.hosts()[name];
        let settings = fs::read_to_string(dir.join("qkdkem.toml"))
            .unwrap()
            .replace("\"../", &format!("\"{}/../", dir.display()))
            .replace("\nurl =", "\ntimeout = \"30s\"\nurl =");
        self.lab.host(name).edit(|_| settings).groups(TRIPLE)
    }

    fn host(&self, name: &str) -> Host {
        self.pooling_host(name).without_pool()
    }

    /// The keys that both ends got in each system, which must be all that were drawn.
    #[track_caller]
    fn keys(&self) -> [u64; 3] {
        ["north", "south", "west"].map(|name| {
            let keys = self.systems.system(name).counts().keys();
            assert_eq!(keys.drawn, keys.collected, "{name}");
            keys.collected
        })
    }
}

fn tool(name: &str, host: &Host, flags: &[&str]) -> Output {
    run(qkdkem()
        .args([name, "--config"])
        .arg(host.settings())
        .args(flags))
}

/// The hub's host, without an agent and with one.
fn both_ways(network: &str, test: impl Fn(&Hub, &Host)) {
    let hub = Hub::of(network);
    test(&hub, &hub.host("hub"));

    let hub = Hub::of(network);
    let host = hub.host("hub").with_agent("users = \"nobody\"");
    let _agent = Agent::start(&host);
    test(&hub, &host);
}

#[test]
fn one_nginx_serves_every_neighbour_and_an_outage_touches_only_one() {
    both_ways(NETWORK, |hub, host| {
        let nginx = Nginx::start(host, 2);
        let fetch = |name| run(&mut hub.host(name).curl(nginx.port));
        for name in ["bob", "carol", "carol", "dave", "dave", "dave"] {
            fetch(name).succeeded();
        }
        assert_eq!(hub.keys(), [1, 2, 3]);

        let south = hub.systems.system("south").site("2");
        south.inject(Fault::Down);
        for _ in 0..4 {
            fetch("carol").failed();
        }
        nginx.wait_for("[kmes.south]");
        fetch("bob").succeeded();
        fetch("dave").succeeded();
        assert_eq!(hub.keys(), [2, 2, 4]);

        south.clear_all();
        until("south serves again", || fetch("carol").status.success());
        assert_eq!(hub.keys(), [2, 3, 4]);
    });
}

#[test]
fn one_client_reaches_each_neighbour_in_the_server_flow_and_an_outage_touches_only_one() {
    let network = NETWORK.replace("api = \"004\"", "api = \"004\"\nstreams = \"kept\"");
    both_ways(&network, |hub, host| {
        let [bob, carol, dave] = NEIGHBOURS.map(|name| Nginx::start(&hub.host(name), 1));
        let mut curl = host.curl(bob.port);
        let others = [&carol, &dave].map(|it| format!("https://127.0.0.1:{}/", it.port));
        run(curl.args(others)).succeeded();
        assert_eq!(hub.keys(), [1, 1, 1]);

        hub.systems.system("north").site("1").inject(Fault::Down);
        for _ in 0..4 {
            run(&mut host.curl(bob.port)).failed();
        }
        run(&mut host.curl(carol.port)).succeeded();
        assert_eq!(hub.systems.system("south").counts().keys().collected, 2);
    });
}

#[test]
fn a_client_whose_first_peer_has_only_the_client_flow_uses_that() {
    let hub = Hub::start();
    let host = hub.host("hub").edit(|text| {
        let (top, rest) = text.split_at(text.find("[kmes.north]").unwrap());
        let (others, west) = rest.split_at(rest.find("[kmes.west]").unwrap());
        [top, west, others].concat()
    });
    let dave = Nginx::start(&hub.host("dave"), 1);
    run(&mut host.curl(dave.port)).succeeded();
    assert_eq!(hub.keys(), [0, 0, 1]);
    tool("doctor", &host, &[]).says("reaches only \"dave\"");
}

#[test]
fn metrics_status_and_the_log_name_the_kme_that_is_down() {
    let hub = Hub::start();
    let host = hub.host("hub").with_agent("");
    let (agent, server) = (Agent::start(&host), OpenSsl::system().server(&host, &[]));
    let fetch = |name| run(&mut hub.host(name).curl(server.port));
    let south = hub.systems.system("south").site("2");
    south.inject(Fault::Down);
    until("south counts as down", || {
        fetch("carol").failed();
        agent.metric("kme_up", "south") == 0
    });
    fetch("bob").succeeded();

    let page = agent.metrics();
    for line in [
        "qkdkem_kme_up{kme=\"north\"} 1",
        "qkdkem_kme_up{kme=\"south\"} 0",
        "qkdkem_link_up{kme=\"south\",peer=\"carol\"} 0",
        "qkdkem_kme_errors_total{cause=\"kme_unreachable\",kme=\"south\"}",
        "qkdkem_kme_request_seconds_count{call=\"draw\",kme=\"north\"} 1",
        "qkdkem_credential_expiry_timestamp_seconds{credential=\"cert\",kme=\"west\"}",
        "qkdkem_keys_used_total{peer=\"bob\"} 1",
    ] {
        assert!(page.contains(line), "no {line} in {page}");
    }
    let status = tool("status", &host, &[]).succeeded().text.clone();
    let row = |title| status.lines().find(|it| it.starts_with(title)).unwrap();
    assert!(row("KME north").ends_with(": up") && row("KME south").contains("KME is down"));
    tool("doctor", &host, &[]).failed().says("FAIL  agent");

    south.clear_all();
    agent.wait_for("the KME answers again at [kmes.south]");
}

#[test]
fn a_reload_drops_only_the_keys_of_a_peer_whose_name_at_the_kme_has_changed() {
    let hub = Hub::start();
    let host = hub.pooling_host("hub").with_agent("");
    let (agent, server) = (Agent::start(&host), OpenSsl::system().server(&host, &[]));
    let fetch = |name| run(&mut hub.host(name).curl(server.port));
    for name in ["bob", "carol"] {
        until("keys are drawn ahead", || {
            fetch(name).succeeded();
            agent.metric("keys_held", name) > 0
        });
    }

    host.edit(|text| text.replace("kme_sae_id = \"1\"", "kme_sae_id = \"3\""));
    agent.reload();
    until("carol's keys are gone", || {
        agent.metric("keys_held", "carol") == 0
    });
    assert!(agent.metric("keys_lost_total", "carol") > 0);
    assert_eq!(agent.metric("keys_lost_total", "bob"), 0);
    fetch("carol").failed();
    server.wait_for(Reason::KmeUnknownSae.text());
}

/// Puts another network's identity in the place of a site's, and returns what puts its own back.
fn spoil(hub: &Hub, system: &str, sae_id: &str) -> impl FnOnce() + use<> {
    let files = |site: &Site| [site.cert(), site.key()];
    let own = files(hub.systems.system(system).site(sae_id));
    let own = own.map(|path| (fs::read(&path).unwrap(), path));
    for (foreign, (_, path)) in files(hub.lab.site("hub")).iter().zip(&own) {
        fs::copy(foreign, path).unwrap();
    }
    move || {
        for (bytes, path) in own {
            fs::write(path, bytes).unwrap();
        }
    }
}

#[test]
fn a_peer_is_removed_although_a_kmes_credentials_are_refused_or_missing() {
    for (is_missing, cause) in [(false, "refused our credentials"), (true, "sae.key")] {
        let hub = Hub::start();
        let host = hub.host("hub").with_agent("");
        let (agent, server) = (Agent::start(&host), OpenSsl::system().server(&host, &[]));
        let fetch = |name| run(&mut hub.host(name).curl(server.port));
        fetch("bob").succeeded();

        let mend = spoil(&hub, "south", "2");
        if is_missing {
            fs::remove_file(hub.systems.system("south").site("2").key()).unwrap();
        }
        let removal = tool("peer", &host, &["remove", "bob"]);
        fetch("bob").failed();
        removal
            .succeeded()
            .says("the old settings stay")
            .says(cause);
        fetch("carol").succeeded();
        assert_eq!(hub.keys(), [1, 1, 0]);
        tool("reload", &host, &[]).failed().says(cause);
        assert_eq!(agent.metric("last_reload_successful", ""), 0);

        mend();
        until("the files are in use again", || {
            agent.metric("last_reload_successful", "") == 1
        });
    }
}

#[test]
fn one_kmes_renewal_is_taken_up_while_anothers_is_refused() {
    let hub = Hub::start();
    let (host, renew_north) = (hub.host("hub").with_agent(""), spoil(&hub, "north", "1"));
    let (agent, server) = (Agent::start(&host), OpenSsl::system().server(&host, &[]));
    let fetch = |name| run(&mut hub.host(name).curl(server.port));
    fetch("bob").failed();

    let _ = spoil(&hub, "south", "2");
    agent.wait_for("the renewed credentials are refused");
    renew_north();
    until("north serves", || fetch("bob").status.success());
    fetch("carol").succeeded();
    assert_eq!(agent.metric("last_reload_successful", ""), 0);
}

#[test]
fn a_new_kme_without_its_key_holds_back_no_removal_and_serves_once_it_has_it() {
    let hub = Hub::start();
    let host = hub.host("hub").with_agent("");
    let whole = fs::read_to_string(host.settings()).unwrap();
    tool("peer", &host, &["remove", "dave"]).succeeded();
    let (agent, server) = (Agent::start(&host), OpenSsl::system().server(&host, &[]));
    let fetch = |name| run(&mut hub.host(name).curl(server.port));

    let key = hub.systems.system("west").site("1").key();
    fs::rename(&key, key.with_extension("away")).unwrap();
    fs::write(host.settings(), whole).unwrap();
    let removal = tool("peer", &host, &["remove", "bob"]);
    fetch("bob").failed();
    removal.succeeded().says("get no keys").says("sae.key");
    fetch("dave").failed();
    fetch("carol").succeeded();

    fs::rename(key.with_extension("away"), &key).unwrap();
    agent.wait_for("took up the renewed credentials");
    until("west serves", || fetch("dave").status.success());
}

#[test]
fn the_doctor_checks_each_kme_and_goes_on_after_one_that_is_down() {
    let hub = Hub::start();
    let host = hub.host("hub");
    for name in NEIGHBOURS {
        let other = hub.host(name).settings().display().to_string();
        tool("doctor", &host, &["--spend-keys", "--peer-config", &other]).succeeded();
    }
    assert_eq!(hub.keys(), [2, 2, 2]);

    let key = hub.systems.system("west").site("1").key();
    fs::set_permissions(&key, fs::Permissions::from_mode(0o644)).unwrap();
    hub.systems.system("north").site("1").inject(Fault::Down);
    let report = tool("doctor", &host, &["--spend-keys", "--json"]);
    report.failed().says("west/1/sae.key holds a secret");
    let report: Value = serde_json::from_str(&report.text).unwrap();
    let checks = report["checks"].as_array().unwrap().iter();
    let failed = checks.filter(|it| it["verdict"] == "failed");
    assert_eq!(
        Vec::from_iter(failed.map(|it| &it["section"])),
        ["This site: [kmes.north]"]
    );
    assert_eq!(hub.systems.system("south").counts().keys().drawn, 3);
}

#[test]
fn init_writes_a_hub_one_kme_at_a_time() {
    let hub = Hub::start();
    let dir = hub.lab.dir().join("service");
    let init = |system: &str, api, flags: &str| {
        let site = &hub.systems.system(system).sites()[0];
        let mut init = qkdkem();
        init.current_dir(site.dir())
            .args(["init", "--kme-section", system, "--kme", &site.url(api)])
            .args(["--kme-sae-id", site.sae_id()])
            .args("--ca ca.pem --cert sae.pem --key sae.key".split(' '));
        run(init.args(flags.split(' ')).arg("--dir").arg(&dir))
    };
    let add_dave = "--add --peer dave --peer-kme-sae-id 2";
    init("west", Api::Etsi004, add_dave)
        .failed()
        .says("--add needs");
    init(
        "north",
        Api::Etsi014,
        "--sae-id hub --peer bob --peer-kme-sae-id 2 --no-admission",
    )
    .succeeded();
    init("west", Api::Etsi004, add_dave)
        .succeeded()
        .says("as a TLS client this host cannot reach them");
    let read = || fs::read_to_string(dir.join("qkdkem.toml")).unwrap();
    let settings = read();
    for (system, flags, cause) in [
        ("north", "--add --peer erin", "`[kmes.north]`"),
        ("south", "--add --peer bob", "listed twice"),
        (
            "south",
            "--add --peer a --peer b --peer-kme-sae-id 1",
            "for each --peer",
        ),
        ("south", "--add --peer carol --agent", "cannot be used with"),
    ] {
        init(system, Api::Etsi014, flags).failed().says(cause);
    }
    assert_eq!(read(), settings);

    let patient = settings.replace("\nurl =", "\ntimeout = \"30s\"\nurl =");
    let nginx = Nginx::start(&hub.host("hub").edit(|_| patient).without_pool(), 1);
    for name in ["bob", "dave"] {
        run(&mut hub.host(name).curl(nginx.port)).succeeded();
    }
    assert_eq!(hub.keys(), [1, 0, 1]);
}

#[test]
fn a_half_hung_kme_fails_no_handshake_of_the_others() {
    let hub = Hub::start();
    let host = hub.pooling_host("hub").groups(&format!("{TRIPLE}:X25519"));
    let host = host.edit(|text| {
        let (north, others) = text.split_at(text.find("[kmes.south]").unwrap());
        north.to_owned() + &others.replace("\"30s\"", "\"2s\"")
    });
    let host = host.with_agent_for_nginx();
    let (agent, nginx) = (Agent::start(&host), Nginx::start(&host, 2));
    let south = hub.systems.system("south").site("2");
    let loads = [("carol", TRIPLE), ("bob", TRIPLE), ("dave", "X25519")]
        .map(|(name, group)| Paced::start(&hub.host(name).groups(group), nginx.port, 4, 32));
    // The next call hangs, twice a second.
    for _ in 0..16 {
        south.inject_times(Fault::Hang, 1);
        std::thread::sleep(std::time::Duration::from_millis(500));
    }
    let [sick, healthy, classical] = loads.map(Paced::wait);
    println!("{sick:?}; beside it {healthy:?}, and classical {classical:?}");
    assert!(agent.metric("kme_errors_total", "kme_timeout") > 0);
    assert_eq!((healthy.failed, classical.failed), (0, 0));
}
