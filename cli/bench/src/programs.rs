//! The real programs that suites run: openssl, nginx, curl and the agent.

use std::ffi::OsString;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Instant;
use std::{env, thread};

use anyhow::{Context, Result, ensure};
use qkdkem_harness::{Cnf, Process, nginx};
use serde::{Deserialize, Serialize};

use crate::groups::code_point;
use crate::link::Ends;
use crate::schedule::{Batch, Subject, millis};
use crate::scratch::Scratch;

/// The kind of the TLS server's certificate.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, clap::ValueEnum)]
pub(crate) enum CertificateKind {
    /// RSA-2048, as in the paper
    Rsa2048,
    /// ECDSA on P-256
    Ecdsa,
    /// ML-DSA-65, which needs OpenSSL 3.5
    Mldsa65,
}

/// A self-signed certificate for 127.0.0.1.
#[derive(Clone, Deserialize, Serialize)]
pub(crate) struct Certificate {
    pub(crate) name: String,
    pub(crate) cert: PathBuf,
    pub(crate) key: PathBuf,
}

impl Certificate {
    pub(crate) fn new(kind: CertificateKind, scratch: &Scratch) -> Result<Self> {
        let (name, algorithm) = match kind {
            CertificateKind::Rsa2048 => ("rsa2048", "rsa:2048"),
            CertificateKind::Ecdsa => ("ecdsa", "ec -pkeyopt ec_paramgen_curve:P-256"),
            CertificateKind::Mldsa65 => ("mldsa65", "ML-DSA-65"),
        };
        let dir = scratch.dir()?;
        let mut openssl = Stack::plain().command("openssl");
        openssl
            .args("req -x509 -noenc -subj /CN=localhost -out cert.pem -keyout key.pem".split(' '))
            .args(["-addext", "subjectAltName=IP:127.0.0.1", "-newkey"])
            .args(algorithm.split(' '));
        run(openssl.current_dir(&dir)).with_context(|| {
            format!("cannot make a {name} certificate (ML-DSA needs OpenSSL 3.5)")
        })?;
        Ok(Self {
            name: name.into(),
            cert: dir.join("cert.pem"),
            key: dir.join("key.pem"),
        })
    }
}

/// The providers that a program loads: an `openssl.cnf`, and the variables that go with it.
#[derive(Clone)]
pub(crate) struct Stack {
    cnf: PathBuf,
    variables: Vec<(String, OsString)>,
}

impl Stack {
    /// OpenSSL's default provider alone.
    pub(crate) fn plain() -> Self {
        Self::of("/dev/null".into())
    }

    pub(crate) fn of(cnf: PathBuf) -> Self {
        Self {
            cnf,
            variables: Vec::new(),
        }
    }

    /// Also the provider in `module`.
    pub(crate) fn with_module(
        module: &Path,
        variables: Vec<(String, OsString)>,
        scratch: &Scratch,
    ) -> Result<Self> {
        let cnf = Cnf {
            module: Some(module),
            settings: None,
        };
        Ok(Self {
            cnf: scratch.file("openssl.cnf", cnf.providers_only(&[])?)?,
            variables,
        })
    }

    pub(crate) fn command(&self, program: impl Into<OsString>) -> Command {
        let mut command = Command::new(program.into());
        command.env("OPENSSL_CONF", &self.cnf).stdin(Stdio::null());
        command.envs(self.variables.iter().cloned());
        // The reference's libcurl would send its KME calls to a proxy.
        command.env("no_proxy", "*");
        command
    }
}

/// Runs a program to its end, and fails if it does.
pub(crate) fn run(command: &mut Command) -> Result<()> {
    let mut process = Process::spawn(command)?;
    let is_success = process.wait()?.success();
    ensure!(is_success, "{}: {}", process.name(), process.last_words());
    Ok(())
}

/// One of this program's subcommands, on these settings.
pub(crate) fn qkdkem(words: &str, settings: &Path) -> Result<Command> {
    let mut command = Stack::plain().command(env::current_exe()?);
    command.args(words.split(' ')).arg("--config").arg(settings);
    Ok(command)
}

pub(crate) fn agent(settings: &Path) -> Result<Process> {
    let agent = Process::spawn(&mut qkdkem("agent", settings)?)?;
    agent.wait_for("listening on")?;
    Ok(agent)
}

/// Starts an agent for each end.
pub(crate) fn agents(ends: &Ends) -> Result<[Process; 2]> {
    Ok([agent(&ends.client)?, agent(&ends.server)?])
}

/// A TLS server on loopback.
pub(crate) struct Server {
    pub(crate) process: Process,
    pub(crate) address: SocketAddr,
    certificate: PathBuf,
}

impl Server {
    pub(crate) fn s_server(
        stack: &Stack,
        groups: &[&str],
        certificate: &Certificate,
    ) -> Result<Self> {
        let mut command = stack.command("openssl");
        command.args("s_server -www -tls1_3 -num_tickets 0 -accept 127.0.0.1:0".split(' '));
        command.args(["-groups", &groups.join(":")]);
        command.arg("-cert").arg(&certificate.cert);
        let process = Process::spawn(command.arg("-key").arg(&certificate.key))?;
        Ok(Self {
            address: process.wait_for("ACCEPT ")?.parse()?,
            process,
            certificate: certificate.cert.clone(),
        })
    }

    /// With a worker for each core.
    pub(crate) fn nginx(
        stack: &Stack,
        certificate: &Certificate,
        groups: &[&str],
        scratch: &Scratch,
    ) -> Result<Self> {
        let options = nginx::Options {
            dir: &scratch.dir()?,
            identity: [&certificate.cert, &certificate.key],
            workers: thread::available_parallelism()?.get(),
            // The usual user, nobody, could not reach the agent's socket.
            user: "root",
            directives: &format!(
                "ssl_ecdh_curve {}; ssl_session_tickets off; error_log stderr error;
                 keepalive_requests 1000; keepalive_timeout 1h;",
                groups.join(":")
            ),
        };
        let (process, port) = nginx::start(&mut stack.command("nginx"), &options)?;
        Ok(Self {
            process,
            address: (Ipv4Addr::LOCALHOST, port).into(),
            certificate: certificate.cert.clone(),
        })
    }

    pub(crate) fn s_client(&self, stack: &Stack, group: &str) -> OneShot {
        let mut command = stack.command("openssl");
        command
            .args("s_client -brief -tls1_3 -verify_return_error -no-CApath -no-CAstore".split(' '));
        command.args(["-groups", group, "-connect", &self.address.to_string()]);
        command.arg("-CAfile").arg(&self.certificate);
        // Before OpenSSL 3.5, only the provider's log names a KEM group.
        let signs = [
            format!("Negotiated TLS1.3 group: {group}\n"),
            format!("{group}: derived a secret"),
            format!("Temp Key: {group},"),
        ];
        OneShot::new(command, signs)
    }

    /// A request to [`nginx`](Self::nginx).
    pub(crate) fn curl(&self, stack: &Stack, group: &str) -> Result<OneShot> {
        let mut command = stack.command("curl");
        command.args("-q -sS --fail --tlsv1.3 --max-time 30 --curves".split(' '));
        command.arg(group).arg("--cacert").arg(&self.certificate);
        command.arg(format!("https://{}/", self.address));
        let signs = [group.to_owned(), format!("{:#06x}", code_point(group)?)];
        Ok(OneShot::new(
            command,
            signs.map(|name| format!(" {name}\n")),
        ))
    }
}

/// A program that is timed from its start to its exit.
pub(crate) struct OneShot {
    command: Command,
    /// Its output must have one of these.
    signs: Vec<String>,
}

impl OneShot {
    pub(crate) fn new(command: Command, signs: impl Into<Vec<String>>) -> Self {
        Self {
            command,
            signs: signs.into(),
        }
    }

    pub(crate) fn time(&mut self) -> Result<f64> {
        let started = Instant::now();
        let output = self.command.output();
        let time = millis(started.elapsed());
        let program = self.command.get_program().display();
        let output = output
            .with_context(|| format!("cannot run {program}; install it or put it on PATH"))?;
        let text = [output.stdout, output.stderr].concat();
        let text = String::from_utf8_lossy(&text);
        ensure!(output.status.success(), "{}: {text:?}", output.status);
        let has_sign = self.signs.iter().any(|sign| text.contains(sign));
        ensure!(has_sign, "expected {:?} in {text:?}", self.signs[0]);
        Ok(time)
    }
}

impl Subject for OneShot {
    fn take(&mut self, count: usize) -> Result<Batch> {
        (|| self.time()).take(count)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_run_counts_only_if_it_succeeds_in_the_right_group() {
        let succeeds = |script| {
            let mut command = Command::new("sh");
            command.args(["-c", script]);
            let batch = OneShot::new(command, ["qkd_mlkem768;".into()]).take(1);
            batch.unwrap().times[0].is_ok()
        };
        assert!(succeeds("echo 'qkd_mlkem768;'"));
        assert!(!succeeds("echo 'X25519;'"));
        assert!(!succeeds("echo 'qkd_mlkem768;'; exit 1"));
    }
}
