//! The outcome of a run, as Markdown.

use std::time::SystemTime;
use std::{env, fmt};

use crate::{process, root};

/// The most keys that a run spends: 2 for the doctor, 4 for the client and 4 for handshakes.
pub const MAX_KEYS: usize = 10;

/// What was seen, or what went wrong.
pub(super) type Outcome = Result<String, String>;

/// The outcome of a run. It displays as Markdown, and holds no key, password or token.
pub struct Report {
    heading: String,
    rows: Vec<(String, usize, Outcome)>,
    attachments: Vec<(&'static str, String)>,
}

impl Report {
    pub(super) fn new() -> Self {
        let mut git = process::command("git");
        let commit = git
            .args(["describe", "--always", "--dirty"])
            .current_dir(root())
            .output();
        let commit = commit
            .ok()
            .filter(|output| output.status.success())
            .map(|output| output.stdout);
        let heading = format!(
            "qkdkem {} ({}) on {} {}, {}",
            env!("CARGO_PKG_VERSION"),
            String::from_utf8_lossy(commit.as_deref().unwrap_or(b"no commit")).trim(),
            env::consts::OS,
            env::consts::ARCH,
            humantime::format_rfc3339_seconds(SystemTime::now()),
        );
        Self {
            heading,
            rows: Vec::new(),
            attachments: Vec::new(),
        }
    }

    /// Whether every test passed.
    pub fn passed(&self) -> bool {
        self.rows.iter().all(|(_, _, outcome)| outcome.is_ok())
    }

    /// How many keys were spent. A test that failed counts all that it may have spent.
    pub fn keys_spent(&self) -> usize {
        self.rows.iter().map(|(_, keys, _)| keys).sum()
    }

    pub(super) fn record(&mut self, test: &str, keys: usize, outcome: Outcome) {
        self.rows.push((test.to_owned(), keys, outcome));
    }

    pub(super) fn attach(&mut self, title: &'static str, text: String) {
        self.attachments.push((title, text));
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let verdict = if self.passed() { "passed" } else { "FAILED" };
        writeln!(f, "# KME test report: {verdict}\n\n{}\n", self.heading)?;
        writeln!(
            f,
            "Keys spent: {} of at most {MAX_KEYS}.\n",
            self.keys_spent()
        )?;
        writeln!(
            f,
            "Make, model and firmware of the KMEs: (please fill in)\n"
        )?;
        writeln!(f, "| Test | Result | Keys | Notes |\n|---|---|---|---|")?;
        let cell = |text: &str| {
            text.trim()
                .replace('|', "\\|")
                .replace(char::is_control, " ")
        };
        for (test, keys, outcome) in &self.rows {
            let (Ok(notes) | Err(notes)) = outcome;
            let result = if outcome.is_ok() {
                "passed"
            } else {
                "**FAILED**"
            };
            writeln!(
                f,
                "| {} | {result} | {keys} | {} |",
                cell(test),
                cell(notes)
            )?;
        }
        for (title, text) in &self.attachments {
            writeln!(f, "\n## {title}\n\n```text\n{}\n```", text.trim_end())?;
        }
        Ok(())
    }
}
