//! How many handshakes a link can serve: its store against the budget, and expansion.

use humantime::format_duration;
use qkdkem_supply::Settings;
use qkdkem_supply::settings::PeerSettings;

use super::report::Report;
use crate::table::counted;

/// A KME does not report its key rate, so a store of at most this many keys is taken to mean a slow
/// link.
const SMALL_STORE: u64 = 1000;

/// Says what `[expansion]` allows, if the settings have it.
pub(super) fn describe_expansion(settings: &Settings, report: &mut Report) {
    let Some(limits) = settings.expansion else {
        return;
    };
    let message = format!(
        "with a peer that agrees, one key serves up to {} for up to {}, and is renewed after {}",
        counted(limits.max_handshakes.into(), "handshake"),
        format_duration(limits.max_age),
        format_duration(limits.renew_after),
    );
    report.ok("expansion", message);
    if let Some(line) = settings.idle_expansion() {
        report.warn_of("expansion", &line);
    }
}

/// Compares the budget with the most keys that the KME can store for `peer`.
pub(super) fn compare_with_store(
    settings: &Settings,
    peer: &PeerSettings,
    store: u64,
    report: &mut Report,
) {
    let budget = settings.key_budget_of(peer);
    let place = peer.key_budget.map_or("[budget]", |_| "its [[peer]]");
    let peer = &peer.sae_id;
    // The last quarter is left for the other direction and the link's other users.
    let advised = store - store / 4;
    let expands = settings.expansion.is_some();
    match budget.map(|rate| u64::from(rate.burst)) {
        Some(burst) if burst > store => report.warn(
            "budget",
            format!("{peer:?}: a burst of {burst} can empty the KME's store of {store}"),
            format!("set burst = {advised} under {place}"),
        ),
        Some(burst) if burst < store / 2 && !expands => {
            let fix = match store <= SMALL_STORE {
                true => format!("to serve more, set burst = {advised} under {place}"),
                false => format!("set burst under {place} to the most that you expect"),
            };
            let cause = format!(
                "{peer:?}: more than {} at once are refused, although the KME stores {store} keys",
                counted(burst, "connection")
            );
            report.ok("budget", format!("{cause}; {fix}"));
        }
        _ => {}
    }
    if store <= SMALL_STORE && !expands {
        let advice = format!(
            "{peer:?}: each handshake takes a key, and the KME stores only {store}; if handshakes \
             can outrun the link, add [expansion] with max_age = \"2m\" at both ends, which lets \
             them share keys"
        );
        report.ok("expansion", advice);
    }
}
