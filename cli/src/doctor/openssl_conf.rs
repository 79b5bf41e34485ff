//! Whether a service's `openssl.cnf` gives QKD, and nothing else.
//!
//! An `s_server` runs under the file and gets hellos without a key share, so no key is spent.

use std::env;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use qkdkem_supply::Settings;
use qkdkem_supply::settings::read_bytes;

use super::report::{Problem, Report};
use super::trial::{self, Server};
use crate::probe::downgrades::{Hello, chosen_group};
use qkdkem_libssl::Conf;

const CHECK: &str = "openssl.cnf";
const WRITE_ANEW: &str = "write the file anew with `qkdkem init --config FILE --force`";
const LOOK_FURTHER_DOWN: &str = "look for a later line or `.include` that replaces it";

pub(super) fn examine(named: Option<&Path>, report: &mut Report) {
    // These two values are the usual ways to say "no file".
    let variable = env::var_os("OPENSSL_CONF").filter(|it| !it.is_empty() && it != "/dev/null");
    let Some(path) = named.map(Path::to_owned).or(variable.map(PathBuf::from)) else {
        return report.skip(CHECK, "add --openssl-conf FILE to try a service's own");
    };
    if trial::output(&path, &["version"]).is_err() {
        return report.skip(CHECK, "this needs the openssl program");
    }
    let Some((server, group)) = report.require(CHECK, gives_qkd(&path)) else {
        return;
    };
    let Some(others) = report.require(CHECK, ways_around(&server)) else {
        return;
    };
    let gives = format!("{} gives {group}", path.display());
    match others {
        None => report.ok(CHECK, format!("{gives}, and nothing without QKD")),
        Some(other) if means_qkd_alone(&path) => {
            let cause =
                format!("{gives}, but also allows {other}, which its own `Groups` line does not");
            report.fail(CHECK, Problem::new(cause, LOOK_FURTHER_DOWN));
        }
        // The policy "prefer" allows classical groups on purpose.
        Some(other) => {
            let cause = format!("{gives}, but also allows {other}");
            let fix = format!(
                "unless you chose the policy \"prefer\", list QKD groups alone in `Groups`, and \
                 {LOOK_FURTHER_DOWN}"
            );
            report.warn(CHECK, Problem::new(cause, fix));
        }
    }
}

/// Whether a `Groups` line of the file itself has only our groups.
fn means_qkd_alone(path: &Path) -> bool {
    let bytes = read_bytes(path).unwrap_or_default();
    let text = String::from_utf8_lossy(&bytes);
    let mut settings = text.lines().filter_map(|line| line.split_once('='));
    settings.any(|(name, list)| {
        name.trim().ends_with("Groups") && list.split(':').all(|it| it.contains("qkd_"))
    })
}

/// A server under the file, and the QKD group that it takes.
fn gives_qkd(path: &Path) -> Result<(Server, String), Problem> {
    let conf = parse(path)?;
    let fails = |cause: &str, fix: &str| Problem::new(format!("{}: {cause}", path.display()), fix);

    let properties = conf.follow(&[c"openssl_conf", c"alg_section", c"default_properties"]);
    let fips_mode = conf.follow(&[c"openssl_conf", c"alg_section", c"fips_mode"]);
    let providers = trial::output(path, &["list", "-providers"])?;
    let lists = |name| providers.lines().any(|line| line.trim() == name);
    let kems = trial::output(path, &["list", "-kem-algorithms"])?;
    if lists("qkdkem") && !kems.contains("qkd_") && properties.or(fips_mode).is_some() {
        return Err(fails(
            "a mandatory default property hides qkdkem's groups",
            "make it optional, as in `default_properties = ?fips=yes`, or remove it",
        ));
    }
    if !kems.contains("qkd_") {
        return Err(fails(
            "it does not load qkdkem",
            &format!("check `module =`, and {LOOK_FURTHER_DOWN}; or {WRITE_ANEW}"),
        ));
    }
    if !lists("default") {
        return Err(fails(
            "it does not activate the default provider",
            WRITE_ANEW,
        ));
    }
    if let Some(settings) = conf.follow(&[c"openssl_conf", c"providers", c"qkdkem", c"config"]) {
        Settings::load(Path::new(OsStr::from_bytes(settings.to_bytes()))).map_err(|error| {
            fails(
                &format!(
                    "the settings that it names cannot be used: {}",
                    Problem::from(error).0
                ),
                "correct them, or the `config =` line",
            )
        })?;
    }

    let server = Server::start(path)?;
    match server.answer(Hello::Qkd)? {
        Some(hello) => Ok((server, chosen_group(&hello))),
        None => Err(fails(
            "it loads qkdkem, but allows no QKD group in TLS 1.3",
            &format!("name one in `Groups`, and {LOOK_FURTHER_DOWN}"),
        )),
    }
}

fn parse(path: &Path) -> Result<Conf, Problem> {
    // This refuses what is no regular file of a bounded size, which OpenSSL would not.
    let readable = read_bytes(path).map(drop);
    readable.map_err(|cause| {
        Problem::new(cause.to_string(), "name the file that `qkdkem init` wrote")
    })?;
    Conf::load(path).map_err(|error| {
        Problem::new(
            format!("programs ignore or refuse {}: {error}", path.display()),
            "correct that line, which may be in an included file",
        )
    })
}

/// Fails on what neither policy allows. Returns a classical group that the server takes.
fn ways_around(server: &Server) -> Result<Option<String>, Problem> {
    if server.answer(Hello::Tls12)?.is_some() {
        return Err(Problem::new(
            "it allows TLS 1.2, which has no QKD",
            format!("set `MinProtocol = TLSv1.3`, and {LOOK_FURTHER_DOWN}"),
        ));
    }
    if server.trace_of_a_client()?.contains(" psk_ke (0)") {
        return Err(Problem::new(
            "it lets a session resume without a new key",
            "take AllowNoDHEKEX out of `Options`",
        ));
    }
    let hello = server.answer(Hello::Classical)?;
    Ok(hello.map(|hello| chosen_group(&hello)))
}
