//! The checks that spend keys, and those that need both sites.

use std::time::{Duration, Instant};

use etsi_client::v004::{self, StreamId};
use etsi_client::{Error, ErrorKind, KeyBytes, v014};
use qkdkem_supply::settings::sae_uri;

use super::report::{Problem, Report, Verdict, millis};
use super::site::{Kme, Site, deadline};

pub(super) const KEY_BITS: u32 = 8 * qkdkem_hybrid::QKD_KEY_LEN as u32;
const KEY_LEN: usize = qkdkem_hybrid::QKD_KEY_LEN;
/// How long a handshake waits for a key to reach the far KME.
const TOLERATED_DELAY: Duration = Duration::from_millis(300);
/// How long we wait, to tell a late key from a missing one.
const LONGEST_DELAY: Duration = Duration::from_secs(2);

/// One key, as both ends got it.
struct Exchange {
    id: String,
    drawn: KeyBytes,
    collected: KeyBytes,
    /// When the far KME last denied having it.
    delay: Duration,
    /// Whether the far KME granted it a second time.
    again: Result<bool, Error>,
}

/// Checks that the two sites' settings fit together.
pub(super) fn are_a_pair(here: &Site, there: &Site, report: &mut Report) -> bool {
    let mut problems = Vec::new();
    let (ours, theirs) = (&here.settings, &there.settings);
    if ours.sae_id == theirs.sae_id {
        let cause = format!("both settings are those of {:?}", ours.sae_id);
        report.fail(
            "pair",
            Problem::new(cause, "give --peer-config the other site's file"),
        );
        return false;
    }
    if std::mem::discriminant(&here.kme) != std::mem::discriminant(&there.kme) {
        problems.push(Problem::new(
            "one site uses ETSI 014 and the other 004",
            "set the same `api` under [kme] at both",
        ));
    }
    for (a, b) in [(ours, theirs), (theirs, ours)] {
        let (a_id, b_id) = (&a.sae_id, &b.sae_id);
        if a.peers.position(b_id).is_none() {
            let fix = format!("add a [[peer]] with sae_id = {b_id:?} there");
            problems.push(Problem::new(
                format!("{a_id:?} does not list {b_id:?} as a peer"),
                fix,
            ));
        }
        if !b.accept_flows.contains(&a.flow) {
            let cause = format!(
                "as a TLS client {a_id:?} uses the {} flow, which {b_id:?} does not accept",
                a.flow
            );
            report.warn(
                "pair",
                Problem::new(
                    cause,
                    "if it is to be one, change its `flow` or the other's `accept_flows`",
                ),
            );
        }
    }
    let fit = problems.is_empty();
    problems
        .into_iter()
        .for_each(|problem| report.fail("pair", problem));
    if fit {
        report.ok(
            "pair",
            format!("{:?} and {:?} name each other", ours.sae_id, theirs.sae_id),
        );
    }
    fit
}

/// Draws one key for the first peer, and throws it away.
pub(super) async fn draw_one(site: &Site, report: &mut Report) {
    let peer = &site.settings.peers[0].sae_id;
    let outcome = match &site.kme {
        Kme::V014(kme) => {
            let drawn = kme.draw(peer, 1, KEY_BITS, deadline(&site.settings)).await;
            count(&drawn, report);
            drawn.map(|_| format!("drew a key of {KEY_BITS} bits for {peer:?}"))
        }
        Kme::V004(kme, qos) => open_alone(&End { site, kme, qos }, peer, report).await,
    };
    if let Some(message) = report.require("keys", outcome) {
        report.ok("keys", message);
    }
}

/// Passes one key in each direction.
pub(super) async fn compare(here: &Site, there: &Site, report: &mut Report) {
    let mut keys = Vec::new();
    for (from, to) in [(here, there), (there, here)] {
        let route = format!("{:?} to {:?}", from.settings.sae_id, to.settings.sae_id);
        let exchange = match (&from.kme, &to.kme) {
            (Kme::V014(a), Kme::V014(b)) => by_id((from, a), (to, b), report).await,
            (Kme::V004(a, a_qos), Kme::V004(b, b_qos)) => {
                by_stream(
                    &End {
                        site: from,
                        kme: a,
                        qos: a_qos,
                    },
                    &End {
                        site: to,
                        kme: b,
                        qos: b_qos,
                    },
                    report,
                )
                .await
            }
            _ => return,
        };
        let exchange = exchange
            .map_err(|error| Problem::new(format!("{route}: {}", error.problem()), error.fix()));
        // After a failure a second key would only be wasted.
        let Some(exchange) = report.require("keys", exchange) else {
            return;
        };
        if !judge(&exchange, &route, report) {
            return;
        }
        keys.push(exchange.drawn);
    }

    if keys[0].expose() != keys[1].expose() {
        return report.ok("freshness", "the two keys differ from each other");
    }
    let allowed = [here, there].iter().all(|site| {
        site.settings
            .kme
            .as_ref()
            .is_some_and(|kme| kme.danger_allow_repeated_keys)
    });
    report.problem("freshness", if allowed { Verdict::Warning } else { Verdict::Failed }, Problem::new(
        "the KMEs gave the same bytes for two keys, as QUBIP's ETSI 004 server does for every stream",
        "use KMEs that give fresh keys; in a lab, set danger_allow_repeated_keys = true under [kme] at both sites",
    ));
}

/// Returns whether the two ends agree.
fn judge(exchange: &Exchange, route: &str, report: &mut Report) -> bool {
    let id = &exchange.id;
    if exchange.drawn.expose() != exchange.collected.expose() {
        let cause = format!("{route}: the two KMEs gave different bytes for {id}");
        report.fail(
            "keys",
            Problem::new(
                cause,
                "check that they are the two ends of one QKD link, and resynchronise them",
            ),
        );
        return false;
    }
    report.ok(
        "keys",
        format!("{route}: both ends have the same {KEY_BITS} bits for {id}"),
    );
    if exchange.delay > TOLERATED_DELAY {
        let cause = format!(
            "{route}: the key was still missing at the far KME after {}, longer than a handshake waits",
            millis(exchange.delay)
        );
        report.warn("keys", Problem::new(cause, "speed up the link between the KMEs, or use the server flow with a pool, whose keys are older"));
    }
    match &exchange.again {
        Ok(false) => report.ok("single-use", format!("{route}: a second request for it is refused")),
        Ok(true) => report.warn("single-use", Problem::new(
            format!("{route}: the KME grants the same ID twice, so only this provider's memory of recent keys stops a replay"),
            "have the KME delete what it has delivered, and run `qkdkem agent` so that all processes share that memory",
        )),
        Err(error) => report.warn("single-use", error.clone()),
    }
    true
}

async fn by_id(
    (from, drawer): (&Site, &v014::Kme),
    (to, collector): (&Site, &v014::Kme),
    report: &mut Report,
) -> Result<Exchange, Error> {
    let drawn = drawer
        .draw(&to.settings.sae_id, 1, KEY_BITS, deadline(&from.settings))
        .await;
    count(&drawn, report);
    let key = drawn?.remove(0);
    let ids = [key.id];
    let collect = async || {
        collector
            .collect(
                &from.settings.sae_id,
                &ids,
                KEY_BITS,
                deadline(&to.settings),
            )
            .await
            .remove(0)
    };
    let (collected, delay) = patiently(&collect).await?;
    let again = was_granted(collect().await);
    Ok(Exchange {
        id: ids[0].to_string(),
        drawn: key.bytes,
        collected: collected.bytes,
        delay,
        again,
    })
}

/// One end of ETSI 004 streams.
struct End<'a> {
    site: &'a Site,
    kme: &'a v004::Kme,
    qos: &'a v004::Qos,
}

impl End<'_> {
    async fn open(&self, peer: &str, id: Option<StreamId>) -> Result<StreamId, Error> {
        let settings = &self.site.settings;
        self.kme
            .open(
                &sae_uri(&settings.sae_id),
                &sae_uri(peer),
                self.qos,
                id,
                deadline(settings),
            )
            .await
    }

    async fn key(&self, id: StreamId) -> Result<KeyBytes, Error> {
        self.kme
            .key(id, 0, KEY_LEN, deadline(&self.site.settings))
            .await
    }

    async fn close(&self, id: StreamId, report: &mut Report) {
        if let Err(error) = self.kme.close(id, deadline(&self.site.settings)).await {
            report.warn("keys", error);
        }
    }
}

async fn open_alone(end: &End<'_>, peer: &str, report: &mut Report) -> Result<String, Error> {
    let id = end.open(peer, None).await?;
    let key = end.key(id).await;
    count(&key, report);
    end.close(id, report).await;
    match key {
        Ok(_) => Ok(format!(
            "opened a stream to {peer:?} and read a key of {KEY_BITS} bits"
        )),
        Err(error) if error.kind() == ErrorKind::KeyNotFound => Ok(format!(
            "opened a stream to {peer:?}; it has no key until the peer joins, so add --peer-config"
        )),
        Err(error) => Err(error),
    }
}

/// In a handshake's order: the client opens, the server joins and reads, the client reads.
async fn by_stream(
    client: &End<'_>,
    server: &End<'_>,
    report: &mut Report,
) -> Result<Exchange, Error> {
    let id = client.open(&server.site.settings.sae_id, None).await?;
    let join = async || server.open(&client.site.settings.sae_id, Some(id)).await;
    let exchange = async {
        let (_, delay) = patiently(&join).await?;
        let collected = patiently(async || server.key(id).await).await;
        count(&collected, report);
        let again = was_granted(join().await);
        server.close(id, report).await;
        let (collected, _) = collected?;
        Ok(Exchange {
            id: id.to_string(),
            drawn: client.key(id).await?,
            collected,
            delay,
            again,
        })
    };
    let exchange = exchange.await;
    client.close(id, report).await;
    exchange
}

/// Repeats `call` while it finds nothing. Also returns when the last fruitless one was made.
async fn patiently<T>(call: impl AsyncFn() -> Result<T, Error>) -> Result<(T, Duration), Error> {
    let started = Instant::now();
    let mut delay = Duration::ZERO;
    loop {
        let asked = started.elapsed();
        match call().await {
            Err(error) if error.kind() == ErrorKind::KeyNotFound && asked < LONGEST_DELAY => {
                delay = asked
            }
            outcome => return outcome.map(|value| (value, delay)),
        }
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
}

fn was_granted<T>(second_try: Result<T, Error>) -> Result<bool, Error> {
    match second_try {
        Ok(_) => Ok(true),
        Err(error) if error.status().is_some() || error.kind() == ErrorKind::KeyNotFound => {
            Ok(false)
        }
        Err(error) => Err(error),
    }
}

fn count<T>(outcome: &Result<T, Error>, report: &mut Report) {
    report.keys_spent += usize::from(
        outcome
            .as_ref()
            .err()
            .is_none_or(Error::may_have_spent_keys),
    );
}
