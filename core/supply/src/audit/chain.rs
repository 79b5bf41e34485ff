//! What ties a line to the one before it, and to the process that wrote both.
//!
//! Each process has a chain of its own, called its run. One chain for a whole file would make each
//! writer read the file's end, under a lock that a stopped process could keep.

use std::fmt::Write;
use std::fs;
use std::os::unix::fs::MetadataExt;

use aws_lc_rs::digest::{SHA256, digest};
use serde::Serialize;

/// The first half of a SHA-256 digest.
pub type Hash = u128;

/// How a line's last field begins. The hash covers everything before that.
const HASH_FIELD: &str = ",\"hash\":\"";

pub(super) fn hash(bytes: &[u8]) -> Hash {
    let digest = digest(&SHA256, bytes);
    Hash::from_be_bytes(*digest.as_ref().first_chunk().expect("it has 32 bytes"))
}

/// The hash that a line should end with, if it has that field in its place.
pub(super) fn hash_of_line(line: &[u8]) -> Option<Hash> {
    let before_digits = line.strip_suffix(b"\"}")?.split_last_chunk::<32>()?.0;
    Some(hash(before_digits.strip_suffix(HASH_FIELD.as_bytes())?))
}

#[derive(Default)]
pub(crate) struct Chain {
    run: u64,
    /// How many lines it has.
    len: u64,
    last: Option<Hash>,
}

impl Chain {
    /// `run` is random.
    pub(crate) fn new(run: u64) -> Self {
        Self {
            run,
            ..Self::default()
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Makes a JSON object the next line.
    pub(crate) fn add(&mut self, object: String) -> String {
        self.len += 1;
        let (line, hash) = seal(object, self.run, self.len, self.last);
        self.last = Some(hash);
        line
    }

    /// Makes lines outside the chain, which point to the first of its last `count`.
    pub(crate) fn pointer(&self, count: usize) -> impl Fn(String) -> String + use<> {
        let (run, seq) = (self.run, self.len + 1 - count as u64);
        move |object| seal(object, run, seq, None).0
    }
}

fn seal(mut line: String, run: u64, seq: u64, prev: Option<Hash>) -> (String, Hash) {
    line.pop();
    // Writing to a string cannot fail.
    let _ = write!(line, ",\"run\":\"{run:016x}\",\"seq\":{seq}");
    if let Some(prev) = prev {
        let _ = write!(line, ",\"prev\":\"{prev:032x}\"");
    }
    let hash = hash(line.as_bytes());
    let _ = writeln!(line, "{HASH_FIELD}{hash:032x}\"}}");
    (line, hash)
}

/// The writer of a run, as far as it takes to tell later whether that has ended.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Process {
    /// Its ID in its own namespace.
    pub pid: u32,
    /// That namespace, unless there was no `/proc`.
    pub pid_namespace: Option<u64>,
    /// A hash of the host's name and machine ID, unless it had neither.
    pub machine: Option<String>,
    /// If it is an agent, its socket. A machine has one agent there at a time.
    pub socket: Option<String>,
}

impl Process {
    /// This process.
    pub fn current(socket: Option<String>) -> Self {
        let names = ["/etc/hostname", "/etc/machine-id"].map(|it| fs::read(it).unwrap_or_default());
        let names = Some(names.concat()).filter(|it| !it.is_empty());
        Self {
            pid: std::process::id(),
            pid_namespace: fs::metadata("/proc/self/ns/pid").ok().map(|it| it.ino()),
            machine: names.map(|it| format!("{:032x}", hash(&it))),
            socket,
        }
    }
}
