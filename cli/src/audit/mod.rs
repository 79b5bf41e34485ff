//! `qkdkem audit`: what the audit logs of one site or several show, and whether they hold together.

mod files;
mod findings;
mod keys;
mod report;
mod runs;
mod scope;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, ensure};
use qkdkem_supply::audit::{Event, Flaw, Line};

use self::files::{Logs, Place};
use self::findings::{Findings, Kind};
use self::keys::Keys;
use self::report::{Period, Report};
use self::runs::Runs;
use self::scope::{Scope, Time};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Audit logs in any order, plain or gzipped. A directory stands for the files in it that have
    /// `.jsonl` in their names
    #[arg(required = true, value_name = "LOG")]
    logs: Vec<PathBuf>,
    #[command(flatten)]
    scope: Scope,
    /// What each row covers, in UTC
    #[arg(long, value_enum, default_value_t)]
    period: Period,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(args: Args) -> Result<ExitCode> {
    let scope = &args.scope;
    ensure!(!scope.is_empty(), "--until must be later than --since");
    let logs = Logs::find(&args.logs)?;
    let mut audit = Audit {
        findings: Findings::new(&logs, scope),
        keys: Keys::new(&logs),
        runs: Runs::default(),
        lines: 0,
    };
    logs.read(|place, bytes| audit.take(place, bytes))?;

    let mut findings = audit.findings;
    let open = audit.runs.check(&mut findings);
    let figures = audit.keys.check(scope, &mut findings)?;
    let (files, lines) = (logs.len(), audit.lines);
    let report = Report::new(files, lines, figures, args.period, findings, open);
    match args.json {
        true => println!("{}", serde_json::to_string_pretty(&report)?),
        false => print!("{report}"),
    }
    Ok(ExitCode::from(u8::from(!report.ok)))
}

struct Audit<'a> {
    findings: Findings<'a>,
    keys: Keys,
    runs: Runs,
    lines: u64,
}

impl Audit<'_> {
    fn take(&mut self, place: Place, bytes: Result<&[u8], String>) {
        let findings = &mut self.findings;
        let line = match bytes.map_err(Flaw::Malformed).and_then(Line::parse) {
            Ok(line) => line,
            // If its writer never finished it, the chain shows that.
            Err(Flaw::Torn) => {
                let text = || "this line is torn, and left out".into();
                return findings.add(Kind::Torn, place, Time::ALWAYS, text);
            }
            Err(Flaw::Malformed(flaw)) => {
                let text = || format!("this is no line of an audit log: {flaw}");
                return findings.add(Kind::Unreadable, place, Time::ALWAYS, text);
            }
        };
        self.lines += 1;
        let time = Time::from(line.time);
        match line.link {
            Some(link) => self.runs.take(link, &line.event, time, place, findings),
            None if line.site.is_some() => findings.add(Kind::Altered, place, Time::ALWAYS, || {
                "this line was altered: it has lost its chain".into()
            }),
            None => findings.add(Kind::Unchained, place, time..=time, || {
                "this line has no chain, so only the other end's log can vouch for it".into()
            }),
        }
        let site = self.keys.site(&line, place);
        match line.event {
            Event::Key(key) => self.keys.take(site, &key, time, place, findings),
            Event::Gap(count) => findings.add(Kind::Missing, place, time..=time, || {
                format!("{count} lines were lost before this one, as their disk had failed")
            }),
            _ => {}
        }
    }
}
