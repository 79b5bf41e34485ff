//! `qkdkem sim` and `qkdkem demo`.

use std::fs;
use std::path::Path;
use std::process::Command;

use nix::sys::signal::Signal;
use qkdkem_tests::*;
use serde_json::{Value, json};

fn sim(dir: &Path, args: &[&str]) -> Command {
    let mut command = qkdkem();
    command.args(["sim", "--dir"]).arg(dir).args(args);
    command
}

#[test]
fn the_written_files_make_a_handshake_and_the_network_can_be_changed() {
    let temporary = tempfile::tempdir().unwrap();
    // Too long for a socket's address, and with characters that mean something in openssl.cnf.
    let dir = temporary
        .path()
        .join("a $b #c ".to_owned() + &"d".repeat(110));
    let file = temporary.path().join("network.toml");
    let sites =
        ["paris", "lyon", "nice"].map(|name| format!("[[site]]\r\nsae_id = \"{name}\"\r\n"));
    fs::write(&file, format!("\u{feff}store = 50\r\n{}", sites.concat())).unwrap();
    let network = Process::spawn(sim(&dir, &["--network"]).arg(&file));
    network.wait_for("Ready");

    let openssl = |site: &str, args: &str| {
        let mut command = Command::new("openssl");
        command.env("OPENSSL_CONF", dir.join(site).join("openssl.cnf"));
        command.current_dir(dir.join(site)).args(args.split(' '));
        command
    };
    let serve = "s_server -www -accept 127.0.0.1:0 -cert server.pem -key server.key";
    let server = Server::start(&mut openssl("nice", serve));
    let connect = format!(
        "s_client -CAfile ca.pem -verify_return_error -connect 127.0.0.1:{}",
        server.port
    );
    run(&mut openssl("lyon", &connect)).succeeded();
    let counts = run(&mut sim(&dir, &["counts", "--json"]));
    let counts: Value = serde_json::from_str(&counts.succeeded().text).unwrap();
    assert_eq!(
        [
            &counts["kmes"]["nice"]["drawn"],
            &counts["kmes"]["lyon"]["collected"]
        ],
        [1, 1]
    );

    run(&mut sim(&dir, &["inject", "lyon", "different-keys"])).succeeded();
    run(&mut sim(&dir, &["counts"]))
        .says("different-keys")
        .says("lyon - nice");
    run(&mut openssl("lyon", &connect))
        .failed()
        .says("different keys");
    run(&mut sim(&dir, &["clear", "lyon"])).succeeded();
    run(&mut openssl("lyon", &connect)).succeeded();

    run(&mut sim(&dir, &["restart", "rome"]))
        .failed()
        .says("paris, lyon, nice");
    run(&mut sim(&dir, &[]))
        .failed()
        .says("a simulator is running");
    network.signal(Signal::SIGTERM);
    network.wait().succeeded();
    run(&mut sim(&dir, &["counts"]))
        .failed()
        .says("is `qkdkem sim` running");
    Process::spawn(&mut sim(&dir, &[])).wait_for("Ready");
}

#[test]
fn limits_and_lasting_faults_can_be_set_and_read() {
    let temporary = tempfile::tempdir().unwrap();
    let [dir, file] = ["network", "network.toml"].map(|name| temporary.path().join(name));
    fs::write(&file, "[limits]\ncalls = 1\nproxy-calls-per-second = 10").unwrap();
    let network = Process::spawn(sim(&dir, &["--network"]).arg(&file));
    network.wait_for("Ready");
    let tell = |line: &str| run(&mut sim(&dir, &Vec::from_iter(line.split(' '))));
    let traffic = |site: &str, field: &str| {
        let counts: Value = serde_json::from_str(&tell("counts --json").succeeded().text).unwrap();
        counts["kmes"][site][field].clone()
    };

    for line in [
        "limit bob calls",
        "limit bob connections 2",
        "inject bob hangs-on-link=alice",
        "inject bob bad-gateway",
        "inject bob any-peer",
        "clear bob any-peer",
    ] {
        tell(line).succeeded();
    }
    assert_eq!(
        traffic("alice", "limits"),
        json!({ "calls": 1, "proxy-calls-per-second": 10 })
    );
    tell("counts")
        .says("proxy-calls-per-second 10, connections 2")
        .says("hangs-on-link=alice, bad-gateway\n");
    tell("clear bob").succeeded();
    assert_eq!(traffic("bob", "faults"), json!([]));

    let mut draw = Command::new("curl");
    draw.current_dir(dir.join("alice"))
        .args("-q -sS --fail --cacert ca.pem --cert sae.pem --key sae.key".split(' '));
    run(draw.arg(network.wait_for("KME           ") + "/api/v1/keys/bob/enc_keys")).succeeded();
    tell("forget bob").succeeded();
    tell("counts --json").says("\"forgotten\": 1");
    assert_eq!(traffic("alice", "peak_calls"), 1);

    tell("faults").says("hangs-on-link-keys=PEER");
    tell("inject bob hangs-on-link")
        .failed()
        .says("no such fault");
    tell("inject bob bad-gateway --times 1")
        .failed()
        .says("until it is cleared");
    tell("limit bob speed 1")
        .failed()
        .says("possible values: calls, calls-per-second,");
}

#[test]
fn mistakes_are_named_and_overwrite_nothing() {
    let dir = tempfile::tempdir().unwrap();
    let (file, network) = (dir.path().join("ca.pem"), dir.path().join("network"));
    for (text, cause) in [
        ("stor = 5", "unknown field `stor`"),
        ("request_delay = \"100\"", "like \"100ms\""),
        ("keys_per_second = -1", "zero or more"),
        ("[limits]\ncals = 1", "calls-per-second"),
        ("[limits]\ncalls = -1", "line 2"),
        ("profile = \"other\"", "cerberis-xgr"),
        ("[[site]]\nsae_id = \"a\"", "at least two"),
        (
            "[[site]]\nsae_id = \"a\"\n[[site]]\nsae_id = \"a\"",
            "two sites have",
        ),
    ] {
        fs::write(&file, text).unwrap();
        run(sim(&network, &["--network"]).arg(&file))
            .failed()
            .says("ca.pem")
            .says(cause);
    }
    let before = fs::read(&file).unwrap();
    run(&mut sim(dir.path(), &[]))
        .failed()
        .says("not the simulator's");
    assert_eq!(
        (fs::read(&file).unwrap(), network.exists()),
        (before, false)
    );
}

#[test]
fn the_command_describes_every_fault_and_limit() {
    let dir = tempfile::tempdir().unwrap();
    let faults = run(&mut sim(dir.path(), &["faults"]));
    for fault in Fault::all("PEER") {
        faults.says(&fault.to_string()).says(fault.description());
    }
    let help = run(&mut sim(dir.path(), &["limit", "--help"]));
    for limit in Limit::all() {
        help.says(&format!("- {limit}:"));
    }
}

#[test]
fn the_demo_shows_one_key_at_both_ends_then_a_failure_and_leaves_nothing() {
    for openssl in OpenSsl::all() {
        let temporary = tempfile::tempdir().unwrap();
        let mut demo = qkdkem();
        demo.args(["demo", "--openssl"])
            .arg(openssl.program("openssl"));
        let demo = Process::spawn(demo.env("TMPDIR", temporary.path()));
        until("the demo ends", || !demo.is_running());
        // Checked before `wait`, which would end whatever is left of its process group.
        let left = fs::read_dir("/proc")
            .unwrap()
            .flatten()
            .filter_map(|entry| {
                fs::read_link(entry.path().join("cwd"))
                    .ok()
                    .filter(|cwd| cwd.starts_with(&temporary))
            });
        assert_eq!(
            (left.count(), temporary.path().read_dir().unwrap().count()),
            (0, 0)
        );

        let output = demo.wait();
        output
            .succeeded()
            .says(PAPER)
            .says("1 drawn, 1 collected")
            .says("bad record mac");
        let words = output.text.split_whitespace();
        let ids: Vec<_> = words.filter(|word| word.len() == 36).collect();
        assert!(matches!(ids[..], [bob, alice] if bob == alice), "{ids:?}");
        assert!(output.text.lines().count() < 24);
    }
}
