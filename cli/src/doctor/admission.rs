//! Admission: this site's key and peers, what its agent runs with, and what the other site lists.

use qkdkem_supply::Settings;
use qkdkem_supply::admission::{PublicKey, Rules};
use qkdkem_supply::agent::Status;

use super::report::Report;
use crate::admission_key;
use crate::table::counted;

const ADD_CARD: &str = "give `qkdkem peer add` here what `qkdkem peer card` prints there";

/// Returns the admission that the file asks for. `key` is `None` if it names none that we can read.
pub(super) fn examine(
    settings: &Settings,
    key: Option<PublicKey>,
    agent: Option<&Status>,
    report: &mut Report,
) -> Rules {
    let running = agent.and_then(|status| status.admission.as_ref());
    let mut rules = Rules::new(settings, key);
    if settings.admission_key.is_some() && key.is_none() {
        rules.key = running.and_then(|it| it.key.clone());
    }
    if let Some(key) = &rules.key {
        report.ok("admission", format!("hellos are signed by {key}"));
    }
    if let Some(next) = admission_key::waiting(settings) {
        let cause = format!("the next key still waits in {}", next.display());
        let fix = "once every peer has the new card, run `qkdkem admission-key --switch`";
        report.warn("admission", cause, fix);
    }
    check_peers(&rules, report);
    if let Some(difference) = running.and_then(|running| difference(&rules, running)) {
        let cause = format!("the agent runs with other admission than this file's: {difference}");
        report.fail("admission", cause, "run `qkdkem reload`");
    }
    rules
}

fn check_peers(rules: &Rules, report: &mut Report) {
    let keyless = rules.peers.iter().filter(|(_, keys)| keys.is_empty());
    let keyless = Vec::from_iter(keyless.map(|(name, _)| name));
    let closed = counted((rules.peers.len() - keyless.len()) as u64, "peer");
    let whose = match keyless[..] {
        [] => return report.ok("admission", format!("{closed} must sign")),
        [one] => format!("{one:?} has"),
        [first, ..] => format!(
            "{first:?} and {} have",
            counted(keyless.len() as u64 - 1, "other")
        ),
    };
    if rules.required {
        let cause = format!("{whose} no admission key here, and will be refused");
        report.warn("admission", cause, ADD_CARD);
    } else if keyless.len() < rules.peers.len() {
        let cause = format!(
            "{whose} no admission key, which leaves the KME open to strangers although {closed} must sign"
        );
        let fix = format!("{ADD_CARD}, and set required = true under [admission]");
        report.warn("admission", cause, fix);
    }
}

fn difference(file: &Rules, agent: &Rules) -> Option<String> {
    let mut names = file.peers.keys().chain(agent.peers.keys());
    if let Some(name) = names.find(|it| file.peers.get(*it) != agent.peers.get(*it)) {
        Some(format!("they differ on the peer {name:?}"))
    } else if file.key != agent.key {
        let key = agent.key.as_deref().unwrap_or("no key");
        Some(format!("it signs with {key}"))
    } else {
        (file != agent).then(|| "they differ under [admission]".into())
    }
}

/// Checks that the server admits the client. Each is its settings and their admission.
pub(super) fn check_pair(
    (client, signer): (&Settings, &Rules),
    (server, rules): (&Settings, &Rules),
    report: &mut Report,
) {
    let (a, b) = (&client.sae_id, &server.sae_id);
    let Some(listed) = rules.peers.get(a) else {
        return;
    };
    let mut fix =
        format!("give `qkdkem peer add` at {b:?} what `qkdkem peer card` prints at {a:?}");
    let cause = match &signer.key {
        _ if listed.is_empty() && !rules.required => return,
        Some(key) if listed.contains(key) => {
            return report.ok("admission", format!("{b:?} admits the key of {a:?}"));
        }
        Some(key) => format!("it does not list {key}"),
        None if client.admission_key.is_some() => {
            return report.skip("admission", &format!("the key of {a:?} cannot be read"));
        }
        None => {
            fix = format!("run `qkdkem admission-key FILE` at {a:?}, and then {fix}");
            format!("{a:?} has no admission key")
        }
    };
    let cause = format!("{b:?} refuses the hellos of {a:?}: {cause}");
    report.fail("admission", cause, fix);
}
