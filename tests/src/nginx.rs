//! nginx as a TLS server that loads the module.

use std::collections::BTreeSet;
use std::os::unix::process::CommandExt;

use nix::sys::signal::Signal;
use qkdkem_harness::nginx;

use crate::{Host, OpenSsl, Process, until};

/// A running nginx that answers each request with a line: its worker's PID, and the group.
/// Its error log is its output. It derefs to the master's [`Process`].
pub struct Nginx {
    /// Its TLS port on loopback.
    pub port: u16,
    workers: usize,
    process: Process,
}

impl Nginx {
    /// Starts the system's nginx.
    #[track_caller]
    pub fn start(host: &Host, workers: usize) -> Self {
        Self::start_on(&OpenSsl::system(), host, workers)
    }

    /// Starts the nginx that is linked to `openssl`. If the tests run as root, its workers run as
    /// `nobody`.
    #[track_caller]
    pub fn start_on(openssl: &OpenSsl, host: &Host, workers: usize) -> Self {
        let options = nginx::Options {
            dir: &host.file("nginx"),
            identity: [&host.site.server_cert(), &host.site.server_key()],
            workers,
            user: "nobody nogroup",
            directives: "",
        };
        let mut command = host.command(openssl.program("nginx"));
        let (process, port) = nginx::start(command.process_group(0), &options).unwrap();
        Self {
            port,
            workers,
            process: Process::adopt(process),
        }
    }

    /// The workers' process IDs.
    pub fn worker_ids(&self) -> BTreeSet<u32> {
        let children = self.children().unwrap().into_iter();
        children.map(|pid| pid.as_raw().cast_unsigned()).collect()
    }

    /// Reloads, and waits until new workers have replaced the old.
    #[track_caller]
    pub fn reload(&self) {
        let old = self.worker_ids();
        self.signal(Signal::SIGHUP);
        until("nginx has new workers", || {
            let now = self.worker_ids();
            now.len() == self.workers && now.is_disjoint(&old)
        });
    }

    /// Stops it gracefully, and checks that no worker has crashed.
    #[track_caller]
    pub fn stop(self) {
        self.signal(Signal::SIGQUIT);
        let output = self.process.wait();
        assert!(
            !output.succeeded().text.contains("exited on signal"),
            "{}",
            output.text
        );
    }
}

impl std::ops::Deref for Nginx {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.process
    }
}
