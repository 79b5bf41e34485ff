//! What an ETSI 014 KME says of each peer.

use etsi_client::v014::{Kme, MAX_MIN_KEY_SIZE, Status};
use etsi_client::{Error, ErrorKind, KeyId};
use futures_util::future::join_all;
use qkdkem_supply::settings::{DEFAULT_KME, KmeSettings, PeerSettings};

use super::access::{Access, KEY_BITS, deadline};
use super::capacity::compare_with_store;
use super::report::Report;
use crate::table::counted;

/// A well-formed ID that no key has.
const NO_KEY: &str = "00000000-0000-4000-8000-000000000000";

/// The most peers that one call at a time asks about. At 100 ms a call, they take 10 s.
const PEERS_PER_CALL: usize = 100;
const MAX_CALLS: usize = 16;
/// With more peers than this, only their problems are listed.
const MAX_LISTED: usize = 20;

/// What a KME that knows the peer has said.
enum Known {
    Status(Status),
    /// It has refused the status in this way.
    WithoutStatus(Error),
}

/// Returns whether any peer can be served.
pub(super) async fn examine(kme: &Kme, access: &Access<'_>, report: &mut Report) -> bool {
    let (total, mut asked, mut known) = (access.peers.len(), 0, 0);
    let mut at_once = total.div_ceil(PEERS_PER_CALL).min(MAX_CALLS);
    let mut listed = access.site.peers_at(access.settings);
    let is_brief = total > MAX_LISTED;
    while asked < total {
        let batch = &access.peers[asked..total.min(asked + at_once)];
        let outcomes = join_all(batch.iter().map(|peer| ask(kme, peer, access.settings))).await;
        // The KME may limit its calls or connections, which is no fault of these peers.
        if at_once > 1
            && outcomes
                .iter()
                .any(|it| it.as_ref().is_err_and(is_overload))
        {
            at_once /= 2;
            continue;
        }
        for ((&name, outcome), peer) in batch.iter().zip(outcomes).zip(&mut listed) {
            known += usize::from(outcome.is_ok());
            match outcome {
                Ok(Known::Status(status)) => report.briefly(is_brief, |report| {
                    describe(&status, name, peer, access, report)
                }),
                Ok(Known::WithoutStatus(refusal)) => {
                    let problem = refusal.problem();
                    let cause =
                        format!("{name:?}: there is no status, so the stock is unknown: {problem}");
                    let fix = "handshakes need none; try a real key with --spend-keys";
                    report.warn("status", cause, fix);
                }
                Err(error) => {
                    let cause = format!("{name:?}: {}", error.problem());
                    report.fail("status", cause, error.fix());
                    if matches!(error.kind(), ErrorKind::Unreachable | ErrorKind::Timeout) {
                        return false;
                    }
                }
            }
            asked += 1;
            if is_brief && asked % total.div_ceil(10).min(PEERS_PER_CALL) == 0 {
                report.progress(&format!("asked about {asked} of {total} peers"));
            }
        }
    }
    if is_brief {
        report.ok("status", format!("the KME knows {known} of {total} peers"));
    }
    known > 0
}

fn is_overload(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::Unreachable | ErrorKind::Timeout)
        || matches!(error.status(), Some(429 | 500 | 502..=504))
}

/// After a refused status, looks up an unknown key, which costs none. That shows whether the KME
/// only lacks the status route, or the address is wrong.
async fn ask(kme: &Kme, peer: &str, settings: &KmeSettings) -> Result<Known, Error> {
    let refusal = match kme.status(peer, deadline(settings)).await {
        Err(error) if error.kind() == ErrorKind::Rejected || error.status() == Some(501) => error,
        outcome => return outcome.map(Known::Status),
    };
    let lookup = kme
        .collect_batch(peer, &[KeyId::new(NO_KEY)?], KEY_BITS, deadline(settings))
        .await;
    match lookup {
        Err(error) if error.kind() == ErrorKind::Rejected => Err(refusal),
        Err(error) if error.kind() != ErrorKind::KeyNotFound => Err(error),
        _ => Ok(Known::WithoutStatus(refusal)),
    }
}

/// `peer` is the name under which the KME was asked about `listed`.
fn describe(
    status: &Status,
    peer: &str,
    listed: &PeerSettings,
    access: &Access<'_>,
    report: &mut Report,
) {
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
        report.warn("status", cause, fix);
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
            cause,
            "allow such a size at the KME, and confirm with --spend-keys",
        );
    }

    match (status.stored_key_count, stated(status.max_key_count)) {
        (None, _) | (Some(0), None) => {
            report.skip("stock", &format!("{peer:?}: the KME does not report it"))
        }
        (Some(0), Some(_)) => report.warn(
            "stock",
            format!("{peer:?}: the KME reports that it is out of keys"),
            "wait for it to refill, or check its QKD link and who else draws from it",
        ),
        (Some(stock), Some(capacity)) => report.ok(
            "stock",
            format!("{peer:?}: {stock} of {}", counted(capacity, "key")),
        ),
        (Some(stock), None) => report.ok("stock", format!("{peer:?}: {}", counted(stock, "key"))),
    }
    if let Some(store) = stated(status.max_key_count) {
        compare_with_store(access.site, listed, store, report);
    }
}
