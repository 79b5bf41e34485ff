//! The handshake suite: the system's `s_client` and `s_server`, on loopback.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::Instant;

use qkdkem_harness::{Cnf, audit};
use qkdkem_supply::settings::Api;
use serde_json::Value;

use super::Report;
use super::report::Outcome;
use super::site::Site;
use crate::{PAPER, Process, Server, TRIPLE, module, process};

pub(super) fn run([a, b]: &[Site; 2], dir: &Path, report: &mut Report) {
    let mut request = process::command("openssl");
    request.args("req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes".split(' '));
    request.args("-subj /CN=localhost -keyout server.key -out server.pem".split(' '));
    crate::run(request.current_dir(dir)).succeeded();

    // Each group in each flow, and each site as the client. ETSI 004 has only one flow.
    let other_flow = if matches!(a.kme.api, Api::V014(_)) {
        "server"
    } else {
        "client"
    };
    for (group, flow, client, server) in [
        (PAPER, "client", a, b),
        (TRIPLE, "client", b, a),
        (PAPER, other_flow, b, a),
        (TRIPLE, other_flow, a, b),
    ] {
        let test = format!(
            "{group}, {flow} flow, {:?} to {:?}",
            client.sae_id, server.sae_id
        );
        report.record(&test, 1, handshake(group, flow, client, server, dir));
    }
}

fn handshake(group: &str, flow: &str, client: &Site, server: &Site, dir: &Path) -> Outcome {
    let openssl = |site: &Site, arguments: &str| -> Command {
        fs::write(site.file("jsonl"), "").unwrap();
        let cnf = Cnf {
            module: Some(&module()),
            settings: Some(&site.write_settings(flow)),
        };
        fs::write(site.file("cnf"), cnf.unguarded(group).unwrap()).unwrap();
        let mut command = process::command("openssl");
        command
            .args(arguments.split(' '))
            .env("OPENSSL_CONF", site.file("cnf"))
            .current_dir(dir);
        command
    };
    let serve = "s_server -www -naccept 1 -accept 127.0.0.1:0 -cert server.pem -key server.key";
    let running = Server::start(&mut openssl(server, serve));
    let mut fetch = openssl(
        client,
        &format!("s_client -quiet -connect 127.0.0.1:{}", running.port),
    );
    let started = Instant::now();
    let fetched = Process::spawn_with_input(&mut fetch, b"GET / HTTP/1.0\r\n\r\n").wait();
    let took = started.elapsed();
    // It ends by itself after one connection, and so closes its key stream.
    let served = running.process.wait();

    if !fetched.text.contains(" 200 ") {
        let both = [fetched.text, served.text].join("\n");
        let errors: Vec<_> = both
            .lines()
            .filter(|line| line.contains("error:"))
            .take(4)
            .collect();
        return Err(format!("no page came: {}", errors.join(" / ")));
    }
    match (used_key(client), used_key(server)) {
        (Some(ours), Some(theirs)) if ours.eq_ignore_ascii_case(&theirs) => {
            Ok(format!("both ends used {ours}; {} ms", took.as_millis()))
        }
        ids => Err(format!(
            "the audit logs do not show one shared key: {ids:?}"
        )),
    }
}

/// The ID in the site's audit log, if that has exactly one entry and the key was used.
fn used_key(site: &Site) -> Option<String> {
    let entries = audit::final_entries::<Value>(&site.file("jsonl")).ok()?;
    match &Vec::from_iter(entries)[..] {
        [Ok(entry)] if entry["result"] == "used" => Some(entry["key_id"].as_str()?.to_owned()),
        _ => None,
    }
}
