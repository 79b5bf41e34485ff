//! nginx on a loopback port. It answers each request with a line: its worker's PID, and the group.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::Result;

use crate::{Process, free_port};

/// How to run it.
pub struct Options<'a> {
    /// Where its files go.
    pub dir: &'a Path,
    /// Its certificate and key.
    pub identity: [&'a Path; 2],
    /// How many workers it has.
    pub workers: usize,
    /// The user and group of the workers, if the master is root.
    pub user: &'a str,
    /// Further directives for the `server` block.
    pub directives: &'a str,
}

/// Runs `nginx`, a command without arguments yet, and returns it with its port once all its
/// workers have started. Its error log is its output.
pub fn start(nginx: &mut Command, options: &Options<'_>) -> Result<(Process, u16)> {
    let &Options {
        dir,
        identity: [cert, key],
        workers,
        user,
        directives,
    } = options;
    let port = free_port()?;
    let conf = format!(
        "daemon off; user {user}; pid nginx.pid; error_log stderr info;
         worker_processes {workers}; worker_rlimit_nofile 4096;
         events {{ worker_connections 4000; }}
         http {{
             access_log off;
             client_body_temp_path tmp; proxy_temp_path tmp; fastcgi_temp_path tmp;
             uwsgi_temp_path tmp; scgi_temp_path tmp;
             server {{
                 listen 127.0.0.1:{port} ssl reuseport backlog=1024; ssl_protocols TLSv1.3;
                 ssl_certificate {cert:?}; ssl_certificate_key {key:?};
                 {directives}
                 return 200 \"$pid $ssl_curve\\n\";
             }}
         }}\n"
    );
    fs::create_dir_all(dir)?;
    fs::write(dir.join("nginx.conf"), conf)?;
    nginx.args(["-e", "stderr", "-c", "nginx.conf", "-p"]);
    let process = Process::spawn(nginx.arg(dir))?;
    // Its sockets listen before it starts a worker.
    process.until("start", || match process.children() {
        Ok(started) if started.len() < workers => None,
        all_or_error => Some(all_or_error),
    })??;
    Ok((process, port))
}
