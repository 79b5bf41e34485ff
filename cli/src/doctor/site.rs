//! One site: its settings, its agent, and then each of its KMEs.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use qkdkem_supply::admission::{PublicKey, Rules, SigningKey};
use qkdkem_supply::agent::Status;
use qkdkem_supply::settings::{Api, DEFAULT_KME, Flow, KmeSettings, Rate};
use qkdkem_supply::{Origin, Settings, agent};

use super::kme::{Kme, connect};
use super::report::{Problem, Report, Verdict};
use super::{admission, capacity};
use crate::table::counted;

/// A site with at least one KME that answers.
pub(super) struct Site {
    pub(super) settings: Settings,
    pub(super) admission: Rules,
    /// Those that answer, by label.
    pub(super) kmes: BTreeMap<String, Kme>,
}

/// Checks the settings, the agent and each KME. A KME's checks stop at the first that fails.
pub(super) async fn examine(path: Option<&Path>, title: &str, report: &mut Report) -> Option<Site> {
    report.section(title);
    let settings = report.require("settings", Settings::find(path))?;
    describe(&settings, report);
    let agent = check_agent(&settings, report);
    if settings.kmes.is_empty() {
        report.skip(
            "credentials",
            "only the agent has them: run this with the agent's settings",
        );
        return None;
    }
    check_policy(&settings, report);
    check_logs(&settings, report);
    if settings.peers.is_empty() {
        let fix = "give `qkdkem peer add` another site's card, and run this again to check the KME";
        report.warn("settings", "there is no peer yet", fix);
        return None;
    }
    let key = admission_key(&settings, report);
    let admission = admission::examine(&settings, key, agent.as_ref(), report);

    let mut kmes = BTreeMap::new();
    for kme in &settings.kmes {
        if settings.kmes.iter().any(|it| it.label != DEFAULT_KME) {
            report.section(&format!("{title}: [{}]", kme.section()));
            if !describe_one_of_several(&settings, kme, report) {
                continue;
            }
        }
        if agent.is_some() && is_kept_from_us(kme) {
            report.skip(
                "credentials",
                "only the agent may read them: run this as its user",
            );
        } else if let Some(working) = examine_kme(&settings, kme, report).await {
            kmes.insert(kme.label.clone(), working);
        }
    }
    (!kmes.is_empty()).then_some(Site {
        settings,
        admission,
        kmes,
    })
}

async fn examine_kme(settings: &Settings, kme: &KmeSettings, report: &mut Report) -> Option<Kme> {
    if settings.path.is_some() || matches!(kme.api, Api::V004(..)) {
        return connect(settings, kme, Origin::Drawn, report).await;
    }
    // The reference's variables name a KME for each role, and may leave one out.
    let mut drawing = None;
    if let Ok(kme) = settings.kme_for(Origin::Drawn) {
        drawing = connect(settings, kme, Origin::Drawn, report).await;
    }
    if let Ok(kme) = settings.kme_for(Origin::Collected) {
        report.section("The KME for collecting");
        connect(settings, kme, Origin::Collected, report).await;
    }
    drawing
}

fn describe(settings: &Settings, report: &mut Report) {
    let source = match &settings.path {
        Some(path) => path.display().to_string(),
        None => "the reference's environment variables".to_owned(),
    };
    let kmes = match Vec::from_iter(settings.kmes.iter())[..] {
        [] => return report.ok("settings", format!("{source}: keys come from the agent")),
        [kme] => api(kme).to_owned(),
        ref kmes => counted(kmes.len() as u64, "KME"),
    };
    let peers = counted(settings.peers.len() as u64, "peer");
    let (sae_id, flow) = (&settings.sae_id, settings.flow);
    let message = format!("{source}: {sae_id:?}, {kmes}, {flow} flow, {peers}");
    report.ok("settings", message);
}

/// Returns whether the KME has any peer.
fn describe_one_of_several(settings: &Settings, kme: &KmeSettings, report: &mut Report) -> bool {
    let peers = settings.peers_at(kme).count() as u64;
    if peers == 0 {
        let fix = format!(
            "set kme = {:?} under a [[peer]], or remove the section",
            kme.label
        );
        report.warn("settings", "no peer uses this KME", fix);
    } else {
        let peers = counted(peers, "peer");
        report.ok(
            "settings",
            format!("{:?}, {}, {peers}", kme.sae_id, api(kme)),
        );
    }
    peers > 0
}

pub(super) fn api(kme: &KmeSettings) -> &'static str {
    match kme.api {
        Api::V014(_) => "ETSI 014",
        Api::V004(..) if kme.keeps_streams => "ETSI 004 with kept streams",
        Api::V004(..) => "ETSI 004",
    }
}

fn check_agent(settings: &Settings, report: &mut Report) -> Option<Status> {
    let socket = settings.agent.as_ref()?.socket.display();
    let status = report.require("agent", agent::status(settings))?;
    let message = format!("answers at {socket} as {:?}", status.sae_id);
    report.ok("agent", message);
    for error in status.kmes.values().flat_map(|kme| &kme.error) {
        report.problem("agent", Verdict::Failed, Problem::from_line(error));
    }
    if !settings.kmes.is_empty() && !runs_with(&status, settings) {
        let addresses = status.kmes.values().map(|kme| kme.addresses.join(", "));
        let cause = format!(
            "the agent runs with other settings, as {:?} at {}",
            status.sae_id,
            Vec::from_iter(addresses).join(" and ")
        );
        report.warn("agent", cause, "reload or restart it with this file");
    }
    Some(status)
}

fn runs_with(status: &Status, settings: &Settings) -> bool {
    let in_use = settings.peers.iter().filter_map(|it| settings.kme(&it.kme));
    let ours = in_use.map(|kme| (&kme.label, (&kme.sae_id, kme.api.addresses())));
    let theirs = status.kmes.iter();
    let theirs = theirs.map(|(label, kme)| (label, (&kme.sae_id, kme.addresses.clone())));
    status.sae_id == settings.sae_id && BTreeMap::from_iter(ours) == theirs.collect()
}

/// Settings that work, and that an operator should know about.
fn check_policy(settings: &Settings, report: &mut Report) {
    let own = settings.peers.iter().filter(|it| it.key_budget.is_some());
    let own = own.count();
    if own > 0 {
        let peers = counted(own as u64, "peer");
        report.ok("budget", format!("there is one of its own for {peers}"));
    }
    match settings.key_budget {
        Some(Rate { per_second, burst }) => report.ok(
            "budget",
            format!("{per_second} keys a second for each peer, {burst} at once"),
        ),
        None if own == settings.peers.len() => {}
        None => report.warn(
            "budget",
            "there is no [budget], so whoever can start a handshake can drain the KME",
            "add [budget] with keys_per_second and burst, within what the QKD link makes",
        ),
    }
    capacity::describe_expansion(settings, report);
    check_flows(settings, report);
    let fix = "remove it anywhere but in a lab";
    for kme in &settings.kmes {
        if kme.danger_allow_repeated_keys {
            let cause =
                "danger_allow_repeated_keys is on, so one QKD key may serve many handshakes";
            report.warn("danger", format!("{}.{cause}", kme.section()), fix);
        }
    }
    if settings.admits_paper_groups {
        let cause = "admission.danger_allow_paper_groups is on, so anyone can spend keys at a server \
                     that allows one of those groups";
        report.warn("danger", cause, fix);
    }
    for line in settings.exposed_secrets() {
        report.warn_of("permissions", &line);
    }
}

fn admission_key(settings: &Settings, report: &mut Report) -> Option<PublicKey> {
    // With an agent, only the agent needs to be able to read the key.
    let is_needed = |path: &&Path| settings.agent.is_none() || !is_denied(path);
    let path = settings.admission_key.as_deref().filter(is_needed)?;
    let key = SigningKey::load(path).and_then(|key| key.public_key());
    report.require("admission", key)
}

fn check_flows(settings: &Settings, report: &mut Report) {
    for line in settings.flow_conflicts() {
        report.warn_of("flows", &line);
    }
    // In the client flow, anyone who sends a hello can make the server wait for its KME.
    let accepts = |flow| settings.accept_flows.contains(&flow);
    let is_open =
        !settings.requires_admission && settings.peers.iter().any(|peer| peer.admission.is_empty());
    let is_optional = settings
        .peers
        .iter()
        .all(|peer| settings.has_flow(peer, Flow::Server));
    if accepts(Flow::Client) && accepts(Flow::Server) && is_open && is_optional {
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
