//! What scripts and dashboards rely on: subcommands, flags, `qkdkem status` and metrics.

use std::collections::BTreeSet;

use qkdkem_tests::*;
use serde_json::Value;

use crate::both_ways;

#[test]
fn every_subcommand_flag_and_choice_is_still_there() {
    let Some(old) = Version::released() else {
        return;
    };
    let [old, new] = [old, Version::current()].map(|version| usage(&version, ""));
    // The walk must see each kind of entry, or it would pass by finding nothing.
    for entry in [
        "sim counts",
        "init --force",
        "init --url",
        "init --policy prefer",
    ] {
        assert!(old.contains(entry), "{entry} is not in {old:#?}");
    }
    assert_none_missing(&old, &new);
}

#[test]
fn every_metric_is_still_served_with_its_type_and_labels() {
    let Some(old) = Version::released() else {
        return;
    };
    let [old, new] = [old, Version::current()].map(|version| metrics(&version));
    let families = old.iter().filter(|line| line.starts_with("# TYPE"));
    assert_eq!(families.count(), 22, "the release has more than {old:#?}");
    assert_none_missing(&old, &new);
}

#[test]
fn status_reads_the_other_versions_agent() {
    for [command, agent] in both_ways() {
        let lab = Lab::default();
        let (bob, _agent) = busy_agent(&agent, &lab);
        let status = |flags: &[&str]| {
            let mut status = command.qkdkem();
            run(status
                .args(["status", "--config"])
                .arg(bob.settings())
                .args(flags))
        };
        status(&[])
            .succeeded()
            .says(": up")
            .says("derived")
            .says("kme_empty")
            .says(" of 1000000");
        let json: Value = serde_json::from_str(&status(&["--json"]).succeeded().text).unwrap();
        assert_eq!(json["sae_id"], "bob");
        let is_used = |it: &&Value| it["name"] == "qkdkem_keys_used_total";
        let used = json["samples"]
            .as_array()
            .unwrap()
            .iter()
            .find(is_used)
            .unwrap();
        assert_eq!(
            (&used["labels"]["peer"], &used["value"]),
            (&"alice".into(), &1.0.into())
        );
    }
}

#[track_caller]
fn assert_none_missing(old: &BTreeSet<String>, new: &BTreeSet<String>) {
    let missing = Vec::from_iter(old.difference(new));
    assert!(missing.is_empty(), "only the release has {missing:#?}");
}

/// Each subcommand, flag, alias and choice of value that the help lists under `path`.
fn usage(version: &Version, path: &str) -> BTreeSet<String> {
    let help = run(version.qkdkem().args(path.split_whitespace()).arg("-h"));
    let (mut found, mut heading, mut entry) = (BTreeSet::new(), "", String::new());
    let under_path = |word: &str| format!("{path} {word}").trim().to_owned();
    for line in help.succeeded().text.lines() {
        if !line.starts_with(' ') {
            heading = line;
            continue;
        }
        // A description follows two spaces, or is indented further on a line of its own.
        if !line.starts_with("        ") {
            let names = line.trim().split("  ").next().unwrap().split([',', ' ']);
            for name in names.filter(|name| name.starts_with('-')) {
                entry = under_path(name);
                found.insert(entry.clone());
            }
            match (heading, line.split_whitespace().next()) {
                ("Commands:", Some(name)) if name != "help" => {
                    found.insert(under_path(name));
                    found.extend(usage(version, &under_path(name)));
                }
                ("Arguments:", _) => entry = path.to_owned(),
                _ => {}
            }
        }
        let list = |start| {
            let lists = line.split(start).skip(1);
            lists.flat_map(|rest| rest.split(']').next().unwrap().split(", "))
        };
        found.extend(list("[alias: ").chain(list("[aliases: ")).map(under_path));
        found.extend(list("[possible values: ").map(|value| format!("{entry} {value}")));
    }
    found
}

/// An agent at bob that has had a success and a failure, and so has a sample of every metric.
fn busy_agent(version: &Version, lab: &Lab) -> (Host, Agent) {
    let (alice, openssl) = (lab.host("alice"), OpenSsl::system());
    let bob = lab.host_on(version, "bob").with_agent("");
    let (agent, server) = (
        Agent::start_with(&mut version.qkdkem(), &bob),
        openssl.server(&bob, &[]),
    );
    openssl.fetch(&alice, server.port, &[]).succeeded();
    until("qkdkem_kme_max_keys is known", || {
        agent.metric("kme_max_keys", "") > 0
    });
    bob.site.inject(Fault::Empty);
    openssl.fetch(&alice, server.port, &[]).failed();
    (bob, agent)
}

/// Each metric's `# TYPE` line, and each sample's name with the names of its labels.
fn metrics(version: &Version) -> BTreeSet<String> {
    let page = busy_agent(version, &Lab::default()).1.metrics();
    let shape = |line: &str| {
        if line.starts_with("# TYPE") {
            return line.to_owned();
        }
        let mut words = line.split(['{', ',', ' ']);
        let name = words.next().unwrap();
        let labels: BTreeSet<_> = words.filter_map(|it| Some(it.split_once('=')?.0)).collect();
        format!("{name} {labels:?}")
    };
    page.lines()
        .filter(|line| !line.starts_with("# HELP"))
        .map(shape)
        .collect()
}
