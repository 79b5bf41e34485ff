//! The real programs that suites run: openssl, nginx, curl and the agent.

use std::ffi::OsString;
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Instant;
use std::{env, thread};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use crate::Scratch;
use crate::groups::code_point;
use crate::link::Ends;
use crate::process::{Process, last_lines, not_installed};
use crate::schedule::{Batch, Subject, millis};

/// The kind of the TLS server's certificate.
#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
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
        let output = Stack::plain(scratch)?
            .command("openssl")
            .args("req -x509 -noenc -subj /CN=localhost -out cert.pem -keyout key.pem".split(' '))
            .args(["-addext", "subjectAltName=IP:127.0.0.1", "-newkey"])
            .args(algorithm.split(' '))
            .current_dir(&dir)
            .output()
            .with_context(|| not_installed("openssl"))?;
        ensure!(
            output.status.success(),
            "openssl cannot make a {name} certificate (ML-DSA needs OpenSSL 3.5): {}",
            last_lines(&String::from_utf8_lossy(&output.stderr))
        );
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
    pub(crate) cnf: PathBuf,
    variables: Vec<(String, OsString)>,
}

impl Stack {
    /// OpenSSL's default provider alone.
    pub(crate) fn plain(scratch: &Scratch) -> Result<Self> {
        Self::write("", Vec::new(), scratch)
    }

    /// Also the provider in `module`.
    pub(crate) fn with_module(
        module: &Path,
        mut variables: Vec<(String, OsString)>,
        scratch: &Scratch,
    ) -> Result<Self> {
        // Through a variable, a path needs no quoting.
        variables.push(("QKDKEM_BENCH_MODULE".into(), module.into()));
        let section = "qkd = qkd\n[qkd]\nmodule = ${ENV::QKDKEM_BENCH_MODULE}\nactivate = 1\n";
        Self::write(section, variables, scratch)
    }

    fn write(more: &str, variables: Vec<(String, OsString)>, scratch: &Scratch) -> Result<Self> {
        let text = format!(
            "openssl_conf = init\n[init]\nproviders = providers\n[builtin]\nactivate = 1\n\
             [providers]\ndefault = builtin\n{more}"
        );
        Ok(Self {
            cnf: scratch.file("openssl.cnf", &text)?,
            variables,
        })
    }

    pub(crate) fn command(&self, program: impl Into<OsString>) -> Command {
        let mut command = Command::new(program.into());
        command.env("OPENSSL_CONF", &self.cnf);
        command.envs(self.variables.iter().cloned());
        // The reference's libcurl would send its KME calls to a proxy.
        command.env("no_proxy", "*");
        command
    }
}

/// Starts an agent for each end.
pub(crate) fn agents(ends: &Ends, scratch: &Scratch) -> Result<[Process; 2]> {
    let start = |settings: &Path| {
        let mut command = Command::new(env::current_exe()?);
        command.arg("agent").arg("--config").arg(settings);
        let socket = settings.with_file_name("agent.sock");
        Process::serve(&mut command, scratch, || {
            UnixStream::connect(&socket).is_ok()
        })
    };
    Ok([start(&ends.client)?, start(&ends.server)?])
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
        scratch: &Scratch,
    ) -> Result<Self> {
        let address = free_address()?;
        let mut command = stack.command("openssl");
        command.args(["s_server", "-www", "-tls1_3", "-num_tickets", "0"]);
        command.args([
            "-groups",
            &groups.join(":"),
            "-accept",
            &address.to_string(),
        ]);
        command.arg("-cert").arg(&certificate.cert);
        command.arg("-key").arg(&certificate.key);
        Self::start(command, address, certificate, scratch)
    }

    /// A worker for each core. The reply to every request is the name of its group and a `;`.
    pub(crate) fn nginx(
        stack: &Stack,
        groups: &[&str],
        certificate: &Certificate,
        scratch: &Scratch,
    ) -> Result<Self> {
        let (address, workers) = (free_address()?, thread::available_parallelism()?);
        let (groups, cert, key) = (groups.join(":"), &certificate.cert, &certificate.key);
        // Root's workers would become nobody, who cannot reach the agent's socket.
        let is_root = nix::unistd::geteuid().is_root();
        let user = if is_root { "user root;" } else { "" };
        let text = format!(
            "{user} daemon off; pid nginx.pid; error_log stderr;
             worker_processes {workers}; worker_rlimit_nofile 4096;
             events {{ worker_connections 4000; }}
             http {{
                 access_log off; keepalive_requests 1000; keepalive_timeout 1h;
                 client_body_temp_path tmp; proxy_temp_path tmp; fastcgi_temp_path tmp;
                 uwsgi_temp_path tmp; scgi_temp_path tmp;
                 server {{
                     listen {address} ssl reuseport backlog=1024;
                     ssl_protocols TLSv1.3; ssl_ecdh_curve {groups}; ssl_session_tickets off;
                     ssl_certificate {cert:?}; ssl_certificate_key {key:?};
                     return 200 \"$ssl_curve;\";
                 }}
             }}\n"
        );
        let conf = scratch.file("nginx.conf", &text)?;
        let mut command = stack.command("nginx");
        command.args(["-e", "stderr", "-c"]).arg(&conf);
        command.arg("-p").arg(conf.with_file_name(""));
        Self::start(command, address, certificate, scratch)
    }

    fn start(
        mut command: Command,
        address: SocketAddr,
        certificate: &Certificate,
        scratch: &Scratch,
    ) -> Result<Self> {
        Ok(Self {
            process: Process::serve(&mut command, scratch, || {
                TcpStream::connect(address).is_ok()
            })?,
            address,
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
        command.args("-q -sS --fail --tlsv1.3 --max-time 30 -w ; --curves".split(' '));
        command.arg(group).arg("--cacert").arg(&self.certificate);
        command.arg(format!("https://{}/", self.address));
        let signs = [group.to_owned(), format!("{:#06x}", code_point(group)?)];
        Ok(OneShot::new(command, signs.map(|name| name + ";")))
    }
}

fn free_address() -> Result<SocketAddr> {
    Ok(TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?)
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
}

impl Subject for OneShot {
    fn take(&mut self, count: usize) -> Result<Batch> {
        let mut batch = Batch::default();
        for _ in 0..count {
            let started = Instant::now();
            let output = self.command.stdin(Stdio::null()).output();
            let time = millis(started.elapsed());
            let output = output
                .with_context(|| not_installed(&self.command.get_program().to_string_lossy()))?;
            let text = [output.stdout, output.stderr].concat();
            let text = String::from_utf8_lossy(&text);
            batch.times.push(if !output.status.success() {
                Err(format!("{}: {}", output.status, last_lines(&text)))
            } else if !self.signs.iter().any(|sign| text.contains(sign)) {
                Err(format!(
                    "expected {:?} in: {}",
                    self.signs[0],
                    last_lines(&text)
                ))
            } else {
                Ok(time)
            });
        }
        Ok(batch)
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
