//! The installations of OpenSSL, and their `s_server` and `s_client`.

use std::path::PathBuf;
use std::process::Command;

use crate::{Host, Output, Process, cache, have, process, root, run};

/// One installation.
#[derive(Clone, Debug)]
pub struct OpenSsl {
    /// `system`, `3.5` or `4`.
    pub name: &'static str,
    prefix: Option<PathBuf>,
}

impl OpenSsl {
    /// The one on the `PATH`: 3.0 on Debian 12.
    pub fn system() -> Self {
        Self {
            name: "system",
            prefix: None,
        }
    }

    /// `3.5` or `4` from conda-forge, if it is installed. 3.5 comes with its own nginx and curl.
    #[track_caller]
    pub fn version(name: &'static str) -> Option<Self> {
        let prefix = cache().join(format!("openssl-{name}"));
        let found = have(
            prefix.join("bin/openssl").exists(),
            &format!("OpenSSL {name} (scripts/setup.sh versions)"),
        );
        found.then_some(Self {
            name,
            prefix: Some(prefix),
        })
    }

    /// All that are installed, the oldest first.
    pub fn all() -> Vec<Self> {
        [
            Some(Self::system()),
            Self::version("3.5"),
            Self::version("4"),
        ]
        .into_iter()
        .flatten()
        .collect()
    }

    /// The path of one of its programs.
    pub fn program(&self, name: &str) -> PathBuf {
        self.prefix
            .as_ref()
            .map_or(name.into(), |prefix| prefix.join("bin").join(name))
    }

    /// The `openssl` command, under a host's `openssl.cnf`.
    pub fn command(&self, host: &Host) -> Command {
        host.command(self.program("openssl"))
    }

    /// Starts `s_server -www` on a loopback port.
    #[track_caller]
    pub fn server(&self, host: &Host, args: &[&str]) -> Server {
        let mut command = self.command(host);
        command
            .args(["s_server", "-www", "-accept", "127.0.0.1:0", "-cert"])
            .arg(host.site.server_cert());
        Server::start(command.arg("-key").arg(host.site.server_key()).args(args))
    }

    /// `s_client`, about to connect to a loopback port and verify its certificate.
    pub fn client(&self, host: &Host, port: u16) -> Command {
        let mut command = self.command(host);
        command.args([
            "s_client",
            "-ign_eof",
            "-verify_return_error",
            "-connect",
            &format!("127.0.0.1:{port}"),
        ]);
        command.arg("-CAfile").arg(host.site.ca());
        command
    }

    /// Has `s_client` fetch a page. If it exits with success, this checks that the page came.
    #[track_caller]
    pub fn fetch(&self, host: &Host, port: u16, args: &[&str]) -> Output {
        let output = Process::spawn_with_input(
            self.client(host, port).args(args),
            b"GET / HTTP/1.0\r\n\r\n",
        )
        .wait();
        if output.status.success() {
            output.says(" 200 ");
        }
        output
    }

    /// Compiles `tests/c/NAME.c` against this installation, into the host's directory.
    #[track_caller]
    pub fn compile(&self, name: &str, host: &Host) -> PathBuf {
        let program = host.site.dir().join(format!("{name}-{}", self.name));
        let mut cc = process::command("cc");
        cc.args(["-Wall", "-Werror", "-pthread", "-o"])
            .arg(&program)
            .arg(root().join(format!("tests/c/{name}.c")));
        if let Some(prefix) = self.prefix.as_ref().map(|prefix| prefix.display()) {
            cc.args([
                format!("-I{prefix}/include"),
                format!("-L{prefix}/lib"),
                format!("-Wl,-rpath,{prefix}/lib"),
            ]);
        }
        run(cc.args(["-lssl", "-lcrypto"])).succeeded();
        program
    }
}

/// A running `s_server`. It derefs to its [`Process`].
pub struct Server {
    /// The port that it has picked.
    pub port: u16,
    /// The process.
    pub process: Process,
}

impl Server {
    /// Starts an `s_server` command that has `-accept 127.0.0.1:0`.
    #[track_caller]
    pub fn start(command: &mut Command) -> Self {
        let process = Process::spawn(command);
        Self {
            port: process.wait_for("ACCEPT 127.0.0.1:").parse().unwrap(),
            process,
        }
    }
}

impl std::ops::Deref for Server {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.process
    }
}
