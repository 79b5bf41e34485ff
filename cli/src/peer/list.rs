//! `qkdkem peer list`: the file's peers, with what the agent has seen of them.

use qkdkem_supply::admission::{Card, Signed};
use qkdkem_supply::settings::PeerSettings;
use qkdkem_supply::{Settings, agent};

use crate::table;

const HEADING: [&str; 6] = [
    "PEER",
    "KME",
    "BUDGET",
    "FINGERPRINT",
    "ADMISSION KEY",
    "LAST SIGNED",
];

pub(super) fn text(settings: &Settings) -> String {
    if settings.peers.is_empty() {
        return "No peers yet. Give `qkdkem peer add` another site's card.\n".into();
    }
    let status = agent::status(settings);
    if let Err(error) = &status {
        eprintln!(
            "Note: only the agent knows when a peer last signed, and {}.",
            error.detail()
        );
    }
    let rows = settings.peers.iter().flat_map(|peer| {
        let last = status.as_ref().map(|it| it.last_signed.get(&peer.sae_id));
        rows(settings, peer, last.ok())
    });
    table::render([HEADING.map(String::from)].into_iter().chain(rows))
}

/// A row for each of the peer's keys. `last` is `None` without an agent.
fn rows(
    settings: &Settings,
    peer: &PeerSettings,
    last: Option<Option<&Signed>>,
) -> Vec<[String; 6]> {
    let budget = settings.key_budget_of(peer).map_or("none".into(), |rate| {
        format!("{}/s, {} at once", rate.per_second, rate.burst)
    });
    let row = |fingerprint: &str, key: &str, signed: &str| {
        let name = peer.sae_id.escape_debug().to_string();
        [&name, &peer.kme, &budget, fingerprint, key, signed].map(String::from)
    };
    if peer.admission.is_empty() {
        let state = match settings.requires_admission {
            true => "none: refused until its card is added",
            false => "none: open to anyone",
        };
        return vec![row("-", state, "-")];
    }
    let card = Card {
        sae_id: peer.sae_id.clone(),
        keys: peer.admission.clone(),
    };
    let keys = card.keys.iter().map(ToString::to_string);
    keys.map(|key| {
        let signed = match last {
            Some(Some(last)) if last.key == key => last.date().to_string(),
            Some(_) => "-".into(),
            None => "?".into(),
        };
        row(&card.fingerprint(), &key, &signed)
    })
    .collect()
}
