//! `qkdkem agent`.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::Command;

use nix::sys::signal::Signal;

use crate::{Host, Output, Process, qkdkem, until};

/// A running agent. Dropping it kills it. It derefs to its [`Process`].
pub struct Agent {
    process: Process,
    metrics: String,
}

impl Agent {
    /// Starts the agent of a host made [`with_agent`](Host::with_agent).
    #[track_caller]
    pub fn start(host: &Host) -> Self {
        Self::start_with(&mut qkdkem(), host)
    }

    /// Like [`start`](Self::start), but runs `qkdkem`, to which it adds the agent's arguments.
    #[track_caller]
    pub fn start_with(qkdkem: &mut Command, host: &Host) -> Self {
        let process = Process::spawn(qkdkem.args(["agent", "--config"]).arg(host.settings()));
        let metrics = process
            .wait_for("metrics at http://")
            .replace("/metrics", "");
        Self { process, metrics }
    }

    /// Fetches a path from its metrics port, and returns the HTTP status and the body.
    pub fn get(&self, route: &str) -> (u16, String) {
        let (mut stream, mut reply) = (TcpStream::connect(&self.metrics).unwrap(), String::new());
        let request = format!("GET {route} HTTP/1.0\r\n\r\n");
        stream.write_all(request.as_bytes()).unwrap();
        stream.read_to_string(&mut reply).unwrap();
        let (head, page) = reply.split_once("\r\n\r\n").unwrap();
        (
            head.split(' ').nth(1).unwrap().parse().unwrap(),
            page.into(),
        )
    }

    /// The page at `/metrics`.
    pub fn metrics(&self) -> String {
        self.get("/metrics").1
    }

    /// The sum of the samples of `qkdkem_{name}` whose line contains `label`, which may be empty.
    pub fn metric(&self, name: &str, label: &str) -> u64 {
        let (page, name) = (self.metrics(), format!("qkdkem_{name}"));
        let lines = page
            .lines()
            .filter(|line| line.split(['{', ' ']).next() == Some(&name) && line.contains(label));
        lines
            .map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap() as u64)
            .sum()
    }

    /// Sends SIGHUP, and waits until the log says how the reload went.
    #[track_caller]
    pub fn reload(&self) {
        let reloads = || self.text().matches("reload").count();
        let before = reloads();
        self.signal(Signal::SIGHUP);
        until("the agent reloads", || reloads() > before);
    }

    /// Sends SIGTERM, and waits for its end.
    #[track_caller]
    pub fn stop(self) -> Output {
        self.signal(Signal::SIGTERM);
        self.process.wait()
    }
}

impl std::ops::Deref for Agent {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.process
    }
}
