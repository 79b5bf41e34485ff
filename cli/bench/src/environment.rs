//! The record of versions and hardware.

use std::process::Command;
use std::time::SystemTime;
use std::{fs, thread};

use serde_json::{Value, json};

use crate::run::Run;

/// The processor features that the KEMs have code for.
const FEATURES: [&str; 8] = [
    "adx", "aes", "asimd", "avx2", "avx512f", "bmi2", "sha3", "sha_ni",
];

pub(crate) fn record(run: &Run) -> Value {
    let flags =
        field("/proc/cpuinfo", "flags", ':').or_else(|| field("/proc/cpuinfo", "Features", ':'));
    let has = |feature: &&str| {
        flags
            .iter()
            .flat_map(|it| it.split(' '))
            .any(|it| it == *feature)
    };
    let mut record = json!({
        "started": humantime::format_rfc3339_seconds(SystemTime::now()).to_string(),
        "qkdkem": env!("CARGO_PKG_VERSION"),
        "build": if cfg!(debug_assertions) { "debug" } else { "release" },
        "mode": if run.args.quick { "quick" } else { "full" },
        "kmes": if run.has_own_kmes() { "the user's" } else { "simulated" },
        "certificate": run.certificate.name,
        "libssl": openssl::version::version(),
        "cpu": field("/proc/cpuinfo", "model name", ':'),
        "cpu_features": FEATURES.into_iter().filter(has).collect::<Vec<_>>().join(" "),
        "virtual_machine": has(&"hypervisor"),
        "cores": thread::available_parallelism().ok(),
        "memory": field("/proc/meminfo", "MemTotal", ':'),
        "load_at_start": fs::read_to_string("/proc/loadavg").ok().and_then(|it| Some(it.split_once(' ')?.0.to_owned())),
        "system": field("/etc/os-release", "PRETTY_NAME", '='),
        "kernel": first_line("uname", "-srm"),
        "module": run.args.module,
        "reference": run.args.reference,
        "reference_client_flow": run.args.reference_client_flow,
    });
    for (program, option) in [("openssl", "version"), ("nginx", "-v"), ("curl", "-V")] {
        record[program] = first_line(program, option).into();
    }
    record
}

fn field(path: &str, name: &str, separator: char) -> Option<String> {
    let text = fs::read_to_string(path).ok()?;
    let mut fields = text.lines().filter_map(|line| line.split_once(separator));
    let (_, value) = fields.find(|(key, _)| key.trim() == name)?;
    Some(value.trim().trim_matches('"').into())
}

fn first_line(program: &str, option: &str) -> Option<String> {
    let output = Command::new(program).arg(option).output().ok()?;
    let text = String::from_utf8([output.stdout, output.stderr].concat()).ok()?;
    text.lines().next().map(String::from)
}
