//! The `openssl` program under a service's `openssl.cnf`, where a faulty file can do us no harm.

use std::ffi::{CStr, OsStr};
use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use qkdkem_harness::{Process, cnf};
use tempfile::NamedTempFile;

use super::report::Problem;
use crate::probe::downgrades::{self, Hello};
use crate::probe::socket::Socket;
use crate::probe::target::Target;

const TIMEOUT: Duration = Duration::from_secs(30);
/// The key is RSA. With ECDSA, TLS 1.2 would fail whenever `Groups` lacks the key's curve, and so
/// seem to be turned off.
const MAKE_CERTIFICATE: &str = "req -x509 -newkey rsa:2048 -noenc -subj /CN=localhost -keyout -";

/// What `openssl` prints on its standard output, whether or not it succeeds.
pub(super) fn output(cnf: &Path, arguments: &[&str]) -> Result<String, Problem> {
    let output = openssl(cnf).args(arguments).output().map_err(cannot_run)?;
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

/// An `s_server` on a loopback port, with a certificate made for it.
pub(super) struct Server {
    _process: Process,
    address: Target,
    cnf: PathBuf,
}

impl Server {
    pub(super) fn start(cnf: &Path, flags: &[&str]) -> Result<Self, Problem> {
        let pem = output(
            "/dev/null".as_ref(),
            &Vec::from_iter(MAKE_CERTIFICATE.split(' ')),
        )?;
        let certificate = NamedTempFile::new().map_err(cannot_run)?;
        std::fs::write(&certificate, pem).map_err(cannot_run)?;
        let mut command = openssl(cnf);
        command.args(["s_server", "-www", "-accept", "127.0.0.1:0", "-cert"]);
        command.arg(certificate.path()).args(flags);
        let process =
            Process::spawn(&mut command).map_err(|error| cannot_run(error.root_cause()))?;

        let address = process.wait_for("ACCEPT ").ok();
        let Some(address) = address.and_then(|it| it.parse().ok()) else {
            let errors = Vec::from_iter(process.text().lines()).join(" ");
            return Err(Problem::new(
                format!("no server starts under {}: {errors}", cnf.display()),
                "correct the line that OpenSSL names",
            ));
        };
        Ok(Self {
            _process: process,
            address,
            cnf: cnf.to_owned(),
        })
    }

    /// Its hello, or `None` if it refuses ours.
    pub(super) fn answer(&self, offer: Hello) -> Result<Option<Vec<u8>>, Problem> {
        Socket::connect(&self.address, TIMEOUT)
            .and_then(|mut socket| downgrades::answer(&mut socket, offer, "localhost"))
            .map_err(|error| Problem::new(format!("s_server failed: {error:#}"), "run this again"))
    }

    /// The messages of a client under the same file. Its group is classical, so that it takes no
    /// key, and for that the lock in our provider's `section` is lifted.
    pub(super) fn trace_of_a_client(&self, section: &CStr) -> Result<String, Problem> {
        let included = cnf::quote(self.cnf.as_ref()).map_err(cannot_run)?;
        let text = [
            b".include ",
            &included[..],
            b"\n[",
            section.to_bytes(),
            b"]\nlock =\n[until_qkdkem_loads]\ndefault_properties = ?provider=default\n",
        ];
        let unlocked = NamedTempFile::new().map_err(cannot_run)?;
        std::fs::write(&unlocked, text.concat()).map_err(cannot_run)?;
        let command = format!(
            "s_client -provider default -trace -groups P-256 -connect {}",
            self.address
        );
        output(unlocked.path(), &Vec::from_iter(command.split(' ')))
    }
}

pub(super) fn openssl(cnf: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new("openssl");
    command.env("OPENSSL_CONF", cnf).stdin(Stdio::null());
    command
}

fn cannot_run(error: impl Display) -> Problem {
    Problem::new(
        format!("cannot run openssl: {error}"),
        "install the openssl program, and check that TMPDIR can be written",
    )
}
