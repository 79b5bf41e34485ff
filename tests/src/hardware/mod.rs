//! The tests that `make test-hardware` runs against two real KMEs, with few keys.
//!
//! Nothing here uses the simulator. All that it knows of a site is in that site's settings file.

mod client;
mod handshakes;
mod report;
mod site;

use std::path::Path;

use serde_json::Value;

pub use self::report::{MAX_KEYS, Report};
use self::site::Site;
use crate::{module, qkdkem};

/// Runs everything against the KMEs that the two settings files name.
pub fn run(a: &Path, b: &Path) -> Report {
    let mut report = Report::new();
    let dir = tempfile::tempdir().unwrap();
    let sites = match Site::pair(a, b, dir.path()) {
        Ok(sites) => sites,
        Err(error) => {
            report.record("settings", 0, Err(error));
            return report;
        }
    };
    // If the doctor finds a fault, the other tests would fail too and only waste keys.
    if doctor(&sites, &mut report) {
        client::run(&sites, &mut report);
        handshakes::run(&sites, dir.path(), &mut report);
    }
    report
}

fn doctor([a, b]: &[Site; 2], report: &mut Report) -> bool {
    let mut command = qkdkem();
    command
        .args(["doctor", "--json", "--spend-keys", "--module"])
        .arg(module());
    command.arg("--config").arg(a.write_settings("client"));
    command.arg("--peer-config").arg(b.write_settings("client"));
    let output = command.output().unwrap();
    let Ok(findings) = serde_json::from_slice::<Value>(&output.stdout) else {
        report.record(
            "doctor",
            0,
            Err(String::from_utf8_lossy(&output.stderr).into()),
        );
        return false;
    };

    let mut text = String::new();
    for finding in findings["checks"].as_array().into_iter().flatten() {
        let field = |name: &str| finding[name].as_str().unwrap_or_default();
        text += &format!(
            "{:<7} {}: {}\n",
            field("verdict"),
            field("check"),
            field("message")
        );
        if !field("fix").is_empty() {
            text += &format!("        fix: {}\n", field("fix"));
        }
    }
    report.attach("Doctor", text);
    let summary = format!(
        "failures: {}, warnings: {}; see below",
        findings["failures"], findings["warnings"]
    );
    let spent = findings["keys_spent"].as_u64().unwrap_or_default() as usize;
    let passed = output.status.success();
    report.record(
        "doctor",
        spent,
        if passed { Ok(summary) } else { Err(summary) },
    );
    passed
}
