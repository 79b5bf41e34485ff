//! Lines on standard error. The supply has its own log, with the cause of each key that it lacks.

use std::fmt::Display;
use std::io::{self, Write};

/// Writes a line. Unlike `eprintln!`, it does not panic if the reader is gone.
pub(crate) fn say(message: impl Display) {
    let _ = io::stderr().write_all(format!("qkdkem wireguard: {message}\n").as_bytes());
}

/// The failures of something that is tried again and again.
#[derive(Default)]
pub(crate) struct Log(Option<String>);

impl Log {
    /// Writes a failure, unless the last try ended in the same one.
    pub(crate) fn outcome<T>(&mut self, outcome: anyhow::Result<T>) -> Option<T> {
        let failure = outcome.as_ref().err().map(|error| format!("{error:#}"));
        if let Some(line) = failure.as_ref().filter(|_| failure != self.0) {
            say(line);
        }
        self.0 = failure;
        outcome.ok()
    }
}
