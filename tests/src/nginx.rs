//! nginx, with a master that may be root and workers that are not.

use std::collections::BTreeSet;
use std::fs;

use nix::sys::signal::Signal;

use crate::{Host, OpenSsl, Process, free_port, until};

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

    /// Starts the nginx that belongs to an OpenSSL. As root, its workers are the user `nobody`.
    #[track_caller]
    pub fn start_on(openssl: &OpenSsl, host: &Host, workers: usize) -> Self {
        let (port, dir) = (free_port(), host.file("nginx"));
        let [cert, key] = [host.site.server_cert(), host.site.server_key()];
        let temporary = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
            .map(|it| format!("{it}_temp_path tmp;"));
        let conf = format!(
            "daemon off; user nobody nogroup; worker_processes {workers}; pid nginx.pid; error_log stderr info;
             events {{ worker_connections 1024; }}
             http {{
                 access_log off; {}
                 server {{
                     listen 127.0.0.1:{port} ssl reuseport; ssl_protocols TLSv1.3;
                     ssl_certificate {cert:?}; ssl_certificate_key {key:?};
                     return 200 \"$pid $ssl_curve\\n\";
                 }}
             }}",
            temporary.join(" ")
        );
        fs::create_dir_all(&dir)
            .and_then(|()| fs::write(dir.join("nginx.conf"), conf))
            .unwrap();
        let mut command = host.command(openssl.program("nginx"));
        let process = Process::spawn(
            command
                .args(["-e", "stderr", "-c", "nginx.conf", "-p"])
                .arg(&dir),
        );
        // Its sockets listen before it starts a worker.
        process.wait_for("start worker process ");
        let nginx = Self {
            port,
            workers,
            process,
        };
        until("all workers run", || nginx.worker_ids().len() == workers);
        nginx
    }

    /// The workers' process IDs.
    pub fn worker_ids(&self) -> BTreeSet<u32> {
        let children =
            fs::read_to_string(format!("/proc/{0}/task/{0}/children", self.id())).unwrap();
        children
            .split_whitespace()
            .map(|id| id.parse().unwrap())
            .collect()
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
