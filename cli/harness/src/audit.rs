//! Reading an audit log, which has one JSON value on each line. The marks of a process's start,
//! of its stop and of a new file are left out.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::time::Duration;
use std::{iter, thread};

use anyhow::{Context, Result};
use serde::de::DeserializeOwned;
use serde_json::Value;

/// Pauses while the threads that write audit logs catch up with the keys dropped so far.
pub fn let_writers_catch_up() {
    thread::sleep(Duration::from_millis(60));
}

/// The entries of an audit log, without a last one that is still being written.
pub fn entries<T: DeserializeOwned>(
    path: &Path,
) -> Result<impl Iterator<Item = Result<T>> + use<T>> {
    read_while(path, |line| line.ends_with(b"\n"))
}

/// The entries of an audit log whose writers have ended. An unfinished one is an error.
pub fn final_entries<T: DeserializeOwned>(
    path: &Path,
) -> Result<impl Iterator<Item = Result<T>> + use<T>> {
    read_while(path, |line| !line.is_empty())
}

fn read_while<T: DeserializeOwned>(
    path: &Path,
    is_entry: fn(&[u8]) -> bool,
) -> Result<impl Iterator<Item = Result<T>> + use<T>> {
    let context = format!("cannot read the audit log {}", path.display());
    let mut file = BufReader::new(File::open(path).with_context(|| context.clone())?);
    let mut next = move || -> Result<Option<T>> {
        loop {
            let mut line = Vec::new();
            file.read_until(b'\n', &mut line)?;
            if !is_entry(&line) {
                return Ok(None);
            }
            let entry: Value = serde_json::from_slice(&line)?;
            if !matches!(
                entry["result"].as_str(),
                Some("start" | "continued" | "stop")
            ) {
                return Ok(Some(serde_json::from_value(entry)?));
            }
        }
    };
    Ok(iter::from_fn(move || {
        next().with_context(|| context.clone()).transpose()
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_broken_line_is_an_error_unless_it_may_still_be_finished() {
        for (text, while_written, at_the_end) in [
            ("{}\n{}\n", &[true, true][..], &[true, true][..]),
            ("{}\n{\"a\":", &[true], &[true, false]),
            ("{}\n{\"a\":\n", &[true, false], &[true, false]),
            ("{}{}\n", &[false], &[false]),
        ] {
            let file = tempfile::NamedTempFile::new().unwrap();
            std::fs::write(&file, text).unwrap();
            let is_ok = |entry: Result<Value>| entry.is_ok();
            let read = Vec::from_iter(entries(file.path()).unwrap().map(is_ok));
            assert_eq!(read, while_written, "{text:?}");
            let read = Vec::from_iter(final_entries(file.path()).unwrap().map(is_ok));
            assert_eq!(read, at_the_end, "{text:?}");
        }
    }
}
