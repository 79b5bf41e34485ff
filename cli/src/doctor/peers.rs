//! What an ETSI 014 KME says of each peer.

use etsi_client::v014::{Kme, MAX_MIN_KEY_SIZE, Status};
use etsi_client::{Error, ErrorKind, KeyId};
use qkdkem_supply::settings::{DEFAULT_KME, KmeSettings};

use super::access::{Access, KEY_BITS, deadline};
use super::capacity::compare_with_store;
use super::report::{Problem, Report, counted};

/// A well-formed ID that no key has.
const NO_KEY: &str = "00000000-0000-4000-8000-000000000000";

/// Returns whether any peer can be served.
pub(super) async fn examine(kme: &Kme, access: &Access<'_>, report: &mut Report) -> bool {
    let (settings, mut any) = (access.settings, false);
    for &peer in &access.peers {
        let outcome = match kme.status(peer, deadline(settings)).await {
            Ok(status) => {
                describe(&status, peer, access, report);
                Ok(())
            }
            Err(error) if error.kind() == ErrorKind::Rejected || error.status() == Some(501) => {
                do_without(kme, error, peer, settings, report).await
            }
            Err(error) => Err(error),
        };
        any |= outcome.is_ok();
        if let Err(error) = outcome {
            report.fail(
                "status",
                Problem::new(format!("{peer:?}: {}", error.problem()), error.fix()),
            );
            if matches!(error.kind(), ErrorKind::Unreachable | ErrorKind::Timeout) {
                return false;
            }
        }
    }
    any
}

/// After a refused status, looks up an unknown key, which costs none. That shows whether the KME
/// only lacks the status route, or the address is wrong.
async fn do_without(
    kme: &Kme,
    refusal: Error,
    peer: &str,
    settings: &KmeSettings,
    report: &mut Report,
) -> Result<(), Error> {
    let lookup = kme
        .collect_batch(peer, &[KeyId::new(NO_KEY)?], KEY_BITS, deadline(settings))
        .await;
    match lookup {
        Err(error) if error.kind() == ErrorKind::Rejected => Err(refusal),
        Err(error) if error.kind() != ErrorKind::KeyNotFound => Err(error),
        _ => {
            let cause = format!(
                "{peer:?}: there is no status, so the stock is unknown: {}",
                refusal.problem()
            );
            report.warn(
                "status",
                Problem::new(
                    cause,
                    "handshakes need none; try a real key with --spend-keys",
                ),
            );
            Ok(())
        }
    }
}

fn describe(status: &Status, peer: &str, access: &Access<'_>, report: &mut Report) {
    // Some KMEs report every limit as 0.
    let stated = |limit: Option<u64>| limit.filter(|&limit| limit > 0);
    let mut line = format!("{peer:?} is known");
    if let Some(far) = &status.target_kme_id {
        line += &format!(" at {far:?}");
    }
    if let Some(batch) = stated(status.max_key_per_request) {
        line += &format!("; up to {} a request", counted(batch, "key"));
    }
    report.ok("status", line);

    if let (Some(ours), Some(assumed)) = (&status.master_sae_id, access.sae_id)
        && ours != assumed
    {
        let cause = format!("the KME knows our certificate as {ours:?}, not {assumed:?}");
        let fix = match access.settings.label.as_str() {
            DEFAULT_KME => format!("set sae_id = {ours:?}, here and in the peers' settings"),
            label => format!(
                "set sae_id = {ours:?} under [kmes.{label}], and as kme_sae_id in the peers' settings"
            ),
        };
        report.warn("status", Problem::new(cause, fix));
    }
    let bits = u64::from(KEY_BITS);
    if stated(status.max_key_size).is_some_and(|max| max < bits)
        || status
            .min_key_size
            .is_some_and(|min| min > MAX_MIN_KEY_SIZE.into())
    {
        let cause = format!(
            "{peer:?}: by its status the KME has no keys of {bits} to {MAX_MIN_KEY_SIZE} bits"
        );
        report.warn(
            "status",
            Problem::new(
                cause,
                "allow such a size at the KME, and confirm with --spend-keys",
            ),
        );
    }

    match (status.stored_key_count, stated(status.max_key_count)) {
        (None, _) | (Some(0), None) => {
            report.skip("stock", &format!("{peer:?}: the KME does not report it"))
        }
        (Some(0), Some(_)) => report.warn(
            "stock",
            Problem::new(
                format!("{peer:?}: the KME reports that it is out of keys"),
                "wait for it to refill, or check its QKD link and who else draws from it",
            ),
        ),
        (Some(stock), Some(capacity)) => report.ok(
            "stock",
            format!("{peer:?}: {stock} of {}", counted(capacity, "key")),
        ),
        (Some(stock), None) => report.ok("stock", format!("{peer:?}: {}", counted(stock, "key"))),
    }
    if let Some(store) = stated(status.max_key_count) {
        compare_with_store(access.site, peer, store, report);
    }
}
