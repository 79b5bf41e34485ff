//! `qkdkem agent`, with nginx and one-shot curl in front of it, and what an operator sees of it.

use std::collections::HashSet;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use nix::sys::signal::Signal;
use qkdkem_tests::*;

/// Makes handshakes until five one-shot clients in a row have found their key waiting.
fn warm_up(pair: &Pair) {
    let waited = |host: &Host| {
        host.audit()
            .iter()
            .rfind(|line| line["result"] == "used")
            .unwrap()["waited_us"]
            != 0
    };
    let is_warm = || {
        pair.curl().succeeded();
        !waited(&pair.alice) && !waited(&pair.bob)
    };
    until("lookahead is warm", || (0..5).all(|_| is_warm()));
}

fn assert_both_ends_used_the_same_keys_once(pair: &Pair) {
    let keys = pair.bob.used_keys();
    assert_eq!(keys.iter().collect::<HashSet<_>>().len(), keys.len());
    assert_eq!(pair.alice.used_keys(), keys);
}

#[test]
fn workers_and_one_shot_clients_share_one_pool_whose_keys_add_up() {
    let lab = Lab::default();
    let pair = Pair::start(&lab, |host| host);
    warm_up(&pair);
    assert_both_ends_used_the_same_keys_once(&pair);
    for (agent, host) in [
        (&pair.alice_agent, &pair.alice),
        (&pair.bob_agent, &pair.bob),
    ] {
        let sum = |names: &[&str]| names.iter().map(|name| agent.metric(name, "")).sum::<u64>();
        until("the agent's counts match the KME's", || {
            let keys = host.site.counts().keys;
            [sum(&["keys_drawn_total"]), sum(&["keys_collected_total"])]
                == [keys.drawn, keys.collected]
                && sum(&[
                    "keys_used_total",
                    "keys_expired_total",
                    "keys_lost_total",
                    "keys_held",
                ]) == keys.drawn + keys.collected
                && sum(&["keys_held"]) == sum(&["pool_keys"])
        });
        assert_eq!(
            agent.metric("key_exchanges_total", "result=\"derived\""),
            host.used_keys().len() as u64
        );
    }

    // Keys that were still pooled get their line too.
    pair.bob_agent.stop().succeeded();
    assert_eq!(
        pair.bob.audit().len() as u64,
        pair.bob.site.counts().keys.drawn
    );
    assert!(!pair.bob.file("sock").exists());
}

#[test]
fn providers_read_no_credential() {
    let lab = Lab::default();
    let pair = Pair::start(&lab, |host| host);
    for site in lab.sites() {
        [site.key(), site.cert()]
            .iter()
            .for_each(|path| fs::remove_file(path).unwrap());
    }
    let only_the_socket = format!("[agent]\nsocket = {:?}\n", pair.alice.file("sock"));
    let client = lab.host("alice").groups(TRIPLE).edit(|_| only_the_socket);
    run(&mut client.curl(Nginx::start(&pair.bob, 1).port)).succeeded();
    assert_eq!(lab.keys(), (1, 1));
}

#[test]
fn both_flows_and_both_apis_work_through_agents() {
    for (api, flow, group) in [
        (Api::Etsi014, "server", PAPER),
        (Api::Etsi014, "client", TRIPLE),
        (Api::Etsi004, "client", PAPER),
    ] {
        let (lab, openssl) = (Lab::new(Spec::default().api(api)), OpenSsl::system());
        let [alice, bob] =
            ["alice", "bob"].map(|name| lab.host(name).flow(flow).groups(group).with_agent(""));
        let _agents = [&alice, &bob].map(Agent::start);
        openssl
            .fetch(&alice, openssl.server(&bob, &[]).port, &[])
            .succeeded();
        assert_eq!(lab.keys(), (1, 1));
    }
}

#[test]
fn differing_keys_fail_through_warm_agents() {
    let lab = Lab::default();
    let pair = Pair::start(&lab, |host| host);
    warm_up(&pair);
    lab.site("alice").inject(Fault::DifferentKeys);
    until("the good keys are used up", || !pair.fetches());
    pair.curl()
        .failed()
        .says("the two KMEs gave different keys");
    assert_eq!(
        pair.alice_agent
            .metric("key_exchanges_total", "key_mismatch"),
        2
    );
}

#[test]
fn reloads_of_agents_and_nginx_drop_no_handshake_and_no_key() {
    let lab = Lab::default();
    let pair = Pair::start(&lab, |host| host);
    let reloading = AtomicBool::new(true);
    thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| {
                until("the reloads are done", || {
                    pair.curl().succeeded();
                    !reloading.load(Ordering::Relaxed)
                })
            });
        }
        for _ in 0..3 {
            let done = pair.alice.used_keys().len();
            until("more handshakes are made", || {
                pair.alice.used_keys().len() > done + 8
            });
            pair.alice_agent.reload();
            pair.bob_agent.reload();
        }
        reloading.store(false, Ordering::Relaxed);
    });
    // nginx itself may close a connection that has not sent its request yet, so this comes after.
    pair.nginx.reload();
    pair.curl().succeeded();
    assert_both_ends_used_the_same_keys_once(&pair);
    assert_eq!(
        [&pair.alice_agent, &pair.bob_agent].map(|agent| agent.metric("keys_lost_total", "")),
        [0, 0]
    );
}

#[test]
fn while_an_agent_is_down_handshakes_say_so_and_then_providers_reconnect() {
    let lab = Lab::default();
    let mut pair = Pair::start(&lab, |host| host);
    warm_up(&pair);
    pair.bob_agent.signal(Signal::SIGKILL);
    until("the agent is gone", || !pair.bob_agent.is_running());
    pair.curl().failed();
    pair.nginx.wait_for("the qkdkem agent is not answering");
    pair.bob_agent = Agent::start(&pair.bob);
    warm_up(&pair);

    pair.alice_agent.signal(Signal::SIGKILL);
    until("the agent is gone", || !pair.alice_agent.is_running());
    pair.curl()
        .failed()
        .says("the qkdkem agent is not answering");
    pair.alice_agent = Agent::start(&pair.alice);
    warm_up(&pair);
    assert_both_ends_used_the_same_keys_once(&pair);
}

#[test]
fn a_second_agent_leaves_the_first_alone() {
    let lab = Lab::default();
    let pair = Pair::start(&lab, |host| host);
    run(qkdkem()
        .args(["agent", "--config"])
        .arg(pair.bob.settings()))
    .failed()
    .says("another agent is there");
    pair.curl().succeeded();
}

#[test]
fn each_end_of_the_socket_checks_the_other() {
    if !have(is_root(), "root, to run programs as another user") {
        return;
    }
    let (lab, openssl) = (Lab::default(), OpenSsl::system());
    let alice = lab.host("alice");
    let bob = lab.host("bob").with_agent("users = []");
    let (agent, nginx) = (Agent::start(&bob), Nginx::start(&bob, 1));
    openssl.fetch(&alice, nginx.port, &[]).failed();
    nginx.wait_for("uid 65534 may not use the agent");
    let bob = bob.edit(|settings| settings.replace("users = []", "users = [\"65534\"]"));
    agent.reload();
    openssl.fetch(&alice, nginx.port, &[]).succeeded();
    agent.stop();

    // Now the agent is `nobody`, and the provider root.
    let program = bob.file("bin");
    fs::copy(qkdkem().get_program(), &program).unwrap();
    for (path, mode) in [
        (bob.site.dir().into(), 0o777),
        (bob.site.key(), 0o644),
        (bob.file("jsonl"), 0o666),
    ] {
        fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
    }
    let _agent = {
        // A shell, since another test's fork may still hold the new file open for writing.
        let mut command = Command::new("sh");
        command.args([
            "-c",
            "until \"$0\" --version; do sleep 0.1; done; exec \"$0\" agent --config \"$1\"",
        ]);
        let agent = Process::spawn(command.arg(&program).arg(bob.settings()).uid(NOBODY));
        agent.wait_for("listening on");
        agent
    };
    let server = openssl.server(&bob, &[]);
    openssl.fetch(&alice, server.port, &[]).failed();
    server.wait_for("belongs to uid 65534, which is not trusted");
    let server = openssl.server(&bob.with("user = \"nobody\""), &[]);
    openssl.fetch(&alice, server.port, &[]).succeeded();
    assert_eq!(lab.keys(), (2, 2));
}

#[test]
fn metrics_alerts_status_and_the_docs_agree() {
    let lab = Lab::default();
    let pair = Pair::start(&lab, |host| host);
    // Some metrics exist only with this section.
    pair.bob.clone().expanding("1s");
    pair.bob_agent.reload();
    lab.site("bob").inject(Fault::Empty);
    pair.curl().failed();
    lab.site("bob").clear_all();
    until("the KME serves again", || pair.fetches());
    until("the stock is known", || {
        pair.bob_agent.metric("kme_max_keys", "") > 0
    });

    let tunnel = qkdkem_supply::agent::TunnelReport {
        peer: "alice".into(),
        name: "wg0".into(),
        due: 0,
        expiry: 0,
    };
    let settings = qkdkem_supply::Settings::load(&pair.bob.settings());
    tunnel.send(&settings.unwrap()).unwrap();
    let page = pair.bob_agent.metrics();
    assert!(page.contains("\nqkdkem_kme_up 1\n") && !page.contains("kme="));
    Process::spawn_with_input(
        Command::new("promtool").args(["check", "metrics"]),
        page.as_bytes(),
    )
    .wait()
    .succeeded();
    let names = |text: &str| -> HashSet<String> {
        let words = text
            .split(|c: char| !c.is_ascii_alphanumeric() && c != '_')
            .filter(|word| word.starts_with("qkdkem_"));
        words
            .map(|name| {
                ["_bucket", "_sum", "_count"]
                    .iter()
                    .fold(name, |name, end| name.trim_end_matches(end))
                    .into()
            })
            .collect()
    };
    let file = |path| fs::read_to_string(root().join(path)).unwrap();
    assert_eq!(names(&page), names(&file("docs/operating.md")));
    assert!(names(&file("packaging/prometheus/alerts.yml")).is_subset(&names(&page)));
    run(Command::new("promtool")
        .args(["test", "rules"])
        .arg(root().join("packaging/prometheus/alerts.test.yml")))
    .succeeded();

    let status = run(qkdkem()
        .args(["status", "--config"])
        .arg(pair.bob.settings()));
    status
        .succeeded()
        .says(": up")
        .says("cert on ")
        .says("kme_empty")
        .says(" of 1000000");
    let row = [
        TRIPLE,
        "server",
        "server",
        "alice",
        "derived",
        &pair.bob.used_keys().len().to_string(),
    ];
    assert!(
        status
            .text
            .lines()
            .any(|line| line.split_whitespace().eq(row)),
        "{}",
        status.text
    );
}
