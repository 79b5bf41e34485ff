//! What the doctor found, for people and for programs.

use std::io::{self, IsTerminal, Write};
use std::time::{Duration, SystemTime};

use serde::Serialize;

use crate::table::{self, counted};

/// How long before its expiry a certificate earns a warning.
const EXPIRY_NOTICE: Duration = Duration::from_secs(30 * DAY);
const DAY: u64 = 24 * 60 * 60;

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Verdict {
    Ok,
    Skipped,
    Warning,
    Failed,
}

#[derive(Serialize)]
struct Finding {
    section: String,
    check: &'static str,
    verdict: Verdict,
    message: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    fix: Option<String>,
}

/// A cause and its fix.
pub(super) struct Problem(pub(super) String, pub(super) String);

impl Problem {
    pub(super) fn new(cause: impl Into<String>, fix: impl Into<String>) -> Self {
        Self(cause.into(), fix.into())
    }

    /// Splits a message of the form "cause; fix".
    pub(super) fn from_line(line: &str) -> Self {
        let (cause, fix) = line
            .rsplit_once("; ")
            .unwrap_or((line, "correct that, and run this again"));
        Self::new(cause, fix)
    }
}

impl From<etsi_client::Error> for Problem {
    fn from(error: etsi_client::Error) -> Self {
        Self::new(error.problem(), error.fix())
    }
}

impl From<qkdkem_supply::Error> for Problem {
    fn from(error: qkdkem_supply::Error) -> Self {
        Self::from_line(error.detail())
    }
}

impl From<qkdkem_supply::backend::Failure> for Problem {
    fn from(failure: qkdkem_supply::backend::Failure) -> Self {
        qkdkem_supply::Error::from(failure).into()
    }
}

/// Collects findings. As text, each is printed at once, since the next may take seconds.
#[derive(Default)]
pub(super) struct Report {
    json: bool,
    /// Whether only problems are wanted just now.
    is_brief: bool,
    section: String,
    findings: Vec<Finding>,
    /// The keys spent, including those that may have been lost with a reply.
    pub(super) keys_spent: usize,
}

impl Report {
    pub(super) fn new(json: bool) -> Self {
        Self {
            json,
            ..Self::default()
        }
    }

    pub(super) fn section(&mut self, title: &str) {
        self.section = printable(title);
        let gap = if self.findings.is_empty() { "" } else { "\n" };
        self.say(&format!("{gap}{}", self.section));
    }

    /// Runs `checks`, and if `is_brief` keeps only the problems that they find.
    pub(super) fn briefly(&mut self, is_brief: bool, checks: impl FnOnce(&mut Self)) {
        self.is_brief = is_brief;
        checks(self);
        self.is_brief = false;
    }

    /// Says how far a long check has come. A program that reads the JSON is not told.
    pub(super) fn progress(&self, message: &str) {
        if !self.json || io::stderr().is_terminal() {
            eprintln!("{:21}{message}", "");
        }
    }

    pub(super) fn ok(&mut self, check: &'static str, message: impl AsRef<str>) {
        self.add(check, Verdict::Ok, message.as_ref(), None);
    }

    pub(super) fn skip(&mut self, check: &'static str, why: &str) {
        self.add(check, Verdict::Skipped, why, None);
    }

    pub(super) fn warn(
        &mut self,
        check: &'static str,
        cause: impl AsRef<str>,
        fix: impl AsRef<str>,
    ) {
        self.add(check, Verdict::Warning, cause.as_ref(), Some(fix.as_ref()));
    }

    /// Warns with a message of the form "cause; fix".
    pub(super) fn warn_of(&mut self, check: &'static str, line: &str) {
        self.problem(check, Verdict::Warning, Problem::from_line(line));
    }

    pub(super) fn fail(
        &mut self,
        check: &'static str,
        cause: impl AsRef<str>,
        fix: impl AsRef<str>,
    ) {
        self.add(check, Verdict::Failed, cause.as_ref(), Some(fix.as_ref()));
    }

    pub(super) fn problem(
        &mut self,
        check: &'static str,
        verdict: Verdict,
        problem: impl Into<Problem>,
    ) {
        let Problem(cause, fix) = problem.into();
        self.add(check, verdict, &cause, Some(&fix));
    }

    /// The value, or `None` once the failure is reported.
    pub(super) fn require<T>(
        &mut self,
        check: &'static str,
        result: Result<T, impl Into<Problem>>,
    ) -> Option<T> {
        let fail = |problem| self.problem(check, Verdict::Failed, problem);
        result.map_err(fail).ok()
    }

    /// Reports when `what` expires. `if_expired` is how bad it is if it has.
    pub(super) fn expiry(&mut self, what: &str, not_after: SystemTime, if_expired: Verdict) {
        let date = date(not_after);
        match not_after.duration_since(SystemTime::now()) {
            Err(_) => {
                let cause = format!("{what} expired on {date}");
                let fix = "have it renewed, or correct this machine's clock";
                self.add("expiry", if_expired, &cause, Some(fix));
            }
            Ok(left) if left < EXPIRY_NOTICE => {
                let days = counted(left.as_secs() / DAY, "day");
                let cause = format!("{what} expires on {date}, in {days}");
                self.warn("expiry", cause, "have it renewed");
            }
            Ok(_) => self.ok("expiry", format!("{what} is valid until {date}")),
        }
    }

    /// Prints the summary, or the whole JSON document. Returns whether nothing failed.
    pub(super) fn finish(self) -> bool {
        let verdicts = || self.findings.iter().map(|it| it.verdict);
        let count = |verdict| verdicts().filter(|it| *it == verdict).count() as u64;
        let (failures, warnings) = (count(Verdict::Failed), count(Verdict::Warning));
        if self.json {
            let document = serde_json::json!({
                "ok": failures == 0,
                "failures": failures,
                "warnings": warnings,
                "keys_spent": self.keys_spent,
                "checks": self.findings,
            });
            print(&format!("{document:#}"));
        } else {
            let (failures, warnings) = (counted(failures, "failure"), counted(warnings, "warning"));
            let spent = counted(self.keys_spent as u64, "key");
            print(&format!("\n{failures}, {warnings}, {spent} spent"));
        }
        failures == 0
    }

    fn add(&mut self, check: &'static str, verdict: Verdict, message: &str, fix: Option<&str>) {
        if self.is_brief && matches!(verdict, Verdict::Ok | Verdict::Skipped) {
            return;
        }
        let (message, fix) = (printable(message), fix.map(printable));
        let label = match verdict {
            Verdict::Ok => "ok",
            Verdict::Skipped => "skip",
            Verdict::Warning => "warn",
            Verdict::Failed => "FAIL",
        };
        self.say(&format!("  {label:<4}  {check:<11}  {message}"));
        if let Some(fix) = &fix {
            self.say(&format!("{:21}fix: {fix}", ""));
        }
        self.findings.push(Finding {
            section: self.section.clone(),
            check,
            verdict,
            message,
            fix,
        });
    }

    fn say(&self, line: &str) {
        if !self.json {
            print(line);
        }
    }
}

pub(super) fn millis(time: Duration) -> String {
    format!("{:.1} ms", time.as_secs_f64() * 1e3)
}

pub(super) fn date(time: SystemTime) -> String {
    let text = humantime::format_rfc3339_seconds(time).to_string();
    text.split('T').next().unwrap_or_default().to_owned()
}

fn print(line: &str) {
    // A reader that has gone, such as `head`, must not stop us with a key stream open.
    let _ = writeln!(io::stdout(), "{line}");
}

/// Certificates and KMEs supply some of the text, so it is escaped and bounded.
fn printable(text: &str) -> String {
    table::printable(&String::from_iter(text.chars().take(1000)))
}
