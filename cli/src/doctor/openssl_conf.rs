//! Whether a service's `openssl.cnf` gives QKD, and nothing else.
//!
//! An `s_server` runs under the file and gets hellos without a key share, so no key is spent.

use std::env;
use std::ffi::{CStr, CString, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use qkdkem_supply::Settings;
use qkdkem_supply::settings::read_bytes;

use super::report::{Problem, Report, Verdict};
use super::trial::{self, Server};
use crate::init::cnf::LOCKED_NAME;
use crate::probe::downgrades::{CLASSICAL_GROUPS, Hello, chosen_group};
use qkdkem_libssl::Conf;

const CHECK: &str = "openssl.cnf";
const LOCK: &str = "lock";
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
    let Some(conf) = report.require(CHECK, parse(&path)) else {
        return;
    };
    let Some((server, group)) = report.require(CHECK, gives_qkd(&path, &conf)) else {
        return;
    };
    match (our_line(&conf, c"lock").is_some(), left_open(&path)) {
        (_, Err(problem)) => report.problem(LOCK, Verdict::Failed, problem),
        (true, Ok(None)) => report.ok(LOCK, format!(
            "under this file, a key exchange without QKD fails even if the program asks for it, often with \"no \
             suitable groups\"; if it needs ordinary TLS too, {WRITE_ANEW} and --allow-other-tls"
        )),
        (true, Ok(Some(open))) => {
            let cause = format!("the file asks for the lock, but leaves {open} open");
            report.fail(LOCK, cause, WRITE_ANEW);
        }
        (false, Ok(open)) => {
            let open = open.unwrap_or_else(|| "other groups".to_owned());
            let cause = format!("the file does not lock, so a program that asks for {open} gets no QKD");
            let fix = format!("unless it needs ordinary TLS too, {WRITE_ANEW}");
            report.warn(LOCK, cause, fix);
        }
    }
    let Some(others) = report.require(CHECK, ways_around(&server, &conf)) else {
        return;
    };
    let gives = format!("{} gives {group}", path.display());
    match others {
        None => report.ok(CHECK, format!("{gives}, and nothing without QKD")),
        Some(other) if means_qkd_alone(&path) => {
            let cause =
                format!("{gives}, but also allows {other}, which its own `Groups` line does not");
            report.fail(CHECK, cause, LOOK_FURTHER_DOWN);
        }
        // The policy "prefer" allows classical groups on purpose.
        Some(other) => {
            let cause = format!("{gives}, but also allows {other}");
            let fix = format!(
                "unless you chose the policy \"prefer\", list QKD groups alone in `Groups`, and \
                 {LOOK_FURTHER_DOWN}"
            );
            report.warn(CHECK, cause, fix);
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
fn gives_qkd(path: &Path, conf: &Conf) -> Result<(Server, String), Problem> {
    let fails = |cause: &str, fix: &str| Problem::new(format!("{}: {cause}", path.display()), fix);

    let properties = conf.follow(&[c"openssl_conf", c"alg_section", c"default_properties"]);
    let fips_mode = conf.follow(&[c"openssl_conf", c"alg_section", c"fips_mode"]);
    let providers = trial::output(path, &["list", "-providers"])?;
    let lists = |name| providers.lines().any(|line| line.trim() == name);
    let kems = trial::output(path, &["list", "-kem-algorithms"])?;
    if lists("name: qkdkem") && !kems.contains("qkd_") && properties.or(fips_mode).is_some() {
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
    if let Some(settings) = our_line(conf, c"config") {
        let settings = Settings::load(Path::new(OsStr::from_bytes(settings.to_bytes())));
        let settings = settings.map_err(|error| {
            let Problem(cause, _) = error.into();
            let cause = format!("the settings that it names cannot be used: {cause}");
            fails(&cause, "correct them, or the `config =` line")
        })?;
        if let Some(peer) = unlisted_only_peer(conf, &settings) {
            return Err(fails(
                &format!("its only-peer {peer:?} is not in the settings"),
                "give that site's card to `qkdkem peer add`, or correct the line",
            ));
        }
    }

    let server = Server::start(path, &[])?;
    match server.answer(Hello::Qkd)? {
        Some(hello) => Ok((server, chosen_group(&hello))),
        None => Err(fails(
            "it loads qkdkem, but allows no QKD group in TLS 1.3",
            &format!("name one in `Groups`, and {LOOK_FURTHER_DOWN}"),
        )),
    }
}

/// Settings without a KME leave the peers to the agent.
fn unlisted_only_peer(conf: &Conf, settings: &Settings) -> Option<String> {
    let mut peers = qkdkem::only_peers(|name| our_line(conf, &CString::new(name).ok()?));
    let unlisted = peers.find(|it| !settings.kmes.is_empty() && settings.peers.find(it).is_none());
    unlisted.map(String::from)
}

/// The section of our provider, under either of its names.
fn our_section(conf: &Conf) -> Option<&CStr> {
    [LOCKED_NAME, "qkdkem"]
        .into_iter()
        .find_map(|name| conf.follow(&[c"openssl_conf", c"providers", &CString::new(name).ok()?]))
}

fn our_line<'a>(conf: &'a Conf, name: &CStr) -> Option<&'a CStr> {
    conf.get(our_section(conf)?, name)
        .filter(|it| !it.is_empty())
}

/// What a program could still choose in place of QKD. The lock closes each group that a provider
/// advertises, or else lets no server start and names the group, so a few stand for all here.
fn left_open(path: &Path) -> Result<Option<String>, Problem> {
    const DERIVE: &str =
        "kdf -keylen 16 -kdfopt digest:SHA256 -kdfopt secret:a -kdfopt seed:b TLS1-PRF";
    let server = Server::start(path, &["-groups", CLASSICAL_GROUPS])?;
    if let Some(hello) = server.answer(Hello::Classical)? {
        return Ok(Some(chosen_group(&hello)));
    }
    let derived = trial::output(path, &Vec::from_iter(DERIVE.split(' ')))?;
    Ok((!derived.is_empty()).then(|| "TLS 1.2".to_owned()))
}

fn parse(path: &Path) -> Result<Conf, Problem> {
    // This refuses what is no regular file of a bounded size, which OpenSSL would not.
    read_bytes(path).map_err(|it| Problem::new(it, "name the file that `qkdkem init` wrote"))?;
    Conf::load(path).map_err(|error| {
        Problem::new(
            format!("programs ignore or refuse {}: {error}", path.display()),
            "correct that line, which may be in an included file",
        )
    })
}

/// Fails on what neither policy allows. Returns a classical group that the server takes.
fn ways_around(server: &Server, conf: &Conf) -> Result<Option<String>, Problem> {
    if server.answer(Hello::Tls12)?.is_some() {
        return Err(Problem::new(
            "it allows TLS 1.2, which has no QKD",
            format!("set `MinProtocol = TLSv1.3`, and {LOOK_FURTHER_DOWN}"),
        ));
    }
    if server
        .trace_of_a_client(our_section(conf).unwrap_or_default())?
        .contains(" psk_ke (0)")
    {
        return Err(Problem::new(
            "it lets a session resume without a new key",
            "take AllowNoDHEKEX out of `Options`",
        ));
    }
    let hello = server.answer(Hello::Classical)?;
    Ok(hello.map(|hello| chosen_group(&hello)))
}
