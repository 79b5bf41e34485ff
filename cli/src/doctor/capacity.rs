//! How many handshakes a link can serve: its store against the budget, and expansion.

use humantime::format_duration;
use qkdkem_supply::Settings;
use qkdkem_supply::settings::Flow;

use super::report::{Problem, Report, counted};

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
    if let Some(line) = idle_expansion(settings) {
        report.warn("expansion", Problem::from_line(&line));
    }
}

/// Why `[expansion]` has no effect on this host's clients, and the fix.
pub(crate) fn idle_expansion(settings: &Settings) -> Option<String> {
    let line = "keys are expanded only in the server flow, so [expansion] has no effect when this \
                host is the client; set flow = \"server\", which over ETSI 004 needs streams = \"kept\"";
    (settings.expansion.is_some() && settings.flow == Flow::Client).then(|| line.to_owned())
}

/// Compares the budget with the most keys that the KME can store for `peer`.
pub(super) fn compare_with_store(settings: &Settings, peer: &str, store: u64, report: &mut Report) {
    // The last quarter is left for the other direction and the link's other users.
    let advised = store - store / 4;
    let expands = settings.expansion.is_some();
    match settings.key_budget.map(|rate| u64::from(rate.burst)) {
        Some(burst) if burst > store => report.warn(
            "budget",
            Problem::new(
                format!("{peer:?}: a burst of {burst} can empty the KME's store of {store}"),
                format!("set burst = {advised} under [budget]"),
            ),
        ),
        Some(burst) if burst < store / 2 && !expands => {
            let fix = match store <= SMALL_STORE {
                true => format!("to serve more, set burst = {advised} under [budget]"),
                false => "set burst under [budget] to the most that you expect".to_owned(),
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
