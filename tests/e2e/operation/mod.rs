//! What an operator and a service manager can learn: who got a key, and whether keys can be had.

mod audit;
mod audit_log;
mod dashboard;
mod reload;

use std::fs;
use std::os::unix::net::UnixDatagram;
use std::process::Command;

use qkdkem_tests::*;
use serde_json::{Value, json};

const VERSION: &str = env!("CARGO_PKG_VERSION");

fn status(host: &Host, flag: &str) -> Output {
    run(qkdkem()
        .args(["status", flag, "--config"])
        .arg(host.settings()))
}

#[test]
fn audit_lines_name_the_process_that_got_the_key() {
    for with_agent in [false, true] {
        let (lab, openssl) = (Lab::default(), OpenSsl::system());
        let hosts = ["alice", "bob"].map(|name| lab.host(name).without_pool());
        let [alice, bob] = hosts.map(|it| if with_agent { it.with_agent("") } else { it });
        let _agents = with_agent.then(|| [&alice, &bob].map(Agent::start));
        let server = openssl.server(&bob, &[]);
        let curl = Process::spawn(&mut alice.curl(server.port));
        let expected = [(&alice, curl.id(), "curl"), (&bob, server.id(), "openssl")];
        curl.wait().succeeded();
        for (host, pid, program) in expected {
            until("the key has its line", || host.audit().len() == 1);
            let line = &host.audit()[0];
            assert_eq!(
                json!([line["version"], line["pid"], line["uid"], line["program"]]),
                json!([1, pid, nix::unistd::geteuid().as_raw(), program])
            );
        }
    }
}

#[test]
fn lines_and_metrics_tell_a_strangers_hello_from_the_peers() {
    let lab = Lab::default();
    let pair = Pair::start(&lab, |it| it);
    let (bob, agent) = (&pair.bob, &pair.bob_agent);
    let last_hello = |host: &Host| {
        let used = host.audit().into_iter().rfind(|it| it["result"] == "used");
        used.unwrap()["hello"].clone()
    };
    let counts = || ["signed", "proved", "anonymous"].map(|it| agent.metric("hellos_total", it));

    assert!(is_served(pair.nginx.port, "alice", None));
    assert_eq!((last_hello(bob), counts()), (json!("anonymous"), [0, 0, 1]));

    until("alice offers a key", || {
        pair.fetches() && last_hello(bob) == "proved"
    });
    assert_eq!(counts()[..2], [0, 1]);
    assert_eq!(last_hello(&pair.alice), "proved");

    let key = pair.alice.file("pem");
    let made = run(qkdkem().arg("admission-key").arg(&key));
    let public = made.succeeded().text.lines().next().unwrap();
    pair.alice
        .clone()
        .with(&format!("[admission]\nkey = {key:?}"));
    let peer = format!("[[peer]]\nadmission = {public:?}\n");
    bob.clone().edit(|it| it.replace("[[peer]]\n", &peer));
    pair.alice_agent.reload();
    agent.reload();
    pair.curl().succeeded();
    assert_eq!((last_hello(bob), counts()[0]), (json!("signed"), 1));
}

#[test]
fn health_and_status_tell_whether_keys_can_be_had() {
    let lab = Lab::default();
    let bob = lab.host("bob").without_pool().with_agent("");
    status(&bob, "--check")
        .failed()
        .says("agent is not answering");

    let agent = Agent::start(&bob);
    until("the KME has answered", || agent.get("/health").0 == 200);
    assert_eq!(
        agent.get("/health"),
        (200, format!("ok\nqkdkem {VERSION}\n"))
    );
    assert_eq!(agent.metric("build_info", VERSION), 1);
    status(&bob, "--check").succeeded().says(VERSION);

    let server = OpenSsl::system().server(&bob, &[]);
    bob.site.inject(Fault::Down);
    until("the KME counts as down", || {
        run(&mut lab.host("alice").curl(server.port)).failed();
        agent.metric("kme_up", "") == 0
    });
    assert_eq!(agent.get("/health").0, 503);
    status(&bob, "--check").failed().says("qkdkem: KME is down");
    let json: Value = serde_json::from_str(&status(&bob, "--json").succeeded().text).unwrap();
    assert_eq!(json["version"], VERSION);

    bob.site.clear_all();
    until("it is healthy again", || agent.get("/health").0 == 200);
    status(&bob, "--check").succeeded();
}

#[test]
fn a_peer_that_the_kme_does_not_know_is_not_healthy() {
    let lab = Lab::default();
    let bob = lab
        .host("bob")
        .with("[[peer]]\nsae_id = \"nobody\"")
        .with_agent("");
    let agent = Agent::start(&bob);
    until("the KME has been asked", || {
        agent.get("/health?peer=nobody").1.contains("does not know")
    });
    assert_eq!(agent.get("/health?peer=nobody").0, 503);
    status(&bob, "--check")
        .succeeded()
        .says("No keys for \"nobody\"");
}

#[test]
fn an_empty_kme_is_not_healthy() {
    let lab = Lab::default();
    let bob = lab.host("bob").with_agent("");
    bob.site.inject(Fault::Empty);
    let agent = Agent::start(&bob);
    until("the stock is known", || {
        agent.get("/health").1.contains("out of keys")
    });
    assert_eq!(agent.get("/health").0, 503);
    status(&bob, "--check")
        .failed()
        .says("out of keys for \"alice\"");
}

#[test]
fn the_units_start_and_reload_fail_on_bad_settings() {
    let unit = fs::read_to_string(root().join("packaging/systemd/qkdkem-agent.service")).unwrap();
    assert!(unit.contains("\nType=notify\n"));
    let lab = Lab::default();
    let bob = lab.host("bob").with_agent("");
    let systemd = UnixDatagram::bind(bob.file("notify")).unwrap();
    systemd.set_nonblocking(true).unwrap();
    // The command of a setting, with this host's paths.
    let command = |setting: &str, agent: u32| {
        let prefix = format!("{setting}=@BINDIR@/qkdkem ");
        let line = unit
            .lines()
            .find_map(|it| it.strip_prefix(&prefix))
            .unwrap()
            .replace("$MAINPID", &agent.to_string());
        let mut command = qkdkem();
        command.env("NOTIFY_SOCKET", bob.file("notify"));
        command.args(
            line.strip_suffix(" /etc/qkdkem/qkdkem.toml")
                .unwrap()
                .split(' '),
        );
        command.arg(bob.settings());
        command
    };

    let agent = Process::spawn(&mut command("ExecStart", 0));
    let mut message = [0; 7];
    until("systemd is told", || systemd.recv(&mut message).is_ok());
    assert_eq!(&message, b"READY=1");
    let reload = || run(&mut command("ExecReload", agent.id()));
    let is_successful = || {
        let status: Value = status(&bob, "--json").text.parse().unwrap();
        let mut samples = status["samples"].as_array().unwrap().iter();
        let sample = samples.find(|it| it["name"] == "qkdkem_last_reload_successful");
        sample.unwrap()["value"] == 1.0
    };

    // Without the file, only the agent's process ID leads to it.
    fs::rename(bob.settings(), bob.file("moved")).unwrap();
    reload().failed().says("got SIGHUP");
    agent.wait_for("the reload is refused");
    fs::rename(bob.file("moved"), bob.settings()).unwrap();
    assert!(!is_successful());
    reload().succeeded();
    assert!(is_successful());

    fs::remove_file(bob.site.key()).unwrap();
    reload().failed().says("sae.key");
    assert!(!is_successful());
    drop(agent);
    run(&mut command("ExecStart", 0)).failed().says("sae.key");
    assert!(systemd.recv(&mut message).is_err());
}

#[test]
fn an_agent_in_another_pid_namespace_still_names_the_user() {
    let unshare = || {
        let mut unshare = Command::new("unshare");
        unshare.args(["--pid", "--fork", "--mount-proc"]);
        unshare
    };
    if !have(
        run(unshare().arg("true")).status.success(),
        "root and PID namespaces",
    ) {
        return;
    }
    let (lab, openssl) = (Lab::default(), OpenSsl::system());
    let bob = lab.host("bob").without_pool().with_agent("");
    let _agent = Agent::start_with(unshare().arg(qkdkem().get_program()), &bob);
    let server = openssl.server(&bob, &[]);
    openssl
        .fetch(&lab.host("alice"), server.port, &[])
        .succeeded();
    until("the key has its line", || bob.audit().len() == 1);
    let line = &bob.audit()[0];
    assert_eq!(
        json!([line["pid"], line["uid"], line["program"]]),
        json!([null, 0, null])
    );
}
