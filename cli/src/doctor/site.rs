//! One site: its settings, its agent, its credentials, and then its KME.

use std::fs::File;
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::{Duration, Instant, SystemTime};

use etsi_client::tls::Credentials;
use etsi_client::{v004, v014};
use qkdkem_supply::admission::SigningKey;
use qkdkem_supply::backend::{Backend, Etsi004, Etsi014};
use qkdkem_supply::settings::{Api, Flow, KmeSettings};
use qkdkem_supply::{Origin, Settings, agent};

use super::report::{Problem, Report, Verdict, counted, date};
use super::{address, peers};

/// We wait at least this long, to tell a slow KME from a dead one.
const PATIENCE: Duration = Duration::from_secs(5);

/// A site whose KME answers.
pub(super) struct Site {
    pub(super) settings: Settings,
    pub(super) kme: Box<dyn Backend>,
}

/// What it takes to call a KME.
pub(super) struct Access<'a> {
    pub(super) settings: &'a Settings,
    /// The SAE IDs to ask it about. Never empty.
    pub(super) peers: Vec<&'a str>,
    pub(super) credentials: Option<&'a Credentials>,
    pub(super) token: Option<&'a str>,
}

pub(super) fn deadline(settings: &Settings) -> Instant {
    Instant::now() + settings.timeout.max(PATIENCE)
}

/// Stops at the first link of the chain that is broken.
pub(super) async fn examine(path: Option<&Path>, title: &str, report: &mut Report) -> Option<Site> {
    report.section(title);
    let settings = report.require("settings", Settings::find(path))?;
    describe(&settings, report);
    let agent_answers = check_agent(&settings, report);
    let Some(kme) = &settings.kme else {
        report.skip(
            "credentials",
            "only the agent has them: run this with the agent's settings",
        );
        return None;
    };
    check_policy(&settings, kme, report);
    check_logs(&settings, report);
    if agent_answers && is_kept_from_us(kme) {
        report.skip(
            "credentials",
            "only the agent may read them: run this as its user",
        );
        return None;
    }

    // The reference's variables name a KME for each role, and may leave one out.
    if settings.path.is_none() && matches!(kme.api, Api::V014(_)) {
        let mut drawing = None;
        if let Ok(kme) = settings.kme_for(Origin::Drawn) {
            drawing = connect(&settings, kme, Origin::Drawn, report).await;
        }
        if let Ok(kme) = settings.kme_for(Origin::Collected) {
            report.section("The KME for collecting");
            connect(&settings, kme, Origin::Collected, report).await;
        }
        return drawing.map(|kme| Site { settings, kme });
    }
    let kme = connect(&settings, kme, Origin::Drawn, report).await?;
    Some(Site { settings, kme })
}

fn describe(settings: &Settings, report: &mut Report) {
    let source = match &settings.path {
        Some(path) => path.display().to_string(),
        None => "the reference's environment variables".to_owned(),
    };
    let Some(kme) = &settings.kme else {
        return report.ok("settings", format!("{source}: keys come from the agent"));
    };
    let api = if matches!(kme.api, Api::V014(_)) {
        "014"
    } else {
        "004"
    };
    let peers = counted(settings.peers.len() as u64, "peer");
    report.ok(
        "settings",
        format!(
            "{source}: {:?}, ETSI {api}, {} flow, {peers}",
            settings.sae_id, settings.flow
        ),
    );
}

fn check_agent(settings: &Settings, report: &mut Report) -> bool {
    let Some(named) = &settings.agent else {
        return false;
    };
    let Some(status) = report.require("agent", agent::status(settings)) else {
        return false;
    };
    report.ok(
        "agent",
        format!(
            "answers at {} as {:?}",
            named.socket.display(),
            status.sae_id
        ),
    );
    if let Some(error) = &status.kme_error {
        report.fail("agent", Problem::from_line(error));
    }
    if let Some(kme) = &settings.kme
        && (status.sae_id != settings.sae_id || status.kme != kme.api.addresses())
    {
        let cause = format!(
            "the agent runs with other settings, as {:?} at {}",
            status.sae_id,
            status.kme.join(", ")
        );
        report.warn(
            "agent",
            Problem::new(cause, "reload or restart it with this file"),
        );
    }
    true
}

/// Settings that work, and that an operator should know about.
fn check_policy(settings: &Settings, kme: &KmeSettings, report: &mut Report) {
    match settings.key_budget {
        Some(rate) => report.ok(
            "budget",
            format!(
                "{} keys a second for each peer, {} at once",
                rate.per_second, rate.burst
            ),
        ),
        None => report.warn(
            "budget",
            Problem::new(
                "there is no [budget], so whoever can start a handshake can drain the KME",
                "add [budget] with keys_per_second and burst, within what the QKD link makes",
            ),
        ),
    }
    check_flows(settings, report);
    if kme.danger_allow_repeated_keys {
        report.warn(
            "danger",
            Problem::new(
                "danger_allow_repeated_keys is on, so one QKD key may serve many handshakes",
                "remove it anywhere but in a lab",
            ),
        );
    }
    for line in settings.exposed_secrets() {
        report.warn("permissions", Problem::from_line(&line));
    }
    // With an agent the key is the agent's to read.
    if let Some(path) = settings
        .admission_key
        .as_ref()
        .filter(|path| settings.agent.is_none() || !is_denied(path))
        && let Some(key) = report.require(
            "admission",
            SigningKey::load(path).and_then(|key| key.public_key()),
        )
    {
        report.ok("admission", format!("hellos are signed by {key}"));
    }
}

/// In the client flow a server waits for the KME on the word of whoever sent the hello.
fn check_flows(settings: &Settings, report: &mut Report) {
    let accepts = |flow| settings.accept_flows.contains(&flow);
    let is_open = settings.peers.iter().any(|peer| peer.admission.is_empty());
    if accepts(Flow::Client) && accepts(Flow::Server) && is_open {
        let advice = "as a server this host looks up the key ID in anyone's hello; if no peer uses \
                      the client flow, set accept_flows = [\"server\"]";
        report.ok("flows", advice);
    }
}

/// Creates no file: it would belong to this user, and not to the program that is to write it.
fn check_logs(settings: &Settings, report: &mut Report) {
    // Without its audit log, a site refuses every handshake.
    for (setting, path, verdict) in [
        ("log.audit", &settings.log.audit, Verdict::Failed),
        ("log.file", &settings.log.file, Verdict::Warning),
    ] {
        let Some(path) = path else { continue };
        let directory = Path::new(".").join(path.parent().unwrap_or(path));
        let flaw = match directory.try_exists() {
            Ok(false) => "its directory does not exist",
            _ if path.is_dir() => "it is a directory",
            _ => continue,
        };
        let cause = format!("{setting}: {} cannot be written: {flaw}", path.display());
        let fix = "name a file in a directory that exists";
        report.problem("settings", verdict, Problem::new(cause, fix));
    }
}

fn is_kept_from_us(kme: &KmeSettings) -> bool {
    [&kme.cert, &kme.key, &kme.password_file, &kme.token_file]
        .into_iter()
        .flatten()
        .any(|path| is_denied(path))
}

fn is_denied(path: &Path) -> bool {
    // Opening a FIFO would wait for a writer.
    let opened = File::options()
        .read(true)
        .custom_flags(nix::libc::O_NONBLOCK)
        .open(path);
    opened.is_err_and(|error| error.kind() == io::ErrorKind::PermissionDenied)
}

async fn connect(
    settings: &Settings,
    kme: &KmeSettings,
    origin: Origin,
    report: &mut Report,
) -> Option<Box<dyn Backend>> {
    let credentials = report.require("credentials", kme.credentials())?;
    let token = report.require("credentials", kme.token())?;
    if let Some(credentials) = &credentials {
        report.require("credentials", credentials.check())?;
        describe_credentials(credentials, report);
    }
    let peers = settings.peers.iter().map(|peer| match origin {
        Origin::Drawn => peer.sae_id.as_str(),
        Origin::Collected => settings.master_sae_id(&peer.sae_id),
    });
    let access = Access {
        peers: peers.collect(),
        settings,
        credentials: credentials.as_ref(),
        token: token.as_ref().map(|token| token.as_str()),
    };
    match &kme.api {
        Api::V014(addresses) => {
            let working = address::working(addresses, &access, report).await?;
            let client = v014::Kme::new(&working, access.credentials?, access.token);
            let client = report.require("credentials", client)?;
            peers::examine(&client, &access.peers, settings, report)
                .await
                .then(|| Box::new(Etsi014(client)) as _)
        }
        Api::V004(addresses, qos) => {
            let working = address::working(addresses, &access, report).await?;
            report.skip(
                "status",
                "ETSI 004 has no status or stock; only a key shows that a peer is known",
            );
            let client =
                report.require("credentials", v004::Kme::new(&working, access.credentials))?;
            Some(Box::new(Etsi004::new(
                client,
                qos.clone(),
                &settings.sae_id,
            )))
        }
    }
}

fn describe_credentials(credentials: &Credentials, report: &mut Report) {
    if let Some(ours) = credentials.identity.certificate() {
        report.ok(
            "credentials",
            format!(
                "the key belongs to \"{}\", issued by \"{}\"",
                ours.subject, ours.issuer
            ),
        );
        if ours.not_before > SystemTime::now() {
            let cause = format!(
                "our certificate is not valid before {}",
                date(ours.not_before)
            );
            report.warn(
                "expiry",
                Problem::new(cause, "wait, or correct this machine's clock"),
            );
        }
    }
    report.expiry(
        "our certificate",
        credentials.identity.not_after(),
        Verdict::Failed,
    );
    if let Some(not_after) = credentials.trust.not_after() {
        // A trust anchor's own dates are not enforced.
        report.expiry("the CA certificate", not_after, Verdict::Warning);
    }
    match credentials.trust.crl_next_update() {
        Some(due) if due < SystemTime::now() => report.warn(
            "expiry",
            Problem::new(
                format!(
                    "the CRL was due to be replaced on {}, and later revocations are missed",
                    date(due)
                ),
                "fetch the CA's current CRL, and reload the agent or restart the program",
            ),
        ),
        Some(due) => report.ok("expiry", format!("the CRL is current until {}", date(due))),
        None => {}
    }
}
