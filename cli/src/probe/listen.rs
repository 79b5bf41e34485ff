//! `qkdkem probe --listen`: whether a client would accept less than QKD.
//!
//! The probe reads the client's hello, refuses it, and watches what the client does next. No
//! handshake is made, so it needs no certificate, settings or key.

use std::io::Write;
use std::net::TcpListener;
use std::os::fd::AsFd;
use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Context, anyhow, bail, ensure};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use serde::Serialize;

use super::args::Args;
use super::downgrades::{ALERT, HANDSHAKE};
use super::offer::Offer;
use super::report::{Downgrade, Format, row};
use super::socket::{Socket, unless_closed};
use super::starttls::{Next, StartTls};

/// The fatal alert "handshake failure", which a server without our groups sends.
const REFUSAL: [u8; 7] = [ALERT, 3, 3, 0, 2, 2, 40];
/// The most connections that are looked at.
const MAX_CONNECTIONS: usize = 16;

#[derive(Default, Serialize)]
struct Report {
    ok: bool,
    /// Whether the client offered QKD at all.
    qkd: bool,
    target: String,
    groups: Vec<&'static str>,
    downgrades: Vec<Downgrade>,
    error: Option<String>,
}

/// What the client did, over all its connections.
#[derive(Default)]
struct Seen {
    offers: Vec<Offer>,
    plaintext: bool,
    /// Whether it was told that there is no TLS, and left.
    left_without_tls: bool,
}

pub(super) fn run(args: &Args) -> anyhow::Result<ExitCode> {
    ensure!(
        !matches!(args.format, Format::Prometheus),
        "--listen has no metrics; choose --format text or json"
    );
    let mut report = Report {
        target: args.target.to_string(),
        ..Report::default()
    };
    let verdict = watch(args).and_then(|seen| judge(&seen, args.starttls, &mut report));
    report.error = verdict.err().map(|error| format!("{error:#}"));
    report.ok = report.error.is_none();
    match args.format {
        Format::Json => println!("{:#}", serde_json::json!(report)),
        _ => print!("{}", report.text()),
    }
    Ok(ExitCode::from(u8::from(!report.ok)))
}

fn watch(args: &Args) -> anyhow::Result<Seen> {
    let target = &args.target;
    let listener = TcpListener::bind((target.host.as_str(), target.port))
        .with_context(|| format!("cannot listen on {target}"))?;
    eprintln!("Listening on {target}. Now start the client.");
    let mut seen = Seen::default();
    for _ in 0..MAX_CONNECTIONS {
        // A mail client comes back only at its next queue run.
        let patience = match seen.offers.is_empty() || args.starttls == Some(StartTls::Smtp) {
            true => args.listen.wait,
            false => args.listen.retry_wait,
        };
        let mut ready = [PollFd::new(listener.as_fd(), PollFlags::POLLIN)];
        if poll(&mut ready, PollTimeout::try_from(patience)?)? == 0 {
            break;
        }
        let mut socket = Socket::new(listener.accept()?.0, Instant::now() + args.timeout)?;
        seen.take(&mut socket, args.starttls)
            .context("cannot follow the client (check --starttls)")?;
        if seen.plaintext || seen.left_without_tls {
            break;
        }
        if args.starttls == Some(StartTls::Smtp) && !seen.offers.is_empty() {
            eprintln!("Refused its hello. Now have it send again, as with `postqueue -f`.");
        }
    }
    Ok(seen)
}

impl Seen {
    /// Once a hello has been seen, a client that asks for TLS is told that there is none.
    fn take(&mut self, socket: &mut Socket, starttls: Option<StartTls>) -> anyhow::Result<()> {
        let has_tls = self.offers.is_empty();
        match starttls.map_or(Ok(Next::Tls), |protocol| protocol.serve(socket, has_tls))? {
            Next::Leaves => self.left_without_tls = !has_tls,
            Next::Plaintext => self.plaintext = true,
            Next::Tls => match unless_closed(socket.array())? {
                None => {}
                Some([HANDSHAKE]) => {
                    self.offers.push(Offer::read(socket)?);
                    // The client may have gone, which changes nothing about its offer.
                    let _ = socket.write_all(&REFUSAL);
                }
                Some([ALERT]) => bail!("it gave up before its hello; see its own error"),
                Some(_) => self.plaintext = true,
            },
        }
        Ok(())
    }
}

fn judge(seen: &Seen, starttls: Option<StartTls>, report: &mut Report) -> anyhow::Result<()> {
    let Some(first) = seen.offers.first() else {
        ensure!(
            !seen.plaintext,
            "the client spoke plaintext, without trying TLS"
        );
        bail!("no hello came; point the client at this address, or raise --wait");
    };
    report.groups = first.qkd_groups();
    report.qkd = !report.groups.is_empty();
    let any = |finding: fn(&Offer) -> Option<String>| Ok(seen.offers.iter().find_map(finding));
    let plaintext = if seen.plaintext {
        Ok(Some(
            "it tried again without TLS; make TLS mandatory".to_owned(),
        ))
    } else if starttls == Some(StartTls::Smtp) && !seen.left_without_tls {
        Err(anyhow!("it did not send again within --wait"))
    } else {
        Ok(None)
    };
    report.downgrades = vec![
        Downgrade::new("classical", any(Offer::classical)),
        Downgrade::new("tls1.2", any(Offer::tls12)),
        Downgrade::new("resumption", any(Offer::resumption)),
        Downgrade::new("plaintext", plaintext),
    ];
    ensure!(report.qkd, "the client offers no QKD group");
    ensure!(
        report.downgrades.iter().all(|check| check.refused),
        "the client offers QKD, but was not shown to insist on it"
    );
    Ok(())
}

impl Report {
    fn text(&self) -> String {
        let mut text = match &self.error {
            None => "OK: the client accepts nothing but QKD\n".to_owned(),
            Some(error) => format!("FAILED: {error}\n"),
        };
        if self.qkd {
            text += &row("groups", &self.groups.join(", "));
        }
        text.extend(self.downgrades.iter().map(Downgrade::row));
        text
    }
}
