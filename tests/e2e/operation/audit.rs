//! `qkdkem audit`, on the logs of real handshakes and on what can go wrong with them.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use qkdkem_tests::*;
use serde_json::{Value, json};
use tempfile::TempDir;

/// The report. Its verdict must be the exit status.
#[track_caller]
fn audit(logs: &[&Path], flags: &[&str]) -> Value {
    let output = run(qkdkem().args(["audit", "--json"]).args(flags).args(logs));
    let report: Value = output.text.parse().expect(&output.text);
    assert_eq!(output.status.code(), Some((report["ok"] == false).into()));
    report
}

/// The kind of each failure or note, and its line.
fn found(report: &Value, list: &str) -> Value {
    let mut found = Vec::new();
    for group in report[list].as_array().unwrap() {
        let first = group["first"].as_array().unwrap().iter();
        found.extend(first.map(|it| json!([group["kind"], it["line"]])));
    }
    found.into()
}

/// Some fields of each row.
fn rows(report: &Value, fields: &str) -> Value {
    let row = |row: &Value| Value::from_iter(fields.split(' ').map(|it| row[it].clone()));
    report["rows"].as_array().unwrap().iter().map(row).collect()
}

#[track_caller]
fn fetch(pair: &Pair, count: usize) {
    for _ in 0..count {
        pair.curl().succeeded();
    }
}

struct Scratch(TempDir);

impl Scratch {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn log(&self, name: &str, lines: &[String]) -> PathBuf {
        let path = self.0.path().join(name);
        fs::write(&path, lines.concat()).unwrap();
        path
    }
}

fn lines(log: &Path) -> Vec<String> {
    let text = fs::read_to_string(log).unwrap();
    text.split_inclusive('\n').map(String::from).collect()
}

/// Gives a line the hash that the manual defines, as a forger would.
fn rehash(line: &str) -> String {
    let (covered, _) = line.rsplit_once(",\"hash\"").unwrap();
    let sum = Process::spawn_with_input(&mut Command::new("sha256sum"), covered.as_bytes());
    format!("{covered},\"hash\":\"{}\"}}\n", &sum.wait().text[..32])
}

/// A line as version 0.2 wrote it, at noon on a day in 2026.
fn released(day: &str, peer: &str, key: u8, origin: &str, result: &str) -> String {
    format!(
        "{{\"version\":1,\"time\":\"2026-{day}T12:00:00.000000Z\",\"peer\":\"{peer}\",\"key_id\":\
         \"5f0c2a4e-8d1b-4c7a-9e55-0b6f3d2a91{key:02x}\",\"origin\":\"{origin}\",\"group\":null,\
         \"result\":\"{result}\",\"waited_us\":null}}\n"
    )
}

#[test]
fn two_sites_rotated_logs_add_up_to_the_kmes_keys() {
    let lab = Lab::default();
    let pair = Pair::start(&lab, |it| it);
    let [alice, bob] = [&pair.alice, &pair.bob].map(|it| it.file("jsonl"));
    let rotated = ["jsonl.2", "jsonl.1"].map(|name| {
        fetch(&pair, 4);
        fs::rename(&bob, pair.bob.file(name)).unwrap();
        pair.bob.file(name)
    });
    fetch(&pair, 4);
    run(Command::new("gzip").arg(&rotated[0])).succeeded();
    let oldest = pair.bob.file("jsonl.2.gz");
    assert!(is_served(pair.nginx.port, "alice", None));
    pair.curl().succeeded();

    let sites = [pair.bob.site.dir(), &alice];
    let live = audit(&sites, &[]);
    assert_eq!(found(&live, "failures"), json!([]));
    assert_eq!(live["open_runs"][1]["is_running"], true);
    assert_eq!(audit(&[&bob], &[])["ok"], true);

    pair.alice_agent.stop().succeeded();
    pair.bob_agent.stop().succeeded();
    let report = audit(&sites, &["--period", "all"]);
    assert_eq!(report["notes"][0]["kind"], "unfinished");
    assert_eq!(
        json!([report["ok"], report["open_runs"]]),
        json!([true, []])
    );
    assert_eq!(
        rows(&report, "site peer handshakes both_ends fresh"),
        json!([["alice", "bob", 13, 13, 13], ["bob", "alice", 14, 13, 14]])
    );
    let wasted = ["expired", "lost"].map(|it| report["rows"][1][it].as_u64().unwrap());
    assert_eq!(14 + wasted[0] + wasted[1], lab.keys().0);

    let without_the_middle = audit(&[&bob, &oldest], &[]);
    assert_eq!(
        found(&without_the_middle, "failures"),
        json!([["missing", 2]])
    );
    let bytes = fs::read(&oldest).unwrap();
    fs::write(&oldest, &bytes[..bytes.len() - 40]).unwrap();
    run(qkdkem().arg("audit").args(sites))
        .failed()
        .says("the file is damaged");
}

#[test]
fn each_change_to_a_log_is_found_where_it_is() {
    let (lab, scratch) = (Lab::default(), Scratch::new());
    let pair = Pair::start(&lab, Host::without_pool);
    fetch(&pair, 4);
    pair.bob_agent.stop().succeeded();
    // A start, four keys and a stop.
    let good = lines(&pair.bob.file("jsonl"));
    assert_eq!((good.len(), rehash(&good[2])), (6, good[2].clone()));

    let check = |change: &dyn Fn(&mut Vec<String>), failures: Value| {
        let mut lines = good.clone();
        change(&mut lines);
        let report = audit(&[&scratch.log("log", &lines)], &[]);
        assert_eq!(found(&report, "failures"), failures);
        report
    };
    let renamed = good[2].replace("nginx", "other");
    check(&|_| (), json!([]));
    check(&|it| it[2] = it[2].replace('\n', "\r\n"), json!([]));
    check(&|it| it[2] = renamed.clone(), json!([["altered", 3]]));
    check(&|it| it[2] = rehash(&renamed), json!([["altered", 4]]));
    let unchained = format!("{}}}\n", good[2].split_once(",\"run\"").unwrap().0);
    check(&|it| *it = vec![unchained.clone()], json!([["altered", 1]]));
    check(&|it| it.swap(2, 3), json!([["altered", 3]]));
    check(&|it| drop(it.remove(2)), json!([["missing", 3]]));
    check(&|it| drop(it.drain(..2)), json!([["missing", 1]]));
    check(&|it| it.truncate(4), json!([["unclean_stop", 4]]));
    let twice = json!([["used_twice", 4], ["repeated", 4]]);
    check(&|it| it.insert(3, it[2].clone()), twice);
    for rubbish in ["rubbish\n".into(), "x".repeat(100_000) + "\n"] {
        let unreadable = json!([["unreadable", 2]]);
        check(&|it| it.insert(1, rubbish.clone()), unreadable);
    }

    let torn = check(&|it| it.push(it[2][..100].into()), json!([]));
    assert_eq!(found(&torn, "notes"), json!([["torn", 7]]));
    assert_eq!(rows(&torn, "handshakes"), json!([[4]]));
}

#[test]
fn a_killed_agent_is_found_on_its_host_at_once_and_elsewhere_by_its_successor() {
    let (lab, scratch) = (Lab::default(), Scratch::new());
    let bob = lab.host("bob").with_agent("");
    let log = bob.file("jsonl");
    let start_and_kill = |starts| {
        let _agent = Agent::start(&bob);
        until("the start is marked", || lines(&log).len() == starts);
    };
    // Each run has one line, so this leaves the chains whole.
    let elsewhere = || {
        let moved = |it: &String| rehash(&it.replace("\"machine\":\"", "\"machine\":\"other"));
        let lines = Vec::from_iter(lines(&log).iter().map(moved));
        audit(&[&scratch.log("log", &lines)], &[])
    };
    let first = json!([["unclean_stop", 1]]);
    start_and_kill(1);
    assert_eq!(found(&audit(&[&log], &[]), "failures"), first);
    assert_eq!(elsewhere()["open_runs"][0]["is_running"], false);
    start_and_kill(2);
    assert_eq!(found(&elsewhere(), "failures"), first);
}

#[test]
fn expanded_keys_are_counted_and_held_to_their_limits() {
    let (lab, scratch) = (Lab::default(), Scratch::new());
    let pair = Pair::start(&lab, |it| it.expanding("10m"));
    fetch(&pair, 5);
    let [alice, bob] = [&pair.alice, &pair.bob].map(|it| it.file("jsonl"));
    let report = audit(&[&alice, &bob], &["--peer", "alice", "--period", "all"]);
    let mut ages = Vec::from_iter(pair.bob.final_audit().map(|it| it["key_age_ms"].as_u64()));
    ages.sort();
    assert_eq!(
        rows(
            &report,
            "site both_ends fresh expanded expanded_keys oldest_key_ms"
        ),
        json!([["bob", 5, 0, 5, 1, ages.last()]])
    );
    assert_eq!(report["ok"], true);

    for (from, to, kind) in [
        ("\"max_uses\":1000000", "\"max_uses\":4", "past_limits"),
        ("\"max_age_ms\":600000", "\"max_age_ms\":0", "past_limits"),
        ("\"key_use\":5", "\"key_use\":4", "used_twice"),
    ] {
        let mut lines = lines(&bob);
        let last = lines.len();
        lines[last - 1] = rehash(&lines[last - 1].replace(from, to));
        let report = audit(&[&scratch.log("log", &lines)], &[]);
        assert_eq!(found(&report, "failures"), json!([[kind, last]]));
    }
}

#[test]
fn programs_without_an_agent_share_a_log_and_a_lost_run_shows_at_the_other_end() {
    let (lab, scratch) = (Lab::default(), Scratch::new());
    let [alice, bob] = ["alice", "bob"].map(|it| lab.host(it).without_pool());
    for _ in 0..3 {
        let nginx = Nginx::start(&bob, 1);
        run(&mut alice.curl(nginx.port)).succeeded();
        nginx.stop();
    }
    let [alice, bob] = [alice, bob].map(|it| it.file("jsonl"));
    let report = audit(&[&alice, &bob], &["--period", "all"]);
    assert_eq!(json!([report["ok"], report["lines"]]), json!([true, 18]));
    assert_eq!(rows(&report, "both_ends"), json!([[3], [3]]));

    let mut lines = lines(&bob);
    lines.drain(3..6);
    let report = audit(&[&alice, &scratch.log("bob", &lines)], &[]);
    assert_eq!(found(&report, "failures"), json!([["mismatch", 5]]));
}

#[test]
fn released_logs_are_matched_by_their_keys_and_summed_for_each_period() {
    let scratch = Scratch::new();
    let days = ["01-30", "01-31", "01-31", "02-01"];
    let log = |peer, origin| {
        let line = |(key, day)| released(day, peer, key, origin, "used");
        Vec::from_iter((0..).zip(days).map(line))
    };
    let (at_alice, mut at_bob) = (log("bob", "collected"), log("alice", "drawn"));
    at_bob.push(released("02-01", "carol\\u001b[2J", 9, "drawn", "expired"));
    let alice = scratch.log("alice", &at_alice);
    let bob = [("bob.1", &at_bob[..2]), ("bob", &at_bob[2..])].map(|it| scratch.log(it.0, it.1));
    let logs = [&*alice, &bob[0], &bob[1], &alice];

    let figures = |flags: &str| {
        let report = audit(&logs, &Vec::from_iter(flags.split(' ')));
        assert_eq!(found(&report, "notes")[0][0], "unchained");
        assert_eq!(report["ok"], true);
        rows(&report, "site period handshakes both_ends")
    };
    assert_eq!(
        figures("--peer alice --period month"),
        json!([["bob", "2026-01", 3, 3], ["bob", "2026-02", 1, 1]])
    );
    assert_eq!(
        figures("--peer bob --since 2026-01-30T12:00:01Z --until 2026-01-31"),
        json!([["alice", "2026-01-31", 2, 2]])
    );
    let text = |flags: &[&str]| run(qkdkem().arg("audit").args(flags).args(logs));
    text(&[]).succeeded().says("carol\\u{1b}[2J").says("Passed");
    run(qkdkem().arg("audit").arg(scratch.log("empty", &[]))).says("The logs are empty");
    text(&["--peer", "dave"]).failed().says("check --peer");
    text(&["--since", "1/2/26"])
        .failed()
        .says("like 2026-01-05");

    at_bob[2] = released("01-31", "alice", 0, "drawn", "used").replace("5f0c", "5F0C");
    scratch.log("bob", &at_bob[2..]);
    assert_eq!(
        found(&audit(&logs, &[]), "failures"),
        json!([["used_twice", 1], ["mismatch", 3]])
    );
    assert_eq!(audit(&logs, &["--since", "2026-02-01"])["ok"], true);
}

#[test]
fn a_key_that_one_site_used_in_both_directions_or_with_two_peers_fails() {
    let scratch = Scratch::new();
    for (peer, origin) in [("lyon", "collected"), ("nice", "drawn")] {
        let line = |peer, origin| released("01-30", peer, 1, origin, "used");
        let log = scratch.log("hub", &[line("lyon", "drawn"), line(peer, origin)]);
        let failures = found(&audit(&[&log], &[]), "failures");
        assert_eq!(failures, json!([["used_twice", 2]]), "{peer}");
    }
}

#[test]
fn a_peers_clock_that_runs_ahead_does_not_make_a_mismatch() {
    let scratch = Scratch::new();
    let line = |peer, key, origin, time| {
        released("01-30", peer, key, origin, "used").replace("12:00:00", time)
    };
    let at_hub = [(1, "12:00:20"), (2, "12:05:20")].map(|it| line("lyon", it.0, "drawn", it.1));
    let hub = scratch.log("hub", &at_hub);
    // The hub's log was copied just after the second handshake.
    for (third, is_ok) in [("12:05:05", true), ("12:04:00", false)] {
        let uses = [(1, "12:00:00"), (2, "12:05:00"), (3, third)];
        let lyon = scratch.log("lyon", &uses.map(|it| line("hub", it.0, "collected", it.1)));
        assert_eq!(audit(&[&hub, &lyon], &[])["ok"], is_ok);
    }
}
