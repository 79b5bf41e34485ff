//! Whether the module loads in this machine's OpenSSL.

use std::ffi::OsStr;
use std::path::Path;

use qkdkem_harness::module::usual_places;

use super::report::{Problem, Report};
use super::trial;
use crate::table::counted;

pub(super) fn examine(named: Option<&Path>, report: &mut Report) {
    report.section("OpenSSL");
    let version = match openssl(["version"]) {
        Ok(version) => version,
        Err(cause) => {
            return report.warn(
                "openssl",
                cause,
                "install the openssl program, so that the module can be tried",
            );
        }
    };
    let version = version.split(" (").next().unwrap_or_default().trim();
    if !has_providers(version) {
        return report.fail(
            "openssl",
            format!("{version} cannot load providers"),
            "use OpenSSL 3.0 or later",
        );
    }
    report.ok("openssl", version);

    let places = named.map_or_else(usual_places, |path| vec![path.to_owned()]);
    let found = Vec::from_iter(places.iter().filter_map(|path| path.canonicalize().ok()));
    if found.is_empty() {
        let places = Vec::from_iter(places.iter().map(|path| path.display().to_string()));
        let cause = format!("there is no module at {}", places.join(" or "));
        if named.is_some() {
            let fix = "build it with `cargo build --release --workspace`, or name it with --module";
            report.fail("module", cause, fix);
        } else {
            // As after `cargo install`.
            let fix = "this command has the provider linked in; for other programs, install the \
                       package or run `make install`, or name the module with --module";
            report.warn("module", cause, fix);
        }
    }
    for module in found {
        if let Some(groups) = report.require("module", load(&module)) {
            let (module, groups) = (module.display(), counted(groups, "group"));
            report.ok("module", format!("{module} loads, with {groups}"));
        }
    }
}

fn has_providers(version: &str) -> bool {
    let major = version
        .strip_prefix("OpenSSL ")
        .and_then(|rest| rest.split('.').next()?.parse::<u32>().ok());
    major.is_some_and(|major| major >= 3)
}

/// Loads it in another process, where a wrong file can do us no harm, and counts its groups.
fn load(module: &Path) -> Result<u64, Problem> {
    let arguments = [
        "list".as_ref(),
        "-provider".as_ref(),
        module.as_os_str(),
        "-kem-algorithms".as_ref(),
    ];
    let failure = |cause: &str| {
        let cause = format!("{} does not load: {cause}", module.display());
        let fix = "rebuild it on this machine with `cargo build --release --workspace`";
        Problem::new(cause, fix)
    };
    let listing = openssl(arguments).map_err(|cause| failure(&cause))?;
    let is_group = |line: &&str| {
        line.split('@')
            .next()
            .is_some_and(|names| names.contains("qkd_"))
    };
    match listing.lines().filter(is_group).count() {
        0 => Err(failure("it offers no qkd_ group")),
        groups => Ok(groups as u64),
    }
}

/// Runs `openssl` without any `openssl.cnf`, and returns its output or why it failed.
fn openssl(arguments: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Result<String, String> {
    let output = trial::openssl("/dev/null").args(arguments).output();
    let output = output.map_err(|error| format!("cannot run openssl: {error}"))?;
    if output.status.success() {
        return Ok(String::from_utf8_lossy(&output.stdout).into_owned());
    }
    // The dynamic loader's own words follow the file name in the first entry of the error queue.
    let errors = String::from_utf8_lossy(&output.stderr);
    let loader = errors
        .lines()
        .find_map(|line| Some(line.split_once("filename(")?.1.split_once("): ")?.1));
    Err(loader.or(errors.lines().next()).map_or_else(
        || format!("openssl ended with {}", output.status),
        str::to_owned,
    ))
}
