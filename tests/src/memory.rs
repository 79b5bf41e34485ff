//! Searching the memory of a program that a test has started.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use base64::prelude::{BASE64_STANDARD, Engine};
use etsi_client::v014::MAX_BUFFER_AGE;
use memchr::memmem;

use crate::Process;

/// The `smaps` entries of the writable mappings that hold any of `needles`.
pub fn search(process: &Process, needles: &[&[u8]]) -> Vec<String> {
    let memory = File::open(format!("/proc/{}/mem", process.id())).unwrap();
    let smaps = fs::read_to_string(format!("/proc/{}/smaps", process.id())).unwrap();
    let (mut found, mut heading) = (Vec::new(), "");
    for line in smaps.lines() {
        let (first, rest) = line.split_once(' ').unwrap();
        if !first.ends_with(':') {
            heading = line;
        } else if first == "VmFlags:" && rest.contains("wr") {
            let mut range = heading
                .split([' ', '-'])
                .map(|it| u64::from_str_radix(it, 16).unwrap());
            let (start, end) = (range.next().unwrap(), range.next().unwrap());
            let mut bytes = vec![0; (end - start) as usize];
            // It may have been unmapped since.
            let _ = memory.read_at(&mut bytes, start);
            if holds_any(&bytes, needles) {
                found.push(format!("{heading} {line}"));
            }
        }
    }
    found
}

fn holds_any(bytes: &[u8], needles: &[&[u8]]) -> bool {
    // Most pages are empty. Each stretch reaches into the next, for a needle that lies across.
    const STRETCH: usize = 1 << 14;
    static EMPTY: [u8; STRETCH + 64] = [0; STRETCH + 64];
    let stretches = (0..bytes.len())
        .step_by(STRETCH)
        .map(|at| &bytes[at..bytes.len().min(at + EMPTY.len())]);
    stretches
        .filter(|stretch| !EMPTY.starts_with(stretch))
        .any(|stretch| {
            needles
                .iter()
                .any(|needle| memmem::find(stretch, needle).is_some())
        })
}

/// Looks for each half, raw and in base64, since `free` overwrites the start of a block.
#[track_caller]
pub fn assert_gone(process: &Process, key: &[u8], who: &str) {
    let text = BASE64_STANDARD.encode(key).into_bytes();
    let needles = [&key[..16], &key[16..], &text[..21], &text[21..42]];
    // The KME thread wipes its stack when it next has nothing to do. A kept 014 connection holds
    // its last reply until it is closed, which is long before it would be for being idle.
    let deadline = Instant::now() + MAX_BUFFER_AGE + Duration::from_secs(10);
    while !search(process, &needles).is_empty() {
        assert!(
            Instant::now() < deadline,
            "{who} keeps a key: {:#?}",
            needles.map(|it| search(process, &[it]))
        );
        std::thread::sleep(Duration::from_millis(100));
    }
}
