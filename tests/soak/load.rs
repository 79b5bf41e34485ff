//! The clients, and what the processes of a run hold.

use std::fs;
use std::thread::sleep;
use std::time::Duration;

use qkdkem_tests::{Host, OpenSsl, Process};

/// A UUID and a line end.
const ID_LINE: u64 = 37;

/// A running `tests/c/load.c`, with three threads.
pub(crate) struct Load {
    pub(crate) host: Host,
    pub(crate) process: Process,
}

impl Load {
    pub(crate) fn start(hosts: [Host; 4], port: u16) -> [Self; 4] {
        let program = OpenSsl::system().compile("load", &hosts[0]);
        hosts.map(|host| {
            let mut command = host.command(&program);
            command
                .args([&port.to_string(), "3"])
                .args([host.file("finished"), host.file("failed")]);
            Self {
                process: Process::spawn(&mut command),
                host,
            }
        })
    }

    pub(crate) fn finished(&self) -> u64 {
        self.size("finished") / ID_LINE
    }

    pub(crate) fn failed(&self) -> u64 {
        self.size("failed")
    }

    /// Returns the key ID of each finished handshake, and the longest attempt.
    pub(crate) fn stop(mut self) -> (Vec<String>, Duration) {
        self.process.send("\n");
        let longest = self.process.wait_for("longest ").parse().unwrap();
        self.process.wait().succeeded();
        let ids = fs::read_to_string(self.host.file("finished")).unwrap();
        (
            ids.lines().map(str::to_owned).collect(),
            Duration::from_millis(longest),
        )
    }

    fn size(&self, extension: &str) -> u64 {
        assert!(self.process.is_running(), "a client has ended");
        fs::metadata(self.host.file(extension)).map_or(0, |file| file.len())
    }
}

/// What a process holds. Each figure is the least of several readings, since it is at work.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Usage {
    pub(crate) pid: u32,
    /// Resident anonymous memory.
    pub(crate) kib: u64,
    pub(crate) descriptors: usize,
}

impl Usage {
    pub(crate) fn of(pid: u32) -> Self {
        let mut least = Self {
            pid,
            kib: u64::MAX,
            descriptors: usize::MAX,
        };
        for _ in 0..5 {
            let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
            let kib = status
                .split_once("RssAnon:")
                .unwrap()
                .1
                .split_whitespace()
                .next();
            least.kib = least.kib.min(kib.unwrap().parse().unwrap());
            let descriptors = fs::read_dir(format!("/proc/{pid}/fd")).unwrap().count();
            least.descriptors = least.descriptors.min(descriptors);
            sleep(Duration::from_millis(5));
        }
        least
    }
}
